"""The iterators that `tap` returns.

They are classes, not generators: a generator that was never started runs no `finally`, and an
abandoned async one runs it late, or not at all.
"""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, Generic, Self, TypeVar

import anyio

from .._core.record import Record
from .call import LiveCall

T = TypeVar("T")


class _Tap:
    def __init__(self, source: Any, call: LiveCall, *, fed_below: bool = False) -> None:
        """With `fed_below`, the items are not the body's bytes: those are tapped further down."""
        self._source = source
        self._iterator: Any = None  # made at the first read
        self._call = call
        self._feed: Callable[[object], bool] = _ignore if fed_below else call.feed
        self._closed = False

    @property
    def record(self) -> Record | None:
        """The call's record, once the terminal event has come or the stream has ended."""
        return self._call.record

    def _take_closables(self) -> list[Any]:
        """The iterator and its owner, the first time; nothing after that."""
        if self._closed:
            return []
        self._closed = True
        if self._iterator is None or self._iterator is self._source:
            return [self._source]
        return [self._iterator, self._source]


class SyncTap(_Tap, Generic[T]):
    """Gives a source's chunks, and records them."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if self._closed:
            raise StopIteration
        try:
            if self._iterator is None:
                self._iterator = iter(self._source)
            chunk: T = next(self._iterator)
            if self._feed(chunk):
                self._call.wait()
        except BaseException as ending:
            self._finish(ending)
            raise
        return chunk

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._finish(error)

    def close(self) -> None:
        """End the record, close the source, and wait until the record is stored."""
        self._finish(None)

    def _finish(self, cause: BaseException | None) -> None:
        try:
            self._call.end(cause)
        finally:
            try:
                _close_each(self._take_closables(), cause)
            finally:
                self._call.wait()


class AsyncTap(_Tap, Generic[T]):
    """Gives an async source's chunks, and records them."""

    _entered = False
    _held: tuple[T, ...] = ()
    """The chunk that waits for the commit. If that is cancelled, the next read gets it."""
    _read: Callable[[], Awaitable[T]] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        if self._closed:
            raise StopAsyncIteration
        try:
            if not self._held:
                chunk = await (self._read or self._start())()
                if not self._feed(chunk):
                    return chunk
                self._held = (chunk,)
            await self._call.wait_async()
            (chunk,), self._held = self._held, ()
        except GeneratorExit:  # the reading coroutine is being collected, and cannot await
            self._call.end()
            raise
        except BaseException as ending:
            # A read that timed out may be tried again. Inside `async with`, the exit will tell.
            if isinstance(ending, Exception) or not self._entered:
                await self._afinish(ending)
            raise
        return chunk

    async def __aenter__(self) -> Self:
        self._entered = True
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._afinish(error)

    async def aclose(self) -> None:
        """End the record, close the source, and wait until the record is stored."""
        await self._afinish(None)

    def _start(self) -> Callable[[], Awaitable[T]]:
        self._iterator = aiter(self._source)
        read: Callable[[], Awaitable[T]] = self._iterator.__anext__
        self._read = read
        return read

    async def _afinish(self, cause: BaseException | None) -> None:
        try:
            self._call.end(cause)
        finally:
            if closables := self._take_closables():
                with anyio.CancelScope(shield=True):
                    try:
                        await _aclose_each(closables, cause)
                    finally:
                        await self._call.wait_async()


class DualTap(SyncTap[T], AsyncTap[T]):
    """For a source that can be read either way."""


def _ignore(item: object) -> bool:
    return False


def _close_each(closables: list[Any], cause: BaseException | None) -> None:
    if closables:
        try:
            with _giving_way_to(cause):
                if close := getattr(closables[0], "close", None):
                    close()
        finally:
            _close_each(closables[1:], cause)


async def _aclose_each(closables: list[Any], cause: BaseException | None) -> None:
    if closables:
        try:
            with _giving_way_to(cause):
                close = getattr(closables[0], "aclose", getattr(closables[0], "close", None))
                if close and inspect.isawaitable(closing := close()):
                    await closing
        finally:
            await _aclose_each(closables[1:], cause)


def _giving_way_to(cause: BaseException | None) -> AbstractContextManager[None]:
    """A failure to close must not replace the way in which the stream really ended."""
    return nullcontext() if cause is None else suppress(Exception)
