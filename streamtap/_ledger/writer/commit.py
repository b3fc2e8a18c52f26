"""The promise that a record will be stored, to wait for on a thread, asyncio or trio."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import sniffio

from ..errors import StorageError, describe

_GLANCE_SECONDS = 0.25


class Watched(Protocol):
    """What a waiter needs to know of the writer."""

    def is_current_thread(self) -> bool: ...
    def stall(self) -> StorageError | None: ...


class Commit:
    """Settled once, by the writer.

    `wait` is for the end of a stream: it ends after the timeout, which is not a loss, and raises
    for a loss only with `strict`. `wait_stored` is for what must not be lost without a word.
    """

    def __init__(self, timeout: float, strict: bool, writer: Watched) -> None:
        self.timeout = min(timeout, threading.TIMEOUT_MAX)
        self._strict = strict
        self._writer = writer
        self._wakers: list[Callable[[], object]] = []
        self.settled = False
        self.failure: BaseException | None = None

    def settle(self, failure: BaseException | None = None) -> None:
        self.failure, self.settled = failure, True
        for wake in self._wakers:
            with suppress(RuntimeError):  # the waiter's event loop has gone
                wake()

    def wait(self) -> None:
        self.wait_up_to(self.timeout)
        if self._strict and self.failure is not None:
            raise StorageError(f"a record was lost: {self.failure}") from self.failure

    def wait_stored(self) -> None:
        """Wait for as long as storage moves. Raises `StorageError` on a loss or a stall."""
        while not self._is_stored() and not self._writer.is_current_thread():
            self.wait_up_to(_GLANCE_SECONDS)

    async def wait_stored_async(self) -> None:
        while not self._is_stored():
            await self.wait_up_to_async(_GLANCE_SECONDS)

    def _is_stored(self) -> bool:
        if not self.settled:
            if (stall := self._writer.stall()) is not None:
                raise stall
            return False
        if self.failure is not None:
            raise StorageError(f"it was not stored: {describe(self.failure)}") from self.failure
        return True

    def wait_up_to(self, timeout: float) -> None:
        """It never raises: `settled` and `failure` then say how things stand."""
        # The collector can seal a tap on the writer's own thread, which must not wait for itself.
        if timeout > 0 and not self._writer.is_current_thread():
            settled = threading.Lock()
            settled.acquire()
            if self._must_wait(settled.release):
                settled.acquire(timeout=min(timeout, threading.TIMEOUT_MAX))

    async def wait_up_to_async(self, timeout: float) -> None:
        # Each loop is woken in its own way, as anyio's way makes the writer wait for the loop.
        if timeout > 0 and not self.settled:
            on_trio = sniffio.current_async_library() == "trio"
            await (self._wait_on_trio if on_trio else self._wait_on_asyncio)(timeout)

    async def _wait_on_asyncio(self, timeout: float) -> None:
        loop, settled = asyncio.get_running_loop(), asyncio.Event()
        if self._must_wait(lambda: loop.call_soon_threadsafe(settled.set)):
            timer = loop.call_later(timeout, settled.set)
            try:
                await settled.wait()
            finally:
                timer.cancel()

    async def _wait_on_trio(self, timeout: float) -> None:
        import trio

        token, settled = trio.lowlevel.current_trio_token(), trio.Event()
        if self._must_wait(lambda: token.run_sync_soon(settled.set)):
            with trio.move_on_after(timeout):
                await settled.wait()

    def _must_wait(self, wake: Callable[[], object]) -> bool:
        # `settle` takes these two steps in the other order, so no lock is needed.
        self._wakers.append(wake)
        return not self.settled
