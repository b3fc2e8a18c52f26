"""The gateway's way to its engine."""

import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import quote

import aiohttp
from yarl import URL

from .._core.errors import UsageError
from .._engines import CallFailed, SideReply, SideRequest
from .._live.asgi import Receive, Scope, Send
from .._live.steered.orders import Head
from .answers import JSON, in_dialect

_REPLY_HEADERS = {
    *(b"content-type", b"retry-after", b"retry-after-ms", b"x-should-retry"),
    *(b"x-request-id", b"request-id", b"cache-control"),
}
_BROKEN = (aiohttp.ClientError, OSError)


class _Unreachable(CallFailed):
    def __init__(self, what: str, error: Exception) -> None:
        # The type alone: the message has the engine's address, which is not the agent's business.
        super().__init__(502, f"The engine {what} ({type(error).__name__})")


class Engine:
    """Its URL, and the connections to it."""

    def __init__(self, url: str, max_silence: float) -> None:
        self.root = _root_of(url)
        self.max_silence = max_silence
        self._pool: aiohttp.ClientSession | None = None

    async def lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        async with self._new_session() as self._pool:
            try:
                await send({"type": "lifespan.startup.complete"})
                await receive()
            finally:
                self._pool = None
        await send({"type": "lifespan.shutdown.complete"})

    @asynccontextmanager
    async def connect(
        self, scope: Scope, headers: list[tuple[str, str]], body: bytes
    ) -> AsyncIterator["Upstream"]:
        """For one call. Leaving closes its connection, which is how an engine is stopped."""
        # With no lifespan, as in a mounted app, nobody would close a pool: so there is none.
        session = self._pool or self._new_session()
        is_own, upstream = session is not self._pool, Upstream(self, session, scope, headers, body)
        try:
            yield upstream
        finally:
            upstream.close()
            if is_own:
                await session.close()

    def _new_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            # The engine does its own queueing. uvicorn drops a connection after 5 idle seconds.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=self.max_silence),
            cookie_jar=aiohttp.DummyCookieJar(),  # one agent's cookie must not be sent for another
            headers={"accept-encoding": "identity"},
        )


class Upstream:
    def __init__(
        self,
        engine: Engine,
        session: aiohttp.ClientSession,
        scope: Scope,
        headers: list[tuple[str, str]],
        body: bytes,
    ) -> None:
        self._engine = engine
        self._session = session
        self._method = scope["method"]
        self._query = scope.get("query_string", b"")
        self._headers = headers
        self._body = body
        self._reply: aiohttp.ClientResponse | None = None
        self._error_body = b""

    async def open(self, path: str, body: bytes | None) -> Head:
        self.close()
        try:
            reply = self._reply = await self._request(self._method, path, body or self._body)
            headers = {name.lower(): value for name, value in reply.raw_headers}
            if reply.status >= 400:
                self._error_body = in_dialect(path, reply.status, await reply.read())
        except _BROKEN as error:
            raise self._failure("did not answer", error) from error
        if 300 <= reply.status < 400:
            raise CallFailed(502, "The engine redirects; give its final URL")
        if reply.status >= 400 or b"content-type" not in headers:
            headers[b"content-type"] = JSON
        return Head(reply.status, [pair for pair in headers.items() if pair[0] in _REPLY_HEADERS])

    async def read(self) -> bytes:
        assert self._reply is not None
        if self._reply.status >= 400:
            body, self._error_body = self._error_body, b""
            return body
        try:
            return await self._reply.content.readany()
        except _BROKEN as error:
            raise self._failure("broke off its reply", error) from error

    def close(self) -> None:
        if self._reply is not None:
            self._reply.release()  # this closes the connection, unless the body has ended

    async def send_aside(self, request: SideRequest, seconds: float) -> SideReply:
        try:
            async with await self._request(*request) as reply:
                return SideReply(reply.status, await reply.read())
        except _BROKEN as error:
            raise _Unreachable("did not answer", error) from error

    def is_connection_error(self, error: Exception) -> bool:
        return isinstance(error, _Unreachable)

    async def _request(self, method: str, path: str, body: bytes | None) -> aiohttp.ClientResponse:
        tail = f"?{quote(self._query, safe='%&=+,:/;@')}" if self._query else ""
        return await self._session.request(
            method,
            URL(f"{self._engine.root}{quote(path)}{tail}", encoded=True),
            headers=[*self._headers, *([("content-type", JSON.decode())] if body else ())],
            # aiohttp wants a body of over a megabyte as a file.
            data=io.BytesIO(body) if body and len(body) > 1 << 20 else body or None,
            allow_redirects=False,
        )

    def _failure(self, what: str, error: Exception) -> CallFailed:
        if isinstance(error, aiohttp.SocketTimeoutError):
            return CallFailed(504, f"The engine said nothing for {self._engine.max_silence:g} s")
        return _Unreachable(what, error)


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
