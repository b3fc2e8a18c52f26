"""A middleware's way to its engine, which is the app that it wraps.

An app pushes its reply and a steered call pulls it, so each request runs in a task of its own.
"""

from collections.abc import Mapping
from urllib.parse import quote

import anyio
from anyio.abc import TaskGroup

from ..._core.labels import only_labels
from ..._engines import CallFailed, SideReply, SideRequest
from ..asgi import App, Message, Scope, without
from ..call import logger
from .orders import BODY_HEADERS, JSON_HEADERS, Head


class OwnApp:
    def __init__(
        self,
        app: App,
        scope: Scope,
        request: list[Message],
        labels: Mapping[str, str],
        tasks: TaskGroup,
        max_silence: float,
    ) -> None:
        """`request` is the caller's own. `labels` are for the calls that the app makes."""
        self._app = app
        self._scope = scope
        self._request = request
        self._labels = labels
        self._tasks = tasks
        self._max_silence = max_silence
        self._exchange: _Exchange | None = None

    async def open(self, path: str, body: bytes | None) -> Head:
        if (earlier := self._exchange) is not None and (error := await earlier.finish()):
            logger.warning("The app failed with %s, and is asked again", type(error).__name__)
        if body is None:
            # A copy, as a router writes in the scope, and this may not be the last try.
            self._exchange = _Exchange(dict(self._scope), self._request)
        else:
            self._exchange = self._exchange_for("POST", path, body)
        self._tasks.start_soon(self._run, self._exchange)
        start = await self._next_message()
        return Head(start["status"], list(start.get("headers", ())))

    async def read(self) -> bytes:
        assert self._exchange is not None
        while not self._exchange.is_read:
            message = await self._next_message()
            if message["type"] == "http.response.body":
                self._exchange.is_read = not message.get("more_body")
                if body := message.get("body"):
                    return bytes(body)
        return b""

    async def close(self) -> None:
        """Stop an app that is still replying, and let one that is done end its work."""
        if self._exchange is not None and (error := await self._exchange.finish()):
            raise error

    async def send_aside(self, request: SideRequest, seconds: float) -> SideReply:
        exchange = self._exchange_for(*request)
        exchange.sending.close()
        exchange.sent.close()
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)
            if message["type"] == "http.response.body" and not message.get("more_body"):
                exchange.left.set()

        with only_labels(self._labels):
            await self._app(exchange.scope, exchange.receive, send)
        return SideReply(sent[0]["status"], b"".join(each.get("body", b"") for each in sent))

    def is_connection_error(self, error: Exception) -> bool:
        return False

    def _exchange_for(self, method: str, path: str, body: bytes | None) -> "_Exchange":
        scope, body = self._scope, body or b""
        added = JSON_HEADERS | {"content-length": str(len(body))}
        headers = without(scope.get("headers", ()), BODY_HEADERS)
        headers += [(name.encode(), value.encode()) for name, value in added.items()]
        place = {} if path == scope["path"] else {"path": path, "raw_path": quote(path).encode()}
        request: Message = {"type": "http.request", "body": body, "more_body": False}
        return _Exchange({**scope, **place, "method": method, "headers": headers}, [request])

    async def _run(self, exchange: "_Exchange") -> None:
        sending = exchange.sending
        try:
            with exchange.running, sending, only_labels(self._labels):
                await self._app(exchange.scope, exchange.receive, sending.send)
        except Exception as error:
            exchange.error = error
        finally:
            exchange.done.set()

    async def _next_message(self) -> Message:
        exchange = self._exchange
        assert exchange is not None
        with anyio.move_on_after(self._max_silence):
            try:
                return await exchange.sent.receive()
            except anyio.EndOfStream:
                await exchange.done.wait()
                error, exchange.error = exchange.error, None
                raise error or RuntimeError("The app returned before its reply was over") from None
        raise CallFailed(504, f"The engine said nothing for {self._max_silence:g} s")


class _Exchange:
    """One request to the app, and its reply."""

    def __init__(self, scope: Scope, request: list[Message]) -> None:
        self.scope = scope
        self.sending, self.sent = anyio.create_memory_object_stream[Message](1)
        self.running = anyio.CancelScope()
        self.left, self.done = anyio.Event(), anyio.Event()
        self.is_read = False
        self.error: Exception | None = None
        self._unread = request[::-1]

    async def receive(self) -> Message:
        if self._unread:
            return self._unread.pop()
        await self.left.wait()
        return {"type": "http.disconnect"}

    async def finish(self) -> Exception | None:
        self.left.set()
        if not self.is_read:
            self.running.cancel()
        with self.sent:
            async for _ in self.sent:  # trailers, which nobody is left to take
                pass
        await self.done.wait()
        return self.error
