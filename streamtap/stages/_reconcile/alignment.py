"""Checks what goes with the ids: that logprobs pair with them, and that weight spans tile them."""

from collections.abc import Iterator, Sequence
from math import inf, isfinite

from ..._core.deltas import Fault
from ..._core.findings import LOGPROB_INVALID, LOGPROBS_MISALIGNED, SPANS_INVALID
from ..._core.packed import TokenIds
from ..._core.record import Verdict, WeightSpan
from .._reply import NO_ID, ReplyChoice
from .sources import Scores

# For "no value", vLLM and TensorRT-LLM write -9999 and llama.cpp the lowest float32.
_SENTINEL = -9999.0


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
        what = (
            f"{len(unreal)} of {len(scores.logprobs)} logprobs are placeholders, "
            f"the first being {scores.logprobs[first]} at token {first}"
        )
        yield LOGPROB_INVALID.fault(what, choice.index, first, unreal[-1] + 1)


def is_real(logprob: float) -> bool:
    """False for NaN, an infinity or a sentinel."""
    return _SENTINEL < logprob < inf


def _unreal(scores: Scores, *, zero_means_unknown: bool) -> list[int]:
    values = scores.logprobs
    # A sum is finite only if every item is, which spares a good list the slower loop.
    if isfinite(sum(values)) and min(values, default=0) > _SENTINEL and not zero_means_unknown:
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
