"""The choice among replies that the evidence does not tell apart.

Episodes of one task often begin with the very same reply. Giving each one's second turn to the
first of these twins would put one episode's tokens under another's reward. So a twin is chosen only
where the choice changes nothing that is trained on.
"""

from collections.abc import Hashable, Iterator, Sequence
from itertools import cycle

from .._calls.call import Call
from .._core.labels import is_aside
from .replies import GivenReply, Replies

# An engine gives equal choices of one request logprobs that differ by rounding in its batches.
_ROUNDING = 0.02


class Twins:
    def __init__(self, *, related: bool) -> None:
        self._related = related
        self._turns: dict[Hashable, Iterator[GivenReply | None]] = {}
        self._alive: list[Replies] = []  # as `_turns` knows them by their addresses

    def choose(self, twins: Replies, call: Call) -> GivenReply | None:
        """The parent of `call`, or `None` if it is ambiguous. Equal twins get a child each."""
        if len(twins) == 1:
            return next(iter(twins))
        aside = is_aside(call.record.labels)
        if (key := (id(twins), aside)) not in self._turns:
            alike = [r for r in twins if is_aside(r.call.record.labels) == aside] or list(twins)
            self._turns[key] = cycle(alike if self._are_interchangeable(alike) else [None])
            self._alive.append(twins)
        return next(self._turns[key])

    def _are_interchangeable(self, twins: Sequence[GivenReply]) -> bool:
        first, *others = twins
        # Calls with no `rollout` label may be of different episodes, however equal they are.
        if not self._related and any(twin.call is not first.call for twin in others):
            return False
        return all(twin.same_as(first) and _sampled_alike(twin, first) for twin in others)


def _sampled_alike(one: GivenReply, other: GivenReply) -> bool:
    a, b = one.sampled, other.sampled
    if a.model != b.model or a.choice.weight_versions != b.choice.weight_versions:
        return False
    if a.choice.aligned and b.choice.aligned:
        pairs = zip(a.choice.logprobs or (), b.choice.logprobs or (), strict=True)
        return all(abs(x - y) <= _ROUNDING for x, y in pairs)
    return a.choice.aligned == b.choice.aligned
