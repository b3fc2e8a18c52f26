"""A rollout's calls in the order of its tree, and how troubled each one is."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from .._core.record import Record
from .._rollouts import Link, Rollout
from .tree import Place, lay_out

Tone = Literal["good", "plain", "warn", "bad"]

_SHORT_ID = 8

# Verdicts, statuses and link kinds, worst first.
_TONES: dict[str, Tone] = {
    "conflict": "bad",
    "error": "bad",
    "truncated": "bad",
    "partial": "bad",
    "drifted": "warn",
    "unresolved": "warn",
    "exact": "good",
    "extends": "good",
}
_RANKS = {word: rank for rank, word in enumerate(_TONES) if _TONES[word] != "good"}
_ONLY_FINDINGS = len(_RANKS)
UNTROUBLED = _ONLY_FINDINGS + 1


class Call(NamedTuple):
    record: Record
    link: Link
    parent: Record | None
    row: int
    """Its number among all the rows of its rollout, shown or not."""
    place: Place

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
        at_best = _ONLY_FINDINGS if self.record.findings else UNTROUBLED
        return min(_RANKS.get(word, at_best) for word in (self.link.kind, *self.outcomes))


def calls_of(rollout: Rollout) -> Iterator[Call]:
    records = {record.id: record for record in rollout.records}
    links = {link.call: link for link in rollout.links}
    parents = {link.call: link.parent for link in rollout.links}
    for row, (id, place) in enumerate(lay_out(parents)):
        yield Call(records[id], links[id], records.get(parents[id] or ""), row, place)


def tone(word: str) -> Tone:
    return _TONES.get(word, "plain")


def short_id(id: str) -> str:
    """The end of an id: its beginning is a time, which neighbours share."""
    return id if len(id) <= 2 * _SHORT_ID else id[-_SHORT_ID:]
