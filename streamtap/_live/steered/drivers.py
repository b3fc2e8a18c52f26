"""Follow a steered call's orders, and give its reply: a `Head`, then bytes, then `None`.

Look-ups and side requests take turns. Under load they would otherwise all start at once, each
would be late, and the engine would spend its time on renders that nobody waits for any more.
"""

import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any

import anyio
import anyio.to_thread

from ..._core.deltas import Fault
from ..._engines import CallFailed, SideReply, SideRequest, Wait
from ..call import logger
from .call import SteeredCall
from .orders import (
    AsyncUpstream,
    ConnectionLost,
    Head,
    LookUp,
    Open,
    Order,
    Read,
    SendAside,
    Stored,
    SyncUpstream,
)

_REPLY = bytes | Head | None


class _Driver:
    def __init__(self, call: SteeredCall, upstream: SyncUpstream | AsyncUpstream) -> None:
        self.call = call
        self._is_connection_error = upstream.is_connection_error
        self._turns = call.pending.settings.turns
        self._orders = call.run()
        self._answer: object = None
        self._error: BaseException | None = None

    def abandon(self, cause: BaseException | Fault | None = None) -> None:
        """The caller has gone. The record is made and queued by the time this returns."""
        self._error = None
        self.call.abandon(cause)
        self._orders.close()

    def _advance(self) -> Any:
        answer, error, self._answer, self._error = self._answer, self._error, None, None
        try:
            return self._orders.send(answer) if error is None else self._orders.throw(error)
        except StopIteration:
            return None

    def _note_failure(self, error: Exception) -> None:
        self._error = ConnectionLost(error) if self._is_connection_error(error) else error

    def _side_failure(self, request: SideRequest, error: Exception) -> Exception:
        # The type alone: an exception's message can hold a URL with a key in it.
        logger.info("%s %s failed with %s", request.method, request.path, type(error).__name__)
        return ConnectionError() if self._is_connection_error(error) else error


class SyncDriver(_Driver):
    def __init__(self, call: SteeredCall, upstream: SyncUpstream) -> None:
        super().__init__(call, upstream)
        self._upstream = upstream

    def next(self) -> Any:
        while not isinstance(order := self._advance(), _REPLY):
            try:
                self._answer = self._follow(order)
            except Exception as error:
                self._note_failure(error)
        return order

    def _follow(self, order: Order) -> object:
        match order:
            case Read():
                return self._upstream.read()
            case Open():
                return self._upstream.open(*order)
            case Wait():
                time.sleep(order.seconds)
            case Stored():
                order.commit.wait_up_to(order.seconds)
            case LookUp():
                return self._in_turn([order.work], order.seconds, order.seconds)[0]
            case SendAside():
                sends = [partial(self._send_aside, each, order.seconds) for each in order.requests]
                return self._in_turn(sends, order.seconds, order.queue_seconds)
        return None

    def _send_aside(self, request: SideRequest, seconds: float) -> SideReply | Exception:
        try:
            return self._upstream.send_aside(request, seconds)
        except Exception as error:
            return self._side_failure(request, error)

    def _in_turn(
        self, works: Sequence[Callable[[], object]], seconds: float, queue_seconds: float
    ) -> list[object]:
        if not self._turns.on_threads.acquire(timeout=max(queue_seconds, 0)):
            return [TimeoutError()] * len(works)
        try:
            return in_threads(works, seconds)
        finally:
            self._turns.on_threads.release()


def in_threads(works: Sequence[Callable[[], object]], seconds: float) -> list[object]:
    """Each one's result or exception. Only a thread can be given up at a deadline."""
    outcomes: list[object] = [TimeoutError()] * len(works)

    def run(position: int) -> None:
        try:
            outcomes[position] = works[position]()
        except Exception as error:
            outcomes[position] = error

    deadline, threads = time.monotonic() + seconds, []
    for position in range(len(works)):
        thread = threading.Thread(target=copy_context().run, args=(run, position), daemon=True)
        try:
            thread.start()
        except RuntimeError:  # no more can be started just now, which counts as being late
            break
        threads.append(thread)
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return outcomes.copy()  # a thread that is late still writes to the original


class AsyncDriver(_Driver):
    """A `next` that is cancelled can be tried again: it takes up the order that it was at."""

    def __init__(self, call: SteeredCall, upstream: AsyncUpstream) -> None:
        super().__init__(call, upstream)
        self._upstream = upstream
        self._order: Order | None = None

    async def next(self) -> Any:
        while True:
            order = self._order if self._order is not None else self._advance()
            if isinstance(order, _REPLY):
                return order
            self._order = order
            try:
                self._answer = await self._follow(order)
            except Exception as error:
                self._note_failure(error)
            self._order = None

    def interrupt(self, failure: CallFailed) -> None:
        """Have the next `next` fail the call, in place of the order that it was at."""
        self._order, self._error = None, failure

    def _follow(self, order: Order) -> Awaitable[object]:
        match order:
            case Read():
                return self._upstream.read()
            case Open():
                return self._upstream.open(*order)
            case Wait():
                return anyio.sleep(order.seconds)
            case Stored():
                return order.commit.wait_up_to_async(order.seconds)
            case LookUp():
                return self._look_up(order)
            case SendAside():
                return self._send_aside(order)

    async def _look_up(self, order: LookUp) -> object:
        try:
            with anyio.fail_after(order.seconds):
                async with self._turns.on_loop:
                    return await anyio.to_thread.run_sync(order.work, abandon_on_cancel=True)
        except Exception as error:
            return error

    async def _send_aside(self, order: SendAside) -> list[object]:
        outcomes: list[object] = [TimeoutError()] * len(order.requests)

        async def send(position: int, request: SideRequest) -> None:
            try:
                outcomes[position] = await self._upstream.send_aside(request, order.seconds)
            except Exception as error:
                outcomes[position] = self._side_failure(request, error)

        with anyio.move_on_after(order.queue_seconds) as limit:
            async with self._turns.on_loop, anyio.create_task_group() as tasks:
                limit.deadline = anyio.current_time() + order.seconds
                for position, request in enumerate(order.requests):
                    tasks.start_soon(send, position, request)
        return outcomes
