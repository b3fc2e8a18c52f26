"""The I/O behind `ask=` and `supply=`. What to send is decided in `_engines`, which has none.

A plan is a generator that asks for a prefix or for some side requests, such as renders. Each host
brings one function that makes a side request; the deadlines and the forgiving are here. Whatever
fails or is late is answered with `None`, and the plan then lets the call go as it was.
"""

import logging
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import copy_context

import anyio
import anyio.to_thread

from .._engines import (
    Fetch,
    FindEpisode,
    FindPrefix,
    Plan,
    ReplyFilter,
    SideReply,
    SideRequest,
    Wait,
)
from .._engines.needs import Steps
from .._wire.codings import Decode, decoder_for

LookUp = Callable[[FindPrefix | FindEpisode], object]
SendSync = Callable[[SideRequest, float], SideReply]
"""It is also given the seconds after which nobody waits for its answer."""
SendAsync = Callable[[SideRequest], Awaitable[SideReply]]

OUTDATED_HEADERS = ("content-length", "content-encoding", "content-md5", "content-digest", "etag")
"""Headers that describe a body's very bytes, and so do not hold for a rewritten one."""
BODY_HEADERS = (*OUTDATED_HEADERS, "transfer-encoding", "content-type", "accept-encoding", "expect")
"""Those of the caller's headers that a request with a body of ours replaces or leaves out."""
JSON_HEADERS = {"content-type": "application/json", "accept-encoding": "identity"}

_LOOK_UP_SECONDS = 10.0

logger = logging.getLogger("streamtap")


def run_sync(steps: Steps[Plan], look_up: LookUp, send: SendSync) -> Plan:
    answer: object = None
    while True:
        try:
            need = steps.send(answer)
        except StopIteration as end:
            plan: Plan = end.value
            return plan
        if isinstance(need, Wait):
            answer = None
            time.sleep(need.seconds)
        else:
            answer = _fetch_sync(need, send) if isinstance(need, Fetch) else look_up(need)


async def run_async(steps: Steps[Plan], look_up: LookUp, send: SendAsync) -> Plan:
    answer: object = None
    while True:
        try:
            need = steps.send(answer)
        except StopIteration as end:
            plan: Plan = end.value
            return plan
        if isinstance(need, Wait):
            answer = None
            await anyio.sleep(need.seconds)
        elif not isinstance(need, Fetch):
            answer = None
            with anyio.move_on_after(_LOOK_UP_SECONDS):
                answer = await anyio.to_thread.run_sync(look_up, need, abandon_on_cancel=True)
        else:
            answer = await _fetch_async(need, send)


def _fetch_sync(need: Fetch, send: SendSync) -> list[SideReply | None]:
    """A client's timeout is for each read, so only a thread can be given up at a deadline."""
    replies: list[SideReply | None] = [None] * len(need.requests)

    def fetch(position: int) -> None:
        try:
            replies[position] = send(need.requests[position], need.timeout)
        except Exception as error:
            _log_failure(need.requests[position], error)

    deadline = time.monotonic() + need.timeout
    threads = []
    with suppress(RuntimeError):  # no more threads can be started, which must not fail the call
        for at in range(len(replies)):
            thread = threading.Thread(target=copy_context().run, args=(fetch, at), daemon=True)
            thread.start()
            threads.append(thread)
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return replies.copy()  # a thread that is late still writes to the original


async def _fetch_async(need: Fetch, send: SendAsync) -> list[SideReply | None]:
    replies: list[SideReply | None] = [None] * len(need.requests)

    async def fetch(position: int) -> None:
        try:
            replies[position] = await send(need.requests[position])
        except Exception as error:
            _log_failure(need.requests[position], error)

    with anyio.move_on_after(need.timeout):
        async with anyio.create_task_group() as tasks:
            for position in range(len(replies)):
                tasks.start_soon(fetch, position)
    return replies


def _log_failure(request: SideRequest, error: Exception) -> None:
    # The type alone: an exception's message can hold a URL with a key in it.
    logger.info("%s %s failed with %s", request.method, request.path, type(error).__name__)


class Rewriter:
    """Turns the engine's reply into what the caller asked for. Its output is never compressed."""

    def __init__(self, reply_filter: ReplyFilter, decode: Decode | None) -> None:
        self.feed: Callable[[bytes], bytes] = reply_filter.feed
        self.close: Callable[[], bytes] = reply_filter.close
        if decode is not None:  # the server compressed it, though it was asked not to
            self.feed = lambda chunk: reply_filter.feed(decode(chunk))


def rewriter_for(
    plan: Plan | None, status: int, content_type: str, content_encoding: str
) -> Rewriter | None:
    """`None` if the reply is to reach the caller as it is."""
    reply_filter = None if plan is None else plan.reply_filter(status, content_type)
    return None if reply_filter is None else Rewriter(reply_filter, decoder_for(content_encoding))
