"""The promise that a record will be stored, to wait for on a thread, asyncio or trio."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress

from .errors import StorageError


class Commit:
    """Settled once, by the writer. Waiting ends when it is, or after the timeout.

    With `strict`, waiting raises if the record was lost. A timeout is not a loss.
    """

    def __init__(self, timeout: float, strict: bool, writer: threading.Thread | None) -> None:
        self._timeout = min(timeout, threading.TIMEOUT_MAX)
        self._strict = strict
        self._writer = writer
        self._wakers: list[Callable[[], object]] = []
        self._settled = False
        self._failure: BaseException | None = None

    def settle(self, failure: BaseException | None = None) -> None:
        self._failure, self._settled = failure, True
        for wake in self._wakers:
            with suppress(RuntimeError):  # the waiter's event loop has gone
                wake()

    def wait(self) -> None:
        # The collector can seal a tap on the writer's own thread, which must not wait for itself.
        if threading.current_thread() is not self._writer:
            settled = threading.Lock()
            settled.acquire()
            if self._must_wait(settled.release):
                settled.acquire(timeout=self._timeout)
        self._raise_if_lost()

    async def wait_async(self) -> None:
        if not self._settled:
            await (self._wait_on_asyncio() if _on_asyncio() else self._wait_on_trio())
        self._raise_if_lost()

    # Each loop is woken in its own way, as anyio's way makes the writer wait for the loop.

    async def _wait_on_asyncio(self) -> None:
        loop, settled = asyncio.get_running_loop(), asyncio.Event()
        if self._must_wait(lambda: loop.call_soon_threadsafe(settled.set)):
            timer = loop.call_later(self._timeout, settled.set)
            try:
                await settled.wait()
            finally:
                timer.cancel()

    async def _wait_on_trio(self) -> None:
        import trio

        token, settled = trio.lowlevel.current_trio_token(), trio.Event()
        if self._must_wait(lambda: token.run_sync_soon(settled.set)):
            with trio.move_on_after(self._timeout):
                await settled.wait()

    def _must_wait(self, wake: Callable[[], object]) -> bool:
        # `settle` takes these two steps in the other order, so no lock is needed.
        self._wakers.append(wake)
        return not self._settled and self._timeout > 0

    def _raise_if_lost(self) -> None:
        if self._strict and self._failure is not None:
            raise StorageError(f"a record was lost: {self._failure}") from self._failure


def _on_asyncio() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False
