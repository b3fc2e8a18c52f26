"""Compares the logprobs of a ledger's samples with the engine's own scores of the same ids.

A wrong id, a shifted logprob or a wrong context each show as a gap. So would other weights, another
temperature or a filter, which are no fault: those tokens are skipped, and counted by reason.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from heapq import nlargest
from typing import NamedTuple

from .._probe.scoring import EngineScores, Refused, Scorer
from .._rollouts import Segment
from .._wire.sampling import filters
from .noise import Noise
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

    tolerance: float | None
    """A fixed bound for every gap. Without one, the run's own noise gives it."""
    models: Collection[str] = ()
    """The ledger's names for the model that the server has."""
    raw_logprobs: bool = False
    weight_version: str | None = None
    several_versions: bool = False


@dataclass
class Gaps:
    """The figures of some tokens that were compared."""

    tokens: int = 0
    unversioned_tokens: int = 0
    """Those compared although the ledger or the server named no version."""
    total: float = 0.0
    worst: list[Gap] = field(default_factory=list)

    @property
    def largest(self) -> float | None:
        return self.worst[0].gap if self.worst else None

    @property
    def mean(self) -> float | None:
        return self.total / self.tokens if self.tokens else None

    def merge(self, other: "Gaps") -> None:
        self.tokens += other.tokens
        self.unversioned_tokens += other.unversioned_tokens
        self.total += other.total
        self.worst = nlargest(_WORST, [*self.worst, *other.worst])


class Verification:
    """Scores one sample after another. Its figures are whole after `finish`."""

    def __init__(self, scorer: Scorer, assumed: Assumptions) -> None:
        self._scorer = scorer
        self._assumed = assumed
        self._after_a_change: list[Gaps] = []
        self.weight_version = assumed.weight_version
        self.gaps = Gaps()
        self.noise = Noise()
        self.skipped: Counter[str] = Counter()
        self.refusal: str | None = None

    @property
    def tolerance(self) -> float:
        fixed = self._assumed.tolerance
        return self.noise.tolerance() if fixed is None else fixed

    @property
    def agrees(self) -> bool:
        return self.gaps.largest is not None and self.gaps.largest <= self.tolerance

    @property
    def passed(self) -> bool:
        """A sample that the engine refuses may be the very one with a wrong id."""
        return self.agrees and self.refusal is None

    def finish(self) -> None:
        """After a change of weights in mid-reply, agreement still proves the ids.

        A gap proves nothing, as the tokens before the change may have stayed in the cache as they
        were. What counts as a gap is known only now.
        """
        tolerance = self.tolerance
        for gaps in self._after_a_change:
            if (gaps.largest or 0) > tolerance:
                self.skipped["stale_cache"] += gaps.tokens
            else:
                self.gaps.merge(gaps)
        self._after_a_change = []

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
        if self._assumed.raw_logprobs or turn.record.logprobs_mode == "raw":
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
        first_version = versions[segment.start]
        is_versioned = self.weight_version is not None and first_version is not None
        found = Gaps(
            tokens=len(gaps),
            unversioned_tokens=0 if is_versioned else len(gaps),
            total=sum(it.gap for it in gaps),
            worst=nlargest(_WORST, gaps),
        )
        if is_versioned and first_version != self.weight_version:
            self._after_a_change.append(found)
        else:
            self.gaps.merge(found)
            self.noise.add([(it.recorded, it.scored) for it in gaps])

    def _other_weights(self, version: str | None) -> str | None:
        if version in (None, self.weight_version):
            return None
        if self.weight_version is not None:
            return "other_weights"
        return "weights_unknown" if self._assumed.several_versions else None
