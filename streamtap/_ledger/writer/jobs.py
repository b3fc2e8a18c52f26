"""What waits in the writer's queue."""

import sys
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..._core.record import Choice, Record
from ..format.codec import RawCall
from ..format.entries import Entry
from .commit import Commit

_RECORD_BYTES = 1024
_OBJECT_BYTES = 64


@dataclass(slots=True, eq=False)
class CallJob:
    """A finished record, or a begin mark."""

    record: Record
    size: int
    commit: Commit | None = None
    """`None` for a begin mark."""
    raw: RawCall | None = None
    marked: Commit | None = None
    """For a begin mark. If it fails, the mark is still owed."""


@dataclass(slots=True, eq=False)
class EpisodeJob:
    """An entry about an episode, or with none, just a place in the queue to wait for."""

    draft: Entry | None
    commit: Commit
    size: int = _RECORD_BYTES


Job = CallJob | EpisodeJob


class JobQueue:
    """For many threads to put into, and one to take from.

    `put` takes no lock, as the collector may call it in the middle of any other call. This is not
    a `queue.SimpleQueue`, because gevent cannot switch away from one that was imported before it
    patched: the writer's greenlet would block the whole program.
    """

    def __init__(self) -> None:
        self.jobs: deque[Job | None] = deque()
        self._signal = threading.Lock()  # free when there may be something new

    def put(self, job: Job | None) -> None:
        self.jobs.append(job)
        with suppress(RuntimeError):  # it is free already
            self._signal.release()

    def wait(self, timeout: float = -1) -> bool:
        """Whether a job came in time."""
        while not self.jobs:
            if not self._signal.acquire(timeout=timeout):
                return False
        return True


def size_of(record: Record, raw: RawCall | None = None) -> int:
    """Roughly the bytes that a queued record keeps alive. Never visits each token."""
    prompts = [record.prompt_token_ids, *(choice.prompt_token_ids for choice in record.choices)]
    size = _RECORD_BYTES + 4 * sum({id(ids): len(ids or ()) for ids in prompts}.values())
    size += sum(map(_choice_size, record.choices)) + _value_size(record.sampling)
    size += _value_size(record.messages) + _value_size(record.tools)
    return size + (len(raw.request or b"") + len(raw.body) if raw else 0)


def _choice_size(choice: Choice) -> int:
    size = len(choice.text) + len(choice.reasoning)
    size += sum(len(call.arguments) for call in choice.tool_calls)
    size += sum(_value_size(extra.data) for extra in choice.extras)
    size += 4 * len(choice.token_ids or ())
    size += 8 * (len(choice.logprobs or ()) + len(choice.prompt_logprobs or ()))
    size += _OBJECT_BYTES * len(choice.tokens or ())
    if top := choice.top_logprobs:
        size += 2 * _OBJECT_BYTES * len(top) * len(top[0])
    return size + (len(choice.routed_experts.data) if choice.routed_experts else 0)


def _value_size(value: Any, depth: int = 8) -> int:
    if depth and isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return _OBJECT_BYTES + sum(_value_size(item, depth - 1) for item in items)
    return sys.getsizeof(value)
