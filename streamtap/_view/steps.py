"""A ledger has no training steps of its own. This finds what stands for one."""

from typing import NamedTuple

from .._core.text import natural_order
from .._rollouts import Rollout


class Step(NamedTuple):
    name: str
    meaning: str
    """Where the name comes from, in words that can follow "by"."""


def step_of(rollout: Rollout) -> Step:
    if (label := rollout.labels.get("step")) is not None:
        return Step(label, "their `step` label")
    if "/" in (group := rollout.group or rollout.labels.get("group", "")):
        return Step(group.partition("/")[0], "their group's name up to its first /")
    choices = (choice for record in rollout.records for choice in record.choices)
    if versions := {span.version for choice in choices for span in choice.weight_versions or ()}:
        return Step(min(versions, key=natural_order), "their oldest weight version")
    return Step(group, "group") if group else Step(rollout.id, "episode")
