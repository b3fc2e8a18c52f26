"""One call that an ASGI app serves: the `receive` and `send` that the app is given for it."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any, TypeVar
from urllib.parse import quote

import anyio

from .._core.deltas import Fault
from .._core.labels import _ambient
from .._engines import SideReply, SideRequest
from .call import LiveCall
from .findings import CLIENT_LEFT, STREAM_INTERRUPTED
from .pending import PendingCall
from .steering import BODY_HEADERS, JSON_HEADERS, OUTDATED_HEADERS, Rewriter, rewriter_for

T = TypeVar("T")
Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Any, Any, Any], Awaitable[None]]
Headers = Iterable[tuple[bytes, bytes]]

_DISCONNECTED = STREAM_INTERRUPTED.fault("The client disconnected")
_LEFT = CLIENT_LEFT.fault("The client had left before the reply was over")


class ServedCall:
    def __init__(
        self, pending: PendingCall, receive: Receive, send: Send, fault: Fault | None
    ) -> None:
        self._pending = pending
        self._receive = receive
        self._send = send
        self._faults = [fault] if fault else []  # for a call that has not begun
        self._outside = _ambient.get()
        self._call: LiveCall | None = None
        self._listener: _Listener | None = None
        self._unread: deque[Message] = deque()  # what the app is to get before the server's next
        self._steering = False  # the request is being read for a plan, so the call cannot begin
        self._refused = False  # this response is dropped, and another plan will be tried
        self._rewriter: Rewriter | None = None
        self._hold: Callable[[object], bool] | None = None
        self._unsent: int | None = None  # of the `Content-Length`

    async def run_steered(self, app: App, scope: Scope) -> None:
        """Read the whole request, and give the app what the plan makes of it."""
        pending, self._steering = self._pending, True
        own = [await self.receive()]
        while own[-1].get("more_body") and not pending.is_too_large:
            own.append(await self.receive())
        if self._listener is not None:
            await pending.steer_async("", lambda side: _send_aside(app, scope, side))
        self._steering = False
        self._begin()
        if pending.failure:
            status, body = pending.failure
            headers = [(b"content-type", b"application/json")]
            await self.send({"type": "http.response.start", "status": status, "headers": headers})
            await self.send({"type": "http.response.body", "body": body})
            return
        while True:
            if (plan := pending.changed) is None:
                self._unread = deque(own)
                await app(scope, self.receive, self.send)
            else:
                self._unread = deque([_request_message(plan.body)])
                await app(_scope_for(scope, "POST", plan.path, plan.body), self.receive, self.send)
            if not self._refused:
                return
            self._refused = False

    async def receive(self) -> Message:
        if self._unread:
            return self._unread.popleft()
        listener = self._listener
        message = await (listener.next_message() if listener else self._unlabelled(self._receive))
        if message["type"] == "http.disconnect":
            self._settle().end(_DISCONNECTED)
        elif message["type"] == "http.request" and listener is None:
            self._pending.add(message.get("body"))
            if not message.get("more_body"):
                self._listener = _Listener(self._listen)
                if not self._steering:
                    self._begin()
        return message

    async def send(self, message: Message) -> None:
        if (hold := self._hold) and message.get("more_body") and hold(message.get("body")):
            if self._rewriter is None:
                await self._send(message)
            elif body := self._rewriter.feed(message["body"]):
                await self._send({**message, "body": body})
        elif message["type"] == "http.response.start":
            self._refused = self._pending.fall_back(message["status"])
            if not self._refused:
                await self._send(self._start(message))
        elif self._refused:
            pass
        elif message["type"] == "http.response.body":
            await self._send_body(message)
        else:
            await self._send(message)

    async def finish(self, error: BaseException | None) -> None:
        if self._listener is not None:
            self._listener.stop()
            self._listener = None  # it refers back to this, which would keep the record in memory
        call = self._settle()
        call.end(error)
        if not isinstance(error, GeneratorExit):  # a coroutine that is being collected
            await call.wait_shielded()

    async def _send_body(self, message: Message) -> None:
        call = self._call or self._begin()
        body, more = message.get("body", b""), message.get("more_body")
        held = call.feed(body)
        if self._unsent is not None:
            self._unsent -= len(body)
        # A client that knows the length is done at the last byte, whatever `more_body` says.
        if held or not more or self._unsent == 0:
            call.end()
            await call.wait_async()
        if (rewriter := self._rewriter) is not None:
            body = rewriter.feed(bytes(body)) + (b"" if more else rewriter.close())
            if more and not body:
                return
            message = {**message, "body": body}
        await (self._send(message) if more else self._unlabelled(self._send, message))

    async def _listen(self) -> Message:
        """The record goes on until the app hears of it too, so that what it samples is counted."""
        message = await self._unlabelled(self._receive)
        if message["type"] == "http.disconnect":
            self._add_fault(_LEFT)
        return message

    def _begin(self) -> LiveCall:
        if self._call is None:
            self._call = self._pending.begin()
            for fault in self._faults:
                self._call.add_fault(fault)
        return self._call

    def _add_fault(self, fault: Fault) -> None:
        if self._call is None:
            self._faults.append(fault)
        else:
            self._call.add_fault(fault)

    def _settle(self) -> LiveCall:
        self._begin()
        return self._pending.settle()

    def _start(self, message: Message) -> Message:
        status, headers = message["status"], message.get("headers", ())
        if not isinstance(headers, list | tuple):  # any iterable is allowed, even a one-shot one
            message = {**message, "headers": (headers := list(headers))}
        encoding = header(headers, b"content-encoding")
        self._settle().start_response(status, encoding)
        length = header(headers, b"content-length")
        self._unsent = int(length) if length.isdecimal() else None
        self._hold = self._begin().shortcut() if self._unsent is None else None
        content_type = header(headers, b"content-type")
        self._rewriter = rewriter_for(self._pending.plan, status, content_type, encoding)
        if self._rewriter is not None:
            message = {**message, "headers": _without(headers, OUTDATED_HEADERS)}
        return message

    async def _unlabelled(self, function: Callable[..., Awaitable[T]], *args: object) -> T:
        """Call the server without this request's labels.

        A server resumes reading its socket in `receive` and in the last `send`. asyncio keeps the
        context of that moment, and starts the connection's next request in it.
        """
        token = _ambient.set(self._outside)
        try:
            return await function(*args)
        finally:
            _ambient.reset(token)


class _Listener:
    """Waits, in a task of its own, for the server's message after the request: the disconnect.

    Many apps never ask for it, and servers take what is sent to a closed connection in silence.
    A reply that nobody got would then look delivered, and be trained on.
    """

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._heard = anyio.Event()
        self._outcome: Message | Exception | None = None
        self.stop = _spawn(self._listen)

    async def next_message(self) -> Message:
        await self._heard.wait()
        outcome, self._outcome = self._outcome, None
        if isinstance(outcome, Exception):
            raise outcome
        if outcome is None:
            return await self._receive()
        if outcome["type"] == "http.disconnect":
            self._outcome = outcome  # for each task that listens, as some servers send it once
        return outcome

    async def _listen(self) -> None:
        try:
            self._outcome = await self._receive()
        except Exception as error:
            self._outcome = error
        finally:
            self._heard.set()


def _spawn(work: Callable[[], Any]) -> Callable[[], object]:
    """Start a task, and return what cancels it. A task group would wrap the app's exceptions."""
    try:
        if asyncio.current_task() is not None:
            return asyncio.create_task(work()).cancel
    except RuntimeError:
        pass
    import trio

    async def cancellable() -> None:
        with scope:
            await work()

    scope = trio.CancelScope()
    trio.lowlevel.spawn_system_task(cancellable)
    return scope.cancel


async def _send_aside(app: App, scope: Scope, side: SideRequest) -> SideReply:
    """Make a request of the app itself, with the caller's credentials."""
    unread, sent, done = [_request_message(side.body)], [], anyio.Event()

    async def receive() -> Message:
        if unread:
            return unread.pop()
        await done.wait()
        return {"type": "http.disconnect"}

    async def send(message: Message) -> None:
        sent.append(message)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            done.set()

    await app(_scope_for(scope, side.method, side.path, side.body), receive, send)
    return SideReply(sent[0]["status"], b"".join(message.get("body", b"") for message in sent))


def _request_message(body: bytes | None) -> Message:
    return {"type": "http.request", "body": body or b"", "more_body": False}


def _scope_for(scope: Scope, method: str, path: str, body: bytes | None) -> Scope:
    added = JSON_HEADERS | {"content-length": str(len(body or b""))}
    headers = _without(scope.get("headers", ()), BODY_HEADERS)
    headers += [(name.encode(), value.encode()) for name, value in added.items()]
    place = {} if path == scope["path"] else {"path": path, "raw_path": quote(path).encode()}
    return {**scope, **place, "method": method, "headers": headers}


def _without(headers: Headers, names: tuple[str, ...]) -> list[tuple[bytes, bytes]]:
    return [(key, value) for key, value in headers if key.decode("latin-1").lower() not in names]


def header(headers: Headers, name: bytes) -> str:
    return ",".join(value.decode("latin-1") for key, value in headers if key.lower() == name)
