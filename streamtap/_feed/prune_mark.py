"""What `prune` has taken from a ledger, and so which cursors still work on it.

A prune stores its `PruneMark` before it takes anything. A follower that finds the same mark before
and after it reads therefore knows that it has missed nothing.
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


class PruneMark(Struct, frozen=True, kw_only=True, tag="prune"):
    prunes: int = 0
    """How many there have been. The prune mark with the highest count is the ledger's."""
    before: str | None = None
    """The cursor that the last one was given. A follower with no cursor begins there."""
    taken: dict[str, Taken] = {}
    """By stream."""
    late: tuple[str, ...] = ()
    """Pruned episodes with calls after their end, which the cursor may not have passed."""

    def admit(self, cursor: Cursor, reader: Reader) -> None:
        """Check that `cursor` has missed nothing, and give it the streams that it leaves out."""
        for stream, taken in self.taken.items():
            if taken.prune <= cursor.prunes:
                cursor.passed.setdefault(stream, taken.progress)
            elif not cursor.passed.get(stream, Passed()).covers(taken.progress):
                raise older_than_prune()
        if cursor.prunes < self.prunes:
            if any(
                bodies(Tombstone, reader.episode_entries(episode)) for episode in cursor.episodes()
            ):
                raise older_than_prune()
            cursor.prunes = self.prunes

    def shortest(self, cursor: Cursor) -> str:
        """`cursor` without the streams that `admit` can give back, such as those of old writers."""
        short = cursor.copy()
        for stream, taken in self.taken.items():
            if short.passed.get(stream) == taken.progress:
                del short.passed[stream]
        return short.encode()


def prune_mark_of(reader: Reader) -> PruneMark:
    return max(
        bodies(PruneMark, reader.episode_entries(None)),
        key=lambda prune_mark: prune_mark.prunes,
        default=PruneMark(),
    )


def resume(text: str | None, reader: Reader, prune_mark: PruneMark) -> Cursor:
    """The cursor that `text` stands for on this ledger; without one, the oldest there can be."""
    start = prune_mark.before if text is None else text
    cursor = Cursor() if start is None else Cursor.decode(start)
    streams = reader.streams()
    # A prune may have taken every entry with the cursor's id, and left only another writer's.
    ledgers = {
        *map(ledger_of, [*streams, *prune_mark.taken]),
        *(n.ledger for n in reader.episode_entries(None)),
    }
    if cursor.ledgers and ledgers.isdisjoint(cursor.ledgers):
        raise CursorError("this cursor is from another ledger: this one has none of its episodes")
    if cursor.prunes > prune_mark.prunes or (
        reader.in_order and _is_ahead(cursor, streams, prune_mark)
    ):
        raise CursorError(
            "this cursor has passed more than the ledger holds. "
            "Is it from another copy of the ledger, or was the ledger restored from a backup?"
        )
    prune_mark.admit(cursor, reader)
    return cursor


def _is_ahead(cursor: Cursor, streams: dict[str, int], prune_mark: PruneMark) -> bool:
    """Such a ledger would use the numbers again, and the cursor would skip their episodes."""
    taken = {stream: taken.progress.last for stream, taken in prune_mark.taken.items()}
    return any(
        progress.last > max(streams.get(stream, 0), taken.get(stream, 0))
        for stream, progress in cursor.passed.items()
    )


def older_than_prune() -> CursorError:
    return CursorError(
        "this cursor is older than a prune of the ledger, which took episodes that it had not "
        "passed. Resume from the cursor that prune was given or a later one, or with no cursor."
    )
