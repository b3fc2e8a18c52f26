"""Counts what a ledger is given, once for each call and never for each token."""

from collections import Counter

from msgspec import Struct

from ..._core.record import Record

_WEAKEST_FIRST = ("conflict", "partial", "absent", "unverified", "exact")


class Stats(Struct, frozen=True, kw_only=True):
    """What one process has given a ledger since it was opened. `Ledger.stats` returns it."""

    calls: dict[str, int] = {}
    """Ended calls by verdict: that of the call's weakest choice, or `absent` if it has none."""
    findings: dict[str, int] = {}
    """Their findings, by code."""
    supply: dict[str, int] = {}
    """The calls made with `supply=`, by `Record.supply`."""
    lost: int = 0
    """Records that could not be stored. They are counted among `calls` too."""
    queued: int = 0
    """Records that wait to be stored."""
    queued_bytes: int = 0
    """Roughly the memory that the queue holds."""


class Counts:
    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.findings: Counter[str] = Counter()
        self.supply: Counter[str] = Counter()

    def add(self, record: Record) -> None:
        verdicts = {choice.verdict for choice in record.choices}
        self.calls[next((v for v in _WEAKEST_FIRST if v in verdicts), "absent")] += 1
        for finding in record.findings:
            self.findings[finding.code] += 1
        if record.supply is not None:
            self.supply[record.supply] += 1
