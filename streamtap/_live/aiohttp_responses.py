"""The tap beneath an aiohttp response.

A body can be read in a dozen ways, from `json()` to `content.readuntil()`. All of them take from
the buffer of `response.content`, and call its `_wait` when that is empty. So the tap is a second
reader whose `_wait` takes one chunk from the first, and every way of reading is aiohttp's own.
"""

import asyncio
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import aiohttp

from .call import LiveCall


def tap_response(response: aiohttp.ClientResponse, call: LiveCall, *, is_compressed: bool) -> None:
    """Record the body as it is read, or at once if it has been read."""
    body = response._body  # a client middleware may have read it
    encoding = response.headers.get("content-encoding", "") if is_compressed else ""
    call.start_response(response.status, encoding)
    if body is not None or response.content.at_eof():
        call.feed(body or b"")
        call.end()
    else:
        response.content = _TappedReader(response.content, call, failed=not response.ok)
    wait_on_close(response, call)


def wait_on_close(response: aiohttp.ClientResponse, call: LiveCall) -> None:
    """Have the end of `async with` wait until the record is stored."""
    vars(response)["wait_for_close"] = _waiting_for(call, weakref.ref(response))


def _waiting_for(
    call: LiveCall, response: "weakref.ref[aiohttp.ClientResponse]"
) -> Callable[[], Awaitable[None]]:
    """With a cycle, an unread response would be sealed only late."""

    async def wait_for_close() -> None:
        if (own := response()) is not None:
            await type(own).wait_for_close(own)
        await call.wait_shielded()

    return wait_for_close


class NoFlowControl:
    """In place of a protocol. The first reader pauses the socket; the second holds one chunk."""

    connected = True

    def __getattr__(self, name: str) -> Any:
        return lambda *args, **kwargs: None


class _TappedReader(aiohttp.StreamReader):
    def __init__(
        self,
        source: aiohttp.StreamReader,
        call: LiveCall,
        *,
        failed: bool,
    ) -> None:
        no_protocol: Any = NoFlowControl()
        limit, _ = source.get_read_buffer_limits()
        super().__init__(no_protocol, limit, loop=asyncio.get_running_loop())
        self._source = source
        self._call = call
        self._failed = failed
        self._held: tuple[bytes, bool] | None = None  # while it waits for the ledger
        self.begin_http_chunk_receiving()

    async def _wait(self, func_name: str) -> None:
        # A read that is cancelled may be tried again, so that alone does not end the call.
        if self._held is None:
            try:
                self._held = self._record(*await self._source.readchunk())
            except Exception as error:
                self._call.end(error)
                await self._call.wait_shielded()
                raise
        await self._call.wait_async()
        held, self._held = self._held, None
        self._release(*held)

    def read_nowait(self, n: int = -1) -> bytes:
        if self._held is None and not self._eof:
            self._release(*self._record(self._source.read_nowait(), False))
        return super().read_nowait(n)

    async def wait_eof(self) -> None:
        while not self._eof:
            await self._wait("wait_eof")

    def is_eof(self) -> bool:
        return self._source.is_eof()

    def set_exception(self, exc: BaseException, *args: Any, **kwargs: Any) -> None:
        """The response is being closed or released."""
        try:
            if self._failed:  # `raise_for_status` leaves the server's reason unread
                with suppress(aiohttp.ClientError, RuntimeError, TimeoutError):
                    self._call.feed(self._source.read_nowait())
            self._call.end(self._source.exception())
        finally:
            super().set_exception(exc, *args, **kwargs)
            if self._source.exception() is None:
                self._source.set_exception(exc, *args, **kwargs)

    def _record(self, chunk: bytes, ends_http_chunk: bool) -> tuple[bytes, bool]:
        self._call.feed(chunk)
        if self._source.at_eof():
            self._call.end()
        return chunk, ends_http_chunk

    def _release(self, chunk: bytes, ends_http_chunk: bool) -> None:
        is_last = self._source.at_eof()
        self.feed_data(chunk)
        if ends_http_chunk:
            self.end_http_chunk_receiving()
        if is_last:
            self._call.end()
            self.feed_eof()
