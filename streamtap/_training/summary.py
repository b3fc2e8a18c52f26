"""The figures of a run. They add up, so any part of a ledger can be summed anywhere."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct

from .._core.findings import SPANS_INVALID
from .._core.record import Record
from .._rollouts import Rollout, Sample


class Summary(Struct, frozen=True, kw_only=True):
    """What a run holds, and how much of it can be trained on. A proxy's two sides count once."""

    rollouts: int = 0
    incomplete_rollouts: int = 0
    calls: int = 0
    samples: int = 0
    sampled_tokens: int = 0
    """The ids that were recorded, or the server's count where that is higher."""
    trainable_tokens: int = 0
    """Those that are unmasked in a sample."""
    statuses: dict[str, int] = {}
    """Calls by status."""
    verdicts: dict[str, int] = {}
    """Choices by verdict."""
    findings: dict[str, int] = {}
    """Calls by the codes of their findings."""
    links: dict[str, int] = {}
    """Links by kind."""
    drift: dict[str, int] = {}
    """`drifted` links by cause."""
    unresolved: dict[str, int] = {}
    """`unresolved` links by reason."""
    weight_versions: dict[str, int] = {}
    """Sampled tokens by the version that sampled them, where it is known."""
    left_out: dict[str, int] = {}
    """Choices that are not trained on, by reason."""
    left_out_tokens: dict[str, int] = {}
    """Sampled tokens that are not trained on, by reason."""
    damage: tuple[str, ...] = ()
    """A message for each part of the ledger that could not be read."""

    @property
    def trainable_share(self) -> float | None:
        """From 0 to 1; `None` if no token is known to have been sampled."""
        return self.trainable_tokens / self.sampled_tokens if self.sampled_tokens else None


class Policy(Struct, frozen=True):
    """Which of the things that are left out by default are let in."""

    incomplete: bool = False
    aborted: bool = False
    unverified: bool = False


def summarize(rollouts: Iterable[Rollout]) -> Summary:
    """The figures of some rollouts, as an export with default options would find them."""
    return combine(select(rollout, Policy())[1] for rollout in rollouts)


def select(rollout: Rollout, policy: Policy) -> tuple[list[Sample], Summary]:
    """A rollout's samples to train on, and figures that account for every other token."""
    also = {"include_aborted": policy.aborted, "include_unverified": policy.unverified}
    samples = rollout.samples(**also)
    dropped = [(it.reason, it.tokens) for it in rollout.left_out(**also)]
    if not (rollout.complete or policy.incomplete):
        trained = (part for sample in samples for part in sample.segments if part.trained)
        dropped += [("incomplete_rollout", part.end - part.start) for part in trained]
        samples = []
    return samples, _count(rollout, samples, dropped)


def combine(parts: Iterable[Summary]) -> Summary:
    """The sum of summaries, with each table in an order that does not depend on theirs."""
    totals: dict[str, Any] = {}
    for part in parts:
        for name in Summary.__struct_fields__:
            if isinstance(value := getattr(part, name), dict):
                totals.setdefault(name, Counter()).update(value)
            elif isinstance(value, tuple):
                totals.setdefault(name, {}).update(dict.fromkeys(value))
            else:
                totals[name] = totals.get(name, 0) + value
    for name, total in totals.items():
        if isinstance(total, Counter):
            order = _by_version if name == "weight_versions" else _by_count
            totals[name] = dict(sorted((+total).items(), key=order))
    totals["damage"] = tuple(totals.get("damage", ()))
    return Summary(**totals)


def _count(rollout: Rollout, samples: Sequence[Sample], dropped: list[tuple[str, int]]) -> Summary:
    records, links = rollout.records, rollout.links
    trainable = sum(sum(sample.loss_mask) for sample in samples)
    lost = Counter(not_recorded=_unrecorded_tokens(rollout))
    for reason, tokens in dropped:
        lost[reason] += tokens
    return Summary(
        rollouts=1,
        incomplete_rollouts=int(not rollout.complete),
        calls=len(records),
        samples=len(samples),
        sampled_tokens=trainable + lost.total(),
        trainable_tokens=trainable,
        statuses=Counter(record.status for record in records),
        verdicts=Counter(choice.verdict for record in records for choice in record.choices),
        findings=Counter(code for r in records for code in {found.code for found in r.findings}),
        links=Counter(link.kind for link in links),
        drift=Counter(link.cause or "unknown" for link in links if link.kind == "drifted"),
        unresolved=Counter(link.cause or "unknown" for link in links if link.kind == "unresolved"),
        weight_versions=_tokens_by_version(records),
        left_out=Counter(reason for reason, _ in dropped),
        left_out_tokens=lost,
    )


def _unrecorded_tokens(rollout: Rollout) -> int:
    """Those that a server counted and whose ids never came. Without them, loss would flatter."""
    missing = 0
    for call in rollout._calls:
        usage = call.record.usage
        choices = (*call.record.choices, *(choice for _, choice in call.unserved))
        recorded = sum(len(choice.token_ids or ()) for choice in choices)
        missing += max(0, ((usage and usage.completion_tokens) or 0) - recorded)
    return missing


def _tokens_by_version(records: Iterable[Record]) -> Counter[str]:
    tokens: Counter[str] = Counter()
    for record in records:
        doubted = {found.choice for found in record.findings if found.code == SPANS_INVALID.code}
        for choice in record.choices:
            if doubted.isdisjoint((None, choice.index)):
                for span in choice.weight_versions or ():
                    tokens[span.version] += span.end - span.start
    return tokens


def _by_count(item: tuple[str, int]) -> tuple[int, str]:
    return -item[1], item[0]


def _by_version(item: tuple[str, int]) -> tuple[str, str]:
    """`v9` before `v10`."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), item[0]), item[0]
