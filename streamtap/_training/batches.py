"""Cuts a ledger into batches of whole rollouts, each small enough for one task."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import compress, islice
from pathlib import Path
from typing import NamedTuple

from .._core.record import Record
from .._core.workers import batched
from .._ledger import RolloutEntries, Sink, load_rollouts, open_reader
from .._rollouts import Rollout, rollouts
from .partition import Partition

_CALLS = 128


class Part(NamedTuple):
    """Calls that have nothing to do with any others."""

    stored_rollouts: list[RolloutEntries]
    """Those with a label, which the worker reads. Several, if they hold recordings of one call."""
    records: list[Record]
    """Those with none."""


def rollouts_of(batch: list[Part], *, display: bool = True) -> Iterator[Rollout]:
    """Without `display`, records may lack `tokens` and `top_logprobs`."""
    stored_rollouts = [stored for part in batch for stored in part.stored_rollouts]
    contents = iter(list(load_rollouts(stored_rollouts, display=display)))
    for part in batch:
        records, episodes = list(part.records), []
        for labelled, episode in islice(contents, len(part.stored_rollouts)):
            records += labelled
            episodes += [episode] if episode else []
        yield from rollouts(records, episodes)


def batches(ledger: Path | Sink) -> Iterator[list[Part]]:
    return batched(parts(ledger), _calls_in, _CALLS)


def _calls_in(part: Part) -> int:
    return len(part.records) + sum(stored.calls or 1 for stored in part.stored_rollouts)


def parts(ledger: Path | Sink) -> Iterator[Part]:
    """Those with a label in the order of its first use, and then the others."""
    with open_reader(ledger) as reader, closing(Partition()) as partition:
        reader.report_skipped()
        for record in reader.records(None):
            partition.add_unlabelled(record)
        stored_rollouts, waiting = reader.by_rollout(), dict[int, list[RolloutEntries]]()
        for stored in stored_rollouts:
            if stored.shared or partition.has_unnamed_kin:
                for root, kin in _by_kin([stored, *stored_rollouts], partition).items():
                    labelled = (record for own, _ in load_rollouts(kin) for record in own)
                    if (records := partition.take(root, labelled)) is None:
                        waiting[root] = kin
                    else:
                        yield Part(kin, records)
            else:
                yield Part([stored], [])
        rest, joined = partition.rest(), defaultdict[int, list[RolloutEntries]](list)
        for number, kin in waiting.items():
            joined[partition.root(number)] += kin
        yield from (Part(joined.pop(root, []), records) for root, records in rest)


def _by_kin(
    stored_rollouts: list[RolloutEntries], partition: Partition
) -> dict[int, list[RolloutEntries]]:
    """A later one may be kin to the first, so all that may have kin are read before it goes."""
    may_have_kin = [bool(stored.shared or partition.has_unnamed_kin) for stored in stored_rollouts]
    contents = load_rollouts(list(compress(stored_rollouts, may_have_kin)), display=False)
    numbers = [
        partition.add_rollout(next(contents)[0] if read else (), stored.shared)
        for stored, read in zip(stored_rollouts, may_have_kin, strict=True)
    ]
    partition.settle_kin()
    sets: defaultdict[int, list[RolloutEntries]] = defaultdict(list)
    for stored, number in zip(stored_rollouts, numbers, strict=True):
        sets[partition.root(number)].append(stored)
    return sets
