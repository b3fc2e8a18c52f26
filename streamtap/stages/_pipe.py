"""Drives stages over an async iterable."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from typing import Any, Self

from msgspec.structs import replace

from .._core.findings import STAGE_FAILED
from .._core.record import Record
from ._driver import Driver, Stage
from ._reconciler import TokenReconciler


class StoringStage(ABC):
    """A stage that stores records. A pipe tells it of the call's start, and of a lost record."""

    _keeps_messages = False

    @abstractmethod
    def _begin(self, mark: Record) -> None:
        """Store the begin mark."""

    @abstractmethod
    def _end(self, stand_in: Record) -> None:
        """The pipe has ended. Store `stand_in`, unless a record with its id has been stored."""


def pipe(source: AsyncIterable[Any], *stages: Stage) -> "Pipe":
    """Run each item of `source` through the stages in turn, and yield the last stage's output.

    However the source ends, each stage is closed once, so a cut stream still gives its record.
    If the source or a stage raises, that output is yielded first and the exception follows. With
    a `TokenReconciler` and a `LedgerSink`, the call shows in the ledger from the start, as a hole.
    To leave early, use `async with` or call `aclose()`.
    """
    return Pipe(source, stages)


class Pipe:
    """What `pipe` returns. A class, because a generator's clean-up is lost on cancellation."""

    def __init__(self, source: AsyncIterable[Any], stages: Sequence[Stage]) -> None:
        self._source = source
        self._items: AsyncIterator[Any] = aiter(source)
        self._driver = Driver(stages, may_wait=True)
        self._ready: list[Any] = []  # the next item comes last
        self._failure: Exception | None = None
        self._closed = False
        self._stores = [stage for stage in stages if isinstance(stage, StoringStage)]
        reconciler = next((s for s in stages if isinstance(s, TokenReconciler)), None)
        self._mark = None if reconciler is None else reconciler._begun
        if reconciler is not None:
            for store in self._stores:
                store._begin(reconciler._begun)
                reconciler._keep_messages |= store._keeps_messages

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        output = self._driver.output
        while not (self._ready or output or self._closed):
            try:
                await self._advance()
            except BaseException:
                await self._close()
                raise
        if not self._ready:
            self._ready = output[::-1]
            output.clear()
        if self._ready:
            return self._ready.pop()
        self._raise_failure()
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the stages and the source, and raise what a stage raised, if that is still due."""
        await self._close()
        if any(failure.error is self._failure for failure in self._driver.failures):
            self._raise_failure()

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    async def _advance(self) -> None:
        try:
            item = await anext(self._items)
        except StopAsyncIteration:
            await self._close()
        except Exception as failure:
            self._failure = failure
            await self._close()
        else:
            if (work := self._driver.feed((item,))) is not None:
                await work
            if self._driver.failures:
                await self._close()

    async def _close(self) -> None:
        import anyio  # here, so that programs that only replay never pay for the import

        if self._closed:
            return
        self._closed = True
        with anyio.CancelScope(shield=True):
            try:
                await self._driver.close()
            finally:
                # asyncio's own `cancel` gets through the shield, and later stages are then open.
                await self._driver.close()
                self._end_call()
                await self._close_source()

    def _end_call(self) -> None:
        failures = self._driver.failures
        if failures and self._failure is None:
            self._failure = failures[0].error
        if self._mark is not None:
            faults = [f.fault for f in failures] or [
                STAGE_FAILED.fault("The stages gave no record")
            ]
            findings = tuple(fault.finding for fault in faults)
            for store in self._stores:
                store._end(replace(self._mark, findings=findings, ended_at=time.time()))

    async def _close_source(self) -> None:
        owners = [self._items] if self._items is self._source else [self._items, self._source]
        for owner in owners:
            if hasattr(owner, "aclose"):
                await owner.aclose()
