"""Google's `generateContent`, on the Gemini API and on Vertex. It has no terminal event."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder

from ...._core.deltas import (
    Count,
    Delta,
    Event,
    ExtraStep,
    Snapshot,
    Step,
    TokenLogprob,
    ToolCallStep,
)
from ...._core.json import as_text, convert, decode, shallow
from ...._core.record import Alternative, Extra, ServerError, TokenId
from ..base import BuiltinDialect, Index, RequestShape, Size, identity
from ..errors import server_error
from ..routing import RoutingFacts, fields, name, number, objects
from .arguments import PartialArgument, PartialArguments

# Vertex writes enums as integers when asked to, and its SDKs ask.
_FINISH_REASONS = {1: "STOP", 2: "MAX_TOKENS", 3: "SAFETY", 4: "RECITATION", 5: "OTHER"}
_TRAILING = frozenset({"text", "thought", "thoughtSignature"})
_SERVER_TOOLS = frozenset({"executableCode", "codeExecutionResult", "toolCall", "toolResponse"})


class _FunctionCall(Struct, rename="camel"):
    id: str | None = None
    name: str | None = None
    args: Any = None
    partial_args: list[PartialArgument] = []
    will_continue: bool = False


class _Part(Struct, rename="camel"):
    text: str | None = None
    thought: bool | None = None
    thought_signature: str | None = None
    function_call: _FunctionCall | None = None


class _Content(Struct):
    parts: list[dict[str, Any]] | None = None


class _Token(Struct, rename="camel"):
    token: str | None = None
    token_id: TokenId | None = None
    log_probability: float | None = None


class _TopTokens(Struct):
    candidates: list[_Token] = []


class _Logprobs(Struct, rename="camel"):
    chosen_candidates: list[_Token] = []
    top_candidates: list[_TopTokens] = []


class _Candidate(Struct, rename="camel"):
    index: Index = 0
    content: _Content | None = None
    finish_reason: str | int | None = None
    logprobs_result: _Logprobs | None = None
    citation_metadata: Any = None
    grounding_metadata: Any = None


class _Usage(Struct, rename="camel"):
    prompt_token_count: Size | None = None
    candidates_token_count: Size | None = None
    thoughts_token_count: Size | None = None


class _Feedback(Struct, rename="camel"):
    block_reason: str | int | None = None


class _Chunk(Struct, rename="camel"):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    prompt_feedback: _Feedback | None = None
    model_version: Any = None
    response_id: Any = None
    error: Any = None


_CHUNK = Decoder(_Chunk)


class Gemini(BuiltinDialect):
    name = "gemini"
    paths = (":generateContent", ":streamGenerateContent")
    request = RequestShape(
        conversation=("contents",),
        system=("systemInstruction", "system_instruction"),
        settings=("generationConfig", "generation_config"),
    )

    def __init__(self) -> None:
        self._calls = 0
        self._thoughts = 0
        self._scored = False
        self._finished: set[int] = set()
        self._open_calls: dict[int, tuple[int, PartialArguments]] = {}  # by choice

    @staticmethod
    def recognises(payload: dict[str, Any]) -> bool:
        return bool(payload.keys() & {"candidates", "usageMetadata", "promptFeedback"})

    @staticmethod
    def routing_facts(payload: dict[str, Any]) -> RoutingFacts:
        candidates = {number(c.get("index")) or 0: c for c in objects(payload.get("candidates"))}
        contents = (fields(candidate.get("content")) for candidate in candidates.values())
        parts = [part for content in contents for part in objects(content.get("parts"))]
        id = name(payload.get("responseId"))
        return RoutingFacts(
            id,
            choices=tuple(candidates),
            finished=tuple(index for index, c in candidates.items() if c.get("finishReason")),
            content=any(part.get("text") != "" for part in parts),
            finish_is_last=True,
            # With code execution it says STOP after the code, and goes on with the code's result.
            may_finish_twice=id is not None or "codeExecutionResult" in next(iter(parts), {}),
            count=number(fields(payload.get("usageMetadata")).get("candidatesTokenCount")),
        )

    def read(self, event: Event) -> list[Delta]:
        chunk = decode(_CHUNK, event.data)
        deltas = identity(response_id=chunk.response_id, model=chunk.model_version)
        for candidate in chunk.candidates or ():
            deltas += self._read_candidate(candidate)
        if (usage := chunk.usage_metadata) is not None:
            deltas.append(self._count(usage))
        if chunk.error:
            deltas.append(Snapshot("error", server_error(chunk.error)))
        if reason := chunk.prompt_feedback and chunk.prompt_feedback.block_reason:
            deltas.append(
                Snapshot("error", ServerError("The prompt was blocked", code=str(reason)))
            )
        return deltas

    def close(self) -> list[Delta]:
        return [delta for index in list(self._open_calls) for delta in self._close_call(index)]

    def _count(self, usage: _Usage) -> Count:
        """Thoughts are counted apart, and a later chunk need not repeat their count."""
        # A zero is left out, but once a token has come, the count of candidates cannot be zero.
        only_thoughts = usage.thoughts_token_count is not None and not self._scored
        sent = usage.candidates_token_count is not None or only_thoughts
        self._thoughts = usage.thoughts_token_count or self._thoughts
        sampled = (usage.candidates_token_count or 0) + self._thoughts
        return Count(None, sampled if sent else None, usage.prompt_token_count)

    def _read_candidate(self, candidate: _Candidate) -> Iterator[Delta]:
        index = candidate.index
        entries = _entries(candidate.logprobs_result)
        self._scored |= bool(entries)
        yield Step(index, logprobs=entries)
        for part in (candidate.content and candidate.content.parts) or ():
            yield from self._read_part(part, index)
            if index in self._finished and (part.get("text") or part.keys() - _TRAILING):
                # It goes on, so if the stream is cut before the next finish, it is not complete.
                self._finished.remove(index)
                yield Snapshot("finish_reason", None, index)
        for sources in (candidate.citation_metadata, candidate.grounding_metadata):
            if sources:
                yield ExtraStep(index, Extra("citation", shallow(sources)))
        reason = candidate.finish_reason
        if reason and reason != "FINISH_REASON_UNSPECIFIED":
            word = reason if isinstance(reason, str) else _FINISH_REASONS.get(reason, str(reason))
            self._finished.add(index)
            yield Snapshot("finish_reason", word, index)

    def _read_part(self, data: dict[str, Any], index: int) -> Iterator[Delta]:
        part = convert(data, _Part)
        if part.thought_signature:
            yield ExtraStep(index, Extra("signature", part.thought_signature))
        if part.text is not None:
            yield Step(index, reasoning=part.text) if part.thought else Step(index, part.text)
        elif part.function_call is not None:
            yield from self._read_call(part.function_call, index)
        elif data.keys() - {"thought", "thoughtSignature"}:
            kind = "server_tool" if data.keys() & _SERVER_TOOLS else "other"
            yield ExtraStep(index, Extra(kind, shallow(data)))

    def _read_call(self, call: _FunctionCall, index: int) -> Iterator[Delta]:
        if call.name:
            yield from self._close_call(index)
            self._calls += 1
            yield ToolCallStep(index, self._calls, call.id or "", call.name)
            self._open_calls[index] = (self._calls, PartialArguments(call.args))
        if index in self._open_calls:
            self._open_calls[index][1].add(call.partial_args)
        if not call.will_continue:
            yield from self._close_call(index)

    def _close_call(self, index: int) -> Iterator[Delta]:
        if index in self._open_calls:
            slot, arguments = self._open_calls.pop(index)
            yield ToolCallStep(index, slot, arguments=as_text(arguments.value))


def _entries(logprobs: _Logprobs | None) -> list[TokenLogprob] | None:
    if logprobs is None:
        return None
    top = [
        tuple(Alternative(t.token, t.log_probability, t.token_id) for t in row.candidates)
        for row in logprobs.top_candidates
    ]
    beside = len(top) == len(logprobs.chosen_candidates)
    return [
        TokenLogprob(
            token.token, token.log_probability, token.token_id, top[at] if beside else None
        )
        for at, token in enumerate(logprobs.chosen_candidates)
    ]
