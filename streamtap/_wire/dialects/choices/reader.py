"""The reading of a chunk that is the same whatever its choices hold."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Generic

from msgspec.json import Decoder

from ...._core.deltas import JSON_EVENT, Delta, End, Event, ExtraStep, Step
from ...._core.json import decode, decode_refused, shallow
from ...._core.record import Extra
from ..base import BuiltinDialect, IndexCheck, identity
from ..cues import objects
from .counts import UsageReader
from .cues import choices_cues
from .endings import ending
from .extensions import choice_extensions, chunk_extensions, engine_of
from .wire import C, Chunk, Envelope

_ENVELOPE = Decoder(Envelope)
_OPENING_EVENTS = 3  # the first may have a blank id and model (Azure), and so may the second


def choices_in(payload: dict[str, Any]) -> list[dict[str, Any]]:
    return objects(payload.get("choices"))


class ChoicesDialect(BuiltinDialect, Generic[C]):
    decoder: ClassVar[Decoder[Any]]
    engine: ClassVar[str | None] = None
    ends_with_done = True
    cues = staticmethod(choices_cues)

    def __init__(self) -> None:
        self._opening = _OPENING_EVENTS  # events left in which to look for the id and model
        self._seen: set[int] = set()
        self._usage = UsageReader()
        self._whole = False  # the only event so far is a whole reply
        self._cited = False
        self._indexes = IndexCheck()

    @abstractmethod
    def read_content(self, choice: C, index: int) -> list[Delta]:
        """The choice's text, tokens and calls. A `Step` comes first, even an empty one."""

    def is_whole(self, chunk: Chunk[C]) -> bool:
        """Whether a body of this one payload is an unstreamed reply, and not a first chunk."""
        return chunk.usage is not None

    def read(self, event: Event) -> list[Delta]:
        try:
            chunk: Chunk[C] = self.decoder.decode(event.data)
        except (ValueError, RecursionError):
            chunk = decode_refused(self.decoder, event.data)
        choices = chunk.choices
        # All but a few events of a stream hold one choice's next tokens, and nothing else.
        if (
            choices
            and len(choices) == 1
            and not self._opening
            and self._usage.just_finished is None
            and chunk.error is None
            and chunk.prompt_token_ids is None
            and chunk.timings is None
            and chunk.sglext is None
            and chunk.nvext is None
        ):
            choice = choices[0]
            if (
                (index := choice.index) in self._seen
                and choice.finish_reason is None
                and choice.error is None
                and choice.meta_info is None
                and choice.sampling_mask is None
                and choice.prompt_token_ids is None
                and choice.prompt_logprobs is None
                and choice.weight_versions is None
                and choice.routed_experts is None
                and choice.response_token_ids is None
            ):
                if chunk.usage is None:
                    return self.read_content(choice, index)
                counts = self._usage.read(chunk, chunk.usage, self._seen)
                return [*self.read_content(choice, index), *counts]
        return self._read_in_full(chunk, event)

    def close(self) -> list[Delta]:
        return [End()] if self._whole else []

    def _read_in_full(self, chunk: Chunk[C], event: Event) -> list[Delta]:
        envelope = decode(_ENVELOPE, event.data)
        first = self._opening == _OPENING_EVENTS
        self._opening = max(0, self._opening - 1)
        self._whole = first and event.event == JSON_EVENT and self.is_whole(chunk)
        deltas = identity(
            response_id=envelope.id or envelope.request_id,
            model=envelope.model,
            engine=self.engine or engine_of(chunk, envelope),
        )
        if envelope.prompt_progress is not None:
            return deltas  # llama.cpp fills these with a dummy token and a stale count
        if chunk.nvext is not None and (ids := chunk.nvext.completion_token_ids) is not None:
            deltas.append(Step(0, token_ids=ids))
        for choice in chunk.choices or ():
            deltas += self._read_choice(choice, chunk, envelope)
        deltas += chunk_extensions(chunk, envelope)
        deltas += self._citations(envelope)
        usage = chunk.usage or (envelope.x_groq.usage if envelope.x_groq else None)
        deltas += self._usage.read(chunk, usage, self._seen)
        return deltas

    def _read_choice(self, choice: C, chunk: Chunk[C], envelope: Envelope) -> Iterator[Delta]:
        index = choice.index or 0
        self._seen.add(index)
        self._usage.just_finished = None
        content = self.read_content(choice, index)
        tokens = any(type(step) is Step and (step.token_ids or step.logprobs) for step in content)
        yield from self._indexes.check(choice.index, tokens=tokens)
        yield from content
        if choice.finish_reason:
            self._usage.note_finish(index)
            yield from ending(choice, index, chunk, envelope)
        yield from choice_extensions(choice, index)

    def _citations(self, envelope: Envelope) -> list[Delta]:
        """Perplexity repeats the whole list on every chunk."""
        if self._cited or not self._seen or not isinstance(envelope.citations, list):
            return []
        self._cited = bool(envelope.citations)
        index = min(self._seen)
        return [ExtraStep(index, Extra("citation", item)) for item in shallow(envelope.citations)]
