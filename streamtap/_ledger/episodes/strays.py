"""Notices calls that belong to no rollout, while an episode's block is open.

A thread pool does not carry labels. An agent that fans its calls out to one leaves an episode that
looks whole and lacks them. Nothing says which open episode such a stray came from, so it counts
against them all.

A call is often recorded more than once, and only one of its records need have the label:

    the client's record     rollout=ep                 response r1
    the proxy's, served     exchange=x                 response r1     no stray, by its response
    the proxy's, upstream   exchange=x                 response r2     goes with the served side
"""

import mmap
import os
import threading
from itertools import count
from typing import NamedTuple

from ..._calls.call import side_of
from ..._core.labels import is_aside
from ..._core.record import Record
from ..._rollouts import is_random

_REMEMBERED = 4096
"""The records of one call come close together, so only so many recent ones are compared."""


class Watch(NamedTuple):
    """Where things stood when a block opened."""

    number: int
    in_children: bytes


class _Stray(NamedTuple):
    number: int
    names: frozenset[str]


class Strays:
    """One for each `Ledger`. Any thread may use it."""

    def __init__(self) -> None:
        # A pool's forked workers inherit the ledger. They leave a sign here, which the parent sees.
        self._in_children = mmap.mmap(-1, 8)
        self._pid = os.getpid()
        self.reset()

    def reset(self) -> None:
        """Forget the open blocks, as a forked child must."""
        self._lock = threading.RLock()
        self._numbers = count(1)
        self._blocks = 0
        self._strays: dict[str, _Stray] = {}
        """By record id, oldest first."""
        self._claimed: dict[str, None] = {}
        """The response ids and exchanges of records that have a rollout, oldest first."""

    def watch(self) -> Watch:
        with self._lock:
            self._blocks += 1
            return Watch(next(self._numbers), self._in_children[:])

    def any_since(self, watch: Watch) -> bool:
        """Whether there was a stray since `watch` began."""
        with self._lock:
            here = any(stray.number > watch.number for stray in self._strays.copy().values())
        return here or self._in_children[:] != watch.in_children

    def unwatch(self) -> None:
        with self._lock:
            self._blocks -= 1
            if not self._blocks:
                self._strays, self._claimed = {}, {}

    def see(self, record: Record, *, finished: bool) -> None:
        """Take note of a begin mark or a record."""
        has_a_home = "rollout" in record.labels or is_aside(record.labels)
        side = side_of(record)
        if finished and not has_a_home and side is None and os.getpid() != self._pid:
            self._in_children[:] = os.urandom(8)
        with self._lock:
            if not self._blocks:
                return
            if has_a_home:
                self._claim(record)
            elif side == "upstream":
                self._hand_outwards(record)
            elif finished or side is None:  # a proxy learns the response id only at the end
                self._add(record)

    def _add(self, record: Record) -> None:
        names = _names_of(record)
        self._strays.pop(record.id, None)
        if not any(name in self._claimed for name in names):
            self._strays[record.id] = _Stray(next(self._numbers), names)
            _keep_recent(self._strays)

    def _claim(self, record: Record) -> None:
        names = _names_of(record)
        self._strays.pop(record.id, None)  # a tap can give a running call its labels
        self._strays = {
            id: it for id, it in self._strays.copy().items() if it.names.isdisjoint(names)
        }
        for name in names:
            self._claimed[name] = None
            _keep_recent(self._claimed)

    def _hand_outwards(self, upstream: Record) -> None:
        """What an inner proxy served to an outer one is a stray only if the outer's reply is."""
        exchange = upstream.labels["exchange"]
        self._strays = {
            id: stray
            for id, stray in self._strays.copy().items()
            if upstream.response_id not in stray.names or exchange in stray.names
        }


def _names_of(record: Record) -> frozenset[str]:
    """What a record shares with the other records of its call."""
    response = record.response_id if is_random(record.response_id or "") else None
    return frozenset(filter(None, (response, record.labels.get("exchange"))))


def _keep_recent(recent: dict[str, _Stray] | dict[str, None]) -> None:
    if len(recent) > _REMEMBERED:
        del recent[next(iter(recent))]
