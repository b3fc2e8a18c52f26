"""One live call on its way to the ledger.

Invariants:
- It commits exactly one record, whichever thread ends it, and however often.
- Ending is synchronous, so cancellation cannot lose a record. Only waiting can be interrupted.
- Unless it is strict, nothing here raises once the call has begun.
"""

import json
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import anyio
from msgspec.structs import replace

from .._core.deltas import Fault
from .._core.errors import CaptureError, Error, UsageError
from .._core.findings import CAPTURE_FAULT, RESPONSES_MIXED
from .._core.record import Record
from .._engines import Plan
from .._ledger import Commit, Intake, Ledger, RawCall
from .._ledger.errors import StorageError
from .._wire.codings import Decode, Undecodable, decoder_for
from .._wire.dialects import DialectOption
from .._wire.request import Request
from ..stages._call import new_record_id
from ..stages._capture import StagesHook
from ..stages._hosted import HostedCapture
from .batch import Batch
from .findings import BODY_UNDECODABLE, CHUNK_NOT_BYTES, CLIENT_LEFT, STREAM_INTERRUPTED
from .sequel import Sequel

RequestBody = Request | Mapping[str, Any] | bytes | str | None

logger = logging.getLogger("streamtap")

calls_of_app: ContextVar["WeakValueDictionary[str, LiveCall] | None"] = ContextVar(
    "streamtap.calls", default=None
)
"""Inside a `TapMiddleware`: the calls that it is to store when its server shuts down."""


class LiveCall:
    """A `Capture` with its begin mark and its commit. The carrier feeds it, ends it and waits."""

    _open = False  # also for `__del__`, if `__init__` raises

    def __init__(
        self,
        ledger: Ledger | None,
        *,
        request: RequestBody = None,
        labels: Mapping[str, str] | None = None,
        dialect: DialectOption = None,
        http_status: int | None = None,
        strict: bool = False,
        stages: StagesHook | None = None,
        credentials: Sequence[str] = (),
    ) -> None:
        self.ledger = ledger
        self.record: Record | None = None
        self._intake = intake = None if ledger is None else Intake(ledger)
        self._strict = strict or (intake is not None and intake.strict)
        self._request, self._dialect, self._stages = request, dialect, stages
        self._credentials = credentials
        self._plan: Plan | None = None
        self._faults: list[Fault] = []  # for a capture that takes this one's place
        self._capture = self._new_capture(labels, http_status)
        self._sequel: Sequel | LiveCall | None = None  # from the terminal event to the body's end
        self._batch = Batch(self._capture)
        keep_raw = intake is not None and intake.keep_raw
        self._raw_request = _serialised(request) if keep_raw else None
        self._raw_body = bytearray() if keep_raw else None
        self._plain = not keep_raw  # chunks need no decoding and no copy
        self._decode: Decode | None = None
        self.commit: Commit | None = None
        """The record's, until someone has waited for it."""
        self.marked: Commit | None = None
        """The begin mark's."""
        self.vouches_for_serving = False
        """Set by a server that holds a turn back to store it. It then calls `end_serving`."""
        self._is_serving = False
        self._lock = threading.RLock()  # `Ledger.close` may seal from any thread
        self._pid = os.getpid()
        self._open = True
        if intake is not None:
            intake.track(self)
            self.marked = intake.begin(self._capture.begin_mark)
        if (running := calls_of_app.get()) is not None:
            running[self._capture.begin_mark.id] = self

    @property
    def labels(self) -> Mapping[str, str]:
        return self._capture.begin_mark.labels

    def follow(self, plan: Plan) -> None:
        """Have the record say what came of the way in which the request was steered."""
        if self._open and plan.request is not self._request:  # it is not the first that was made
            mark, self._request = self._capture.begin_mark, plan.request
            self._capture = self._new_capture(mark.labels, mark.http_status)
            self._capture.change_begin_mark(id=mark.id, started_at=mark.started_at)
            self._batch = Batch(self._capture)
        self._plan = plan
        self._capture.amend_with(plan.finish)
        for fault in plan.faults:
            self.add_fault(fault)

    def reopen(
        self,
        labels: Mapping[str, str],
        dialect: DialectOption,
        stages: StagesHook | None,
        strict: bool,
    ) -> None:
        """Add a `tap`'s options to those of `attach`. Only labels can follow the first byte."""
        with self._lock:
            mark = self._capture.begin_mark
            self._strict |= strict
            if not self._open:
                return
            if dialect or stages:
                self._dialect = dialect or self._dialect
                self._stages = _in_turn(self._stages, stages)
                self._capture = self._new_capture(labels, mark.http_status)
                self._batch = Batch(self._capture)
            self._capture.change_begin_mark(
                id=mark.id, started_at=mark.started_at, labels=dict(labels)
            )
            if self._intake is not None and self.labels != mark.labels:
                self._intake.begin(self._capture.begin_mark)

    def start_response(self, http_status: int, content_encoding: str = "") -> None:
        self._capture.change_begin_mark(http_status=int(http_status))
        self._decode = decoder_for(content_encoding)
        self._plain = self._decode is None and self._raw_body is None

    def shortcut(self) -> Callable[[object], bool] | None:
        """A function that takes most chunks in `feed`'s place, and says whether it did."""
        return self._batch.hold if self._plain else None

    def add_fault(self, fault: Fault) -> None:
        if self.record is None:
            self._faults.append(fault)
            self._capture.add_fault(fault)

    def feed(self, chunk: object) -> bool:
        """Take the next chunk. If this returns true, wait before you release it."""
        if self._plain and self._batch.hold(chunk):
            return False
        with self._lock:
            if not self._open:
                with suppress(Undecodable, _NotBytes):
                    if self._sequel is not None:
                        self._feed_sequel(self._prepare(chunk))
                return False
            try:
                if self._batch.hold(data := self._prepare(chunk)):
                    return False
                after_end = self._batch.feed(data)
            except Undecodable as reason:
                self.end(BODY_UNDECODABLE.fault(f"The body cannot be decoded: {reason}"))
            except Exception as error:
                self._fail(error)
            else:
                if self._capture.record is None:
                    return False
                request = self._request
                self.end()
                if self._intake is not None:
                    self._sequel, self._request = Sequel(self._dialect), request
                    self._feed_sequel(after_end)
        return True

    def _feed_sequel(self, data: bytes) -> None:
        if isinstance(self._sequel, Sequel) and self._sequel.shows_a_reply(data):
            data, self._sequel = self._sequel.body, self._second_call()
        if isinstance(self._sequel, LiveCall):
            self._sequel.feed(data)

    def _second_call(self) -> "LiveCall":
        mark = self._capture.begin_mark
        exchange = {"exchange": new_record_id()} if "exchange" in mark.labels else {}
        second = LiveCall(
            self.ledger,
            request=self._request,
            labels=mark.labels | exchange,
            dialect=self._dialect,
            http_status=mark.http_status,
            stages=self._stages,
            credentials=self._credentials,
        )
        second.add_fault(RESPONSES_MIXED.fault("This reply came after another's terminal event"))
        return second

    def end(self, cause: BaseException | Fault | None = None) -> None:
        """Make the record and queue it for the ledger, unless that has been done."""
        with self._lock:
            if not self._open:
                sequel, self._sequel, self._request = self._sequel, None, None
                if isinstance(sequel, LiveCall):
                    sequel.end(cause)
                    self.commit = sequel.commit  # it is queued behind our own
                return
            self._open = False
            try:
                self._batch.flush()
                if fault := _as_fault(cause):
                    self.add_fault(fault)
                self.record = self._capture.close()
            except Exception as error:
                findings = (_own_fault(error).finding,)
                mark = replace(self._capture.begin_mark, findings=findings, ended_at=time.time())
                self.record = self._capture.record or mark
                self._report(error)
            finally:
                self._store()

    def take_back(self) -> None:
        """The record says that the reply is whole, but the caller was never given its end.

        A stored record does not change. So this stores a second recording of the same call, and a
        call counts as served only if none of its recordings shows otherwise.
        """
        if self._intake is not None and (record := self.record) is not None:
            left = CLIENT_LEFT.finding("The reply was not served, as storing it took too long")
            again = replace(record, id=new_record_id(), findings=(*record.findings, left))
            self.commit = self._intake.commit(again)
            self.end_serving(taken_back_by=again.id)

    def end_serving(self, taken_back_by: str | None = None) -> None:
        """The reply has gone out, or is taken back. Only the first word on it counts."""
        if self._is_serving and self._intake is not None and self.record is not None:
            self._is_serving = False
            self._intake.served(self.record, taken_back_by=taken_back_by)

    def wait(self) -> None:
        """Return when the record is stored or lost, or `commit_timeout` has passed."""
        if (commit := self.commit) is not None:
            commit.wait_up_to(commit.timeout)
            self.stop_waiting()

    async def wait_async(self) -> None:
        if (commit := self.commit) is not None:
            await commit.wait_up_to_async(commit.timeout)
            self.stop_waiting()

    async def wait_shielded(self) -> None:
        """Wait during clean-up, where a cancellation must not replace the exception in flight."""
        if self.commit is not None:
            with anyio.CancelScope(shield=True):
                await self.wait_async()

    def stop_waiting(self, *, quietly: bool = False) -> None:
        """A loss is raised here, once, if the call is strict and has no better way to tell it."""
        commit, self.commit = self.commit, None
        if self._strict and not quietly and commit and (failure := commit.failure) is not None:
            raise StorageError(f"a record was lost: {failure}") from failure

    def _new_capture(
        self, labels: Mapping[str, str] | None, http_status: int | None
    ) -> HostedCapture:
        options: dict[str, Any] = {"dialect": self._dialect, "stages": self._stages}
        options |= {"labels": labels, "http_status": http_status}
        options["keep_messages"] = self._intake is not None and self._intake.keep_messages
        try:
            capture = HostedCapture(request=self._request, strict=self._strict, **options)
        except Error:
            raise
        except Exception as error:  # the request is the one input that the caller did not choose
            self._report(error)
            capture = HostedCapture(**options)
            capture.add_fault(_own_fault(error))
        capture.keep_out(self._credentials)
        if self._plan is not None:
            capture.amend_with(self._plan.finish)
        for fault in self._faults:
            capture.add_fault(fault)
        return capture

    def _prepare(self, chunk: object) -> bytes:
        if not isinstance(chunk, bytes | bytearray | memoryview):
            raise _NotBytes(f"The stream gave a {type(chunk).__name__}, not bytes")
        data = bytes(chunk) if self._decode is None else self._decode(bytes(chunk))
        if self._raw_body is not None:
            self._raw_body += data
        return data

    def _fail(self, error: Exception) -> None:
        not_bytes = isinstance(error, _NotBytes)
        self.end(CHUNK_NOT_BYTES.fault(str(error)) if not_bytes else _own_fault(error))
        self._report(error)

    def _report(self, error: Exception) -> None:
        if not self._strict:
            logger.error("The tap failed; the stream goes on", exc_info=error)
        elif isinstance(error, Error):
            raise error
        else:
            raise CaptureError(_own_fault(error).finding.message) from error

    def _store(self) -> None:
        body, self._raw_body, self._request = self._raw_body, None, None
        if self._intake is not None and self.record is not None:
            raw = None if body is None else RawCall(self._raw_request, bytes(body))
            is_turn = self.record.status == "complete" and "rollout" in self.record.labels
            if is_turn and self.vouches_for_serving:
                self._is_serving = True
                self._intake.serving(self.record)
            try:
                self.commit = self._intake.commit(self.record, raw=raw)
            finally:
                self._intake.untrack(self)

    def seal(self) -> None:
        """End an abandoned call. A forked child leaves those it inherited to its parent.

        It does not ask whether the call is open. Another thread may be halfway through `end`, and
        taking the lock makes `Ledger.close` wait until that record is queued.
        """
        if self._pid == os.getpid():
            self.end()

    def __del__(self) -> None:
        if self._open:
            self.seal()


class _NotBytes(UsageError):
    pass


def check_ledger(ledger: object) -> None:
    if not isinstance(ledger, Ledger):
        raise UsageError(f"ledger must be a streamtap.Ledger, not {type(ledger).__name__}")


def _in_turn(first: StagesHook | None, second: StagesHook | None) -> StagesHook | None:
    if first is None or second is None:
        return first or second
    return lambda default: second(list(first(default)))


def _as_fault(cause: BaseException | Fault | None) -> Fault | None:
    if cause is None or isinstance(cause, Fault):
        return cause
    if isinstance(cause, GeneratorExit | StopIteration | StopAsyncIteration):
        return None
    while isinstance(cause, BaseExceptionGroup):  # as trio gives while it connects
        cause = cause.exceptions[0]
    # The type alone: an exception's message can hold a URL with a key in it.
    return STREAM_INTERRUPTED.fault(f"The call was ended by {type(cause).__name__}")


def _own_fault(error: Exception) -> Fault:
    return CAPTURE_FAULT.fault(f"streamtap failed with {type(error).__name__}")


def _serialised(request: RequestBody) -> bytes | None:
    if isinstance(request, Request):
        request = request.body
    if isinstance(request, str):
        return request.encode(errors="surrogatepass")
    if not isinstance(request, Mapping):
        return None if request is None else bytes(request)
    try:
        return json.dumps(dict(request), default=_as_plain).encode()
    except (TypeError, ValueError, RecursionError):
        return None  # it is not JSON, so it is not what was sent


def _as_plain(value: Any) -> Any:
    """Agents put an SDK's pydantic messages into their next request."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_unset=True)
    return dict(value)
