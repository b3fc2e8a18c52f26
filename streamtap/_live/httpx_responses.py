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

from .._engines import Plan
from .call import LiveCall
from .steering import OUTDATED_HEADERS, Rewriter, rewriter_for


def library_of(value: object, class_name: str) -> ModuleType | None:
    """httpx or httpx2, if `value` is an instance of its class of that name."""
    for name in ("httpx2", "httpx"):
        library = sys.modules.get(name)
        if library is not None and isinstance(value, getattr(library, class_name, ())):
            return library
    return None


def tap_response(response: Any, call: LiveCall, plan: Plan | None = None) -> None:
    """Record the body as it is read, or at once if it has been read."""
    is_read = hasattr(response, "_content")  # by an event hook or a mock transport; it is decoded
    status, headers = response.status_code, response.headers
    encoding = "" if is_read else headers.get("content-encoding", "")
    call.start_response(status, encoding)
    rewriter = rewriter_for(plan, status, headers.get("content-type", ""), encoding)
    if rewriter is not None:
        for name in OUTDATED_HEADERS:
            headers.pop(name, None)
    if is_read:
        call.feed(response.content)
        call.end()
        if rewriter is not None:
            _replace_content(response, rewriter.feed(response.content) + rewriter.close())
    elif response.is_closed or response.is_stream_consumed:
        call.end()
    else:
        response.stream = wrap_stream(response, _SyncBody, _AsyncBody, call, rewriter)


def _replace_content(response: Any, content: bytes) -> None:
    library: Any = library_of(response, "Response")
    response._content, response.stream = content, library.ByteStream(content)
    vars(response).pop("_text", None)


def call_of(response: Any) -> LiveCall | None:
    return response.stream._call if isinstance(response.stream, _Body) else None


def wrap_stream(message: Any, sync: type, asynchronous: type, *arguments: object) -> Any:
    """Wrap a request's or response's stream in a class that its library takes for the same kind."""
    library: Any = library_of(message, "Response") or library_of(message, "Request")
    bases: tuple[type, ...] = ()
    if isinstance(message.stream, library.SyncByteStream):
        bases += (sync, library.SyncByteStream)
    if isinstance(message.stream, library.AsyncByteStream):
        bases += (asynchronous, library.AsyncByteStream)
    return _joined(bases)(message.stream, *arguments)


@cache
def _joined(bases: tuple[type, ...]) -> type:
    return type("TappedStream", bases, {})


class _Body:
    def __init__(self, stream: Any, call: LiveCall, rewriter: Rewriter | None) -> None:
        self._stream = stream
        self._call = call
        self._rewriter = rewriter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)  # httpx2 keeps `elapsed` on the stream


# These iterate with generators, which the libraries know how to close, and start afresh each time,
# as the async openai SDK drains a stream by iterating again. The record does not depend on them:
# `close` ends it too, and so does collection.


class _SyncBody(_Body):
    def __iter__(self) -> Iterator[bytes]:
        call, rewriter = self._call, self._rewriter
        try:
            for chunk in self._stream:
                if call.feed(chunk):
                    call.wait()
                if rewriter is None:
                    yield chunk
                elif rewritten := rewriter.feed(chunk):
                    yield rewritten
        except BaseException as error:
            call.end(error)
            raise
        call.end()
        call.wait()
        if rewriter is not None and (rest := rewriter.close()):
            yield rest

    def close(self) -> None:
        try:
            self._call.end()
        finally:
            self._stream.close()
        self._call.wait()


class _AsyncBody(_Body):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        call, rewriter = self._call, self._rewriter
        chunks = aiter(self._stream)
        try:
            async for chunk in chunks:
                if call.feed(chunk):
                    await call.wait_async()
                if rewriter is None:
                    yield chunk
                elif rewritten := rewriter.feed(chunk):
                    yield rewritten
        except BaseException as error:
            call.end(error)
            raise
        finally:
            if isinstance(chunks, AsyncGenerator):
                await chunks.aclose()
        call.end()
        await call.wait_async()
        if rewriter is not None and (rest := rewriter.close()):
            yield rest

    async def aclose(self) -> None:
        try:
            self._call.end()
        finally:
            await self._stream.aclose()
        await self._call.wait_shielded()
