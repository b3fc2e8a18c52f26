"""The reading of a chunk that is the same whatever its choices hold."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Generic, cast

from msgspec.json import Decoder

from ...._core.deltas import JSON_EVENT, Delta, End, Event, ExtraStep, Step, ToolCallStep
from ...._core.json import decode, shallow
from ...._core.record import Extra
from ...long_prompts import known_prompt, set_prompt_aside
from ..base import BuiltinDialect, IndexCheck, identity
from ..routing import objects
from .counts import UsageReader
from .endings import ending
from .extensions import choice_extensions, chunk_extensions, engine_of, restore_moved
from .routing import facts_of_choices
from .runs import Runs, RunTypes
from .wire import C, Chunk, Envelope

_ENVELOPE = Decoder(Envelope)


def choices_in(payload: dict[str, Any]) -> list[dict[str, Any]]:
    return objects(payload.get("choices"))


def _says_something(delta: Delta) -> bool:
    if isinstance(delta, Step):
        return bool(delta.text or delta.reasoning or delta.token_ids or delta.logprobs)
    return isinstance(delta, ToolCallStep)


class ChoicesDialect(BuiltinDialect, Generic[C]):
    decoder: ClassVar[Decoder[Any]]
    ordinary: ClassVar[RunTypes]
    engine: ClassVar[str | None] = None
    ends_with_done = True
    routing_facts = staticmethod(facts_of_choices)

    def __init__(self) -> None:
        self._first = True
        self._id: Any = None  # the response id of the event last read
        self._runs = Runs(self.ordinary)
        self.take_run = self._runs.take  # type: ignore[method-assign]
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

    def join(self, choices: list[C]) -> list[C]:
        """A run of one choice's ordinary events, made into fewer that read the same."""
        return choices

    def only_opens(self, choice: C) -> bool:
        """Whether the choice has what a stream's first event has. Its content is not looked at."""
        return choice.prompt_token_ids is not None

    def end_run(self) -> list[Delta]:
        deltas: list[Delta] = []
        for run, counted in self._runs.drain():
            self._usage.just_finished = None
            if run.id != self._id:
                self._id = run.id
                deltas += identity(response_id=run.id)
            for choice in self.join(run.choices):
                deltas += self.read_content(choice, run.choices[0].index)
            if counted is not None:
                deltas += self._usage.read(counted, counted.usage, self._seen)
        return deltas

    def close(self) -> list[Delta]:
        return [End()] if self._whole else []

    def read(self, event: Event) -> list[Delta]:
        short, prompt = set_prompt_aside(event.data)
        chunk = self._with_known_prompt(short, prompt) or decode(self.decoder, event.data)
        envelope = decode(_ENVELOPE, short)
        self._id = envelope.id or envelope.request_id
        self._runs.known_names = envelope.model, envelope.system_fingerprint
        first, self._first = self._first, False
        self._whole = first and event.event == JSON_EVENT and self.is_whole(chunk)
        deltas = identity(
            response_id=self._id,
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

    def _with_known_prompt(self, short: bytes, prompt: bytes | None) -> Chunk[C] | None:
        """The chunk, if its only prompt is the top-level one, and this process has sent that."""
        if (ids := known_prompt(prompt)) is None or short.count(b"prompt_token_ids") != 1:
            return None
        chunk: Chunk[C] = decode(self.decoder, short)
        if chunk.prompt_token_ids != [ids[0]] or b'"input_ids"' in short:
            return None
        chunk.prompt_token_ids = cast("list[int]", ids)
        return chunk

    def _read_choice(self, choice: C, chunk: Chunk[C], envelope: Envelope) -> Iterator[Delta]:
        index = choice.index or 0
        self._seen.add(index)
        self._usage.just_finished = None
        yield from restore_moved(choice, choice.provider_specific_fields, index)
        content = self.read_content(choice, index)
        tokens = any(type(step) is Step and (step.token_ids or step.logprobs) for step in content)
        yield from self._indexes.check(choice.index, tokens=tokens)
        spoke = any(map(_says_something, content))
        if not spoke and not choice.finish_reason and self.only_opens(choice):
            has_prompt = bool(chunk.prompt_token_ids or choice.prompt_token_ids)
            yield from self._runs.begins_again(index, self._id, has_prompt=has_prompt)
        if choice.index is not None:
            self._runs.learn(index, self._id, spoke=spoke, finished=bool(choice.finish_reason))
        yield from content
        if choice.finish_reason:
            self._usage.mark_finished(index)
            yield from ending(choice, index, chunk, envelope)
        yield from choice_extensions(choice, index)

    def _citations(self, envelope: Envelope) -> list[Delta]:
        """Perplexity repeats the whole list on every chunk."""
        if self._cited or not self._seen or not isinstance(envelope.citations, list):
            return []
        self._cited = bool(envelope.citations)
        index = min(self._seen)
        return [ExtraStep(index, Extra("citation", item)) for item in shallow(envelope.citations)]
