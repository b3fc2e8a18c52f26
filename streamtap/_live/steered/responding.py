"""Serves a steered call's reply over ASGI, and hears if its client leaves."""

import time

import anyio

from ..._core.json import Unreadable, loads
from ..._engines import CallFailed, error_event
from ..._wire.dialects.errors import error_in
from ..asgi import Receive, Send, header, task_group
from ..findings import CLIENT_DISCONNECTED
from .drivers import AsyncDriver
from .orders import Head

KEEP_ALIVE_SECONDS = 10.0

_EVENT_STREAM = Head(200, [(b"content-type", b"text/event-stream; charset=utf-8")])


class Responder:
    """For one call, whose request has been read.

    A stream that is held for long has to begin, for its keep-alives to be sent. Its status is then
    200 for good, and a failure comes as an error event.
    """

    def __init__(self, driver: AsyncDriver, receive: Receive, send: Send) -> None:
        self._driver = driver
        self._receive = receive
        self._send = send
        self._path = driver.call.pending.path
        self._head: Head | None = None  # the one that was sent
        self._starting = anyio.Lock(fast_acquire=True)
        self._between_events = True
        self._last_sent = time.monotonic()
        self._serving = anyio.CancelScope()
        self._stopped_by: CallFailed | None = None

    async def respond(self) -> None:
        try:
            async with task_group() as tasks:
                tasks.start_soon(self._listen, tasks.cancel_scope)
                tasks.start_soon(self._keep_alive)
                with self._serving:
                    await self._serve()
                if self._serving.cancelled_caught and self._stopped_by is not None:
                    self._driver.interrupt(self._stopped_by)
                    await self._serve()
                tasks.cancel_scope.cancel()
        except BaseException as error:
            self._driver.abandon(error)
            raise
        finally:
            self._driver.abandon()
            if (call := self._driver.call.pending.call) is not None:
                await call.wait_shielded()
            # The cancelled tasks' tracebacks are cycles, and would keep a long prompt until a
            # full collection.
            del self._driver

    def stop(self, failure: CallFailed) -> None:
        """Fail the call, unless its reply is whole already: that may be in the episode."""
        if self._driver.call.can_be_stopped:
            self._stopped_by = failure
            self._serving.cancel()

    async def _listen(self, everything: anyio.CancelScope) -> None:
        """Servers take what is sent to a closed connection in silence, so someone has to ask."""
        if (await self._receive())["type"] == "http.disconnect":
            self._driver.abandon(CLIENT_DISCONNECTED)
            everything.cancel()

    async def _serve(self) -> None:
        next_piece = self._driver.next
        if (piece := await next_piece()) is None:
            return  # the client has left
        if not isinstance(piece, Head):
            await self._start(_EVENT_STREAM)  # the call was stopped after its head
        elif self._head is None or _is_event_stream(piece):
            await self._start(piece)
            piece = await next_piece()
        else:
            piece = error_event(self._path, piece.status, _message_in(await next_piece()))
        while piece is not None:
            await self._send_body(piece)
            piece = await next_piece()
        self._between_events = False
        await self._send({"type": "http.response.body", "body": b""})

    async def _start(self, head: Head) -> None:
        async with self._starting:
            if self._head is None:
                self._head = head
                start = {"status": head.status, "headers": head.headers}
                await self._send({"type": "http.response.start", **start})

    async def _send_body(self, body: bytes) -> None:
        self._last_sent = time.monotonic()
        self._between_events = body.endswith((b"\n\n", b"\n\r\n"))
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def _keep_alive(self) -> None:
        seconds = min(KEEP_ALIVE_SECONDS, self._driver.call.pending.settings.max_wait / 4)
        await anyio.sleep(seconds)
        if not self._driver.call.pending.asks_for_stream():
            return
        is_messages = self._path.rstrip("/").endswith("/messages")
        ping = b'event: ping\ndata: {"type": "ping"}\n\n' if is_messages else b": keep-alive\n\n"
        while self._head is None or _is_event_stream(self._head):
            if time.monotonic() >= self._last_sent + seconds:
                self._last_sent = time.monotonic()
                await self._start(_EVENT_STREAM)
                if self._between_events:
                    await self._send_body(ping)
            await anyio.sleep(max(self._last_sent + seconds - time.monotonic(), 0))


def _is_event_stream(head: Head) -> bool:
    return head.status == 200 and "event-stream" in header(head.headers, b"content-type")


def _message_in(body: bytes | None) -> str:
    try:
        error = error_in(loads(body or b""))
    except Unreadable:
        error = None
    return error.message if error else "The engine did not answer with a stream"
