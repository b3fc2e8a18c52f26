"""Keeps the page small however large the ledger is, and spends its room on what people open.

The run is read twice: once to put its calls in order, and again for those that get room.
1. First come a few calls with each kind of trouble, so that 5,000 drifted calls cannot crowd out
   the one with a rarer finding.
2. Then come whole episodes, in rounds. A round takes each step's worst, best and most troubled of
   those that are left, from the last step back. A very long episode takes several rounds.
The first calls get their tokens, more get their conversation, and most rollouts get a heading.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from heapq import nsmallest
from itertools import accumulate
from typing import NamedTuple

from ..._core.text import natural_order
from ..calls import UNTROUBLED, ShownCall
from ..text import count
from .episodes import Outline
from .rows import tokens_in
from .texts import fair_limit

_ROLLOUTS = 10_000
_CALLS = 5_000
_TOKENS = 150_000  # alternatives included
_TOKENS_OF_ANY_CALL = 600
_TOKENS_OF_A_DETAIL = 15  # its facts take about as much room
_CALLS_IN_A_ROUND = 100
_OF_EACH_KIND = 5
_EXAMPLES = -1
"""The round before the first."""


class _Cost(NamedTuple):
    is_example: bool
    rank: int
    row: int
    tokens: int


class Plan(NamedTuple):
    rooms: dict[str, dict[int, int]]
    """For each rollout that is listed, and each row of it that is, the room for its tokens."""
    notice: str | None
    """What was left out."""


class Budget:
    def __init__(self) -> None:
        self.calls = 0
        self.outlines: list[Outline] = []
        self._costs: list[list[_Cost]] = []
        self._kinds: Counter[str | None] = Counter()

    def add(self, outline: Outline, calls: Sequence[ShownCall]) -> None:
        costs = [
            _Cost(self._is_example(it), it.rank, it.row, _TOKENS_OF_A_DETAIL + tokens_in(it.record))
            for it in calls
        ]
        self.calls += len(calls)
        self.outlines.append(outline)
        self._costs.append(sorted(costs, key=lambda cost: cost.rank))

    def _is_example(self, call: ShownCall) -> bool:
        kinds = {*call.codes, *call.reasons, *call.outcomes, call.link.cause, call.record.supply}
        self._kinds.update(kinds)
        return any(self._kinds[kind] <= _OF_EACH_KIND for kind in kinds)

    def plan(self) -> Plan:
        turns = self._turns()
        calls = nsmallest(_CALLS, self._queue(turns))
        needs = accumulate(min(cost.tokens, _TOKENS_OF_ANY_CALL) for *_, cost in calls)
        detailed = bisect_right(list(needs), _TOKENS)
        room = fair_limit((cost.tokens for *_, cost in calls[:detailed]), _TOKENS)

        listed = nsmallest(_ROLLOUTS, turns, key=turns.__getitem__)
        rooms: dict[str, dict[int, int]] = {self.outlines[number].id: {} for number in listed}
        for at, (*_, number, cost) in enumerate(calls):
            rooms.setdefault(self.outlines[number].id, {})[cost.row] = room if at < detailed else 0
        return Plan(rooms, self._notice(len(rooms), len(calls), detailed))

    def _queue(self, turns: dict[int, tuple[int, int]]) -> Iterator[tuple[int, int, int, _Cost]]:
        for number, (first_round, age) in turns.items():
            for at, cost in enumerate(self._costs[number]):
                round = _EXAMPLES if cost.is_example else first_round + at // _CALLS_IN_A_ROUND
                yield round, age, number, cost

    def _turns(self) -> dict[int, tuple[int, int]]:
        """For each rollout's number: its round, and how many steps come after its own."""
        steps = defaultdict(list)
        for number, outline in enumerate(self.outlines):
            # A rollout that stands for its own step would always be the worst of it.
            is_alone = outline.step.meaning == "episode"
            steps["" if is_alone else outline.step.name].append(number)
        turns: dict[int, tuple[int, int]] = {}
        for age, step in enumerate(sorted(steps, key=natural_order, reverse=True)):
            for ranking in self._rankings(steps[step]):
                for round, number in enumerate(ranking):
                    turns[number] = min(turns.get(number, (round, age)), (round, age))
        return turns

    def _rankings(self, numbers: list[int]) -> Iterator[list[int]]:
        """Each way to say which of a step's rollouts matter most. Each is in at least one."""
        rewards = defaultdict(list)
        troubles = []
        for number in numbers:
            outline, costs = self.outlines[number], self._costs[number]
            for name, value in outline.rewards.items():
                rewards[name, outline.train].append((value, number))
            rank = costs[0].rank if costs else UNTROUBLED
            if rank < UNTROUBLED or not outline.rewards:
                troubles.append((rank, number))
        yield [number for _, number in sorted(troubles)]
        for rewarded in rewards.values():
            yield [number for _, number in sorted(rewarded)]
            yield [number for _, number in sorted(rewarded, key=lambda it: -it[0])]

    def _notice(self, rollouts: int, calls: int, detailed: int) -> str | None:
        def share(part: int, whole: int, noun: str) -> str:
            return f"{'all' if part == whole else f'{part:,} of'} {count(whole, noun)}"

        if detailed == self.calls and rollouts == len(self.outlines):
            return None
        return (
            f"This page lists {share(rollouts, len(self.outlines), 'rollout')} and "
            f"{share(calls, self.calls, 'call')}, and has the tokens of {detailed:,}: some with "
            "each kind of trouble, then each step's worst, best and most troubled episodes. "
            "Choose others with --step, --label, --rollout, --finding or another filter."
        )
