"""Checks what a caller says of an episode, before any of it is stored."""

import math
from collections.abc import Mapping
from contextlib import suppress

from ..._core.errors import UsageError
from ..._core.labels import current_labels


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


def check_reward_name(name: object) -> str:
    if not (isinstance(name, str) and name):
        raise UsageError(f"a reward's name must be a string that is not empty, but got {name!r}")
    if "@" in name:
        raise UsageError(f"a reward's name cannot have an @ in it, as {name!r} does")
    return name


def check_ending(failed: object, retry: object) -> None:
    check_switch("failed", failed)
    check_switch("retry", retry)
    if retry and not failed:
        raise UsageError("retry gives up the place of a failed attempt, so it needs failed too")


def check_switch(what: str, value: object) -> None:
    if not isinstance(value, bool):
        raise UsageError(f"{what} must be True or False, not {value!r:.60}")


def check_name(what: str, value: object) -> None:
    if value is not None and not (isinstance(value, str) and value):
        raise UsageError(f"{what} must be a string that is not empty, but got {value!r}")


def own_labels(id: str, group: str | None, labels: Mapping[str, str] | None) -> dict[str, str]:
    current_labels(labels)  # raises unless they are strings
    fixed = {"rollout": id} if group is None else {"rollout": id, "group": group}
    for name, value in fixed.items():
        if labels and labels.get(name, value) != value:
            raise UsageError(f"an episode sets the label {name!r} itself: pass {name}= alone")
    return {**(labels or {}), **fixed}
