"""Picks the calls to show."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .._rollouts import Rollout
from .calls import ShownCall, calls_of, short_id
from .source import Source
from .steps import step_of
from .transcript import Message, prompts_of
from .vocabulary import Vocabulary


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

    def prompts(self, vocabulary: Vocabulary | None) -> dict[str, list[Message] | None]:
        """What each call adds, by its id. That does not depend on which others were picked."""
        return prompts_of(calls_of(self.rollout), vocabulary)


class Filters(NamedTuple):
    """A call must meet them all. Of the values of one filter, but for `labels`, one is enough."""

    rollout: str | None = None
    call: str | None = None
    steps: Sequence[str] = ()
    labels: Sequence[tuple[str, str]] = ()
    verdicts: Sequence[str] = ()
    findings: Sequence[str] = ()
    causes: Sequence[str] = ()
    reasons: Sequence[str] = ()

    def as_flags(self) -> str:
        given: dict[str, Sequence[str | None]] = {
            "--rollout": [self.rollout],
            "--call": [self.call],
            "--step": self.steps,
            "--label": ["=".join(label) for label in self.labels],
            "--verdict": self.verdicts,
            "--finding": self.findings,
            "--cause": self.causes,
            "--left-out": self.reasons,
        }
        return " ".join(f"{flag} {it}" for flag in given for it in given[flag] if it is not None)

    def read(self, source: Source) -> Iterator[ShownRollout]:
        return self.select(source.rollouts(None if self.rollout is None else [self.rollout]))

    def select(self, rollouts: Iterable[Rollout]) -> Iterator[ShownRollout]:
        for rollout in filter(self._takes_rollout, rollouts):
            calls = [call for call in calls_of(rollout) if self._takes(call)]
            if calls or self._takes_with_no_calls(rollout):
                yield ShownRollout(rollout, calls)

    def _takes_rollout(self, rollout: Rollout) -> bool:
        if self.steps and step_of(rollout).name not in self.steps:
            return False
        unlabelled = "rollout" not in rollout.labels
        return self.rollout in (None, rollout.id) or (
            unlabelled and _names(self.rollout, rollout.id)
        )

    def _takes_with_no_calls(self, rollout: Rollout) -> bool:
        """An episode can end before it has made a call. It still counts in its group."""
        asks_for_calls = any(self._replace(rollout=None, steps=(), labels=()))
        return not (rollout.records or asks_for_calls) and self._has_labels(rollout.labels)

    def _has_labels(self, labels: dict[str, str]) -> bool:
        return all(labels.get(name) == value for name, value in self.labels)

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
        return self._has_labels(call.labels)


def _names(given: str | None, id: str) -> bool:
    return given in (id, short_id(id))
