"""The stored form of a call's messages, and how a reader puts them together again.

Each request repeats the one before it. So a writer numbers the messages and tools of a rollout as
it first sees them, and each entry has a page with only the new ones:

    turn 1    page: 0 system, 1 task          its messages: 0 to 2
    turn 2    page: 2 call, 3 result          its messages: 0 to 4

Invariants:
- A page names the two pages before it, so one damaged line costs only what its own page held.
- Those come from the same writer and rollout, so one rollout can be read without the others.
- A part that is not text, such as an image, is on one page however many messages have it.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, NamedTuple

from cachetools import LRUCache
from msgspec import Struct

from ..._core.record import Message
from ..._core.values import Blob, decode_json, encode_json

_REMEMBERED_ITEMS = 200_000  # about 40 MB
_CACHE_BYTES = 64 << 20
_MEDIUM = "stored_medium"

Runs = tuple[tuple[int, int], ...]
"""Item numbers, as half-open ranges."""


class _Contents(Struct, omit_defaults=True):
    items: dict[int, dict[str, Any]] = {}
    media: dict[str, Any] = {}
    """By digest. In its place a message has a part whose only field is `_MEDIUM`."""


class StoredMessages(Struct, frozen=True):
    messages: Runs
    tools: Runs
    earlier: tuple[str, ...]
    """The keys of the last two entries that had a page, the newer first."""
    page: Blob | None = None
    """`_Contents`, as compressed JSON."""


@dataclass(slots=True)
class _Book:
    """What a writer has stored of one rollout."""

    numbers: dict[tuple[str, int], int] = field(default_factory=dict)
    media: set[str] = field(default_factory=set)
    last_pages: tuple[str, ...] = ()

    def number(self, items: Iterable[dict[str, Any]], page: _Contents) -> Iterator[int]:
        """The second "continue" of a conversation is a new item, so that its run stays unbroken."""
        seen: Counter[str] = Counter()
        for item in items:
            stored = self._without_media(item, page)
            seen[digest := _digest(stored)] += 1
            if (identity := (digest, seen[digest])) not in self.numbers:
                page.items[len(self.numbers)] = stored
            yield self.numbers.setdefault(identity, len(self.numbers))

    def _without_media(self, item: dict[str, Any], page: _Contents) -> dict[str, Any]:
        if not isinstance(content := item.get("content"), list):
            return item
        return item | {"content": [self._stand_in(part, page) for part in content]}

    def _stand_in(self, part: Any, page: _Contents) -> Any:
        if isinstance(part, dict) and part.get("type") == "text":
            return part
        if (digest := _digest(part)) not in self.media:
            self.media.add(digest)
            page.media[digest] = part
        return {_MEDIUM: digest}


class MessageWriter:
    """A writer's memory of the messages that it has stored. It holds only their digests."""

    def __init__(self) -> None:
        self._books: LRUCache[Hashable, _Book] = LRUCache(
            _REMEMBERED_ITEMS, lambda book: 1 + len(book.numbers)
        )

    def store(
        self, shared_with: Hashable, key: str, messages: Sequence[Message], tools: Sequence[Message]
    ) -> StoredMessages:
        """For the entry `key`. It borrows from earlier ones that had the same `shared_with`."""
        book, page = self._books.pop(shared_with, None) or _Book(), _Contents()
        tool_runs = _runs(book.number(tools, page))
        message_runs = _runs(book.number(messages, page))
        earlier, packed = book.last_pages, None
        if page.items:
            packed = Blob(zlib.compress(encode_json(page), 1))
            book.last_pages = (key, *earlier[:1])
        with suppress(ValueError):  # it is larger than the whole memory
            self._books[shared_with] = book
        return StoredMessages(message_runs, tool_runs, earlier, packed)


def _digest(value: object) -> str:
    return sha256(encode_json(value)).hexdigest()[:32]


def _runs(numbers: Iterable[int]) -> Runs:
    runs: list[tuple[int, int]] = []
    for number in numbers:
        is_next = bool(runs) and runs[-1][1] == number
        runs.append((runs.pop()[0] if is_next else number, number + 1))
    return tuple(runs)


class _Page(NamedTuple):
    contents: _Contents
    earlier: tuple[str, ...]
    size: int


class Rebuilt(NamedTuple):
    messages: tuple[Message, ...]
    tools: tuple[Message, ...]
    lost: int
    """How many messages, tools and media are missing from those."""


class MessageReader:
    """`load` gives what an entry has stored, by the entry's key, or `None` if it is lost.

    The records of one rollout share their messages, or memory would follow the square.
    """

    def __init__(self, load: Callable[[str], StoredMessages | None]) -> None:
        self._load = load
        self._pages: LRUCache[str, _Page] = LRUCache(_CACHE_BYTES, lambda page: page.size)

    def rebuild(self, key: str, stored: StoredMessages) -> Rebuilt:
        known = _Contents()
        page: _Page | None = self._open(key, stored)
        while page is not None:
            known.items.update(page.contents.items)
            known.media.update(page.contents.media)
            page = next(filter(None, map(self._page, page.earlier)), None)
        lost: list[object] = []
        messages, tools = (_pick(known, runs, lost) for runs in (stored.messages, stored.tools))
        return Rebuilt(messages, tools, len(lost))

    def _page(self, key: str) -> _Page | None:
        if key in self._pages:
            return self._pages[key]
        stored = self._load(key)
        return None if stored is None else self._open(key, stored)

    def _open(self, key: str, stored: StoredMessages) -> _Page:
        if stored.page is None:
            return _Page(_Contents(), stored.earlier, 0)
        text = zlib.decompress(stored.page)
        page = _Page(decode_json(text, _Contents), stored.earlier, len(text))
        with suppress(ValueError):  # it is larger than the whole cache
            self._pages[key] = page
        return page


def _pick(known: _Contents, runs: Runs, lost: list[object]) -> tuple[Message, ...]:
    numbers = [number for start, end in runs for number in range(start, end)]
    lost += (number for number in numbers if number not in known.items)
    items = (known.items[number] for number in numbers if number in known.items)
    return tuple(_with_media(item, known, lost) for item in items)


def _with_media(item: Message, known: _Contents, lost: list[object]) -> Message:
    if not isinstance(content := item.get("content"), list):
        return item
    parts = []
    for part in content:
        if part.get("type") == "text":
            parts.append(part)
        elif part[_MEDIUM] in known.media:
            parts.append(known.media[part[_MEDIUM]])
        else:
            lost.append(part)
    return item | {"content": parts}
