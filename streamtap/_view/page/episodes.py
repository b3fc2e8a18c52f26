"""Rewards by step, and groups, as the JSON that `assets/episodes.js` draws."""

from collections import Counter, defaultdict
from statistics import fmean

from ..._core.text import natural_order
from ..._rollouts import Rollout
from .rows import Json

_GROUPS = 200
_POINTS = 400


class Episodes:
    """Gathers the few figures of each episode that the page needs."""

    def __init__(self) -> None:
        # For each thing that can stand for a step, the rewards under each of its values.
        self._steps: dict[str, defaultdict[str | None, list[float]]] = {}
        self._statuses: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._rewards: defaultdict[str, list[float]] = defaultdict(list)

    def add(self, rollout: Rollout) -> None:
        if rollout.group is not None and rollout.status is not None:
            self._statuses[rollout.group][rollout.status] += 1
        if rollout.status != "finished" or rollout.reward is None or not rollout.train:
            return
        if rollout.group is not None:
            self._rewards[rollout.group].append(rollout.reward)
        for meaning, step in _steps_of(rollout).items():
            self._steps.setdefault(meaning, defaultdict(list))[step].append(rollout.reward)

    def curve(self) -> Json | None:
        """By the first meaning of "step" that every rewarded episode has."""
        for meaning, steps in self._steps.items():
            if None not in steps:
                names = sorted(map(str, steps), key=natural_order)
                stride = -(-len(names) // _POINTS)
                runs = [names[at : at + stride] for at in range(0, len(names), stride)]
                points = [_point(run, [r for name in run for r in steps[name]]) for run in runs]
                return {"note": f"Mean reward of finished episodes, by {meaning}", "points": points}
        return None

    def groups(self) -> Json | None:
        names = sorted(self._statuses, key=natural_order)
        rows = [self._group(name) for name in names[-_GROUPS:]]
        return {"rows": rows, "count": len(names)} if rows else None

    def _group(self, name: str) -> list[str]:
        statuses = ", ".join(f"{n} {status}" for status, n in self._statuses[name].most_common())
        if not (rewards := self._rewards[name]):
            return [name, statuses, "none", ""]
        low, high = min(rewards), max(rewards)
        # Equal rewards give every episode of the group an advantage of 0.
        spread = f"{low:.4g} to {high:.4g}" if low < high else "all equal" * (len(rewards) > 1)
        return [name, statuses, f"{fmean(rewards):.4g}", spread]


def _steps_of(rollout: Rollout) -> dict[str, str | None]:
    """A ledger has no steps of its own. These can stand for them, the best first."""
    before, slash, _ = (rollout.group or "").partition("/")
    choices = (choice for record in rollout.records for choice in record.choices)
    versions = {span.version for choice in choices for span in choice.weight_versions or ()}
    return {
        "their `step` label": rollout.labels.get("step"),
        "their group's name up to its first /": before if slash else None,
        "their oldest weight version": min(versions, key=natural_order, default=None),
        "group": rollout.group,
        "episode": rollout.id,
    }


def _point(steps: list[str], rewards: list[float]) -> tuple[str, float, int]:
    name = steps[0] if len(steps) == 1 else f"{steps[0]} to {steps[-1]}"
    return name, float(f"{fmean(rewards):.4g}"), len(rewards)
