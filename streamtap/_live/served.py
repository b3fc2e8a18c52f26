"""One call that an ASGI app serves unsteered: the `receive` and `send` that it is given."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import anyio
import sniffio

from .._core.labels import only_labels
from .asgi import Message, Receive, Send, header
from .findings import CLIENT_DISCONNECTED, CLIENT_LEFT
from .pending import PendingCall

T = TypeVar("T")

_LEFT = CLIENT_LEFT.fault("The client had left before the reply was over")


class ServedCall:
    def __init__(
        self, pending: PendingCall, receive: Receive, send: Send, outside: Mapping[str, str]
    ) -> None:
        """`outside` are the labels that were in force before this request's."""
        self._pending = pending
        self._receive = receive
        self._send = send
        self._outside = outside
        self._listener: _Listener | None = None
        self._hold: Callable[[object], bool] | None = None
        self._unsent: int | None = None  # of the `Content-Length`
        self._is_storing = False  # the record is made, and the end of the reply is held back

    async def receive(self) -> Message:
        listener = self._listener
        message = await (listener.next_message() if listener else self._unlabelled(self._receive))
        if message["type"] == "http.disconnect":
            self._pending.begin().end(CLIENT_DISCONNECTED)
        elif message["type"] == "http.request" and listener is None:
            self._pending.add(message.get("body"))
            if not message.get("more_body"):
                self._listener = _Listener(self._listen)
                self._pending.begin()
        return message

    async def send(self, message: Message) -> None:
        if (hold := self._hold) and message.get("more_body") and hold(message.get("body")):
            await self._send(message)
        elif message["type"] == "http.response.start":
            await self._send(self._start(message))
        elif message["type"] == "http.response.body":
            await self._send_body(message)
        else:
            await self._send(message)

    async def finish(self, error: BaseException | None) -> None:
        if self._listener is not None:
            self._listener.stop()
            self._listener = None  # it refers back to this, which would keep the record in memory
        call = self._pending.begin()
        call.end(error)
        self._take_back_if_storing()
        call.end_serving()
        if not isinstance(error, GeneratorExit):  # a coroutine that is being collected
            await call.wait_shielded()

    async def _send_body(self, message: Message) -> None:
        call = self._pending.begin()
        body, more = message.get("body", b""), message.get("more_body")
        held = call.feed(body)
        if self._unsent is not None:
            self._unsent -= len(body)
        # A client that knows the length is done at the last byte, whatever `more_body` says.
        is_last = not more or self._unsent == 0
        if is_last:
            call.end()
        if held or is_last:
            self._is_storing = call.commit is not None
            await call.wait_async()
            self._is_storing = False
        await (self._send(message) if more else self._unlabelled(self._send, message))
        call.end_serving()

    async def _listen(self) -> Message:
        """The record goes on until the app hears of it too, so that what it samples is counted."""
        message = await self._unlabelled(self._receive)
        if message["type"] == "http.disconnect":
            self._pending.begin().add_fault(_LEFT)
            self._take_back_if_storing()
        return message

    def _take_back_if_storing(self) -> None:
        if self._is_storing:
            self._is_storing = False
            self._pending.begin().take_back()

    def _start(self, message: Message) -> Message:
        status, headers = message["status"], message.get("headers", ())
        if not isinstance(headers, list | tuple):  # any iterable is allowed, even a one-shot one
            message = {**message, "headers": (headers := list(headers))}
        call = self._pending.begin()
        call.vouches_for_serving = True
        call.start_response(status, header(headers, b"content-encoding"))
        length = header(headers, b"content-length")
        self._unsent = int(length) if length.isdecimal() else None
        self._hold = call.shortcut() if self._unsent is None else None
        return message

    async def _unlabelled(self, function: Callable[..., Awaitable[T]], *args: object) -> T:
        """Call the server without this request's labels.

        A server resumes reading its socket in `receive` and in the last `send`. asyncio keeps the
        context of that moment, and starts the connection's next request in it.
        """
        with only_labels(self._outside):
            return await function(*args)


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
    if sniffio.current_async_library() != "trio":
        return asyncio.create_task(work()).cancel
    import trio

    async def cancellable() -> None:
        with scope:
            await work()

    scope = trio.CancelScope()
    trio.lowlevel.spawn_system_task(cancellable)
    return scope.cancel
