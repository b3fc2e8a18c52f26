"""A rollout's calls in the order of its tree, and how troubled each one is."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from .._core.record import Record
from .._rollouts import Link, Rollout
from .tree import Place, lay_out

Tone = Literal["good", "plain", "warn", "bad"]

_SHORT_ID = 8

# Verdicts, statuses, link kinds and outcomes of supply, worst first.
_TONES: dict[str, Tone] = {
    "conflict": "bad",
    "error": "bad",
    "truncated": "bad",
    "partial": "bad",
    "incomplete": "bad",
    "drifted": "warn",
    "unresolved": "warn",
    "failed": "warn",
    "ignored": "warn",
    "finished": "good",
    "supplied": "good",
    "exact": "good",
    "extends": "good",
}
_RANKS = {word: rank for rank, word in enumerate(_TONES) if _TONES[word] != "good"}
_ONLY_FINDINGS = len(_RANKS)
_ONLY_LEFT_OUT = _ONLY_FINDINGS + 1
UNTROUBLED = _ONLY_LEFT_OUT + 1
# These reasons for not training on a call are no fault of the call or its run.
_HARMLESS = frozenset({"aside", "duplicate", "episode_open", "evaluation"})


class ShownCall(NamedTuple):
    record: Record
    link: Link
    parent: Record | None
    row: int
    """Its number among all the rows of its rollout, shown or not."""
    place: Place
    left_out: dict[int, str]
    """Why a choice is not trained on, by its index."""
    labels: dict[str, str]
    """The record's and its episode's, which a call through the gateway does not carry."""

    @property
    def reasons(self) -> list[str]:
        return list(dict.fromkeys(self.left_out.values()))

    @property
    def codes(self) -> list[str]:
        return list(dict.fromkeys(finding.code for finding in self.record.findings))

    @property
    def outcomes(self) -> list[str]:
        """Each verdict that a choice has, and the status unless all is well with it."""
        words: list[str] = list(dict.fromkeys(choice.verdict for choice in self.record.choices))
        if self.record.status != "complete" or not words:
            words.append(self.record.status)
        return words

    @property
    def rank(self) -> int:
        """Lower is more troubled."""
        at_best = UNTROUBLED if _HARMLESS.issuperset(self.reasons) else _ONLY_LEFT_OUT
        at_best = _ONLY_FINDINGS if self.record.findings else at_best
        return min(_RANKS.get(word, at_best) for word in (self.link.kind, *self.outcomes))


def calls_of(rollout: Rollout) -> Iterator[ShownCall]:
    records = {record.id: record for record in rollout.records}
    links = {link.call: link for link in rollout.links}
    parents = {link.call: link.parent for link in rollout.links}
    left_out = _left_out(rollout)
    for row, (id, place) in enumerate(lay_out(parents)):
        record, parent = records[id], records.get(parents[id] or "")
        labels = rollout.labels | record.labels
        yield ShownCall(record, links[id], parent, row, place, left_out[id], labels)


def _left_out(rollout: Rollout) -> defaultdict[str, dict[int, str]]:
    """What an export with its default options would leave out."""
    reasons: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for flaw in rollout._flaws[:1]:
        for record in rollout.records:
            reasons[record.id] = {choice.index: flaw for choice in record.choices}
    for it in rollout.left_out():
        reasons[it.call][it.choice] = it.reason
    return reasons


def reason_tone(reason: str) -> Tone:
    return "plain" if reason in _HARMLESS else "warn"


def tone(word: str) -> Tone:
    return _TONES.get(word, "plain")


def short_id(id: str) -> str:
    """The end of an id: its beginning is a time, which neighbours share."""
    return id if len(id) <= 2 * _SHORT_ID else id[-_SHORT_ID:]
