"""Drives the first four stages over one response body, with no I/O."""

import logging
import time
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from .._core.deltas import Event, Fault
from .._core.errors import CaptureError, UsageError
from .._core.findings import CAPTURE_FAULT
from .._core.record import Record
from ._body import BodyParser
from ._detector import DialectDetector
from ._merger import DeltaMerger
from ._reconciler import TokenReconciler
from ._reply import Reply


class Capture:
    """Records one call: `feed` it the response body, cut anywhere, then `close` it.

    Nothing in the body can make it raise. A fault in streamtap itself becomes a finding, or with
    `strict=True` an `Error`.

    Args:
        request: The request body. It gives the sampling settings, and the digests that link calls.
        labels: Strings to store with the record, over those of `streamtap.labels`.
        dialect: Read the body as this dialect instead of detecting it.
        http_status: The response's status; from 300 up, the record's status is `error`.
    """

    def __init__(
        self,
        *,
        request: Mapping[str, Any] | bytes | str | None = None,
        labels: Mapping[str, str] | None = None,
        dialect: str | None = None,
        http_status: int | None = None,
        strict: bool = False,
    ) -> None:
        self._parser = BodyParser()
        self._detector = DialectDetector(dialect=dialect)
        self._merger = DeltaMerger()
        self._reconciler = TokenReconciler(request=request, labels=labels, http_status=http_status)
        self._strict = strict
        self._record: Record | None = None
        self._reading = True
        self._fault: Fault | None = None

    @property
    def record(self) -> Record | None:
        """The record, once the terminal event has come or the capture is closed."""
        return self._record

    def feed(self, chunk: bytes | bytearray | memoryview) -> None:
        """Take the next bytes of the body. Those after the terminal event are ignored."""
        if type(chunk) is not bytes:
            chunk = _as_bytes(chunk)
        if self._reading:
            try:
                self._read(self._parser.feed(chunk))
            except Exception as error:
                self._fail(error)

    def close(self) -> Record:
        """The body has ended, properly or not. Closing again returns the same record."""
        if self._reading:
            try:
                self._read(self._parser.close())
                for delta in self._detector.close():
                    self._reconcile(self._merger.feed(delta))
            except Exception as error:
                self._fail(error)
        self._reading = False
        if self._record is None:
            self._record = self._seal()
        return self._record

    def _read(self, events: list[Event]) -> None:
        detector, merger = self._detector, self._merger
        for event in events:
            for delta in detector.feed(event):
                if replies := merger.feed(delta):
                    self._reconcile(replies)
                    return

    def _reconcile(self, replies: list[Reply]) -> None:
        for reply in replies:
            self._reading = False
            (self._record,) = self._reconciler.feed(reply)

    def _seal(self) -> Record:
        try:
            for reply in self._merger.close():
                return self._reconciler.feed(reply)[0]
        except Exception as error:
            self._fail(error)
        findings = (self._fault.finding,) if self._fault else ()
        return replace(self._begin_mark, findings=findings, ended_at=time.time())

    def _fail(self, error: Exception) -> None:
        """Stay failed: a stage that raised may have lost a token, so nothing more is read."""
        self._reading = False
        first = self._fault is None
        self._fault = CAPTURE_FAULT.fault(f"streamtap failed with {error!r:.200}")
        self._merger.feed(self._fault)
        if self._strict:
            raise CaptureError(self._fault.finding.message) from error
        if first:
            logging.getLogger("streamtap").error("Capture stopped recording", exc_info=error)

    # For the rest of the package:

    @property
    def _begin_mark(self) -> Record:
        """The record that stands for this call until it ends."""
        return self._reconciler._begun

    @property
    def _waits_for_done(self) -> bool:
        """The first token has been timed, and nothing but `[DONE]` can now end the record."""
        dialect = self._detector._dialect
        return dialect is not None and dialect.ends_with_done and self._merger._flowing

    def _feed_events(self, events: list[Event]) -> None:
        """`feed`, for a caller that has had to parse the events itself."""
        if self._reading:
            try:
                self._read(events)
            except Exception as error:
                self._fail(error)

    def _add_fault(self, fault: Fault) -> None:
        """Report what only the carrier of the bytes can know, such as a broken connection."""
        self._merger.feed(fault)

    def _set_http_status(self, http_status: int) -> None:
        """For a capture that began before the response did."""
        self._reconciler._begun = replace(self._begin_mark, http_status=http_status)


def _as_bytes(chunk: object) -> bytes:
    if isinstance(chunk, bytes | bytearray | memoryview):
        return bytes(chunk)
    raise UsageError(f"Capture takes the body's bytes, not {type(chunk).__name__}")
