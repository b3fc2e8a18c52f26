"""`follow`: waits for groups of episodes, on a thread or an event loop."""

import math
import threading
import time
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Self

from .._core.errors import UsageError
from .._ledger import Sink
from .._ledger.reading import StrPath, as_path
from .._ledger.sink import EpisodeSink
from .._ledger.store import Store
from .._rollouts import Rollout
from .drops import reasons_to_drop
from .follower import ABANDON_SECONDS, Delivery, Follower
from .notices import Notices

_POLL_SECONDS = 0.05
_SLOWEST_POLL_SECONDS = 0.5


class Group:
    """Episodes that are trained on together. `streamtap.follow` makes these.

    Attributes:
        id: The `group` that its episodes were opened with; for an episode with none, its own id.
        rollouts: Those that are whole and have their own reward, in the order of their ends.
        dropped: The ids of the others, each with the reason: `episode_failed`,
            `episode_abandoned`, `incomplete_rollout`, `unlabelled_call`, `interrupted`,
            `no_tokens` or `no_reward`.
        cursor: Stands just after this group. Keep it in the checkpoint that has trained on it.
    """

    def __init__(self, id: str, members: Sequence[Rollout], cursor: str) -> None:
        self.id: str = id
        self.dropped: dict[str, str] = reasons_to_drop(members)
        self.rollouts: list[Rollout] = [one for one in members if one.id not in self.dropped]
        self.cursor: str = cursor
        self._all = list(members)

    def __repr__(self) -> str:
        return f"Group(id={self.id!r}, rollouts={len(self.rollouts)}, dropped={self.dropped})"


class Following:
    """The iterator that `follow` returns, for `for` and `async for`. It holds no file open."""

    def __init__(self, follower: Follower, timeout: float, notices: Notices | None) -> None:
        self._notices = notices
        self._models: frozenset[str | None] = frozenset()
        self._follower = follower
        self._timeout = timeout
        self._lock = threading.Lock()
        self._found: Group | None = None
        """It waits here until the caller has it, so a wait that is cancelled loses no group."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Group:
        deadline = time.monotonic() + self._timeout
        while (pause := self._poll(deadline)) is not None:
            time.sleep(pause)
        return self._hand_over(StopIteration)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Group:
        import anyio.to_thread

        deadline = time.monotonic() + self._timeout
        while (pause := await anyio.to_thread.run_sync(self._poll, deadline)) is not None:
            await anyio.sleep(pause)
        return self._hand_over(StopAsyncIteration)

    def close(self) -> None:
        """There is nothing to release. It is here for `contextlib.closing`."""

    async def aclose(self) -> None:
        """There is nothing to release. It is here for `contextlib.aclosing`."""

    def _poll(self, deadline: float) -> float | None:
        """Look for a group. Returns how long to pause before the next look, if one is needed."""
        started = time.monotonic()
        with self._lock:
            if self._found is None and (step := self._follower.step()) is not None:
                self._found = self._group_of(step)
            if self._notices is not None:
                self._notices.looked(self._follower.position)
        now = time.monotonic()
        if self._found is not None or started >= deadline:
            return None
        # A look at a folder of thousands of files is slow, and must not take a whole core.
        pause = min(max(_POLL_SECONDS, 4 * (now - started)), _SLOWEST_POLL_SECONDS)
        return max(min(pause, deadline - now), 0.0)

    def _group_of(self, step: Delivery) -> Group:
        """`rows` sees one group at a time, so it is told which models the earlier ones had.

        A group in which only a judge spoke would otherwise look like one of the policy's.
        """
        group = Group(*step)
        for member in group._all:
            member._models_before = self._models
        self._models = self._models.union(*(rollout._models for rollout in group.rollouts))
        return group

    def _hand_over(self, stop: type[Exception]) -> Group:
        group, self._found = self._found, None
        if group is None:
            if self._notices is not None:
                self._notices.stopped(self._follower.position)
            raise stop
        if self._notices is not None:
            self._notices.yielded(group.dropped)
        return group


def follow(
    path: StrPath | Sink,
    *,
    group_size: int | None = None,
    after: str | None = None,
    timeout: float | None = None,
    abandon_after: float | None = ABANDON_SECONDS,
) -> Following:
    """Yield each `Group` of episodes once, as it fills. Works with `for` and `async for`.

    From a cursor, every group that had not been yielded comes exactly once: whatever was half
    filled, in any process, after any kill, and after a `prune` up to that cursor. It logs each
    reason for dropping an episode once, with its remedy, and so too a group that waits for long.

    Args:
        path: A ledger, which writers may be at work on.
        group_size: How many ended episodes fill a group, failed and abandoned ones included.
            Further ones fill another `Group` with the same id. An episode with no group needs
            none, and is a group by itself. Evaluations and retried attempts are in no group.
        after: A `Group.cursor`. With none, or an empty one, it begins with the first group that
            is not pruned.
        timeout: The longest wait for the next group, in seconds, after which iteration ends.
            0 takes what is there. The default waits for ever.
        abandon_after: Give up on an open episode that has stored nothing for so many seconds, as
            after a kill. Make it longer than the slowest call or tool. `None` never gives up.

    Raises:
        Error: There is no ledger at `path`; the cursor is damaged, from another ledger or older
            than a prune; or an episode has a group and there is no `group_size`.
    """
    _check_seconds("timeout", timeout)
    follower = new_follower(path, group_size, after, abandon_after)
    return Following(follower, math.inf if timeout is None else timeout, Notices(group_size))


def new_follower(
    path: StrPath | Sink, group_size: int | None, after: str | None, abandon_after: float | None
) -> Follower:
    """From the arguments that a user gave."""
    if group_size is not None and (type(group_size) is bool or not _is_positive(group_size)):
        raise UsageError(f"group_size must be a whole number, 1 or more, not {group_size!r}")
    _check_seconds("abandon_after", abandon_after)
    return Follower(
        _with_episodes(path) if isinstance(path, Sink) else as_path(path),
        after=None if after == "" else after,  # a script's first run has no cursor yet
        group_size=group_size,
        abandon_after=abandon_after,
    )


def _with_episodes(sink: Sink) -> Sink:
    if not isinstance(sink, EpisodeSink | Store):
        raise UsageError(
            f"{type(sink).__name__} cannot hold episodes, so there is nothing to follow: "
            "it needs the methods write_episodes and read_episodes"
        )
    return sink


def _is_positive(number: object) -> bool:
    return isinstance(number, Integral) and int(number) > 0


def _check_seconds(name: str, value: object) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if value is not None and not (is_number and value >= 0):  # type: ignore[operator]
        raise UsageError(f"{name} must be 0 or more seconds, not {value!r}")


def _reason_to_drop(rollout: Rollout) -> str | None:
    if rollout.status == "finished":
        return None if rollout.complete else "incomplete_rollout"
    return "episode_failed" if rollout.status == "failed" else "episode_abandoned"
