"""Drives stages over an async iterable."""

from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Iterable
from inspect import isawaitable
from typing import Any, Protocol, Self


class Stage(Protocol):
    """What `pipe` drives. Either method may be `async`."""

    def feed(self, item: Any, /) -> Iterable[Any] | Awaitable[Iterable[Any]]:
        """Take one item, and return the items for the next stage."""

    def close(self) -> Iterable[Any] | Awaitable[Iterable[Any]]:
        """The input has ended: return whatever is still held."""


def pipe(source: AsyncIterable[Any], *stages: Stage) -> "Pipe":
    """Run each item of `source` through the stages in turn, and yield the last stage's output.

    However the source ends, each stage is closed once, so a cut stream still gives its record.
    If the source raises, that output is yielded first and the exception follows. To leave early,
    use `async with` or call `aclose()`.
    """
    return Pipe(source, stages)


class Pipe:
    """What `pipe` returns. A class, because a generator's clean-up is lost on cancellation."""

    def __init__(self, source: AsyncIterable[Any], stages: Iterable[Stage]) -> None:
        self._source = source
        self._items: AsyncIterator[Any] = aiter(source)
        self._open = deque(stages)
        self._ready: deque[Any] = deque()
        self._failure: Exception | None = None
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while not self._ready and not self._closed:
            try:
                await self._advance()
            except BaseException:
                await self.aclose()
                raise
        if self._ready:
            return self._ready.popleft()
        failure, self._failure = self._failure, None
        raise failure or StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the stages and the source."""
        import anyio  # here, so that programs that only replay never pay for the import

        if self._closed:
            return
        self._closed = True
        with anyio.CancelScope(shield=True):
            try:
                while self._open:
                    await self._push(await _settled(self._open.popleft().close()))
            finally:
                await self._close_source()

    async def _advance(self) -> None:
        try:
            item = await anext(self._items)
        except StopAsyncIteration:
            await self.aclose()
        except Exception as failure:
            self._failure = failure
            await self.aclose()
        else:
            await self._push([item])

    async def _push(self, items: Iterable[Any]) -> None:
        for stage in self._open:
            produced: list[Any] = []
            for item in items:
                result = stage.feed(item)
                produced += result if isinstance(result, list) else await _settled(result)
            items = produced
        self._ready += items

    async def _close_source(self) -> None:
        owners = [self._items] if self._items is self._source else [self._items, self._source]
        for owner in owners:
            if hasattr(owner, "aclose"):
                await owner.aclose()


async def _settled(result: Iterable[Any] | Awaitable[Iterable[Any]]) -> Iterable[Any]:
    return await result if isawaitable(result) else result
