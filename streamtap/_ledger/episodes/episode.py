"""The `Episode`: opens, rewards and ends one rollout, from any process.

There is no lock and no clock that hosts share, so each step writes first and reads afterwards. Of
two steps that race, at least one then sees the other:

- An end writes a closing entry, reads which calls and rewards are stored, and lists them.
- A reward is written, and then looks for a closing entry. If there is none, every end will see the
  reward. If there is one, the end's list says whether it came in time.
"""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, Protocol, Self

import sniffio
from msgspec import Struct
from msgspec.structs import replace

from ..._core.episodes import MAIN_REWARD, EpisodeState
from ..._core.errors import Error, UsageError
from ..._core.labels import current_labels, only_labels
from ..._wire.sampling import checked_overrides
from ..errors import StorageError, log
from ..format.episode_entries import EpisodeEntry
from ..reader import Reader
from ..writer.commit import Commit
from ..writer.thread import Writer
from .checks import (
    check_ending,
    check_name,
    check_reward,
    check_reward_name,
    check_switch,
    own_labels,
)
from .state import (
    ClosingEntry,
    EndEntry,
    RewardEntry,
    StartEntry,
    Tombstone,
    bodies,
    episode_from,
    is_a,
    latest,
    merged_start,
    start_of,
    tagged,
)
from .strays import Strays, Watch

_CLOSING_SECONDS = 2.0
"""How long an end may take to follow its closing entry, before its writer is taken for killed."""


class EpisodeConflict(UsageError):
    """What was asked contradicts what the ledger already holds of the episode."""


class Host(Protocol):
    """What an episode needs of its `Ledger`."""

    _strays: Strays
    _queued_start: Commit | None

    def _check_holds_episodes(self) -> None: ...
    def _write_entry(self, rollout: str | None, body: Any, *, numbered: bool = True) -> Commit: ...
    def _flush(self) -> Commit: ...
    def _reader(self) -> Reader: ...
    def _writer(self) -> Writer: ...


class Episode:
    """One attempt at a task: its calls, its rewards and its end. `Ledger.episode` makes these.

    As a `with` or `async with` block, it labels the calls made inside, and ends the episode on the
    way out: as `finished`, or as `failed` on an exception. An id is one attempt, so entering the
    block raises if the id already has calls or an end.

    Attributes:
        id: The `rollout` label of its calls.
    """

    def __init__(
        self,
        ledger: Host,
        *,
        group: str | None = None,
        rollout: str | None = None,
        labels: Mapping[str, str] | None = None,
        sampling: Mapping[str, Any] | None = None,
        train: bool = True,
    ) -> None:
        check_switch("train", train)
        check_name("group", group)
        check_name("rollout", rollout)
        ledger._check_holds_episodes()
        self.id: str = rollout or os.urandom(12).hex()
        self._ledger = ledger
        self._start = StartEntry(
            group=group,
            labels=own_labels(self.id, group, labels),
            sampling=checked_overrides(sampling),
            train=train,
            at=time.time(),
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
        self._watch: Watch | None = None
        self._saw_stray = False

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
        key = MAIN_REWARD if name is None else check_reward_name(name)
        check_name("call", call)
        if self._block_is_async and call is None and _on_event_loop():
            reward = self._new_reward(key, number)
            self._queued_rewards.append((reward, self._write(reward)))
            return
        with self._lock:
            self._open()
            self._store_reward(key if call is None else f"{key}@{self._record_id(call)}", number)

    def finish(self, *, failed: bool = False, retry: bool = False) -> None:
        """End the episode with the calls and rewards that are stored, and wait until that is too.

        Ending it again the same way changes nothing. Two ends that disagree make it `failed`.

        Args:
            failed: It is not to be trained on.
            retry: With `failed`, give up its place in its group, for another attempt to take.

        Raises:
            Error: The end cannot be stored, so the episode is still open.
        """
        check_ending(failed, retry)
        with self._lock:
            self._open()
            for reward, commit in self._queued_rewards:
                try:
                    commit.wait_stored()
                except StorageError:
                    self._write(reward).wait_stored()
            queued = latest(reward for reward, _ in self._queued_rewards)
            is_first = self._end(failed=failed, retry=retry)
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

    async def afinish(self, *, failed: bool = False, retry: bool = False) -> None:
        """`finish`, without blocking the event loop. Cancelling it does not stop the end."""
        await _in_thread_to_the_end(partial(self.finish, failed=failed, retry=retry))

    def __enter__(self) -> Self:
        self._begin_attempt()
        self._enter_block(is_async=False)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._leave_block():
            self._finish_after(error)

    async def __aenter__(self) -> Self:
        import anyio.to_thread

        try:
            await anyio.to_thread.run_sync(self._begin_attempt)
        except anyio.get_cancelled_exc_class() as cancelled:
            # The start is on its way, and an episode that never ends would hold up its group.
            await _in_thread_to_the_end(partial(self._give_up_attempt, cancelled))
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

    def _announce(self) -> Self:
        """Store the start. On an event loop it is only queued, ahead of the episode's calls."""
        if _on_event_loop():
            start = replace(self._start, unchecked=self._may_exist)
            self._queued_start = self._ledger._queued_start = self._write(start)
        else:
            self._open()
        return self

    # The block

    def _enter_block(self, *, is_async: bool) -> None:
        self._check_no_block()
        self._watch = self._ledger._strays.watch()
        self._block = only_labels(current_labels(self._start.labels))
        self._block.__enter__()
        self._block_pid, self._block_is_async = os.getpid(), is_async

    def _check_no_block(self) -> None:
        if self._block is not None:
            raise UsageError(
                "this episode's block is already open; for another thread, use streamtap.bind"
            )

    def _leave_block(self) -> bool:
        """False in a child that was forked inside the block: the episode is its parent's to end."""
        block, self._block, self._block_is_async = self._block, None, False
        if block is not None:
            with suppress(ValueError):  # a dropped generator is closed in another context
                block.__exit__(None, None, None)
        if self._block_pid != os.getpid():
            return False
        if self._watch is not None:
            self._saw_stray, self._watch = self._has_seen_stray(), None
            self._ledger._strays.unwatch()
        return True

    def _has_seen_stray(self) -> bool:
        watch = self._watch
        return self._saw_stray if watch is None else self._ledger._strays.any_since(watch)

    def _give_up_attempt(self, error: BaseException) -> None:
        with suppress(Error):  # if the id is another attempt's, it is not ours to end
            self._begin_attempt()
            self._finish_after(error)

    def _finish_after(self, error: BaseException | None) -> None:
        try:
            self.finish(failed=error is not None)
        except Error as failure:
            if error is None:
                raise
            log.error("On ending episode %r: %s", self.id, failure)  # the caller's comes first

    # The steps. Each blocks.

    def _begin_attempt(self) -> None:
        """Open the episode, unless an earlier attempt has used its id.

        That attempt's calls would otherwise be trained on with this one's reward.
        """
        self._check_no_block()
        if self._may_exist or self._ended is not None:
            self._ledger._flush().wait_stored()
            with self._ledger._reader() as reader:
                state = episode_from(reader.episode_entries(self.id), ())
                has_calls = bool(reader.calls(self.id))
            if state is not None and state.status != "open":
                raise self._id_is_used("has already ended")
            if has_calls:
                raise self._id_is_used("already has calls")
        self._open()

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
        state = self._remember_state(entries)
        if state is None or state.pruned:
            return state is not None
        known, own, has_ended = start_of(entries), self._start, state.status != "open"
        if own.group not in (None, known.group) and (known.group is not None or has_ended):
            where = "no group" if known.group is None else f"the group {known.group!r}"
            raise self._id_is_used(f"is in {where}, not in {own.group!r}")
        if own.sampling and known.sampling and own.sampling != known.sampling:
            raise self._id_is_used(f"was opened with the sampling {known.sampling}")
        if has_ended:
            self._start = known
            return True
        self._start = StartEntry(
            group=own.group or known.group,
            labels=known.labels | own.labels,
            sampling=own.sampling or known.sampling,
            train=own.train and known.train,
            at=own.at,
        )
        return replace(self._start, at=known.at) == known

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

    def _end_with(self, rewards: Mapping[str, float], *, failed: bool, retry: bool) -> bool:
        """Reward and end in one entry. If it has ended in another way, raise and change nothing."""
        with self._lock:
            self._open()
            if self._seal_if_open(rewards, failed=failed, retry=retry):
                return True
            assert self._ended is not None
            if self._ended.status == "failed" and not failed:
                raise EpisodeConflict(f"episode {self.id!r} has ended as failed, and stays so")
            if self._ended.pruned and failed and self._ended.status != "failed":
                raise EpisodeConflict(f"episode {self.id!r} has ended, was yielded, and is pruned")
            if not rewards.items() <= self._ended.rewards.items() and not self._forgot_rewards():
                raise self._too_late()
            return self._end(failed=failed, retry=retry)

    def _forgot_rewards(self) -> bool:
        return any(it.rewards is None for it in bodies(Tombstone, self._entries()))

    def _end(self, *, failed: bool, retry: bool) -> bool:
        """True if this end is the one that fixes the calls and rewards."""
        if self._seal_if_open({}, failed=failed, retry=retry):
            return True
        ended = self._ended
        assert ended is not None
        turns_failed = failed and ended.status == "finished"
        gives_up_place = retry and not ended.retry
        tells_of_stray = self._has_seen_stray() and not ended.unlabelled_call
        if turns_failed or ((gives_up_place or tells_of_stray) and not ended.pruned):
            # It lists no calls, so those of the first end stand.
            end = EndEntry(
                failed=failed,
                retry=retry,
                unlabelled_call=tells_of_stray,
                start=self._start,
                at=time.time(),
            )
            self._write(end).wait_stored()
            self._remember_state(self._entries())
        return False

    def _seal_if_open(self, rewards: Mapping[str, float], *, failed: bool, retry: bool) -> bool:
        """Write the end that lists the calls and rewards. False if there is one already."""
        if self._ended is not None:
            return False
        # The queue is written in order, so this also waits for the calls that have just ended.
        self._write(ClosingEntry()).wait_stored()
        with self._ledger._reader() as reader:
            entries, calls = reader.episode_entries(self.id), reader.calls(self.id)
        state = self._remember_state(entries)
        if state is not None and state.status != "open":
            return False
        given = [self._new_reward(key, value) for key, value in rewards.items()]
        running = sorted(call for call in calls if not calls[call].finished)
        lost = self._ledger._writer().lost_ids.copy()
        end = EndEntry(
            failed=failed,
            start=merged_start([self._start, *bodies(StartEntry, entries)]),
            calls=tuple(sorted(call for call in calls if calls[call].finished)),
            running=tuple(running),
            lost=tuple(call for call in running if call in lost),
            rewards=latest([*bodies(RewardEntry, entries), *given]),
            retry=retry,
            unlabelled_call=self._has_seen_stray(),
            at=time.time(),
        )
        self._write(end).wait_stored()
        self._ended = EpisodeState(
            id=self.id,
            status="failed" if failed else "finished",
            rewards={reward.key: reward.value for reward in end.rewards},
            retry=retry,
            unlabelled_call=end.unlabelled_call,
        )
        return True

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

    def _id_is_used(self, fact: str) -> EpisodeConflict:
        return EpisodeConflict(
            f"episode {self.id!r} {fact}. Give each attempt a rollout id of its own; one that was "
            "killed gives up its place with finish(failed=True, retry=True)."
        )

    def _too_late(self) -> EpisodeConflict:
        return EpisodeConflict(
            f"episode {self.id!r} has ended, which fixed its rewards. Reward it before its end."
        )


def _on_event_loop() -> bool:
    try:
        return bool(sniffio.current_async_library())
    except sniffio.AsyncLibraryNotFoundError:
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
