"""A steered call of an httpx or httpx2 client.

It may take several requests, so the caller gets a response of our own, whose stream is the driver.
"""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import anyio

from ..._engines import SideReply, SideRequest
from ..asgi import without
from ..httpx_responses import RecordedBody, library_of, response_in, stream_class
from ..pending import PendingCall
from .call import SteeredCall
from .drivers import AsyncDriver, SyncDriver
from .orders import BODY_HEADERS, JSON_HEADERS, Head

_TIMEOUTS = ("connect", "read", "write", "pool")


class Sending(NamedTuple):
    """What the client's own method was called with."""

    untapped: Callable[..., Any]
    request: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    pending: PendingCall


def send_steered(sending: Sending) -> Any:
    upstream = _SyncUpstream(sending)
    driver = SyncDriver(SteeredCall(sending.pending, upstream.origin), upstream)
    try:
        sending.pending.add(sending.request.read())
        head = driver.next()
        return upstream.response_for(head, driver, _SyncBody, upstream.library.SyncByteStream)
    except BaseException as error:
        driver.abandon(error)
        upstream.close()
        sending.pending.begin().wait()
        raise


async def send_steered_async(sending: Sending) -> Any:
    upstream = _AsyncUpstream(sending)
    driver = AsyncDriver(SteeredCall(sending.pending, upstream.origin), upstream)
    try:
        sending.pending.add(await sending.request.aread())
        head = await driver.next()
        return upstream.response_for(head, driver, _AsyncBody, upstream.library.AsyncByteStream)
    except BaseException as error:
        driver.abandon(error)
        if not isinstance(error, GeneratorExit):  # a coroutine that is being collected
            await upstream.close()
        if isinstance(error, Exception):
            await sending.pending.begin().wait_shielded()
        raise


class _Upstream:
    def __init__(self, sending: Sending) -> None:
        url = sending.request.url
        self.origin = f"{url.scheme}://{url.netloc.decode()}"
        self.library: Any = library_of(sending.request, "Request")
        self._sending = sending
        self._started = time.perf_counter()
        self._response: Any = None
        self._chunks: Any = None
        self._hooks_error: Exception | None = None  # from `raise_for_status` in an event hook

    def is_connection_error(self, error: Exception) -> bool:
        """A timeout is not one: the caller set it, and is to hear of it."""
        return isinstance(error, self.library.NetworkError | self.library.RemoteProtocolError)

    def response_for(self, head: Head, driver: Any, *stream_bases: type) -> Any:
        request, last = self._sending.request, self._response
        if self._hooks_error is not None and last.status_code == head.status:
            raise self._hooks_error
        body = stream_class(stream_bases)(driver, self)
        response = self.library.Response(head.status, headers=head.headers, stream=body)
        response.request, response.elapsed = (
            request,
            timedelta(seconds=time.perf_counter() - self._started),
        )
        if last is not None and last.status_code == head.status:
            for name in ("extensions", "history", "next_request", "default_encoding"):
                setattr(response, name, getattr(last, name))
            response.request = last.request if last.history else request
        return response

    def _generation(self, path: str, body: bytes | None) -> Any:
        own = self._sending.request
        if body is None:
            request = self.library.Request(
                own.method, own.url, headers=own.headers, stream=own.stream
            )
        else:
            request = self._with_body("POST", path, body)
        timeouts = dict(own.extensions.get("timeout", {}))
        timeouts["read"] = timeouts.get("read") or self._sending.pending.settings.max_silence
        request.extensions = {**own.extensions, "timeout": timeouts}
        self._hooks_error = None
        return request

    def _aside(self, side: SideRequest, seconds: float) -> Any:
        request = self._with_body(*side)
        # The driver gives up first, and counts it as being late.
        timeouts = dict.fromkeys(_TIMEOUTS, seconds + 1)
        request.extensions = {**self._sending.request.extensions, "timeout": timeouts}
        return request

    def _with_body(self, method: str, path: str, body: bytes | None) -> Any:
        """A new request with the caller's credentials. The caller's own may be sent again."""
        own = self._sending.request
        url = own.url if path == own.url.path else own.url.copy_with(path=path)
        headers = [*without(own.headers.raw, BODY_HEADERS), *JSON_HEADERS.items()]
        return self.library.Request(method, url, headers=headers, content=body)

    def _refused_by_hook(self, error: Exception) -> Any:
        if (response := response_in(error)) is None:
            raise error
        self._hooks_error = error
        return response

    def _head(self) -> tuple[Head, bytes | None]:
        """With the body, if an event hook or a mock transport has read and decoded it."""
        response = self._response
        if not (response.is_closed or hasattr(response, "_content")):
            return Head(response.status_code, response.headers.raw), None
        headers = without(response.headers.raw, ("content-encoding",))
        return Head(response.status_code, headers), getattr(response, "_content", b"")


class _SyncUpstream(_Upstream):
    def open(self, path: str, body: bytes | None) -> Head:
        self.close()
        untapped, _, args, kwargs, _ = self._sending
        try:
            self._response = untapped(self._generation(path, body), *args, **kwargs)
        except Exception as error:
            self._response = self._refused_by_hook(error)
        head, content = self._head()
        self._chunks = filter(None, self._response.iter_raw() if content is None else [content])
        return head

    def read(self) -> bytes:
        return next(self._chunks, b"")

    def close(self) -> None:
        if self._response is not None:
            self._response.close()

    def send_aside(self, request: SideRequest, seconds: float) -> SideReply:
        aside = self._aside(request, seconds)
        try:
            response = self._sending.untapped(aside, follow_redirects=False, history=[])
        except Exception as error:
            return _side_refusal(error)
        try:
            return SideReply(response.status_code, response.read())
        finally:
            response.close()


class _AsyncUpstream(_Upstream):
    _content = b""

    async def open(self, path: str, body: bytes | None) -> Head:
        await self.close()
        untapped, _, args, kwargs, _ = self._sending
        try:
            self._response = await untapped(self._generation(path, body), *args, **kwargs)
        except Exception as error:
            self._response = self._refused_by_hook(error)
        head, content = self._head()
        self._content = content or b""
        self._chunks = aiter(self._response.stream) if content is None else None
        return head

    async def read(self) -> bytes:
        if self._chunks is not None:
            async for chunk in self._chunks:
                if chunk:
                    return bytes(chunk)
            await self.close()  # which gives the connection back
        content, self._content = self._content, b""
        return content

    async def close(self) -> None:
        chunks, self._chunks = self._chunks, None
        with anyio.CancelScope(shield=True):
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()
            if self._response is not None and not self._response.is_closed:
                await self._response.aclose()

    async def send_aside(self, request: SideRequest, seconds: float) -> SideReply:
        aside = self._aside(request, seconds)
        try:
            response = await self._sending.untapped(aside, follow_redirects=False, history=[])
        except Exception as error:
            return _side_refusal(error)
        try:
            return SideReply(response.status_code, await response.aread())
        finally:
            await response.aclose()


def _side_refusal(error: Exception) -> SideReply:
    if (response := response_in(error)) is None:
        raise error
    return SideReply(response.status_code, getattr(response, "_content", b""))


class _Body(RecordedBody):
    """Iterating it again goes on where it was, as the async openai SDK drains a stream so."""

    def __init__(self, driver: Any, upstream: Any) -> None:
        self._driver = driver
        self._upstream = upstream
        self.live_call = driver.call.pending.begin()


class _SyncBody(_Body):
    def __iter__(self) -> Iterator[bytes]:
        try:
            while (piece := self._driver.next()) is not None:
                yield piece
        except GeneratorExit:
            raise
        except BaseException as error:
            self._driver.abandon(error)
            raise

    def close(self) -> None:
        try:
            self._driver.abandon()
        finally:
            self._upstream.close()
        self.live_call.wait()


class _AsyncBody(_Body):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while (piece := await self._driver.next()) is not None:
                yield piece
        except GeneratorExit:
            raise
        except BaseException as error:
            self._driver.abandon(error)
            raise

    async def aclose(self) -> None:
        try:
            self._driver.abandon()
        finally:
            await self._upstream.close()
        await self.live_call.wait_shielded()
