"""The `Episode`: opens, rewards and ends one rollout, from any process.

There is no lock and no clock that hosts share, so each step writes first and reads afterwards. Of
two steps that race, at least one then sees the other:

- An end writes a closing entry, reads which calls and rewards are stored, and lists them.
- A reward is written, and then looks for a closing entry. If there is none, every end will see the
  reward. If there is one, the end's list says whether it came in time.
"""

import asyncio
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from msgspec import Struct
from msgspec.structs import replace

from ..._core.episodes import MAIN_REWARD, EpisodeState
from ..._core.errors import Error, UsageError
from ..._core.labels import current_labels, only_labels
from ..errors import StorageError, log
from ..format.episode_entries import EpisodeEntry
from ..reader import Filed
from ..writer.commit import Commit
from .state import (
    ClosingEntry,
    EndEntry,
    RewardEntry,
    StartEntry,
    bodies,
    episode_from,
    is_a,
    latest,
    merged_start,
    tagged,
)

if TYPE_CHECKING:
    from ..ledger import Ledger

_CLOSING_SECONDS = 2.0
"""How long an end may take to follow its closing entry, before its writer is taken for killed."""


class EpisodeConflict(UsageError):
    """What was asked contradicts what the ledger already holds of the episode."""


class Episode:
    """One attempt at a task: its calls, its rewards and its end. `Ledger.episode` makes these.

    As a `with` or `async with` block, it labels the calls made inside, and ends the episode on the
    way out: as `finished`, or as `failed` on an exception.

    Attributes:
        id: The `rollout` label of its calls.
    """

    def __init__(
        self,
        ledger: "Ledger",
        *,
        group: str | None = None,
        rollout: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        _check_name("group", group)
        _check_name("rollout", rollout)
        ledger._check_holds_episodes()
        self.id: str = rollout or os.urandom(12).hex()
        self._ledger = ledger
        self._start = StartEntry(
            group=group, labels=_own_labels(self.id, group, labels), at=time.time()
        )
        self._may_exist = rollout is not None
        self._opened = False
        self._ended: EpisodeState | None = None
        self._versions: dict[str, int] = {}
        self._queued_start: Commit | None = None
        self._queued_rewards: list[tuple[RewardEntry, Commit]] = []
        self._lock = threading.RLock()
        self._block: AbstractContextManager[None] | None = None
        self._block_pid = 0
        self._block_is_async = False
        if _on_event_loop():
            # It is queued ahead of the episode's calls, and `async with` waits for it.
            self._queued_start = self._write(self._start)
        else:
            self._open()

    def reward(self, value: float, *, name: str | None = None, call: str | None = None) -> None:
        """Give the episode a reward. A second one with the same `name` and `call` replaces it.

        It waits for the ledger, except inside `async with`, where the end of the block does.

        Args:
            value: A finite number.
            name: For one of several rewards. The one without a name is `Rollout.reward`.
            call: The id of a record or a response, for a reward that is for that call alone.

        Raises:
            Error: The episode has ended, it has no such call, or the reward cannot be stored.
        """
        number = check_reward(value)
        _check_name("name", name)
        _check_name("call", call)
        if name is not None and "@" in name:
            raise UsageError(f"a reward's name cannot have an @ in it, as {name!r} does")
        key = name or MAIN_REWARD
        if self._block_is_async and call is None and _on_event_loop():
            reward = self._new_reward(key, number)
            self._queued_rewards.append((reward, self._write(reward)))
            return
        with self._lock:
            self._open()
            self._store_reward(key if call is None else f"{key}@{self._record_id(call)}", number)

    def finish(self, *, failed: bool = False) -> None:
        """End the episode with the calls and rewards that are stored, and wait until that is too.

        Ending it again the same way changes nothing. Two ends that disagree make it `failed`.

        Raises:
            Error: The end cannot be stored, so the episode is still open.
        """
        if not isinstance(failed, bool):
            raise UsageError(f"failed must be True or False, not {failed!r}")
        with self._lock:
            self._open()
            for reward, commit in self._queued_rewards:
                try:
                    commit.wait_stored()
                except StorageError:
                    self._write(reward).wait_stored()
            queued = latest(reward for reward, _ in self._queued_rewards)
            is_first = self._end(failed)
            self._queued_rewards = []
            if self._ended is not None and not is_first:
                for reward in queued:
                    is_current = reward.version == self._versions[reward.key]
                    if is_current and self._ended.rewards.get(reward.key) != reward.value:
                        raise self._too_late()

    async def areward(
        self, value: float, *, name: str | None = None, call: str | None = None
    ) -> None:
        """`reward`, without blocking the event loop."""
        import anyio.to_thread

        await anyio.to_thread.run_sync(partial(self.reward, value, name=name, call=call))

    async def afinish(self, *, failed: bool = False) -> None:
        """`finish`, without blocking the event loop. Cancelling it does not stop the end."""
        await _in_thread_to_the_end(partial(self.finish, failed=failed))

    def __enter__(self) -> Self:
        self._open()
        self._enter_block(is_async=False)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._leave_block():
            self._finish_after(error)

    async def __aenter__(self) -> Self:
        import anyio.to_thread

        try:
            await anyio.to_thread.run_sync(self._open)
        except anyio.get_cancelled_exc_class() as cancelled:
            # The start is on its way, and an episode that never ends would hold up its group.
            await _in_thread_to_the_end(partial(self._finish_after, cancelled))
            raise
        self._enter_block(is_async=True)
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._leave_block():
            await _in_thread_to_the_end(partial(self._finish_after, error))

    def __repr__(self) -> str:
        return f"Episode(id={self.id!r}, group={self._start.group!r})"

    def __reduce__(self) -> Any:
        raise UsageError(
            "an Episode cannot be pickled; pass its id, and call ledger.episode(rollout=id) there"
        )

    def _finish(self, *, failed: bool, reward: float | None) -> None:
        """Reward and end in one step that is safe to repeat, as an HTTP client's retry does."""
        try:
            if reward is not None:
                self.reward(reward)
        except EpisodeConflict:
            if self._ended is None:
                raise
            self.finish(failed=failed)
            if self._ended.reward != reward:
                raise
        else:
            self.finish(failed=failed)

    # The block

    def _enter_block(self, *, is_async: bool) -> None:
        if self._block is not None:
            raise UsageError(
                "this episode's block is already open; for another thread, use streamtap.bind"
            )
        self._block = only_labels(current_labels(self._start.labels))
        self._block.__enter__()
        self._block_pid, self._block_is_async = os.getpid(), is_async

    def _leave_block(self) -> bool:
        """False in a child that was forked inside the block: the episode is its parent's to end."""
        block, self._block, self._block_is_async = self._block, None, False
        if block is not None:
            with suppress(ValueError):  # a dropped generator is closed in another context
                block.__exit__(None, None, None)
        return self._block_pid == os.getpid()

    def _finish_after(self, error: BaseException | None) -> None:
        try:
            self.finish(failed=error is not None)
        except Error as failure:
            if error is None:
                raise
            log.error("On ending episode %r: %s", self.id, failure)  # the caller's comes first

    # The steps. Each blocks.

    def _open(self) -> None:
        with self._lock:
            if self._opened:
                return
            queued, self._queued_start = self._queued_start, None
            if queued is not None:
                queued.wait_stored()
            is_stored = self._join(self._entries()) if self._may_exist else queued is not None
            if not is_stored:
                self._write(self._start).wait_stored()
            self._opened = True

    def _join(self, entries: Sequence[EpisodeEntry]) -> bool:
        """Take on what others have stored of this episode. True if we have nothing to add."""
        known, own = self._remember_state(entries), self._start
        if known is None or known.pruned:
            return known is not None
        is_fixed = known.group is not None or known.status != "open"
        if own.group not in (None, known.group) and is_fixed:
            where = "no group" if known.group is None else f"the group {known.group!r}"
            raise EpisodeConflict(
                f"episode {self.id!r} is in {where}, not in {own.group!r}. "
                "Give each attempt a rollout id of its own."
            )
        labels = known.labels | own.labels
        self._start = StartEntry(group=own.group or known.group, labels=labels, at=own.at)
        is_known = (self._start.group, labels) == (known.group, known.labels)
        return is_known or known.status != "open"

    def _store_reward(self, key: str, value: float) -> None:
        while True:
            reward = self._new_reward(key, value)
            self._write(reward).wait_stored()
            entries = self._entries_once_settled()
            self._remember_state(entries)
            if self._ended is not None:
                if any(reward in end.rewards for end in bodies(EndEntry, entries)):
                    return
                raise self._too_late()
            if reward in latest([reward, *bodies(RewardEntry, entries)]):
                return
            # Another process had given this reward before, and ours has to replace it.

    def _end(self, failed: bool) -> bool:
        """True if this end is the one that fixes the calls and rewards."""
        if self._ended is None:
            # The queue is written in order, so this also waits for the calls that have just ended.
            self._write(ClosingEntry()).wait_stored()
            with self._ledger._reader() as reader:
                entries, calls = reader.episode_entries(self.id), reader.calls(self.id)
            self._remember_state(entries)
            if self._ended is None:
                self._seal(failed, entries, calls)
                return True
        if failed and self._ended.status == "finished":
            # It lists no calls, so those of the first end stand.
            self._write(EndEntry(failed=True, start=self._start, at=time.time())).wait_stored()
            self._ended = replace(self._ended, status="failed")
        return False

    def _seal(
        self, failed: bool, entries: Sequence[EpisodeEntry], calls: Mapping[str, Filed]
    ) -> None:
        end = EndEntry(
            failed=failed,
            start=merged_start([self._start, *bodies(StartEntry, entries)]),
            calls=tuple(sorted(call for call in calls if calls[call].finished)),
            running=tuple(sorted(call for call in calls if not calls[call].finished)),
            rewards=latest(bodies(RewardEntry, entries)),
            at=time.time(),
        )
        self._write(end).wait_stored()
        self._ended = EpisodeState(
            id=self.id,
            status="failed" if failed else "finished",
            rewards={reward.key: reward.value for reward in end.rewards},
        )

    def _new_reward(self, key: str, value: float) -> RewardEntry:
        if self._ended is not None:
            raise self._too_late()
        version = self._versions[key] = self._versions.get(key, 0) + 1
        return RewardEntry(key=key, value=value, version=version, at=time.time())

    def _record_id(self, call: str) -> str:
        """The id of the record that `call` names. A response's id stays, if several have it."""
        self._ledger._flush().wait_stored()
        with self._ledger._reader() as reader:
            if call in reader.calls(self.id):
                return call
            found = [record for record in reader.records(self.id) if record.response_id == call]
        if not found:
            raise UsageError(f"episode {self.id!r} has no record or response with the id {call!r}")
        found = [record for record in found if record.labels.get("side") == "served"] or found
        return found[0].id if len(found) == 1 else call

    def _entries(self) -> list[EpisodeEntry]:
        with self._ledger._reader() as reader:
            return reader.episode_entries(self.id)

    def _entries_once_settled(self) -> list[EpisodeEntry]:
        """The entries, after any end that is being written has landed."""
        deadline = time.monotonic() + _CLOSING_SECONDS
        while True:
            entries = self._entries()
            is_closing = any(is_a(ClosingEntry, entry) for entry in entries)
            if not is_closing or bodies(EndEntry, entries) or time.monotonic() > deadline:
                return entries
            time.sleep(0.01)

    def _remember_state(self, entries: Sequence[EpisodeEntry]) -> EpisodeState | None:
        """Remember whether the episode has ended, and the versions of its rewards."""
        state = episode_from(entries, ())
        if state is not None and state.status != "open":
            self._ended = state
        else:
            for reward in bodies(RewardEntry, entries):
                self._versions[reward.key] = max(reward.version, self._versions.get(reward.key, 0))
        return state

    def _write(self, entry: Struct) -> Commit:
        """Only starts and ends are numbered, as only those move a follower on."""
        return self._ledger._write_entry(
            self.id, tagged(entry), numbered=isinstance(entry, StartEntry | EndEntry)
        )

    def _too_late(self) -> EpisodeConflict:
        return EpisodeConflict(
            f"episode {self.id!r} has ended, which fixed its rewards. Reward it before its end."
        )


def check_reward(value: object) -> float:
    """Takes numpy's and torch's scalars too."""
    number = math.nan
    if not isinstance(value, bool) and hasattr(value, "__float__"):
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            number = float(value)
    if not math.isfinite(number):
        shown = "an integer that is too large" if type(value) is int else f"{value!r:.80}"
        raise UsageError(f"a reward must be a finite number, not {shown}")
    return number


def _check_name(what: str, value: object) -> None:
    if value is not None and not (isinstance(value, str) and value):
        raise UsageError(f"{what} must be a string that is not empty, but got {value!r}")


def _own_labels(id: str, group: str | None, labels: Mapping[str, str] | None) -> dict[str, str]:
    current_labels(labels)  # raises unless they are strings
    fixed = {"rollout": id} if group is None else {"rollout": id, "group": group}
    for name, value in fixed.items():
        if labels and labels.get(name, value) != value:
            raise UsageError(f"an episode sets the label {name!r} itself: pass {name}= alone")
    return {**(labels or {}), **fixed}


def _on_event_loop() -> bool:
    with suppress(RuntimeError):
        return asyncio.get_running_loop() is not None
    with suppress(RuntimeError):
        return "trio" in sys.modules and sys.modules["trio"].lowlevel.current_task() is not None
    return False


async def _in_thread_to_the_end(step: Callable[[], None]) -> None:
    """Run a step that is safe to repeat, and let a cancellation through only after it."""
    import anyio.to_thread

    with anyio.CancelScope(shield=True):
        try:
            await anyio.to_thread.run_sync(step)
        except asyncio.CancelledError:
            # No shield stops asyncio's own `cancel`, and the step may not have had a thread yet.
            await anyio.to_thread.run_sync(step)
            raise
