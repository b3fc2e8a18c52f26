"""Collects faults in bounded memory."""

from collections import Counter

from msgspec.structs import replace

from .._core.deltas import Fault
from .._core.limits import MAX_FINDINGS_PER_CODE


class FaultLog:
    """Keeps the first faults of each kind and counts the rest, so no kind is ever forgotten."""

    def __init__(self) -> None:
        self._kept: list[Fault] = []
        self._seen: Counter[object] = Counter()
        self._first_dropped: dict[object, Fault] = {}

    def add(self, fault: Fault) -> None:
        kind = (fault.finding.code, fault.finding.choice, fault.verdict)
        self._seen[kind] += 1
        if self._seen[kind] <= MAX_FINDINGS_PER_CODE:
            self._kept.append(fault)
        else:
            self._first_dropped.setdefault(kind, fault)

    def faults(self) -> tuple[Fault, ...]:
        summaries = []
        for kind, fault in self._first_dropped.items():
            more = self._seen[kind] - MAX_FINDINGS_PER_CODE - 1
            message = fault.finding.message + (f" (And {more} more like it.)" if more else "")
            summaries.append(replace(fault, finding=replace(fault.finding, message=message)))
        return (*self._kept, *summaries)
