"""An ASGI app that stands for the engine: it sends each request on, and the reply back."""

import asyncio
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import quote

import aiohttp
import anyio
from yarl import URL

from .._core.errors import UsageError
from .._live.served import Receive, Scope, Send
from .answers import JSON, answer, answer_error, error_event, in_dialect

_REPLY_HEADERS = {
    *(b"retry-after", b"retry-after-ms", b"x-should-retry"),
    *(b"x-request-id", b"request-id", b"cache-control"),
}
_BROKEN = (aiohttp.ClientError, OSError)


class Relay:
    def __init__(self, upstream: str) -> None:
        self._root = _root_of(upstream)
        self._pool: aiohttp.ClientSession | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(receive, send)
        body = (await receive()).get("body")  # the gateway gives it in one message
        # Leaving `_relay` closes the connection to the engine, which is how an engine is stopped.
        with anyio.CancelScope() as relaying:
            watcher = asyncio.create_task(_cancel_on_disconnect(receive, relaying))
            try:
                await self._relay(scope, body, send)
            finally:
                watcher.cancel()
        return None

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        async with _new_session() as self._pool:
            try:
                await send({"type": "lifespan.startup.complete"})
                await receive()
            finally:
                self._pool = None
        await send({"type": "lifespan.shutdown.complete"})

    @asynccontextmanager
    async def _session(self) -> AsyncIterator[aiohttp.ClientSession]:
        """With no lifespan, as in a mounted app, nobody would close a pool: so there is none."""
        if self._pool is not None:
            yield self._pool
        else:
            async with _new_session() as session:
                yield session

    async def _relay(self, scope: Scope, body: bytes | None, send: Send) -> None:
        path = scope["path"]
        async with self._session() as session:
            try:
                reply = await session.request(
                    scope["method"],
                    self._url(path, scope.get("query_string", b"")),
                    headers=[(k.decode(), v.decode("latin-1")) for k, v in scope["headers"]],
                    # aiohttp wants a body of over a megabyte as a file.
                    data=io.BytesIO(body) if body and len(body) > 1 << 20 else body or None,
                    allow_redirects=False,
                )
            except _BROKEN as error:
                return await answer_error(send, path, 502, _describe("did not answer", error))
            async with reply:
                is_stream = reply.status == 200 and reply.content_type == "text/event-stream"
                return await (_relay_events if is_stream else _relay_whole)(reply, path, send)

    def _url(self, path: str, query: bytes) -> URL:
        tail = f"?{quote(query, safe='%&=+,:/;@')}" if query else ""
        return URL(f"{self._root}{quote(path)}{tail}", encoded=True)


def _root_of(upstream: str) -> str:
    try:
        url = URL(upstream)
    except (TypeError, ValueError):
        url = URL()
    if url.scheme not in ("http", "https") or not url.host or url.query_string or url.user:
        # It is not quoted, as it may hold a key.
        raise UsageError(
            "The engine's URL must be like http://127.0.0.1:8000, with no query and no user"
        )
    return str(url.with_fragment(None)).rstrip("/").removesuffix("/v1")


def _new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # The engine does its own queueing. uvicorn drops a connection that has been idle for 5 s,
        # and a request sent on it at that moment would be lost.
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),  # a reply can take hours
        cookie_jar=aiohttp.DummyCookieJar(),  # one agent's cookie must not be sent for another
        headers={"accept-encoding": "identity"},
    )


async def _cancel_on_disconnect(receive: Receive, relaying: anyio.CancelScope) -> None:
    if (await receive())["type"] == "http.disconnect":
        relaying.cancel()


async def _relay_whole(reply: aiohttp.ClientResponse, path: str, send: Send) -> None:
    try:
        body = await reply.read()
    except _BROKEN as error:
        return await answer_error(send, path, 502, _describe("broke off its reply", error))
    status, content_type = reply.status, reply.headers.get("content-type", "").encode() or JSON
    if 300 <= status < 400:
        return await answer_error(send, path, 502, "The engine redirects; give its final URL")
    if status >= 400:
        body, content_type = in_dialect(path, status, body), JSON
    return await answer(send, status, body, content_type, _headers_of(reply))


async def _relay_events(reply: aiohttp.ClientResponse, path: str, send: Send) -> None:
    """Only whole events are sent, so that an error event can follow whatever has been."""
    headers = [(b"content-type", reply.headers["content-type"].encode()), *_headers_of(reply)]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    read, unfinished = reply.content.readany, bytearray()
    while True:
        try:
            chunk = await read()
        except _BROKEN as error:
            last = error_event(path, _describe("broke off its reply", error))
            break
        if not chunk:
            last = bytes(unfinished)
            break
        if unfinished or not chunk.endswith(b"\n\n"):
            chunk = _whole_events(unfinished, chunk)
        if chunk:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body", "body": last})


def _whole_events(unfinished: bytearray, chunk: bytes) -> bytes:
    """Add `chunk` to `unfinished`, and take out all up to the last blank line."""
    searched = max(len(unfinished) - 2, 0)
    unfinished += chunk
    places = ((unfinished.rfind(end, searched), end) for end in (b"\n\n", b"\n\r\n", b"\r\r"))
    cut = max((place + len(end) for place, end in places if place >= 0), default=0)
    events = bytes(unfinished[:cut])
    del unfinished[:cut]
    return events


def _headers_of(reply: aiohttp.ClientResponse) -> list[tuple[bytes, bytes]]:
    headers = ((name.lower(), value) for name, value in reply.raw_headers)
    return [pair for pair in headers if pair[0] in _REPLY_HEADERS]


def _describe(what: str, error: Exception) -> str:
    # The type alone: the message has the engine's address, which is none of the agent's business.
    return f"The engine {what} ({type(error).__name__})"
