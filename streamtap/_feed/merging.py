"""The starts and ends that a cursor has not passed, from all writers, in one order.

Any order would be correct. But a group's members are spread over the writers, and reading one
writer to its end would leave every group half filled, and the cursor as large as the backlog. So
the writers' own clocks, right or wrong, choose who goes next.
"""

import heapq
from collections import deque
from itertools import chain, islice

from .._ledger.format.episode_entries import EpisodeEntry
from .._ledger.reader import Reader
from .cursor import Cursor, Passed

_ENTRIES_AT_ONCE = 32


class Merge:
    """It reads a little ahead, so it must be dropped when its cursor is set back."""

    def __init__(self) -> None:
        self._ahead: dict[str, deque[EpisodeEntry]] = {}
        self._turns: list[tuple[float, str]] = []

    def look_again(self, reader: Reader, cursor: Cursor) -> None:
        """Take in the streams that have grown since they were read to their end."""
        if reader.in_order and not all(_is_stored(reader, it[-1]) for it in self._ahead.values()):
            # A restore took what was read ahead. Passing it would skip whatever has its numbers.
            self._ahead, self._turns = {}, []
        for stream, highest in reader.streams().items():
            progress = cursor.passed.get(stream, Passed())
            if stream not in self._ahead and (highest > progress.last or progress.gaps):
                self._read_ahead(reader, stream, progress)

    def next_entry(self) -> EpisodeEntry | None:
        return self._ahead[self._turns[0][1]][0] if self._turns else None

    def pass_entry(self, reader: Reader, cursor: Cursor) -> None:
        """Move `cursor` past the next entry."""
        _, stream = heapq.heappop(self._turns)
        entries = self._ahead[stream]
        progress = cursor.passed.get(stream, Passed())
        progress = progress.passing(entries.popleft(), in_order=reader.in_order)
        cursor.passed[stream] = progress
        if entries:
            heapq.heappush(self._turns, (_time_of(entries[0]), stream))
        else:
            del self._ahead[stream]
            self._read_ahead(reader, stream, progress)

    def _read_ahead(self, reader: Reader, stream: str, progress: Passed) -> None:
        spans = [*progress.gaps, (progress.last, None)]
        unpassed = chain.from_iterable(reader.stream_entries(stream, *span) for span in spans)
        if entries := deque(islice(unpassed, _ENTRIES_AT_ONCE)):
            self._ahead[stream] = entries
            heapq.heappush(self._turns, (_time_of(entries[0]), stream))


def _is_stored(reader: Reader, entry: EpisodeEntry) -> bool:
    found = reader.stream_entries(entry.stream, entry.number - 1, entry.number + 1)
    return any(stored.id == entry.id for stored in found)


def _time_of(entry: EpisodeEntry) -> float:
    at = entry.body.get("at") if isinstance(entry.body, dict) else None
    return at if isinstance(at, float) else 0.0
