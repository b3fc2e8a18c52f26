"""What only the user can decide. `rows` and `export` raise for these, and name the remedy."""

from collections.abc import Collection

from .._core.errors import UsageError
from .._rollouts import Rollout
from .advice import REASONS

NEED_AN_OPTION = ("raw_logprobs", "media", "no_messages")
"""Reasons that come from how a run is set up, and so hold for every such call."""


def require_one_model(models: Collection[str | None]) -> None:
    """Nothing on the wire tells a policy from a judge, and the judge would get its reward."""
    if len(models) > 1:
        names = ", ".join(sorted(repr(name) if name else "one with no name" for name in models))
        raise UsageError(
            f"These rollouts have calls of several models: {names}. Name those to train with "
            "models=[...] (--model), or all of them with '*'. A judge's or a guard's calls belong "
            "inside `streamtap.aside()`."
        )


def require_samples(samples: int, left_out: Collection[str]) -> None:
    """A setting that leaves out every call would otherwise give empty batches for ever."""
    causes = [it for it in NEED_AN_OPTION if it in left_out]
    if causes and not samples:
        why = " ".join(f"Choices are left out as {it}: {REASONS[it]}." for it in causes)
        raise UsageError(f"There is nothing to train on. {why}")


def require_one_branch(rollout: Rollout, branches: int) -> None:
    if branches > 1:
        raise UsageError(
            f"Rollout {rollout.id!r} forks into {branches} samples, and the shape 'trl' has one "
            "row for each rollout. Pass last_branch=True to train only on the branch that ends "
            "it, or use another shape. `supply=True` prevents most forks, and `streamtap audit` "
            "gives their causes."
        )
