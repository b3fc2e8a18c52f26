"""What a follower must remember to go on, and its form as a string.

Each writer numbers the starts and ends that it stores, in a stream of its own. A cursor says which
numbers have been passed, and names the episodes that have been met and not yet handed out. So:

    An episode has been handed out if, and only if, the cursor has passed one of its numbered
    entries and does not name it.

That is why a cursor needs no list of what is done, and why a repeated end hands out nothing.
"""

import zlib
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable, Iterator

import msgspec
from msgspec import Struct

from .._core.errors import UsageError
from .._core.values import MALFORMED, decode_json, encode_json
from .._ledger.format.episode_entries import EpisodeEntry

_PREFIX = "stc1."
_CHECK_DIGITS = 8


class CursorError(UsageError):
    """A cursor cannot be used with this ledger."""


class Passed(Struct, frozen=True, omit_defaults=True):
    """The numbers of one stream that have been passed: all up to `last`, but for the gaps."""

    last: int = 0
    gaps: tuple[tuple[int, int], ...] = ()
    """The numbers strictly between each pair were not there. Their file may yet arrive."""
    entry: str | None = None
    """The id of the entry at `last`, in a store that could give that number to another."""

    def __contains__(self, number: int) -> bool:
        return number <= self.last and not any(low < number < high for low, high in self.gaps)

    def passing(self, entry: EpisodeEntry, *, in_order: bool) -> "Passed":
        number = entry.number
        if in_order:
            return Passed(number, entry=entry.id)
        if number > self.last:
            skips = number > self.last + 1
            return Passed(number, (*self.gaps, (self.last, number)) if skips else self.gaps)
        gaps: list[tuple[int, int]] = []
        for low, high in self.gaps:
            gaps += [(low, number), (number, high)] if low < number < high else [(low, high)]
        return Passed(self.last, tuple((low, high) for low, high in gaps if high - low > 1))

    def up_to(self, number: int, entry: str | None) -> "Passed":
        """`number` must be one that has been passed, and `entry` the id of its entry."""
        gaps = tuple(gap for gap in self.gaps if gap[1] <= number)
        return Passed(number, gaps, self.entry and entry)

    def covers(self, other: "Passed") -> bool:
        """Whether all that `other` has passed has been passed here."""
        return self.last >= other.last and all(
            low >= other.last or any(a <= low and high <= b for a, b in other.gaps)
            for low, high in self.gaps
        )


class Silence(Struct, frozen=True):
    """An episode has had this many entries since this time, by the follower's own clock."""

    entries: int
    since: float


class Cursor(Struct, kw_only=True):
    ledgers: list[str] = []
    """The ledger's ids. Writers that begin at the same moment may each make one."""
    passed: dict[str, Passed] = {}
    """By stream. One that is not here stands where the prunes have left it, or at its start."""
    prunes: int = 0
    """How many of the ledger's prunes this cursor is known not to be older than."""
    prune_id: str | None = None
    """The id of the last of those."""
    waiting: dict[str, Silence | None] = {}
    """The episodes that are open, or whose calls are in files that have not arrived."""
    filling: dict[str, list[str]] = {}
    """By group, the episodes that are over and wait for the rest of it."""
    alone: list[str] = []
    """The episodes that are over and have no group."""
    clock: str | None = None
    """The host by whose clock the silences were timed."""

    def has_passed(self, entry: EpisodeEntry) -> bool:
        return entry.number > 0 and entry.number in self.passed.get(entry.stream, Passed())

    def episodes(self) -> Iterator[str]:
        """Those that have been met and not handed out."""
        yield from self.waiting
        yield from self.alone
        for members in self.filling.values():
            yield from members

    def forget(self, episode: str) -> None:
        """Give up an episode's place. It has one only if a restore took it from the ledger."""
        for group, members in list(self.filling.items()):
            if episode in members:
                members.remove(episode)
                if not members:
                    del self.filling[group]
        if episode in self.alone:
            self.alone.remove(episode)

    def belong_to(self, ledgers: Iterable[str]) -> None:
        self.ledgers = sorted({*self.ledgers, *ledgers})

    def copy(self) -> "Cursor":
        return msgspec.structs.replace(
            self,
            passed=dict(self.passed),
            waiting=dict(self.waiting),
            filling={group: list(members) for group, members in self.filling.items()},
            alone=list(self.alone),
        )

    def encode(self) -> str:
        """Safe in a shell, a URL, a file's name and JSON."""
        data = b"t" + encode_json(self)
        text = _PREFIX + urlsafe_b64encode(zlib.compress(data, 1)).decode().rstrip("=")
        return text + _check(text)

    @classmethod
    def decode(cls, text: object) -> "Cursor":
        if not isinstance(text, str):
            raise CursorError(
                f"a cursor is a string, as Group.cursor is, not {type(text).__name__}"
            )
        text = text.strip()  # it may have been kept in a file, as a line
        body, check = text[:-_CHECK_DIGITS], text[-_CHECK_DIGITS:]
        try:
            if body.startswith(_PREFIX) and check == _check(body):
                data = zlib.decompress(urlsafe_b64decode(body.removeprefix(_PREFIX) + "=="))
                if data.startswith(b"j"):  # plain JSON, in which a group may be named `$x`
                    return msgspec.json.decode(data[1:], type=cls)
                return decode_json(data[1:], cls)
        except MALFORMED:
            pass
        raise CursorError(
            f"the cursor {text[:24]!r}{'...' * (len(text) > 24)} is damaged, or is not a cursor. "
            "Pass the whole of a Group.cursor, unchanged."
        )


def _check(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"
