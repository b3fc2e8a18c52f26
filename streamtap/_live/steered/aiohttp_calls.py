"""A steered call of an `aiohttp.ClientSession`.

It may take several requests, or none, so the caller gets a response of our own. As beneath a tap,
its reader's `_wait` takes the next piece, and every way of reading is aiohttp's.
"""

import asyncio
import inspect
import io
from collections.abc import Awaitable, Callable
from http.client import responses
from types import SimpleNamespace
from typing import Any

import aiohttp
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from ..._engines import SideReply, SideRequest
from ..aiohttp_responses import NoFlowControl, wait_on_close
from ..asgi import without
from ..pending import PendingCall
from .call import SteeredCall
from .drivers import AsyncDriver
from .orders import BODY_HEADERS, JSON_HEADERS, Head

Options = dict[str, Any]
Request = Callable[..., Awaitable[aiohttp.ClientResponse]]

_BODY_OPTIONS = ("data", "json", "compress", "chunked", "expect100", "upload_tracker")
_READ_LIMIT = 1 << 16


def decompresses(session: aiohttp.ClientSession, options: Options) -> bool:
    own = options.get("auto_decompress")
    return session.auto_decompress if own is None else bool(own)


async def send_steered(
    session: aiohttp.ClientSession,
    untapped: Request,
    url: URL,
    options: Options,
    pending: PendingCall,
) -> aiohttp.ClientResponse:
    upstream = _Upstream(session, untapped, url, options, pending)
    driver = AsyncDriver(SteeredCall(pending, str(url.origin())), upstream)
    try:
        head = await driver.next()
    except BaseException as error:
        driver.abandon(error)
        upstream.close()
        if isinstance(error, Exception):
            await pending.begin().wait_shielded()
        raise
    response = _response(session, url, head, upstream.last)
    response.content = _Reader(driver, upstream)
    wait_on_close(response, pending.begin())
    return response


class _Upstream:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        untapped: Request,
        url: URL,
        options: Options,
        pending: PendingCall,
    ) -> None:
        self.last: aiohttp.ClientResponse | None = None
        self._untapped = untapped
        self._url = url
        self._pending = pending
        self._unread = b""
        timeout = _with_silence(options.get("timeout", session.timeout), pending)
        self._options: Options = (
            options | {"raise_for_status": False, "auto_decompress": True} | timeout
        )

    async def open(self, path: str, body: bytes | None) -> Head:
        self.close()
        options = self._with_body(body or self._pending.readable_body())
        self.last = response = await self._untapped("POST", self._at(path), **options)
        self._unread = response._body or b""  # a client middleware may have read it
        return Head(response.status, without(response.raw_headers, ("content-encoding",)))

    async def read(self) -> bytes:
        assert self.last is not None
        unread, self._unread = self._unread, b""
        return unread or await self.last.content.readany()

    def close(self) -> None:
        if self.last is not None:
            self.last.release()  # this closes the connection, unless the body has ended

    async def send_aside(self, request: SideRequest, seconds: float) -> SideReply:
        options = self._with_body(request.body)
        options |= {"allow_redirects": False, "timeout": aiohttp.ClientTimeout()}
        async with await self._untapped(request.method, self._at(request.path), **options) as reply:
            return SideReply(reply.status, await reply.read())

    def is_connection_error(self, error: Exception) -> bool:
        """A timeout is not one: the caller set it, and is to hear of it."""
        broke = isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError)
        return broke and not isinstance(error, TimeoutError)

    def _at(self, path: str) -> URL:
        url = self._url
        return url if path == url.path else url.with_path(path).with_query(url.query)

    def _with_body(self, body: bytes | None) -> Options:
        """The options for a request with the caller's credentials and a body of ours."""
        own = CIMultiDict(self._options.get("headers") or {}).items()
        headers = [(name, value) for name, value in own if name.lower() not in BODY_HEADERS]
        kept = {name: value for name, value in self._options.items() if name not in _BODY_OPTIONS}
        # As a file: aiohttp warns that it could hold the event loop while it sends large bytes.
        data = None if body is None else io.BytesIO(body)
        return kept | {"data": data, "headers": [*headers, *JSON_HEADERS.items()]}


def _with_silence(timeout: object, pending: PendingCall) -> Options:
    """The option that gives up on a silent engine, unless the caller has a limit of its own."""
    timeout = timeout or aiohttp.ClientTimeout()
    if not isinstance(timeout, aiohttp.ClientTimeout) or timeout.total or timeout.sock_read:
        return {}
    limits: Options = {"connect": timeout.connect, "sock_connect": timeout.sock_connect}
    return {"timeout": aiohttp.ClientTimeout(**limits, sock_read=pending.settings.max_silence)}


def _response(
    session: aiohttp.ClientSession, url: URL, head: Head, last: aiohttp.ClientResponse | None
) -> aiohttp.ClientResponse:
    """A response with no connection. aiohttp has no public way to make one."""
    kind: Any = session._response_class
    no_headers: CIMultiDictProxy[str] = CIMultiDictProxy(CIMultiDict())
    asked = last.request_info if last else aiohttp.RequestInfo(url, "POST", no_headers, url)
    parts: dict[str, Any] = dict.fromkeys(("writer", "continue100", "timer"))
    parts |= {"request_info": asked, "traces": [], "session": session}
    if "stream_writer" in inspect.signature(aiohttp.ClientResponse).parameters:  # from 3.14
        parts["stream_writer"] = SimpleNamespace(output_size=0)
    response: aiohttp.ClientResponse = kind("POST", url, loop=asyncio.get_running_loop(), **parts)
    response.version, response.status = aiohttp.HttpVersion11, head.status
    response.reason = responses.get(head.status, "")
    texts = [
        (name.decode(), value.decode(errors="surrogateescape")) for name, value in head.headers
    ]
    response._headers = CIMultiDictProxy(CIMultiDict(texts))
    response._raw_headers = tuple(head.headers)
    if last is not None:
        response._history, response.cookies = last.history, last.cookies
    return response


class _Reader(aiohttp.StreamReader):
    def __init__(self, driver: AsyncDriver, upstream: _Upstream) -> None:
        no_protocol: Any = NoFlowControl()
        super().__init__(no_protocol, _READ_LIMIT, loop=asyncio.get_running_loop())
        self._driver = driver
        self._upstream = upstream
        self.begin_http_chunk_receiving()

    async def _wait(self, func_name: str) -> None:
        # A read that is cancelled may be tried again, so that alone does not end the call.
        try:
            piece = await self._driver.next()
        except Exception as error:
            self.set_exception(error)
            await self._driver.call.pending.begin().wait_shielded()
            raise
        if piece is None:
            self._upstream.close()
            self.feed_eof()
        else:
            self.feed_data(piece)
            self.end_http_chunk_receiving()

    async def wait_eof(self) -> None:
        while not self._eof:
            await self._wait("wait_eof")

    def set_exception(self, exc: BaseException, *args: Any, **kwargs: Any) -> None:
        """The response is being closed or released."""
        try:
            self._driver.abandon()
        finally:
            self._upstream.close()
            super().set_exception(exc, *args, **kwargs)
