"""Picks the calls to show."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .._core.record import Record
from .._rollouts import Rollout
from .calls import Call, calls_of, short_id


class Selection(NamedTuple):
    rollout: Rollout
    calls: list[Call]

    @property
    def label(self) -> str | None:
        return self.rollout.labels.get("rollout")

    @property
    def name(self) -> str:
        return f"rollout {short_id(self.rollout.id) if self.label is None else self.label}"

    @property
    def size(self) -> int:
        return len(self.rollout.links)


class Filters(NamedTuple):
    """A call must meet them all. One of `verdicts` is enough."""

    rollout: str | None = None
    call: str | None = None
    labels: Sequence[tuple[str, str]] = ()
    verdicts: Sequence[str] = ()

    def select(self, rollouts: Iterable[Rollout]) -> Iterator[Selection]:
        for rollout in rollouts:
            unlabelled = "rollout" not in rollout.labels
            if self.rollout in (None, rollout.id) or (
                unlabelled and _names(self.rollout, rollout.id)
            ):
                calls = [call for call in calls_of(rollout) if self._takes(call.record)]
                if calls:
                    yield Selection(rollout, calls)

    def _takes(self, record: Record) -> bool:
        if self.call not in (None, record.response_id) and not _names(self.call, record.id):
            return False
        if self.verdicts and not any(choice.verdict in self.verdicts for choice in record.choices):
            return False
        return all(record.labels.get(name) == value for name, value in self.labels)


def _names(given: str | None, id: str) -> bool:
    return given in (id, short_id(id))
