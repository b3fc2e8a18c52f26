"""`TapMiddleware`: a tap on every generation call that an ASGI app serves."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, MutableMapping
from typing import Any

from .._core.deltas import Fault
from .._core.errors import UsageError
from .._core.labels import _ambient, current_labels
from .._ledger import Ledger
from .._wire.paths import is_generation
from ..stages._call import new_record_id
from .call import LiveCall, check_ledger, logger
from .findings import LABELS_FAILED, STREAM_INTERRUPTED
from .httpx_responses import wait_shielded
from .pending import PendingCall

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Any, Any, Any], Awaitable[None]]

_TAPPED_FOR = "streamtap.ledger"  # in the scope, so that wrapping an app twice records once
_DISCONNECTED = STREAM_INTERRUPTED.fault("The client disconnected")


class TapMiddleware:
    """Records each generation call that `app` serves. Every message passes through as it is.

    The record has the labels `side="served"` and a new `exchange`. A call that the app makes
    through `attach` or `tap` meanwhile has the same labels, but `side="upstream"`.

    Args:
        labels: Takes the request's ASGI scope and returns its labels. A `None` value is left out.
        strict: Raise for streamtap's own faults, which otherwise become findings.
    """

    def __init__(
        self,
        app: App,
        ledger: Ledger,
        *,
        labels: Callable[[Scope], Mapping[str, str | None] | None] | None = None,
        strict: bool = False,
    ) -> None:
        check_ledger(ledger)
        if labels is not None and not callable(labels):
            raise UsageError(f"labels must be a function of the scope, not {type(labels).__name__}")
        self.app = app
        self._ledger = ledger
        self._labels = labels
        self._strict = strict or ledger._strict
        self._logged = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._should_record(scope):
            return await self.app(scope, receive, send)
        own, fault = self._labels_for(scope)
        labels = {"exchange": new_record_id(), **own}
        encoding = _header(scope.get("headers", ()), b"content-encoding")
        served = current_labels({**labels, "side": "served"})
        call = _ServedCall(PendingCall(self._ledger, served, encoding, self._strict), receive, send)
        call.fault = fault
        scope[_TAPPED_FOR] = self._ledger
        token = _ambient.set({**served, "side": "upstream"})
        try:
            await self.app(scope, call.receive, call.send)
        except BaseException as error:
            await call.finish(error)
            raise
        else:
            await call.finish(None)
        finally:
            _ambient.reset(token)
            scope.pop(_TAPPED_FOR, None)

    def _should_record(self, scope: Scope) -> bool:
        return (
            scope["type"] == "http"
            and is_generation(scope.get("method", ""), scope.get("path", ""))
            and scope.get(_TAPPED_FOR) is not self._ledger
        )

    def _labels_for(self, scope: Scope) -> tuple[dict[str, str], Fault | None]:
        try:
            given = (self._labels and self._labels(scope)) or {}
            labels = {name: value for name, value in given.items() if value is not None}
            current_labels(labels)  # checks them
        except Exception as error:
            fault = LABELS_FAILED.fault(f"The labels function failed with {type(error).__name__}")
            if self._strict:
                raise UsageError(fault.finding.message) from error
            if not self._logged:
                self._logged = True
                logger.error("Calls are being recorded without their labels", exc_info=error)
            return {}, fault
        return labels, None


class _ServedCall:
    """The `receive` and `send` that the app is given for one request."""

    def __init__(self, upload: PendingCall, receive: Receive, send: Send) -> None:
        self.fault: Fault | None = None
        self._pending = upload
        self._receive = receive
        self._send = send
        self._outside = _ambient.get()
        self._call: LiveCall | None = None
        self._unsent: int | None = None  # of the `Content-Length`

    async def receive(self) -> Message:
        message: Message = await self._unlabelled(self._receive)
        if message["type"] == "http.request":
            self._pending.add(message.get("body"))
            if not message.get("more_body"):
                self._begin()
        elif message["type"] == "http.disconnect":
            self._begin().end(_DISCONNECTED)
        return message

    async def send(self, message: Message) -> None:
        recording = self._call or self._begin()
        if message["type"] == "http.response.body":
            body = message.get("body", b"")
            held = recording.feed(body)
            more = message.get("more_body")
            if self._unsent is not None:
                self._unsent -= len(body)
            # A client that knows the length is done at the last byte, whatever `more_body` says.
            if held or not more or self._unsent == 0:
                recording.end()
                await recording.wait_async()
                if not more:
                    await self._unlabelled(self._send, message)
                    return
        elif message["type"] == "http.response.start":
            message = self._start(recording, message)
        await self._send(message)

    async def finish(self, error: BaseException | None) -> None:
        recording = self._begin()
        recording.end(error)
        if not isinstance(error, GeneratorExit):  # a coroutine that is being collected
            await wait_shielded(recording)

    def _begin(self) -> LiveCall:
        if self._call is None:
            self._call = self._pending.begin()
            if self.fault is not None:
                self._call.add_fault(self.fault)
        return self._call

    def _start(self, recording: LiveCall, message: Message) -> Message:
        headers = message.get("headers", ())
        if not isinstance(headers, list | tuple):  # any iterable is allowed, even a one-shot one
            message = {**message, "headers": (headers := list(headers))}
        recording.start_response(message["status"], _header(headers, b"content-encoding"))
        length = _header(headers, b"content-length")
        self._unsent = int(length) if length.isdecimal() else None
        return message

    async def _unlabelled(self, function: Callable[..., Awaitable[Any]], *args: object) -> Any:
        """Call the server without this request's labels.

        A server resumes reading its socket in `receive` and in the last `send`. asyncio keeps the
        context of that moment, and starts the connection's next request in it.
        """
        token = _ambient.set(self._outside)
        try:
            return await function(*args)
        finally:
            _ambient.reset(token)


def _header(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> str:
    return ",".join(value.decode("latin-1") for key, value in headers if key.lower() == name)
