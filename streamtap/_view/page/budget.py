"""Keeps the page small however large the ledger is. Troubled calls are the last to be left out."""

from collections.abc import Iterator
from heapq import heappush, heappushpop
from typing import Any, Generic, TypeVar

from ..calls import Call
from ..filters import Selection
from ..text import count
from ..vocabulary import Vocabulary
from .rows import Json, detail_data, row_data, weight_of

T = TypeVar("T")

_ROWS = 2_000
_DETAILS = 400
_TOKENS = 120_000  # alternatives included
_TOKENS_OF_ANY_STRIP = 1_500


class _Worst(Generic[T]):
    """The most troubled of what it is given, and among equals the earliest."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._heap: list[tuple[int, int, T]] = []

    def add(self, rank: int, number: int, item: T) -> None:
        full = len(self._heap) >= self._size
        (heappushpop if full else heappush)(self._heap, (-rank, -number, item))

    def __iter__(self) -> Iterator[tuple[int, T]]:
        return ((-number, item) for _, number, item in sorted(self._heap, reverse=True))


class Budget:
    def __init__(self) -> None:
        self.calls = 0
        self._rows: _Worst[tuple[Json, Json]] = _Worst(_ROWS)
        self._details: _Worst[Call] = _Worst(_DETAILS)

    def add(self, selection: Selection) -> None:
        complete = selection.rollout.complete
        heading = {"name": selection.name, "size": selection.size, "complete": complete}
        for call in selection.calls:
            self._rows.add(call.rank, self.calls, (heading, row_data(call)))
            self._details.add(call.rank, self.calls, call)
            self.calls += 1

    def spend(self, vocabulary: Vocabulary | None) -> tuple[list[Json], list[str]]:
        """The rollouts to draw, and a notice of whatever was left out."""
        details: dict[int, Json] = {}
        left, longest = _TOKENS, max(_TOKENS // self.calls, _TOKENS_OF_ANY_STRIP)
        for number, call in self._details:
            if left > 0:
                details[number] = detail_data(call, vocabulary, longest, left)
                left -= weight_of(details[number])
        rollouts: dict[int, Any] = {}
        rows = sorted(self._rows, key=lambda row: row[0])
        for number, (heading, row) in rows:
            rollout = rollouts.setdefault(id(heading), {**heading, "calls": []})
            rollout["calls"].append({**row, "detail": details.get(number)})
        return list(rollouts.values()), list(self._notices(len(rows), len(details)))

    def _notices(self, rows: int, details: int) -> Iterator[str]:
        if details < self.calls:
            listed = "all" if rows == self.calls else f"{rows:,} of"
            yield (
                f"This page lists {listed} {count(self.calls, 'call')} and has the tokens of "
                f"{details:,}, troubled ones first. The rest are left out to keep it quick: "
                "choose them with --rollout, --call, --label or --verdict."
            )
