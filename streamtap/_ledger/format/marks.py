"""Begin marks: the records that stand for calls whose own records are not stored."""

from ..._core.findings import RECORD_MISSING
from ..._core.record import Record

WITHDRAWN = "withdrawn"
"""The `kind` of an entry that cancels a begin mark, as its call went to another rollout."""


def is_mark(record: Record) -> bool:
    return not record.choices and any(f.code == RECORD_MISSING.code for f in record.findings)


def mark_for(record: Record) -> Record:
    """For a call that came finished, so that its loss would still leave a hole."""
    return Record(
        id=record.id,
        labels=record.labels,
        findings=(RECORD_MISSING.finding("This call ended, but its record was lost"),),
        model=record.model,
        started_at=record.started_at,
    )
