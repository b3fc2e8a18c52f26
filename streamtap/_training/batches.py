"""Cuts a ledger into batches of whole rollouts, each small enough for one task."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from .._core.record import Record
from .._core.workers import batched
from .._ledger import Shelf, index
from .._rollouts import Rollout, rollouts
from .unlabelled import Unlabelled

_CALLS = 128


class Part(NamedTuple):
    """Calls that link to no others."""

    group: Shelf | None
    """Those with a label, which the worker reads."""
    records: list[Record]


def rollouts_of(batch: list[Part]) -> Iterator[Rollout]:
    for group, records in batch:
        yield from rollouts([*(group.records() if group else ()), *records])


def batches(ledger: Path) -> Iterator[list[Part]]:
    return batched(parts(ledger), _calls_in, _CALLS)


def _calls_in(part: Part) -> int:
    return len(part.records) + (part.group.calls if part.group else 0)


def parts(ledger: Path) -> Iterator[Part]:
    with closing(Unlabelled()) as unlabelled:
        for group in index(ledger):
            if group.rollout is None:
                unlabelled.add_all(group.records())
            else:
                yield Part(group, unlabelled.take_other_sides(group.records()))
        for records in unlabelled.sets():
            yield Part(None, records)
