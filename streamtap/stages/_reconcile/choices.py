"""Runs every check on every choice, and gives the verdicts."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from ..._core.deltas import Fault
from ..._core.packed import Logprobs, TokenIds
from ..._core.record import Choice, Verdict
from .._fault_log import FaultLog
from .._reply import Reply, ReplyChoice
from .alignment import check_logprobs, check_mask, check_spans
from .counts import check_counts
from .ids import Scores, choose_ids, scores_of
from .prompts import Prompts


class _Gathered(Struct, frozen=True):
    choice: ReplyChoice
    ids: TokenIds | None
    scores: Scores | None
    prompt_logprobs: Logprobs | None


class ChoiceJudge:
    """Judges one reply's choices. `faults` are those already known of the stream as a whole."""

    def __init__(self, reply: Reply, prompts: Prompts, faults: Iterable[Fault]) -> None:
        self._reply = reply
        self._prompts = prompts
        self._known = tuple(faults)
        self._found = FaultLog()
        # For each choice, or `None` for all of them, the verdicts that faults force on it.
        self._forced: defaultdict[int | None, set[str | None]] = defaultdict(set)
        for fault in self._known:
            self._forced[fault.finding.choice].add(fault.verdict)

    def judge(self) -> tuple[tuple[Choice, ...], tuple[Fault, ...]]:
        gathered = [self._gather(choice) for choice in self._reply.choices]
        received = {g.choice.index: len(g.ids) for g in gathered if g.ids is not None}
        counted, faults = check_counts(self._reply, received)
        self._report(faults)
        self._report(self._prompts.check())
        choices = tuple(self._choice(g, counted=g.choice.index in counted) for g in gathered)
        return choices, self._known + self._found.faults()

    def _report(self, faults: Iterable[Fault]) -> bool:
        """Return whether there was anything to report."""
        faults = list(faults)
        for fault in faults:
            self._found.add(fault)
            self._forced[fault.finding.choice].add(fault.verdict)
        return bool(faults)

    def _gather(self, choice: ReplyChoice) -> _Gathered:
        prompt_logprobs, scores, echo_faults = self._prompts.split_echo(choice, scores_of(choice))
        ids, id_faults = choose_ids(choice, scores)
        self._report(echo_faults + id_faults)
        return _Gathered(choice, ids, scores, prompt_logprobs)

    def _verdict(self, gathered: _Gathered, *, counted: bool) -> Verdict:
        forced = self._forced[None] | self._forced[gathered.choice.index]
        if gathered.ids is None:
            return "absent"
        if "conflict" in forced:
            return "conflict"
        if "partial" in forced:
            return "partial"
        return "exact" if counted else "unverified"

    def _aligned(self, gathered: _Gathered, verdict: Verdict) -> bool:
        if gathered.ids is None or gathered.scores is None:
            return False
        faults = check_logprobs(
            gathered.choice,
            gathered.ids,
            gathered.scores,
            verdict=verdict,
            zero_means_unknown="zero_means_unknown" in self._reply._snapshots,
        )
        return not self._report(faults)

    def _choice(self, gathered: _Gathered, *, counted: bool) -> Choice:
        choice, ids, scores = gathered.choice, gathered.ids, gathered.scores
        verdict = self._verdict(gathered, counted=counted)
        spans = choice._snapshots.get("weight_versions")
        if spans is not None and ids is not None:
            self._report(check_spans(spans, len(ids), choice.index))
        mask = choice._snapshots.get("sampling_mask")
        if mask is not None and (ids is None or self._report(check_mask(mask, ids, choice.index))):
            mask = None
        return Choice(
            index=choice.index,
            text=choice.text,
            reasoning=choice.reasoning,
            tool_calls=choice.tool_calls,
            extras=choice.extras,
            finish_reason=choice.finish_reason,
            verdict=verdict,
            aligned=self._aligned(gathered, verdict),
            token_ids=ids,
            logprobs=scores.logprobs if scores else None,
            tokens=tuple(scores.tokens) if scores and any(scores.tokens) else None,
            top_logprobs=tuple(scores.top) if scores and any(scores.top) else None,
            weight_versions=None if spans is None else tuple(spans),
            prompt_token_ids=self._prompts.ids(choice),
            prompt_logprobs=gathered.prompt_logprobs,
            routed_experts=choice._snapshots.get("routed_experts"),
            sampling_mask=mask,
            stop_string=choice._snapshots.get("stop_string"),
            sampling=self._prompts.own_settings(choice),
        )
