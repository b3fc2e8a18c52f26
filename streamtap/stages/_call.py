"""The start of a call: its id, and the record that stands for it until it ends."""

import itertools
import os
import time
from collections.abc import Mapping

from .._core.errors import UsageError
from .._core.findings import RECORD_MISSING
from .._core.labels import current_labels
from .._core.record import Record
from .._wire.request import Request

_serial = itertools.count()


def new_record_id() -> str:
    """Unique across hosts. Ids sort in the order they were made, even within one clock tick."""
    return f"{time.time_ns():016x}{next(_serial) & 0xFFFF:04x}{os.urandom(6).hex()}"


def begin_call(
    labels: Mapping[str, str] | None, request: Request, http_status: int | None
) -> Record:
    """The begin mark: what a reader is given if nothing more is ever learnt of this call."""
    if http_status is not None and not isinstance(http_status, int):
        raise UsageError(f"http_status must be an integer, not {http_status!r}")
    return Record(
        id=new_record_id(),
        labels=current_labels(labels),
        findings=(RECORD_MISSING.finding("This call began, but its record was never stored"),),
        model=request.model,
        http_status=None if http_status is None else int(http_status),
        sampling=request.sampling,
        started_at=time.time(),
    )
