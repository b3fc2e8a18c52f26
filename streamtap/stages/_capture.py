"""Drives the stages over one response body, with no I/O."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from inspect import iscoroutinefunction
from typing import Any

from msgspec.structs import replace

from .._core.deltas import Fault
from .._core.errors import CaptureError, UsageError
from .._core.findings import REQUEST_UNREADABLE, STAGE_FAILED
from .._core.record import Record
from .._wire.dialects import DialectOption, dialect_named
from .._wire.dialects.base import Dialect
from .._wire.request import Request
from ._body import BodyParser
from ._checks import check_output
from ._detector import DialectDetector
from ._driver import Driver, Stage, Work, failed_with
from ._merger import DeltaMerger
from ._reconciler import TokenReconciler

StagesHook = Callable[[list[Stage]], Iterable[Stage]]
"""The `stages=` option: takes a call's four new stages, and returns those to run."""

logger = logging.getLogger("streamtap")


class Capture:
    """Records one call: `feed` it the response body, cut anywhere, then `close` it.

    Nothing in the body can make it raise. A fault in streamtap itself, or in a stage of yours,
    becomes a finding, or with `strict=True` an `Error`.

    Args:
        request: The request body. It gives the sampling settings, and the digests that link calls.
        labels: Strings to store with the record, over those of `streamtap.labels`.
        dialect: Read the body as this dialect instead of detecting it: a name, or a subclass of
            `streamtap.stages.Dialect`.
        http_status: The response's status; from 300 up, the record's status is `error`.
        stages: Called with a new `[parser, detector, merger, reconciler]`, and returns the stages
            to run. If one after the reconciler fails, the record is its begin mark and a finding.
        keep_messages: Give the record the request's `messages` and `tools`.
    """

    def __init__(
        self,
        *,
        request: Mapping[str, Any] | bytes | str | Request | None = None,
        labels: Mapping[str, str] | None = None,
        dialect: DialectOption = None,
        http_status: int | None = None,
        strict: bool = False,
        stages: StagesHook | None = None,
        keep_messages: bool = False,
    ) -> None:
        check_options(dialect=dialect, stages=stages)
        self._strict = strict
        self._record: Record | None = None
        self._reading = True
        self._reported = 0  # how many of the driver's failures have been logged or raised
        self._hook_fault: Fault | None = None
        self._detector, merger = DialectDetector(dialect=dialect), DeltaMerger()
        if isinstance(dialect, type):
            request = self._as_chat(dialect, request, merger)
        self._reconciler = TokenReconciler(
            request=request, labels=labels, http_status=http_status, keep_messages=keep_messages
        )
        self._default: list[Stage] = [BodyParser(), self._detector, merger, self._reconciler]
        line = self._default if stages is None else self._run_hook(stages)
        self._driver = Driver(line, may_wait=False, merger=merger)
        self._merger = self._driver.merger or merger
        # Whether nothing but our own stages sees the stream before it is a record.
        self._plain = all(map(_same, line, self._default)) and len(line) >= len(self._default)
        if not self._plain and (at := self._driver.place_of(TokenReconciler)) is not None:
            self._reconciler = line[at]  # type: ignore[assignment]
            self._reconciler._keep_messages |= keep_messages

    @property
    def record(self) -> Record | None:
        """The record, once the terminal event has come or the capture is closed."""
        return self._record

    def feed(self, chunk: bytes | bytearray | memoryview) -> None:
        """Take the next bytes of the body. Those after the terminal event are ignored."""
        if type(chunk) is not bytes:
            chunk = _as_bytes(chunk)
        if self._reading:
            work = self._driver.feed((chunk,))
            if work is not None or self._driver.failures:
                self._finish(work)

    def close(self) -> Record:
        """The body has ended, properly or not. Closing again returns the same record."""
        if self._record is None:
            self._reading = False
            for _ in self._driver.close():
                pass
            self._record = self._outcome()
            self._report_failures()
        return self._record

    def _finish(self, work: Work | None) -> None:
        """Do what the driver left, and stop at the terminal event or at a stage's failure."""
        for _ in work or ():
            pass
        if self._merger._done:
            self.close()
        elif self._driver.failures:
            self._reading = False
            self._report_failures()

    def _outcome(self) -> Record:
        """The one record that the stages gave, or else the begin mark with the reason."""
        failures, output = self._driver.failures, self._driver.output
        faults = [self._hook_fault] if self._hook_fault else [f.fault for f in failures]
        # A stage after the reconciler may be there to redact, so nothing may get past it unseen.
        judged_at = self._driver.place_of(TokenReconciler) or 0
        withheld = self._hook_fault or any(failure.stage >= judged_at for failure in failures)
        refusal = None if withheld else self._refusal(output)
        if not withheld and refusal is None:
            record: Record = output[0]
            late = tuple(failure.fault.finding for failure in failures if not failure.in_record)
            if late or record.id != self._reconciler._begun.id:
                # Under another id, it would leave its begin mark behind as a lost call.
                record = replace(
                    record, id=self._reconciler._begun.id, findings=record.findings + late
                )
            return record
        if refusal is not None and not faults:
            self._hook_fault = STAGE_FAILED.fault(f"The stages {failed_with(refusal)}")
            self._record = self._outcome()
            self._report(self._hook_fault, refusal)
            return self._record
        findings = tuple(fault.finding for fault in faults)
        return replace(self._reconciler._begun, findings=findings, ended_at=time.time())

    def _refusal(self, output: list[Any]) -> UsageError | None:
        """Why what the stages gave cannot be stored. A record from ours alone always can."""
        if len(output) == 1 and self._plain and len(self._driver.stages) == len(self._default):
            return None
        try:
            check_output(output)
        except UsageError as error:
            return error
        return None

    def _report_failures(self) -> None:
        fresh, self._reported = self._driver.failures[self._reported :], len(self._driver.failures)
        for failure in fresh:
            self._report(failure.fault, failure.error)

    def _report(self, fault: Fault, error: Exception) -> None:
        if self._strict:
            raise CaptureError(fault.finding.message) from error
        logger.error("Capture failed; the stream goes on", exc_info=error)

    def _run_hook(self, hook: StagesHook) -> list[Stage]:
        try:
            line = hook(list(self._default))
            line = list(line) if isinstance(line, Iterable) else line
        except Exception as error:
            self._reading = False
            self._hook_fault = STAGE_FAILED.fault(f"The `stages` function {failed_with(error)}")
            self._report(self._hook_fault, error)
            return self._default
        return checked_stages(line)

    def _as_chat(self, dialect: type[Dialect], request: Any, merger: DeltaMerger) -> Any:
        if request is None or dialect.request_as_chat is Dialect.request_as_chat:
            return request
        if (body := Request.of(request).body) is None:
            return request  # the reconciler will say what is wrong with it
        try:
            return dict(dialect.request_as_chat(dict(body)))
        except Exception as error:
            what = f"{dialect.__name__}.request_as_chat {failed_with(error)}"
            merger.feed(fault := REQUEST_UNREADABLE.fault(what))
            self._report(fault, error)
            return None


def check_options(*, dialect: DialectOption = None, stages: object = None) -> None:
    """Refuse, before any call is made, what could not work for any."""
    if dialect is not None:
        dialect_named(dialect)
    if stages is not None and (not callable(stages) or iscoroutinefunction(stages)):
        raise UsageError(
            "stages must be a plain function that takes the list of default stages and returns "
            f"a list, as each call needs stages of its own; this is a {type(stages).__name__}"
        )


def checked_stages(line: object) -> list[Stage]:
    """What a `stages` function returned, if it can be run."""
    if not isinstance(line, list | tuple) or not line:
        raise UsageError(f"The `stages` function must return a list of stages, not {line!r:.60}")
    for stage in line:
        methods = getattr(stage, "feed", None), getattr(stage, "close", None)
        if isinstance(stage, type):
            raise UsageError(f"A stage must be an instance, not the class {stage.__name__}")
        if not all(map(callable, methods)):
            raise UsageError(f"A stage needs `feed` and `close`; {type(stage).__name__} lacks one")
        if any(map(iscoroutinefunction, methods)):
            raise UsageError(f"{type(stage).__name__} is async, which only `pipe` allows")
    return list(line)


def _same(stage: Stage, default: Stage) -> bool:
    return stage is default


def _as_bytes(chunk: object) -> bytes:
    if isinstance(chunk, bytes | bytearray | memoryview):
        return bytes(chunk)
    raise UsageError(f"Capture takes the body's bytes, not {type(chunk).__name__}")
