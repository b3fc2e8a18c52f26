"""The stored form of a prompt, and how a reader puts it together again.

Each turn of a rollout repeats the turns before it, so full prompts cost the square of its length.
A stored prompt instead borrows its first `shared` ids from earlier calls. Invariants:

- Two different entries hold the borrowed ids, and either is enough. One damaged line therefore
  costs its own call and no other.
- Both come earlier, from the same writer and under the same `rollout` label, so one rollout can
  be read without the others.
- The result is checked against a digest. A prompt is right or it is missing; it is never wrong.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

from cachetools import LRUCache
from msgspec import Struct

from ..._core.forks import fork_safe_lock
from ..._core.numbers import little_endian
from ..._core.packed import TokenIds
from ..._core.sharing import SharedPrompts

ID_BYTES = 4
_CACHE_BYTES = 16 << 20
_RECENT_BYTES = 128 << 20
_CACHE_OVERHEAD = 600

Base = tuple[str, int]
"""An entry's key and a position among its choices: that choice's prompt, then its sampled ids."""


class Borrowed(Struct, frozen=True):
    shared: int
    bases: tuple[Base, ...]
    sha256: str


class StoredPrompt(Struct, frozen=True):
    ids: TokenIds
    """Those that follow the borrowed ones."""
    borrowed: Borrowed | None = None


class Piece(NamedTuple):
    """What one entry holds of a `Base`."""

    borrowed: Borrowed | None
    own: bytes


def digest(ids: bytes) -> str:
    return sha256(little_endian(ids, "i")).hexdigest()[:32]


class PromptReader:
    """Rebuilds prompts. `load` gives the pieces of an entry by its key, or none if it is lost."""

    def __init__(self, load: Callable[[str], Sequence[Piece]]) -> None:
        self._load = load
        self._cache: LRUCache[str, Sequence[Piece]] = LRUCache(_CACHE_BYTES, _cost)
        self._shared = SharedPrompts()
        self._last = b""

    def rebuild(self, prompt: StoredPrompt) -> TokenIds | None:
        """The whole prompt, or `None` if what it borrows is lost."""
        if prompt.borrowed is None:
            return prompt.ids
        for head in self._heads(prompt.borrowed):
            if digest(ids := head + prompt.ids.tobytes()) == prompt.borrowed.sha256:
                self._last = ids
                return self._shared.share(ids)
        return None

    def remember(self, key: str, pieces: Sequence[Piece]) -> None:
        """Keep the pieces of an entry that has just been decoded, to save loading it again."""
        with suppress(ValueError):  # it is larger than the whole cache
            self._cache[key] = pieces

    def _heads(self, borrowed: Borrowed) -> Iterator[bytes]:
        """What the borrowed ids may be, cheapest first. The digest decides.

        Gathering them takes a step for each earlier turn. But a rollout is mostly read in order,
        and then the prompt before this one already starts with them.
        """
        if (size := borrowed.shared * ID_BYTES) <= len(self._last):
            yield self._last[:size]
        if (head := self._gather(borrowed)) is not None:
            yield head

    def _gather(self, borrowed: Borrowed) -> bytes | None:
        parts = []
        needed, bases = borrowed.shared, borrowed.bases
        visited: set[Base] = set()
        while needed > 0:
            piece = self._first_sound(bases, visited)
            if piece is None:
                return None
            start, bases = (
                (piece.borrowed.shared, piece.borrowed.bases) if piece.borrowed else (0, ())
            )
            if needed > start:
                parts.append(piece.own[: (needed - start) * ID_BYTES])
                needed = start
        return b"".join(reversed(parts))

    def _first_sound(self, bases: Sequence[Base], visited: set[Base]) -> Piece | None:
        for base in bases:
            key, position = base
            if base not in visited and 0 <= position < len(pieces := self._pieces(key)):
                visited.add(base)
                return pieces[position]
        return None

    def _pieces(self, key: str) -> Sequence[Piece]:
        if (pieces := self._cache.get(key)) is None:
            self.remember(key, pieces := self._load(key))
        return pieces


def _cost(pieces: Sequence[Piece]) -> int:
    return _CACHE_OVERHEAD + sum(len(piece.own) for piece in pieces)


_recent: LRUCache[str, Sequence[Piece]] = LRUCache(_RECENT_BYTES, _cost)
_recent_lock = fork_safe_lock()


def recent_pieces(load: Callable[[str], Sequence[Piece]], key: str) -> Sequence[Piece]:
    """`load(key)`, kept for the whole process: each request of a rollout needs the same ones.

    An entry's key is random, so one cache serves all ledgers.
    """
    with _recent_lock:
        pieces = _recent.get(key)
    if pieces is not None:
        return pieces
    if loaded := load(key):
        with _recent_lock, suppress(ValueError):  # it is larger than the whole cache
            _recent[key] = loaded
    return loaded
