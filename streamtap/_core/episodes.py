"""What a ledger knows of an episode."""

from typing import Any, Literal

from msgspec import Struct

EpisodeStatus = Literal["open", "finished", "failed"]

MAIN_REWARD = "reward"
"""The name of a reward that was given none."""


class EpisodeState(Struct, frozen=True, kw_only=True):
    """One episode, as it stood when the ledger was read."""

    id: str
    """The `rollout` label of its calls."""
    status: EpisodeStatus = "open"
    group: str | None = None
    """`None` for an evaluation too, as that takes no place in one."""
    labels: dict[str, str] = {}
    """Those that it was opened with, `rollout` and `group` among them."""
    sampling: dict[str, Any] = {}
    """The settings that its steered calls get in place of the agent's."""
    train: bool = True
    """False for an evaluation."""
    retry: bool = False
    """It failed, and gave up its place in its group."""
    rewards: dict[str, float] = {}
    """By name. One for a single call is under `name@call`."""
    calls: frozenset[str] = frozenset()
    """The ids of the records that were stored when it ended."""
    running: frozenset[str] = frozenset()
    """The calls that had begun by then and had no record: still running, or lost."""
    missing: frozenset[str] = frozenset()
    """Those of `calls` and `running` that have no record in the ledger, and any call whose server
    stored it and has not said what became of the reply."""
    unlabelled_call: bool = False
    """While its block was open, its `Ledger` recorded a call that belongs to no rollout."""
    started_at: float = 0.0
    """By the clock of the host that opened it, so it serves for sorting and proves nothing."""
    ended_at: float | None = None
    """By the clock of the host that ended it."""
    pruned: bool = False
    """`prune` has taken its calls. What is left only shows how it ended."""

    @property
    def reward(self) -> float | None:
        return self.rewards.get(MAIN_REWARD)

    def is_after_end(self, call: str) -> bool:
        """Whether the episode ended without this call, which then had not begun or not finished."""
        return self.status != "open" and call not in self.calls
