"""Lets the prompts of a rollout share their memory.

Each turn's prompt repeats the one before it. Held apart, the prompts of 1,500 turns that end at
100,000 tokens take 300 MB; as views of one buffer, they take one. The buffer is only ever written
beyond the end of its longest view, so no view changes.
"""

import weakref
from collections import deque

from msgspec.structs import replace

from .packed import TokenIds
from .record import Record

_SMALL_BYTES = 16384  # below this, a view saves less than it costs to find
_CONVERSATIONS = 32  # how many may take turns, as a rollout's subagents do


class _Buffer(bytearray):
    used: int


class SharedPrompts:
    """It keeps nothing alive: a buffer goes with its last view. Not for two threads at once."""

    def __init__(self) -> None:
        self._recent: deque[weakref.ref[_Buffer]] = deque(maxlen=_CONVERSATIONS)

    def share(self, ids: bytes) -> TokenIds:
        """`TokenIds.frombytes(ids)`, in the memory of a recent prompt if one starts the other."""
        if len(ids) < _SMALL_BYTES:
            return TokenIds.frombytes(ids)
        buffer = self._take_related(ids)
        if buffer is None:
            buffer = _filled(ids, room=0)
        elif len(ids) > len(buffer):
            buffer = _filled(ids, room=len(ids) // 2)
        elif len(ids) > buffer.used:
            buffer[buffer.used : len(ids)] = ids[buffer.used :]
            buffer.used = len(ids)
        self._recent.appendleft(weakref.ref(buffer))
        return TokenIds._holding(memoryview(buffer)[: len(ids)].toreadonly().cast("i"))

    def share_those_of(self, record: Record) -> Record:
        """An equal record, whose prompts are shared."""

        def shared(ids: TokenIds | None) -> TokenIds | None:
            return self.share(ids.tobytes()) if isinstance(ids, TokenIds) else ids

        choices = [replace(c, prompt_token_ids=shared(c.prompt_token_ids)) for c in record.choices]
        prompt = shared(record.prompt_token_ids)
        return replace(record, prompt_token_ids=prompt, choices=tuple(choices))

    def _take_related(self, ids: bytes) -> _Buffer | None:
        for at, reference in enumerate(self._recent):
            buffer = reference()
            if buffer and ids.startswith(memoryview(buffer)[: min(buffer.used, len(ids))]):
                del self._recent[at]
                return buffer
        return None


def _filled(ids: bytes, room: int) -> _Buffer:
    buffer = _Buffer(len(ids) + room)
    buffer[: len(ids)] = ids
    buffer.used = len(ids)
    return buffer
