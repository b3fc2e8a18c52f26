"""Cuts a ledger into batches of whole rollouts, each small enough for one task."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import compress, islice
from pathlib import Path
from typing import NamedTuple

from .._core.record import Record
from .._core.workers import batched
from .._ledger import Shelf, Sink, index, read_shelves
from .._rollouts import Rollout, rollouts
from .partition import Partition

_CALLS = 128


class Part(NamedTuple):
    """Calls that have nothing to do with any others."""

    shelves: list[Shelf]
    """Those with a label, which the worker reads. Several, if they hold recordings of one call."""
    records: list[Record]
    """Those with none."""


def rollouts_of(batch: list[Part], *, display: bool = True) -> Iterator[Rollout]:
    """Without `display`, records may lack `tokens` and `top_logprobs`."""
    shelves = [shelf for part in batch for shelf in part.shelves]
    contents = iter(list(read_shelves(shelves, display=display)))
    for part in batch:
        records, episodes = list(part.records), []
        for labelled, episode in islice(contents, len(part.shelves)):
            records += labelled
            episodes += [episode] if episode else []
        yield from rollouts(records, episodes)


def batches(ledger: Path | Sink) -> Iterator[list[Part]]:
    return batched(parts(ledger), _calls_in, _CALLS)


def _calls_in(part: Part) -> int:
    return len(part.records) + sum(shelf.calls or 1 for shelf in part.shelves)


def parts(ledger: Path | Sink) -> Iterator[Part]:
    """Those with a label in the order of its first use, and then the others."""
    with closing(Partition()) as partition:
        shelves, waiting = index(ledger), dict[int, list[Shelf]]()
        for shelf in shelves:
            if shelf.rollout is None:  # it comes first
                for record in shelf.records():
                    partition.add_unlabelled(record)
            elif shelf.shared or partition.has_unnamed_kin:
                for root, kin in _by_kin([shelf, *shelves], partition).items():
                    labelled = (record for member in kin for record in member.records())
                    if (records := partition.take(root, labelled)) is None:
                        waiting[root] = kin
                    else:
                        yield Part(kin, records)
            else:
                yield Part([shelf], [])
        rest, joined = partition.rest(), defaultdict[int, list[Shelf]](list)
        for number, kin in waiting.items():
            joined[partition.root(number)] += kin
        yield from (Part(joined.pop(root, []), records) for root, records in rest)


def _by_kin(shelves: list[Shelf], partition: Partition) -> dict[int, list[Shelf]]:
    """Any later shelf may be kin to the first, so all that may have kin are read before it goes."""
    may_have_kin = [bool(shelf.shared or partition.has_unnamed_kin) for shelf in shelves]
    contents = read_shelves(list(compress(shelves, may_have_kin)), display=False)
    numbers = [
        partition.add_rollout(next(contents)[0] if read else (), shelf.shared)
        for shelf, read in zip(shelves, may_have_kin, strict=True)
    ]
    partition.settle_kin()
    sets: defaultdict[int, list[Shelf]] = defaultdict(list)
    for shelf, number in zip(shelves, numbers, strict=True):
        sets[partition.root(number)].append(shelf)
    return sets
