"""Which of a rollout's samples are trained on, and the calls behind each."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._core.record import Choice, Record
from .._rollouts import Rollout, Sample, Segment
from .._rollouts.admission import Admission, admission_of


class Policy(NamedTuple):
    """The user's options for what to take."""

    admission: Admission
    incomplete: bool


def policy_of(
    *,
    models: Iterable[str] | None = None,
    include_incomplete: bool = False,
    include_aborted: bool = False,
    include_unverified: bool = False,
    include_unaligned: bool = False,
) -> Policy:
    admission = admission_of(
        include_aborted=include_aborted,
        include_unverified=include_unverified,
        include_unaligned=include_unaligned,
        models=models,
    )
    return Policy(admission, include_incomplete)


class Turn(NamedTuple):
    """One segment of a sample, as the engine's own reply gave it. A proxy may have served less."""

    segment: Segment
    record: Record
    choice: Choice
    model: str | None
    settings: dict[str, Any]
    aborted: bool


class Branch:
    """A sample, with all that a row says of it."""

    def __init__(self, rollout: Rollout, sample: Sample) -> None:
        self.rollout = rollout
        self.sample = sample
        self.turns = [_turn(rollout, segment) for segment in sample.segments]

    @property
    def labels(self) -> dict[str, str]:
        return self.rollout._labels(self.sample)

    @property
    def media(self) -> list[str]:
        return self.rollout._media(self.sample)

    def logprobs(self, start: int = 0) -> list[float]:
        """The sample's, as a list from `start` on. Most are context, and those share one 0.0."""
        values = [0.0] * (len(self.sample.token_ids) - start)
        for part in self.sample.segments:
            if part.trained:
                own = self.sample.logprobs[part.start : part.end]
                values[part.start - start : part.end - start] = own.tolist()
        return values

    @property
    def has_nan(self) -> bool:
        """Whether a trained token lacks its logprob."""
        logprobs = self.sample.logprobs
        return any(
            part.trained and math.isnan(logprobs[part.start]) for part in self.sample.segments
        )


def _turn(rollout: Rollout, segment: Segment) -> Turn:
    draw = rollout._draw(segment)
    return Turn(segment, draw.record, draw.choice, draw.model, draw.sampling, draw.aborted)


class Choices(NamedTuple):
    """Every choice of a rollout is trained on in one of `branches`, or is in `left_out`."""

    branches: list[Branch]
    left_out: list[tuple[str, int]]
    """The reason for each, and its number of tokens."""


def select(rollout: Rollout, policy: Policy) -> Choices:
    samples, left_out = rollout._select(policy.admission)
    reasons = [(it.reason, it.tokens) for it in left_out]
    if rollout.complete or policy.incomplete:
        return Choices([Branch(rollout, sample) for sample in samples], reasons)
    trained = (part for sample in samples for part in sample.segments if part.trained)
    return Choices([], reasons + [("incomplete_rollout", it.end - it.start) for it in trained])


def final_branch(rollout: Rollout, policy: Policy) -> Branch | None:
    """The one branch that stands for a rollout; `None` if none of it can be trained on."""
    if not (rollout.complete or policy.incomplete):
        return None
    sample = rollout._final_sample(policy.admission)
    return None if sample is None else Branch(rollout, sample)
