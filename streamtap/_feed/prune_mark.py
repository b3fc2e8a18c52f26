"""What `prune` has taken from a ledger, and so which cursors still work on it.

A prune stores its `PruneMark` before it takes anything. A follower that finds the same mark before
and after it reads therefore knows that it has missed nothing.

Every look reads the mark, so it must not grow with each writer there ever was. A stream that is
gone, and that the prune's own cursor already knows to be gone, is *retired*: it moves to an entry
of its own. That is read only if the stream comes back, or for a cursor from before its prune.
"""

from msgspec import Struct

from .._ledger.episodes.state import Tombstone, bodies
from .._ledger.format.episode_entries import ledger_of
from .._ledger.reader import Reader
from .cursor import Cursor, CursorError, Passed


class Taken(Struct, frozen=True):
    """What a cursor must have passed in one stream, to miss none of the entries taken from it."""

    progress: Passed
    prune: int
    """The prune that last raised it."""


class Retired(Struct, frozen=True, kw_only=True, tag="retired"):
    stream: str
    taken: Taken


class PruneMark(Struct, frozen=True, kw_only=True, tag="prune"):
    prunes: int = 0
    """How many there have been. The mark with the highest count is the ledger's."""
    id: str | None = None
    """Tells it from the mark with the same count in a copy of the ledger."""
    before: str | None = None
    """The cursor that the last one was given. A follower with no cursor begins there."""
    ledgers: tuple[str, ...] = ()
    """The ledger's ids, which may now be in no stream's name."""
    taken: dict[str, Taken] = {}
    """By stream, but for those that are retired."""
    retired_to: int = 0
    """The last prune that took anything of a stream that is now retired."""
    late: tuple[str, ...] = ()
    """Pruned episodes with calls after their end, which the cursor may not have passed."""

    def admit(self, cursor: Cursor, reader: Reader) -> None:
        """Check that `cursor` skips nothing here, and give it the streams that it leaves out."""
        streams = reader.streams()
        taken = self._taken_for(cursor, reader)
        if self._is_unknown_to(cursor) or (
            reader.in_order and _has_diverged(cursor, reader, taken)
        ):
            reader.look_again()
            if prune_mark_of(reader).prunes != self.prunes:
                return  # a prune came in between, and the follower takes its step again
            raise ahead_of_ledger()
        for stream, pruned in taken.items():
            progress, is_known = pruned.progress, pruned.prune <= cursor.prunes
            # A cursor leaves out a stream in which it stands where a prune that it knows left off.
            own = cursor.passed.get(stream, progress if is_known else Passed())
            if not own.covers(progress):
                raise older_than_prune()
            if stream in streams or own != progress:
                cursor.passed[stream] = own
            else:
                cursor.passed.pop(stream, None)
        if cursor.prunes < self.prunes:
            for episode in cursor.episodes():
                if bodies(Tombstone, reader.episode_entries(episode)):
                    raise older_than_prune()
        cursor.prunes, cursor.prune_id = self.prunes, self.id

    def _taken_for(self, cursor: Cursor, reader: Reader) -> dict[str, Taken]:
        """`taken`, with the retired streams that bear on this cursor."""
        if not self.retired_to:
            return self.taken
        if cursor.prunes < self.retired_to:
            entries = reader.retired_streams()
        else:
            unsettled = (reader.streams().keys() ^ cursor.passed.keys()) - self.taken.keys()
            entries = [entry for stream in unsettled for entry in reader.retired_streams(stream)]
        retired = sorted(bodies(Retired, entries), key=lambda it: it.taken.prune)
        return {it.stream: it.taken for it in retired} | self.taken

    def shortest(self, cursor: Cursor) -> str:
        """`cursor` without the streams that `admit` can give back, such as those of old writers."""
        short = cursor.copy()
        for stream, taken in self.taken.items():
            if short.passed.get(stream) == taken.progress:
                del short.passed[stream]
        return short.encode()

    def _is_unknown_to(self, cursor: Cursor) -> bool:
        """Whether the cursor rests on a prune that this ledger has not had."""
        if cursor.prunes == self.prunes and cursor.prune_id is not None:
            return cursor.prune_id != self.id
        return cursor.prunes > self.prunes


def prune_mark_of(reader: Reader) -> PruneMark:
    marks = bodies(PruneMark, reader.episode_entries(None))
    return max(marks, key=lambda mark: mark.prunes, default=PruneMark())


def ledger_ids(reader: Reader, mark: PruneMark) -> set[str]:
    """A prune may have taken every entry with one of them, and left only another writer's."""
    streams = [*reader.streams(), *mark.taken, *(it.stream for it in reader.episode_entries(None))]
    return {*mark.ledgers, *map(ledger_of, streams)}


def resume(text: str | None, reader: Reader, mark: PruneMark) -> Cursor:
    """The cursor that `text` stands for on this ledger; without one, the oldest there can be."""
    start = mark.before if text is None else text
    cursor = Cursor() if start is None else Cursor.decode(start)
    if cursor.ledgers and ledger_ids(reader, mark).isdisjoint(cursor.ledgers):
        raise CursorError("this cursor is from another ledger: this one has none of its episodes")
    mark.admit(cursor, reader)
    return cursor


def _has_diverged(cursor: Cursor, reader: Reader, taken: dict[str, Taken]) -> bool:
    """Whether the cursor stands at an entry that this ledger does not have.

    A `.db` or a sink counts its own entries. If it loses its last ones it gives their numbers out
    again, and the cursor would skip the new episodes. In a folder the writers count, so no number
    comes twice.
    """
    streams = reader.streams()
    for stream, own in cursor.passed.items():
        pruned = taken[stream].progress if stream in taken else Passed()
        if own.last > max(streams.get(stream, 0), pruned.last):
            return True
        if own.last == pruned.last:
            stored = pruned.entry
        else:
            found = reader.stream_entries(stream, own.last - 1, own.last + 1)
            stored = next((entry.id for entry in found), None)
        if own.entry is not None and stored not in (None, own.entry):
            return True
    return False


def ahead_of_ledger() -> CursorError:
    return CursorError(
        "this cursor has passed episodes that the ledger does not hold. Was the ledger rotated, "
        "restored from a backup or cut short by a power cut, or is the cursor from another copy? "
        "Resume from an earlier cursor, or with none."
    )


def older_than_prune() -> CursorError:
    return CursorError(
        "this cursor is older than a prune of the ledger, which took episodes that it had not "
        "passed. Resume from the cursor that prune was given or a later one, or with no cursor."
    )
