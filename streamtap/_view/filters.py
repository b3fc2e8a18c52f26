"""Picks the calls to show."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .._rollouts import Rollout
from .calls import ShownCall, calls_of, short_id


class ShownRollout(NamedTuple):
    rollout: Rollout
    calls: list[ShownCall]

    @property
    def label(self) -> str | None:
        return self.rollout.id if self.rollout.status else self.rollout.labels.get("rollout")

    @property
    def name(self) -> str:
        return f"rollout {short_id(self.rollout.id) if self.label is None else self.label}"

    @property
    def size(self) -> int:
        return len(self.rollout.links)


class Filters(NamedTuple):
    """A call must meet them all. Of the values of one filter, but for `labels`, one is enough."""

    rollout: str | None = None
    call: str | None = None
    labels: Sequence[tuple[str, str]] = ()
    verdicts: Sequence[str] = ()
    findings: Sequence[str] = ()
    causes: Sequence[str] = ()
    reasons: Sequence[str] = ()

    def as_flags(self) -> str:
        given: dict[str, Sequence[str | None]] = {
            "--rollout": [self.rollout],
            "--call": [self.call],
            "--label": ["=".join(label) for label in self.labels],
            "--verdict": self.verdicts,
            "--finding": self.findings,
            "--cause": self.causes,
            "--left-out": self.reasons,
        }
        return " ".join(f"{flag} {it}" for flag in given for it in given[flag] if it is not None)

    def select(self, rollouts: Iterable[Rollout]) -> Iterator[ShownRollout]:
        for rollout in rollouts:
            unlabelled = "rollout" not in rollout.labels
            if self.rollout in (None, rollout.id) or (
                unlabelled and _names(self.rollout, rollout.id)
            ):
                calls = [call for call in calls_of(rollout) if self._takes(call)]
                # An episode can end before it has made a call. It still counts in its group.
                if calls or not (rollout.records or any(self._replace(rollout=None))):
                    yield ShownRollout(rollout, calls)

    def _takes(self, call: ShownCall) -> bool:
        record = call.record
        if self.call not in (None, record.response_id) and not _names(self.call, record.id):
            return False
        for wanted, found in (
            (self.verdicts, [choice.verdict for choice in record.choices]),
            (self.findings, call.codes),
            (self.causes, [call.link.cause]),
            (self.reasons, call.reasons),
        ):
            if wanted and set(wanted).isdisjoint(found):
                return False
        return all(call.labels.get(name) == value for name, value in self.labels)


def _names(given: str | None, id: str) -> bool:
    return given in (id, short_id(id))
