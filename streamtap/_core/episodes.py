"""What a ledger knows of an episode, and how that travels with the episode's records."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from .record import Record

EpisodeStatus = Literal["open", "finished", "failed"]

MAIN_REWARD = "reward"
"""The name of a reward that was given none."""


class EpisodeState(Struct, frozen=True, kw_only=True):
    """One episode, as it stood when the ledger was read."""

    id: str
    """The `rollout` label of its calls."""
    status: EpisodeStatus = "open"
    group: str | None = None
    labels: dict[str, str] = {}
    """Those that it was opened with, `rollout` and `group` among them."""
    rewards: dict[str, float] = {}
    """By name. One for a single call is under `name@call`."""
    calls: frozenset[str] = frozenset()
    """The ids of the records that were stored when it ended."""
    running: frozenset[str] = frozenset()
    """The calls that had begun by then and had no record: still running, or lost."""
    missing: frozenset[str] = frozenset()
    """Those of `calls` and `running` that have no record in the ledger."""
    started_at: float = 0.0
    """By the clock of the host that opened it, so it serves for sorting and proves nothing."""
    pruned: bool = False
    """`prune` has taken its calls and rewards. What is left only shows that it has ended."""

    @property
    def reward(self) -> float | None:
        return self.rewards.get(MAIN_REWARD)

    def is_after_end(self, call: str) -> bool:
        """Whether the episode ended without this call, which then had not begun or not finished."""
        return self.status != "open" and call not in self.calls


class _EpisodeLabels(dict[str, str]):
    """A record's labels, which also hold the state of its episode.

    `read` yields only records, and users filter, sort, copy and pickle them on the way to
    `rollouts`. Were the state lost on that way, a failed episode would be trained on. Here it
    survives all of those, while the record stays equal to the one that was written.
    """

    __slots__ = ("episode",)
    episode: EpisodeState


def with_episode(record: Record, episode: EpisodeState | None) -> Record:
    """An equal record, from which `episode_of` gives `episode` back."""
    if episode is None:
        return record
    labels = _EpisodeLabels(record.labels)
    labels.episode = episode
    return replace(record, labels=labels)


def episode_of(record: Record) -> EpisodeState | None:
    """The state that `record` was read with, unless it has been given to another rollout since."""
    labels: Mapping[str, str] = record.labels
    if isinstance(labels, _EpisodeLabels) and labels.get("rollout") == labels.episode.id:
        return labels.episode
    return None
