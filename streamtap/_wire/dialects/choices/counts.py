"""Works out whose tokens a `usage` object counts, which the wire never says."""

from typing import Any

from ...._core.deltas import Count
from ...._core.limits import MAX_COUNT
from .wire import Chunk, Timings, WireUsage


class UsageReader:
    def __init__(self) -> None:
        self._per_choice = False  # this server has shown that it counts each choice apart
        self._finished: set[int] = set()
        self.just_finished: int | None = None  # the choice that the previous chunk finished
        self._chunk_per_choice = False

    def mark_finished(self, index: int) -> None:
        self._finished.add(index)
        self.just_finished = index

    def read(self, chunk: Chunk[Any], usage: WireUsage | None, seen: set[int]) -> list[Count]:
        """The chunk's count, if it has one. `seen` has the index of every choice so far."""
        if usage is not None:
            completion, prompt = _completion_tokens(usage), usage.prompt_tokens
        elif chunk.timings is not None:
            completion, prompt = _from_timings(chunk.timings)
        else:
            return []
        owner = self._owner(chunk, seen)
        if owner is not None:
            self._per_choice = True
            return [Count(owner, completion, prompt)]
        if self._chunk_per_choice and not chunk.choices and len(seen) > 1:
            return []  # one choice's count, but the event that said whose is lost
        return [Count(None, completion, prompt, final=bool(seen))]

    def _owner(self, chunk: Chunk[Any], seen: set[int]) -> int | None:
        if not chunk.choices:
            # llama.cpp sends one such chunk for each choice, right after that choice's finish.
            self._chunk_per_choice |= chunk.timings is not None
            if not self._chunk_per_choice:
                return None
            owner, self.just_finished = self.just_finished, None
            return owner
        if len(chunk.choices) > 1:
            return None
        index: int = chunk.choices[0].index or 0
        # Continuous usage is per choice. Hosted APIs put the sum on the last choice to finish.
        is_sum = len(seen) > 1 and seen <= self._finished and chunk.timings is None
        return None if is_sum and not self._per_choice else index


def _completion_tokens(usage: WireUsage) -> int | None:
    completion, details = usage.completion_tokens, usage.completion_tokens_details
    if completion is None or details is None or not details.reasoning_tokens:
        return completion
    # xAI counts reasoning apart from the completion, which only its total gives away.
    with_reasoning = completion + details.reasoning_tokens
    apart = (usage.prompt_tokens or 0) + with_reasoning == usage.total_tokens
    return with_reasoning if apart else completion


def _from_timings(timings: Timings) -> tuple[int | None, int | None]:
    def known(count: int | None) -> int | None:
        return count if count is not None and 0 <= count <= MAX_COUNT else None  # -1 is "unset"

    processed = known(timings.prompt_n)
    prompt = None if processed is None else processed + (known(timings.cache_n) or 0)
    return known(timings.predicted_n), prompt
