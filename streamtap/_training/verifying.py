"""Compares the logprobs of a ledger's samples with the engine's own scores of the same ids.

A wrong id, a shifted logprob or a wrong context each show as a gap. So would other weights, another
temperature or a filter, which are no fault: those tokens are skipped, and counted by reason.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from heapq import nlargest
from typing import NamedTuple

from .._probe.scoring import EngineScores, Refused, Scorer
from .._rollouts import Segment
from .._wire.sampling import filters
from .selection import Branch, Turn

SKIPS = {
    "not_chosen": "they are outside the random share",
    "other_model": "their model is not known to be the server's; if it is, name it with --model",
    "other_weights": "they were sampled with other weights than the server has now; if it was "
    "started from a checkpoint, name that with --weight-version",
    "weights_unknown": "the ledger has several weight versions, and the server names none; "
    "say which it has with --weight-version",
    "stale_cache": "they follow a change of weights in mid-reply, and differ, as they would if "
    "the engine kept its cache",
    "temperature": "they were sampled at a temperature other than 1, and scores ignore it; "
    "pass --raw-logprobs if the recorded logprobs do too",
    "filtered": "they were sampled under top-p, top-k, a penalty or a constraint, and scores "
    "ignore those; pass --raw-logprobs if the recorded logprobs do too",
    "media": "their prompt has media, which ids alone do not carry",
    "refused": "the server would not score them",
    "unscored": "the server gave no value for them",
}
"""Why trainable tokens are not compared."""
_WORST = 10
_UNNAMED = (None, "default")
"""Both engines call their weights "default" until told a name, whichever checkpoint they loaded."""


class Gap(NamedTuple):
    gap: float
    rollout: str
    call: str
    choice: int
    position: int
    """Among the choice's own tokens."""
    id: int
    recorded: float
    scored: float


class Assumptions(NamedTuple):
    """What the wire does not show, and the user or the whole ledger does."""

    tolerance: float
    models: Collection[str] = ()
    """The ledger's names for the model that the server has."""
    raw_logprobs: bool = False
    weight_version: str | None = None
    several_versions: bool = False


class Verification:
    """Scores one sample after another, and keeps the figures."""

    def __init__(self, scorer: Scorer, assumed: Assumptions) -> None:
        self._scorer = scorer
        self._assumed = assumed
        self._sum_of_gaps = 0.0
        self.weight_version = assumed.weight_version
        self.tokens = 0
        self.unversioned_tokens = 0
        """Those compared although the ledger or the server named no version."""
        self.worst: list[Gap] = []
        self.skipped: Counter[str] = Counter()
        self.refusal: str | None = None

    @property
    def largest_gap(self) -> float | None:
        return self.worst[0].gap if self.worst else None

    @property
    def mean_gap(self) -> float | None:
        return self._sum_of_gaps / self.tokens if self.tokens else None

    @property
    def passed(self) -> bool:
        return self.largest_gap is not None and self.largest_gap <= self._assumed.tolerance

    def add(self, branch: Branch) -> None:
        if not (segments := list(self._comparable(branch))):
            return
        sample = branch.sample
        start, end = max(segments[0].start, 1), segments[-1].end
        model = (
            sample.model if sample.model in self._scorer.models or not self._scorer.models else None
        )
        try:
            scores = self._scorer.score(sample.token_ids[:end].tolist(), start, model)
        except Refused as refusal:
            self.refusal = self.refusal or str(refusal)
            self.skipped["refused"] += sum(part.end - part.start for part in segments)
            return
        # Weights can change between two requests, so each reply says which ones scored it.
        self.weight_version = scores.weight_version
        if self.weight_version in _UNNAMED and self._assumed.weight_version:
            self.weight_version = self._assumed.weight_version
        for segment in segments:
            self._compare(branch, segment, scores, start)

    def _comparable(self, branch: Branch) -> Iterator[Segment]:
        for turn in branch.turns:
            segment = turn.segment
            if not segment.trained or segment.start == segment.end:
                continue
            if reason := self._objection(branch, turn):
                self.skipped[reason] += segment.end - segment.start
            else:
                yield segment

    def _objection(self, branch: Branch, turn: Turn) -> str | None:
        sample, segment = branch.sample, turn.segment
        names = self._assumed.models or self._scorer.models
        if names and sample.model is not None and sample.model not in names:
            return "other_model"
        if branch.media:
            return "media"
        versions = set(sample.weight_versions[segment.start : segment.end])
        if self.weight_version is not None and versions.isdisjoint((None, self.weight_version)):
            return "other_weights"
        if self._assumed.raw_logprobs:
            return None
        # Both engines leave the logits as they are when they decode greedily.
        if turn.settings.get("temperature", 1) not in (0, 1):
            return "temperature"
        return "filtered" if filters(turn.settings) else None

    def _compare(self, branch: Branch, segment: Segment, scores: EngineScores, start: int) -> None:
        rollout, sample = branch.rollout, branch.sample
        gaps, versions = [], sample.weight_versions
        for at in range(segment.start, segment.end):
            scored = scores.logprobs[at - start] if at >= start else None
            if scored is None:
                self.skipped["unscored"] += 1
            elif reason := self._other_weights(versions[at]):
                self.skipped[reason] += 1
            else:
                recorded, where = sample.logprobs[at], (rollout.id, segment.call, segment.choice)
                token = at - segment.start, sample.token_ids[at]
                gaps.append(Gap(abs(recorded - scored), *where, *token, recorded, scored))
        # After a change of weights in mid-reply, agreement still proves the ids. A gap proves
        # nothing, as the tokens before the change may have stayed in the cache as they were.
        changed = self.weight_version is not None and versions[segment.start] not in (
            None,
            self.weight_version,
        )
        if changed and gaps and max(gaps).gap > self._assumed.tolerance:
            self.skipped["stale_cache"] += len(gaps)
            return
        self.tokens += len(gaps)
        if self.weight_version is None or versions[segment.start] is None:
            self.unversioned_tokens += len(gaps)
        self._sum_of_gaps += sum(it.gap for it in gaps)
        self.worst = nlargest(_WORST, [*self.worst, *gaps])

    def _other_weights(self, version: str | None) -> str | None:
        if version in (None, self.weight_version):
            return None
        if self.weight_version is not None:
            return "other_weights"
        return "weights_unknown" if self._assumed.several_versions else None
