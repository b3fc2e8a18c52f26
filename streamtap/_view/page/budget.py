"""Keeps the page small however large the ledger is.

The first few calls with each kind of trouble are always kept, so that 5,000 drifted calls cannot
crowd out the one with a rarer finding. The rest of the room goes to the most troubled.
"""

from collections import Counter
from collections.abc import Iterator
from heapq import heappush, heappushpop
from typing import Any, Generic, TypeVar

from ..calls import ShownCall
from ..filters import ShownRollout
from ..text import count
from ..vocabulary import Vocabulary
from .rows import Json, detail_data, heading_data, row_data

T = TypeVar("T")

_ROWS = 2_000
_DETAILS = 400
_OF_EACH_KIND = 5
_TOKENS = 120_000  # alternatives included
_TOKENS_OF_ANY_CALL = 600
_FIRST = -1
"""A rank ahead of any that a call has."""


class _Worst(Generic[T]):
    """The most troubled of what it is given, and among equals the earliest."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._heap: list[tuple[int, int, T]] = []

    def add(self, rank: int, number: int, item: T) -> None:
        full = len(self._heap) >= self._size
        (heappushpop if full else heappush)(self._heap, (-rank, -number, item))

    def items(self) -> list[tuple[int, T]]:
        return [(-number, item) for _, number, item in sorted(self._heap, reverse=True)]


class Budget:
    def __init__(self) -> None:
        self.calls = 0
        self._kinds: Counter[str | None] = Counter()
        self._rows: _Worst[tuple[Json, Json]] = _Worst(_ROWS)
        self._details: _Worst[ShownCall] = _Worst(_DETAILS)

    def add(self, selection: ShownRollout) -> None:
        heading = heading_data(selection)
        for call in selection.calls:
            rank = _FIRST if self._is_an_early_example(call) else call.rank
            self._rows.add(rank, self.calls, (heading, row_data(call)))
            self._details.add(rank, self.calls, call)
            self.calls += 1

    def _is_an_early_example(self, call: ShownCall) -> bool:
        kinds = {*call.codes, *call.reasons, *call.outcomes, call.link.cause, call.record.supply}
        self._kinds.update(kinds)
        return any(self._kinds[kind] <= _OF_EACH_KIND for kind in kinds)

    def spend(self, vocabulary: Vocabulary | None) -> tuple[list[Json], list[str]]:
        """The rollouts to draw, and a notice of whatever was left out."""
        details: dict[int, Json] = {}
        left, waiting = _TOKENS, self._details.items()
        for done, (number, call) in enumerate(waiting):
            if left > 0:
                share = max(left // (len(waiting) - done), _TOKENS_OF_ANY_CALL)
                details[number], spent = detail_data(call, vocabulary, share)
                left -= spent
        rollouts: dict[int, Any] = {}
        rows = sorted(self._rows.items(), key=lambda row: row[0])
        for number, (heading, row) in rows:
            rollout = rollouts.setdefault(id(heading), {**heading, "calls": []})
            rollout["calls"].append(row | details.get(number, {}))
        return list(rollouts.values()), list(self._notices(len(rows), len(details)))

    def _notices(self, rows: int, details: int) -> Iterator[str]:
        if details < self.calls:
            listed = "all" if rows == self.calls else f"{rows:,} of"
            yield (
                f"This page lists {listed} {count(self.calls, 'call')} and has the tokens of "
                f"{details:,}: some with each kind of trouble, then the most troubled. Choose "
                "others with --finding, --cause, --left-out, --verdict, --label, --rollout "
                "or --call."
            )
