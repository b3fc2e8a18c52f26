"""A writer's memory of what it has stored, from which new prompts borrow (see `prompts`).

It keeps no ids, only a hash for each block of them. The hash strings are sorted, so the longest
match for a new prompt is one of its two neighbours, however many conversations are interleaved.
"""

import struct
from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

from ..._core.packed import TokenIds
from .messages import MessageWriter
from .prompts import ID_BYTES, Base, Borrowed, StoredPrompt, digest

_BLOCK_IDS = 64
_BLOCK_BYTES = _BLOCK_IDS * ID_BYTES
_HASH_BYTES = 8
_MEMORY_BYTES = 16 << 20  # about 100 million ids
_TIP_OVERHEAD = 600


@dataclass(slots=True)
class _Tip:
    """A stored prompt and completion. Lengths are in blocks."""

    holder: Base
    shared: int = 0
    bases: tuple[Base, ...] = ()
    """Where the holder got its first `shared` blocks."""
    copied: int = 0
    copy: Base | None = None
    """Another entry, which starts with the same `copied` blocks."""


class Bases:
    def __init__(self) -> None:
        self._tips: OrderedDict[bytes, _Tip] = OrderedDict()
        self._sorted: list[bytes] = []
        self._bytes = 0
        self.messages = MessageWriter()
        """The same for messages, which are forgotten whenever the prompts are."""

    def store(
        self, rollout: str | None, prompt: TokenIds, completions: Mapping[Base, TokenIds]
    ) -> StoredPrompt:
        """The stored form of `prompt`. From now on, each of `completions` can be borrowed from."""
        ids = prompt.tobytes()
        # The label goes first, so that nothing matches across rollouts.
        hashes = array("q", [hash((rollout,))]).tobytes() + _block_hashes(ids)
        blocks, nearest = self._longest_match(hashes)
        own_keys = {key for key, _ in completions}
        tip = self._tips[nearest] if blocks > 0 else None
        if tip is not None and tip.holder[0] in own_keys:
            tip = None  # another prompt of this very entry
        shared, bases = _borrow(tip, blocks, own_keys)

        if tip is not None and completions:
            self._note_copy(nearest, blocks, next(iter(completions)))
        unhashed = ids[len(ids) - len(ids) % _BLOCK_BYTES :]
        for holder, completion in completions.items():
            new = _Tip(holder, shared, bases, *((blocks, tip.holder) if tip else (0, None)))
            self._add(hashes + _block_hashes(unhashed + completion.tobytes()), new)

        if not shared:
            return StoredPrompt(prompt)
        count = shared * _BLOCK_IDS
        return StoredPrompt(prompt[count:], Borrowed(count, bases, digest(ids)))

    def _longest_match(self, hashes: bytes) -> tuple[int, bytes]:
        at = bisect_left(self._sorted, hashes)
        neighbours = self._sorted[max(at - 1, 0) : at + 1]
        return max(
            ((_common_blocks(hashes, other), other) for other in neighbours), default=(0, b"")
        )

    def _note_copy(self, hashes: bytes, blocks: int, copy: Base) -> None:
        tip = self._tips[hashes]
        if (blocks + 1) * _HASH_BYTES == len(hashes):
            self._drop(hashes)  # the copy holds all of it, and takes its place
        elif blocks > tip.copied:
            tip.copied, tip.copy = blocks, copy

    def _add(self, hashes: bytes, tip: _Tip) -> None:
        if len(hashes) == _HASH_BYTES:
            return
        if hashes in self._tips:
            self._drop(hashes)
        self._tips[hashes] = tip
        insort(self._sorted, hashes)
        self._bytes += len(hashes) + _TIP_OVERHEAD
        while self._bytes > _MEMORY_BYTES:
            self._drop(next(iter(self._tips)))

    def _drop(self, hashes: bytes) -> None:
        del self._tips[hashes], self._sorted[bisect_left(self._sorted, hashes)]
        self._bytes -= len(hashes) + _TIP_OVERHEAD


def _borrow(tip: _Tip | None, blocks: int, own_keys: set[str]) -> tuple[int, tuple[Base, ...]]:
    """How many of the matching blocks two other entries hold, and which two."""
    if tip is None or tip.copy is None:
        return 0, ()
    shared = min(blocks, tip.copied)
    if shared <= tip.shared or tip.copy[0] in own_keys:
        # Going to the source keeps a prefix that every call has from forming one endless chain.
        return min(shared, tip.shared), tip.bases
    return shared, (tip.copy, tip.holder)


def _block_hashes(ids: bytes) -> bytes:
    blocks = struct.iter_unpack(f"{_BLOCK_BYTES}s", ids[: len(ids) - len(ids) % _BLOCK_BYTES])
    return array("q", map(hash, blocks)).tobytes()


def _common_blocks(a: bytes, b: bytes) -> int:
    """How many blocks two hash strings start with in common; negative if their labels differ."""
    ends = range(_HASH_BYTES, min(len(a), len(b)) + 1, _HASH_BYTES)
    return bisect_left(ends, True, key=lambda end: a[:end] != b[:end]) - 1
