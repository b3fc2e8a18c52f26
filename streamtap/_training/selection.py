"""Which of a rollout's samples are trained on, and the calls behind each."""

import math
from collections.abc import Iterable
from copy import deepcopy
from typing import Any, Generic, NamedTuple, TypeVar

from .._core.record import Choice, Record
from .._rollouts import Rollout, Sample, Segment
from .._rollouts.admission import Admission, admission_of
from .._rollouts.dialogues import Step, messages_until
from .._wire.conversation.as_chat import media_of

T = TypeVar("T")


class Policy(NamedTuple):
    """The user's options for what to take."""

    admission: Admission
    incomplete: bool
    last_branch: bool


def policy_of(
    *,
    models: Iterable[str] | None = None,
    include_incomplete: bool = False,
    include_aborted: bool = False,
    include_unverified: bool = False,
    include_unaligned: bool = False,
    include_media: bool = False,
    include_raw_logprobs: bool = False,
    last_branch: bool = False,
) -> Policy:
    admission = admission_of(
        include_aborted=include_aborted,
        include_unverified=include_unverified,
        include_unaligned=include_unaligned,
        include_media=include_media,
        include_raw_logprobs=include_raw_logprobs,
        models=models,
    )
    return Policy(admission, include_incomplete, last_branch)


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
        return self.rollout._labels(self.sample.calls)

    @property
    def media(self) -> list[str]:
        return self.rollout._media(self.sample)

    @property
    def media_parts(self) -> list[dict[str, Any]]:
        """The media themselves, if its messages were kept."""
        call = self.rollout._by_id[self.sample.calls[-1]][0]
        if call.record.messages is None or not self.media:
            return []
        messages = messages_until(Step(call, self.turns[-1].choice), self.rollout._by_id)
        return deepcopy(media_of(messages or ()))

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
    sampled = rollout._sampled_choice(segment)
    return Turn(
        segment, sampled.record, sampled.choice, sampled.model, sampled.sampling, sampled.aborted
    )


class Choices(NamedTuple, Generic[T]):
    """Every choice of a rollout is trained on in one of `branches`, or is in `left_out`."""

    branches: list[T]
    left_out: list[tuple[str, int]]
    """The reason for each, and its number of tokens."""
    models: frozenset[str | None] = frozenset()
    """Each that could be the policy, if there is something to train on and the user named none."""


def select(rollout: Rollout, policy: Policy, dropped_as: str | None = None) -> Choices[Branch]:
    """`dropped_as` is what its group has against it, if that is known."""
    samples, left_out = rollout._select(policy.admission)
    reasons = [(it.reason, it.tokens) for it in left_out]
    if not samples:
        return Choices([], reasons)
    if flaw := flaw_of(rollout, policy) or dropped_as:
        return Choices([], reasons + [(flaw, it.end - it.start) for it in _trained(samples)])
    models: frozenset[str | None] = frozenset()
    if policy.admission.models is None:
        models = rollout._models | rollout._models_before
    if policy.last_branch:
        last = rollout._final_sample(policy.admission)
        kept = [] if last is None else [last]
        lost = set(_trained(samples)) - set(_trained(kept))
        reasons += [("other_branch", it.end - it.start) for it in lost]
        samples = kept
    return Choices([Branch(rollout, sample) for sample in samples], reasons, models)


def flaw_of(rollout: Rollout, policy: Policy) -> str | None:
    """The first that no option lets in."""
    let_in = {
        "incomplete_rollout": policy.incomplete,
        "unlabelled_call": policy.incomplete,
        "interrupted": policy.admission.aborted,
    }
    return next((flaw for flaw in rollout._flaws if not let_in[flaw]), None)


def _trained(samples: Iterable[Sample]) -> list[Segment]:
    return [part for sample in samples for part in sample.segments if part.trained]
