"""Finds the replies whose tokens a prompt starts with.

It keeps no copy of any tokens, as the prompts of a long rollout add up to the square of its length.
A reply is filed under its length and its last id. That only narrows the search: a match is then
proven by comparing every token.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from zlib import crc32

from .._calls.call import tokens_of
from .._core.packed import TokenIds
from .replies import GivenReply, Replies

WIDTH = len(TokenIds([0]).tobytes())


class TokenIndex:
    def __init__(self, replies: Iterable[GivenReply]) -> None:
        self._alike: dict[tuple[int, int], Replies] = {}
        self._twins: dict[tuple[int, int], dict[int, list[Replies]]] = {}
        for reply in replies:
            if reply.exact and (ids := reply.choice.token_ids):
                self._alike.setdefault((reply.length, ids[-1]), {})[reply] = None
        self._lengths = sorted({length for length, _ in self._alike})

    def prefixes_of(self, prompt: TokenIds) -> Iterator[Replies]:
        """Each set of replies with the same tokens that `prompt` starts with, longest first."""
        if not (shorter := bisect_right(self._lengths, len(prompt))):
            return
        packed = prompt.tobytes()
        ids = memoryview(packed).cast("i")
        for at in reversed(range(shorter)):
            length = self._lengths[at]
            if (alike := self._alike.get(key := (length, ids[length - 1]))) is None:
                continue
            # Many replies can have one length, and most end in the same stop token.
            sets = (
                [alike] if len(alike) == 1 else self._by_checksum(key).get(crc32(ids[:length]), ())
            )
            for twins in sets:
                if packed.startswith(tokens_of(next(iter(twins)).sampled)):
                    yield twins

    def _by_checksum(self, key: tuple[int, int]) -> dict[int, list[Replies]]:
        if key not in self._twins:
            by_checksum = self._twins.setdefault(key, {})
            for reply in self._alike[key]:
                tokens = tokens_of(reply.sampled)
                sets = by_checksum.setdefault(crc32(tokens), [])
                same = (twins for twins in sets if tokens_of(next(iter(twins)).sampled) == tokens)
                if (twins := next(same, None)) is None:
                    sets.append(twins := {})
                twins[reply] = None
        return self._twins[key]


def shared_length(a: bytes, b: bytes) -> int:
    """How many tokens two packed sequences have in common at their start."""
    low, high = 0, min(len(a), len(b)) // WIDTH
    while low < high:
        middle = (low + high + 1) // 2
        if a.startswith(b[low * WIDTH : middle * WIDTH], low * WIDTH):
            low = middle
        else:
            high = middle - 1
    return low
