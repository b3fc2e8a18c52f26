"""Why a choice is not trained on."""

from collections.abc import Iterable
from typing import NamedTuple

from .._calls.call import Call, SampledChoice
from .._core.errors import UsageError
from .._core.labels import is_aside
from .._core.numbers import exceeds
from .._core.record import Choice
from .._wire.sampling import has_raw_logprobs, not_sampled
from ..stages._reconcile.alignment import HIGHEST_LOGPROB

ALL_MODELS = "*"
NOT_THE_POLICYS = frozenset({"aside", "other_model", "after_end", "not_served"})
"""The reasons that keep a choice out of the episode, and not only out of the loss."""


class Admission(NamedTuple):
    """Which choices are trained on, besides or among the exact and aligned ones that finished."""

    aborted: bool = False
    unverified: bool = False
    unaligned: bool = False
    media: bool = False
    raw_logprobs: bool = False
    models: frozenset[str] | None = None
    """`None` if the user named none. `ALL_MODELS` among them stands for every name."""

    def takes_model(self, model: str | None) -> bool:
        return self.models is None or model in self.models or ALL_MODELS in self.models

    def takes_ids_of(self, choice: Choice) -> bool:
        return choice.verdict == "exact" or (self.unverified and choice.verdict == "unverified")

    def not_a_turn(self, call: Call, sampled: SampledChoice, of_episode: str | None) -> str | None:
        """Why it is no turn of the policy, whatever its tokens are.

        `of_episode` is what the state of its episode has against the call, if anything.
        """
        if is_aside(call.record.labels) or is_aside(sampled.record.labels):
            return "aside"
        if not self.takes_model(sampled.model):
            return "other_model"
        if of_episode is not None:
            return of_episode
        if not sampled.delivered:
            return "not_served"
        return "duplicate" if call.is_repeat else None

    def objection(
        self, call: Call, sampled: SampledChoice, of_episode: str | None, has_media: bool
    ) -> str | None:
        choice = sampled.choice
        if reason := self.not_a_turn(call, sampled, of_episode):
            return reason
        if not self.takes_ids_of(choice):
            return choice.verdict
        if not_sampled(sampled.record, choice):
            return "not_sampled"
        if sampled.aborted and not self.aborted:
            return "aborted"
        if not choice.token_ids:
            return "empty"
        if not (self.unaligned or has_logprobs(choice)):
            return "misaligned"
        if sampled.prompt is None:
            return "prompt_miscounted" if any(choice.prompt_token_ids or ()) else "prompt_missing"
        if has_media and not self.media:
            return "media"
        # A choice with no logprobs gets NaN, and NaN misleads nobody.
        is_raw = has_raw_logprobs(sampled.record, choice) and has_logprobs(choice)
        return "raw_logprobs" if is_raw and not self.raw_logprobs else None


EVERY_OPTION = Admission(
    aborted=True, unverified=True, unaligned=True, media=True, raw_logprobs=True
)


def admission_of(
    *,
    include_aborted: bool = False,
    include_unverified: bool = False,
    include_unaligned: bool = False,
    include_media: bool = False,
    include_raw_logprobs: bool = False,
    models: Iterable[str] | None = None,
) -> Admission:
    """From the options that users give."""
    names = None
    if models is not None:
        is_list = isinstance(models, Iterable) and not isinstance(models, str | bytes)
        listed = list(models) if is_list else []
        if not is_list or not all(isinstance(name, str | None) for name in listed):
            raise UsageError(f"models must be a list of names, such as ['policy'], not {models!r}")
        names = frozenset(listed)
    return Admission(
        aborted=include_aborted,
        unverified=include_unverified,
        unaligned=include_unaligned,
        media=include_media,
        raw_logprobs=include_raw_logprobs,
        models=names,
    )


def has_logprobs(choice: Choice) -> bool:
    """A stored record may call raw logits aligned, so the values are looked at again."""
    return choice.aligned and not exceeds(choice.logprobs or (), HIGHEST_LOGPROB)
