"""The entries that an episode leaves in a ledger, and the state that they add up to.

Several processes may write entries for one episode, and a reader may meet them in any order. So the
state depends on which entries there are, and never on their order. Clocks only break ties that no
writer could have seen.
"""

from collections.abc import Container, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import asdict

from ..._core.episodes import EpisodeState
from ..._core.values import MALFORMED, from_json
from ..errors import warn

T = TypeVar("T", bound=Struct)


class StartEntry(Struct, frozen=True, kw_only=True, tag="start"):
    """The episode is open. Each process that opens it may write one."""

    group: str | None = None
    labels: dict[str, str] = {}
    sampling: dict[str, Any] = {}
    train: bool = True
    unchecked: bool = False
    """Its writer could not wait to see whether the episode had ended, as it was on an event loop.
    So once there is an end, it counts only as far as the end repeats it."""
    at: float


class RewardEntry(Struct, frozen=True, kw_only=True, tag="reward"):
    key: str
    value: float
    version: int
    """Higher than that of each reward with this key that its writer saw. The highest counts."""
    at: float


class ClosingEntry(Struct, frozen=True, kw_only=True, tag="closing"):
    """Someone is about to end the episode, and may not see what is written from here on."""


class ServingEntry(Struct, frozen=True, kw_only=True, tag="serving"):
    """A server is about to store this call's record, and only then to serve the end of its reply.

    A kill can come between the two, and the record would look like that of any turn:

        serving  ->  record stored  ->  reply served  ->  served
                                    ^ killed here, or the agent has left

    So from this entry until its `ServedEntry`, the call is missing from its episode.
    """

    call: str


class ServedEntry(Struct, frozen=True, kw_only=True, tag="served"):
    """The records of this call now say all that its server knows of it."""

    call: str
    taken_back_by: str | None = None
    """If the reply was not served after all: the id of the second recording, which says so."""


class EndEntry(Struct, frozen=True, kw_only=True, tag="end"):
    """All that the episode consists of. It repeats the start, whose file may arrive later."""

    failed: bool
    start: StartEntry
    calls: tuple[str, ...] = ()
    running: tuple[str, ...] = ()
    lost: tuple[str, ...] = ()
    """Those of `running` whose records its own writer has lost, so that nobody waits for them."""
    rewards: tuple[RewardEntry, ...] = ()
    retry: bool = False
    unlabelled_call: bool = False
    at: float


class Tombstone(Struct, frozen=True, kw_only=True, tag="pruned"):
    """What `prune` leaves. Without it, a repeated end or a late call would start a new episode."""

    failed: bool
    rewards: dict[str, float] | None = None
    """By these a repeated `finish` is known. A tombstone without them can tell only the status."""


def tombstone_of(state: EpisodeState) -> Tombstone:
    whole = {key: value for key, value in state.rewards.items() if "@" not in key}
    return Tombstone(failed=state.status == "failed", rewards=whole)


class _Stored(Protocol):
    @property
    def rollout(self) -> str | None: ...

    @property
    def body(self) -> Any: ...


def tagged(entry: Struct) -> dict[str, Any]:
    """What to store for an entry: its fields, after the tag that names its shape."""
    fields = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(entry).items()}
    return {"type": entry.__struct_config__.tag, **fields}


def is_a(shape: type[Struct], entry: _Stored) -> bool:
    return isinstance(entry.body, dict) and entry.body.get("type") == shape.__struct_config__.tag


def bodies(shape: type[T], entries: Iterable[_Stored]) -> list[T]:
    """The entries of one shape. Those of shapes that a later release adds are passed over."""
    found = []
    for entry in entries:
        if is_a(shape, entry):
            try:
                found.append(from_json(entry.body, shape))
            except MALFORMED as error:
                warn(f"skipped a damaged entry of episode {entry.rollout!r}: {error!s:.200}")
    return found


def episode_from(entries: Sequence[_Stored], finished: Container[str]) -> EpisodeState | None:
    """The state of one rollout, given its entries and the ids of its stored records."""
    if not entries or (rollout := entries[0].rollout) is None:
        return None
    if all(is_a(ServingEntry, entry) or is_a(ServedEntry, entry) for entry in entries):
        return None  # its calls are only labelled
    ends, tombstones = bodies(EndEntry, entries), bodies(Tombstone, entries)
    if tombstones:
        failed = any(tombstone.failed for tombstone in tombstones) or any(e.failed for e in ends)
        return EpisodeState(
            id=rollout,
            status="failed" if failed else "finished",
            rewards=tombstones[0].rewards or {},
            pruned=True,
        )
    start = start_of(entries)
    calls, running, rewards, agreed = _sealed_by(ends)
    unrecorded = {call for call in calls | running if call not in finished}
    in_doubt = _in_doubt(entries, finished) if ends else set()
    failed = not agreed or any(end.failed for end in ends)
    return EpisodeState(
        id=rollout,
        status="open" if not ends else "failed" if failed else "finished",
        group=start.group if start.train else None,
        sampling=start.sampling,
        train=start.train,
        retry=any(end.retry for end in ends),
        unlabelled_call=any(end.unlabelled_call for end in ends),
        ended_at=min((end.at for end in ends), default=None),
        labels={**start.labels, "rollout": rollout},
        rewards=rewards if ends else {r.key: r.value for r in latest(bodies(RewardEntry, entries))},
        calls=calls,
        running=running,
        missing=frozenset(unrecorded | in_doubt),
        started_at=start.at,
    )


def _in_doubt(entries: Sequence[_Stored], finished: Container[str]) -> set[str]:
    """The calls with a whole record, of which nothing shows yet whether the agent got the reply."""
    settled = {
        served.call
        for served in bodies(ServedEntry, entries)
        if served.taken_back_by is None or served.taken_back_by in finished
    }
    serving = {entry.call for entry in bodies(ServingEntry, entries)}
    return {call for call in serving - settled if call in finished}


def start_of(entries: Sequence[_Stored]) -> StartEntry:
    """All that an episode was opened with."""
    starts, ends = bodies(StartEntry, entries), bodies(EndEntry, entries)
    if ends:
        starts = [end.start for end in ends] + [start for start in starts if not start.unchecked]
    return merged_start(starts)


def merged_start(starts: Sequence[StartEntry]) -> StartEntry:
    """The one that names the group has the last word: a process that only ends it names none."""
    labels: dict[str, str] = {}
    sampling: dict[str, Any] = {}
    group = None
    for start in sorted(starts, key=lambda s: (s.group is not None, -s.at, s.group or "")):
        labels |= start.labels
        sampling = start.sampling or sampling
        group = start.group
    return StartEntry(
        group=group,
        labels=labels,
        sampling=sampling,
        train=all(start.train for start in starts),
        at=min((start.at for start in starts), default=0.0),
    )


def latest(rewards: Iterable[RewardEntry]) -> tuple[RewardEntry, ...]:
    """The reward that counts for each key."""
    ordered = sorted(rewards, key=lambda r: (r.key, r.version, r.at, r.value))
    return tuple({reward.key: reward for reward in ordered}.values())


def _sealed_by(
    ends: list[EndEntry],
) -> tuple[frozenset[str], frozenset[str], dict[str, float], bool]:
    """The calls, running calls and rewards that the ends fix, and whether they agree on them.

    There are several ends only if they disagree, or if none could see the others. Calls are only
    ever added, so the end with the fewest came first, and the others must hold all of its calls.
    An end with none at all shows nothing: its host may not have had the files with the calls.
    """
    informed = [end for end in ends if end.calls or end.running]
    first = min(informed, key=lambda e: (len(e.calls), len(e.running), e.running), default=None)
    calls, running = (first.calls, first.running) if first else ((), ())
    given = {(reward.key, reward.value) for end in ends for reward in end.rewards}
    rewards = dict(sorted(given))
    agreed = len(rewards) == len(given) and all(set(end.calls) >= set(calls) for end in informed)
    return frozenset(calls), frozenset(running), rewards, agreed
