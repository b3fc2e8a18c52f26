"""Taps beneath an httpx or httpx2 response.

The response's `stream` is the one place that `read`, `iter_bytes`, `iter_raw` and the SDKs all go
through. Its bytes are still compressed, so a copy is decoded and the headers stay true.
Neither library is imported: each response brings its own.
"""

import sys
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from functools import cache
from types import ModuleType
from typing import Any

from .._wire.redaction import credentials_in
from .call import LiveCall


def library_of(value: object, class_name: str) -> ModuleType | None:
    """httpx or httpx2, if `value` is an instance of its class of that name."""
    for name in ("httpx2", "httpx"):
        library = sys.modules.get(name)
        if library is not None and isinstance(value, getattr(library, class_name, ())):
            return library
    return None


def tap_response(response: Any, call: LiveCall) -> None:
    """Record the body as it is read, or at once if it has been read."""
    is_read = hasattr(response, "_content")  # by an event hook or a mock transport; it is decoded
    encoding = "" if is_read else response.headers.get("content-encoding", "")
    call.start_response(response.status_code, encoding)
    if is_read:
        call.feed(response.content)
        call.end()
    elif response.is_closed or response.is_stream_consumed:
        call.end()
    else:
        response.stream = wrap_stream(response, _SyncBody, _AsyncBody, call)


def credentials_of(request: Any) -> list[str]:
    return credentials_in(request.headers.raw, request.url.query)


def response_in(error: BaseException) -> Any:
    """The response, if `error` comes from an event hook that called `raise_for_status`."""
    response = getattr(error, "response", None)
    return response if library_of(response, "Response") else None


def call_of(response: Any) -> LiveCall | None:
    return response.stream.live_call if isinstance(response.stream, RecordedBody) else None


def wrap_stream(message: Any, sync: type, asynchronous: type, *arguments: object) -> Any:
    """Wrap a request's or response's stream in a class that its library takes for the same kind."""
    library: Any = library_of(message, "Response") or library_of(message, "Request")
    bases: tuple[type, ...] = ()
    if isinstance(message.stream, library.SyncByteStream):
        bases += (sync, library.SyncByteStream)
    if isinstance(message.stream, library.AsyncByteStream):
        bases += (asynchronous, library.AsyncByteStream)
    return stream_class(bases)(message.stream, *arguments)


@cache
def stream_class(bases: tuple[type, ...]) -> type:
    return type("TappedStream", bases, {})


class RecordedBody:
    """The stream of a response that has a record on its way."""

    live_call: LiveCall


class _Body(RecordedBody):
    def __init__(self, stream: Any, call: LiveCall) -> None:
        self._stream = stream
        self.live_call = call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)  # httpx2 keeps `elapsed` on the stream


# These iterate with generators, which the libraries know how to close, and start afresh each time,
# as the async openai SDK drains a stream by iterating again. The record does not depend on them:
# `close` ends it too, and so does collection.


class _SyncBody(_Body):
    def __iter__(self) -> Iterator[bytes]:
        call = self.live_call
        try:
            for chunk in self._stream:
                if call.feed(chunk):
                    call.wait()
                yield chunk
        except BaseException as error:
            call.end(error)
            raise
        call.end()
        call.wait()

    def close(self) -> None:
        try:
            self.live_call.end()
        finally:
            self._stream.close()
        self.live_call.wait()


class _AsyncBody(_Body):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        call = self.live_call
        chunks = aiter(self._stream)
        try:
            async for chunk in chunks:
                if call.feed(chunk):
                    await call.wait_async()
                yield chunk
        except BaseException as error:
            call.end(error)
            raise
        finally:
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()
        call.end()
        await call.wait_async()

    async def aclose(self) -> None:
        try:
            self.live_call.end()
        finally:
            await self._stream.aclose()
        await self.live_call.wait_shielded()
