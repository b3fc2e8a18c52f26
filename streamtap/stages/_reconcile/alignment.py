"""Checks what goes with the ids: that logprobs, weight spans and sampling masks fit them."""

from collections.abc import Iterator, Sequence
from math import hypot, inf

from ..._core.deltas import Fault
from ..._core.findings import LOGPROB_INVALID, LOGPROBS_MISALIGNED, MASK_INVALID, SPANS_INVALID
from ..._core.packed import TokenIds
from ..._core.record import SamplingMask, Verdict, WeightSpan
from .._reply import NO_ID, ReplyChoice
from .ids import Scores

# For "no value", vLLM and TensorRT-LLM write -9999 and llama.cpp the lowest float32.
_SENTINEL = -9999.0
# Rounding can put a certain token's logprob a little above 0. More than this is a logit.
HIGHEST_LOGPROB = 1e-3


def check_logprobs(
    choice: ReplyChoice,
    ids: TokenIds,
    scores: Scores,
    *,
    verdict: Verdict,
    zero_means_unknown: bool,
) -> Iterator[Fault]:
    """Yield a fault unless each logprob is a real value for the id at its position."""
    if reason := _unpaired(choice, ids, scores, verdict=verdict):
        yield LOGPROBS_MISALIGNED.fault(reason, choice.index)
    if unreal := _unreal(scores, zero_means_unknown=zero_means_unknown):
        first = unreal[0]
        kind = (
            "above 0, as logits are"
            if HIGHEST_LOGPROB < scores.logprobs[first] < inf
            else "placeholders"
        )
        what = (
            f"{len(unreal)} of {len(scores.logprobs)} logprobs are {kind}, "
            f"the first being {scores.logprobs[first]} at token {first}"
        )
        yield LOGPROB_INVALID.fault(what, choice.index, first, unreal[-1] + 1)
    elif _has_logits_among_alternatives(scores):
        what = "An alternative's logprob is above 0, so all of these values are logits"
        yield LOGPROB_INVALID.fault(what, choice.index, 0, len(scores.logprobs))


def _has_logits_among_alternatives(scores: Scores) -> bool:
    """A sampled token's logit can be negative. The best comes first, or after the sampled one."""
    for top in filter(None, scores.top):
        for other in top[:2]:
            if HIGHEST_LOGPROB < (other.logprob or 0) < inf:
                return True
    return False


def is_real(logprob: float) -> bool:
    """False for NaN, an infinity, a sentinel or a logit."""
    return _SENTINEL < logprob <= HIGHEST_LOGPROB


def _unreal(scores: Scores, *, zero_means_unknown: bool) -> list[int]:
    values = scores.logprobs.tolist()
    # No item is further from 0 than their norm, which spares a good list the slower loop.
    in_range = hypot(*values) < -_SENTINEL and max(values, default=0) <= HIGHEST_LOGPROB
    if in_range and not zero_means_unknown:
        return []
    return [
        at
        for at, logprob in enumerate(values)
        if not is_real(logprob) or (zero_means_unknown and logprob == 0.0 and not scores.top[at])
    ]


def _unpaired(
    choice: ReplyChoice, ids: TokenIds, scores: Scores, *, verdict: Verdict
) -> str | None:
    if len(scores.logprobs) != len(ids):
        return f"There are {len(scores.logprobs)} logprobs for {len(ids)} ids"
    if scores.ids == ids:
        return None
    pairs = zip(scores.ids, ids, strict=True)
    if scores.name_their_ids and any(named not in (NO_ID, id) for named, id in pairs):
        return "The logprobs name other ids than the choice has"
    # Two complete lists pair up however they were sent. Two short ones may lack different tokens.
    evidence = choice._tokens
    echoed = len(evidence.logprobs or ()) > len(scores.logprobs)
    whole = verdict == "exact" or (verdict == "unverified" and not evidence.ids)  # a final list
    if not whole and evidence.out_of_step and not echoed:
        return "Ids and logprobs came in different events, and neither list is known to be whole"
    return None


def check_spans(spans: Sequence[WeightSpan], size: int, index: int) -> Iterator[Fault]:
    covered = 0
    for span in spans:
        if span.start != covered or span.end < span.start:
            what = f"A weight span runs from {span.start} to {span.end}, after one up to {covered}"
            yield SPANS_INVALID.fault(what, index)
            return
        covered = span.end
    if covered != size:
        what = f"The weight spans cover {covered} tokens, but there are {size}"
        yield SPANS_INVALID.fault(what, index, min(covered, size), max(covered, size))


def check_mask(mask: SamplingMask, ids: TokenIds, index: int) -> Iterator[Fault]:
    """Each token was drawn from its row, so a row that lacks it belongs to another token."""
    if len(mask.counts) != len(ids) or sum(mask.counts) != len(mask.ids):
        what = f"The sampling mask has {len(mask.counts)} rows for {len(ids)} ids"
        yield MASK_INVALID.fault(what, index)
        return
    candidates, start = mask.ids.tolist(), 0
    for at, (id, count) in enumerate(zip(ids, mask.counts, strict=True)):
        if id not in candidates[start : start + count]:
            what = f"Token {at} has id {id}, which its row of the sampling mask lacks"
            yield MASK_INVALID.fault(what, index, at, at + 1)
            return
        start += count
