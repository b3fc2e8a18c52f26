"""The public `rollouts`, which also reads a ledger."""

import os
from collections.abc import Iterable

from msgspec.structs import replace

from .. import _rollouts
from .._core.record import Record
from .._ledger import Sink, read
from .._ledger.reading import Calls, StrPath
from .._rollouts import Rollout


def rollouts(records: StrPath | Sink | Iterable[Record]) -> list[Rollout]:
    """Group calls by their `rollout` label, and link the calls of each.

    Calls without that label are grouped by their links. Rollouts are in the order they began.

    Args:
        records: A ledger's path, a `Sink`, or records in any order. Records from `read` know
            their episodes, also after you have filtered or pickled them. Only an episode with no
            calls needs the ledger, or the very iterator that `read` returns.
    """
    if isinstance(records, str | os.PathLike | Sink):
        records = read(records)
    if not isinstance(records, Calls):
        return _rollouts.rollouts(records)
    calls = list(records)
    # A prune may have taken some of an episode's calls after its state was read.
    ids = {call.id for call in calls}
    episodes = [replace(one, missing=one.missing | (one.calls - ids)) for one in records.episodes()]
    return _rollouts.rollouts(calls, episodes)
