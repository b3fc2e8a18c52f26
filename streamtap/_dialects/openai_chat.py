"""OpenAI's Chat Completions, as the engines and the compatible providers write it."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder

from .._deltas import Delta, ExtraStep, Step, TokenLogprob
from .._json import shallow
from .._record import Extra, TokenId
from .choices.logprobs import entries
from .choices.reader import ChoicesDialect, choices_in
from .choices.tool_calls import ToolCallRouter, WireFunction, WireToolCall
from .choices.wire import Chunk, WireChoice, WireLogprobs


class _Message(Struct, gc=False):
    content: str | list[Any] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[WireToolCall] | None = None
    function_call: WireFunction | None = None
    refusal: str | None = None
    token_id: TokenId | None = None  # Together
    reasoning_details: list[dict[str, Any]] | None = None
    thinking_blocks: list[dict[str, Any]] | None = None  # litellm
    annotations: list[Any] | None = None
    executed_tools: list[Any] | None = None  # Groq
    extra_content: Any = None  # Gemini


class _Choice(WireChoice, gc=False):
    delta: _Message | None = None
    message: _Message | None = None
    logprobs: WireLogprobs | float | None = None  # Together streams the bare number


class OpenAIChat(ChoicesDialect[_Choice]):
    name = "openai.chat"
    decoder = Decoder(Chunk[_Choice])

    def __init__(self) -> None:
        super().__init__()
        self._routers: dict[int, ToolCallRouter] = {}

    @staticmethod
    def recognises(payload: dict[str, Any]) -> bool:
        if choices := choices_in(payload):
            return any("delta" in choice or "message" in choice for choice in choices)
        # With no choice there is no shape to go by, as in a reply that only ran the prompt.
        return "choices" in payload and str(payload.get("object")).startswith("chat.completion")

    def is_whole(self, chunk: Chunk[_Choice]) -> bool:
        return all(choice.delta is None for choice in chunk.choices or ())

    def read_content(self, choice: _Choice, index: int) -> list[Delta]:
        delta, logprobs = choice.delta, choice.logprobs
        # Most chunks hold text or reasoning, and tokens, and none of the rest.
        if (
            delta is not None
            and not isinstance(text := delta.content, list)
            and not delta.tool_calls
            and delta.function_call is None
            and delta.refusal is None
            and delta.token_id is None
            and delta.reasoning_details is None
            and delta.thinking_blocks is None
            and delta.annotations is None
            and delta.executed_tools is None
            and delta.extra_content is None
        ):
            reasoning = delta.reasoning or delta.reasoning_content
            if logprobs is None:
                return [Step(index, text, reasoning, choice.token_ids)]
            if (
                type(logprobs) is WireLogprobs
                and logprobs.reasoning_content is None
                and logprobs.refusal is None
                and logprobs.token_logprobs is None
            ):
                return [Step(index, text, reasoning, choice.token_ids, logprobs.content)]
        return list(self._read_any_content(choice, index))

    def _read_any_content(self, choice: _Choice, index: int) -> Iterator[Delta]:
        # Perplexity sends the message so far beside each delta.
        message = choice.delta or choice.message or _Message()
        text, thinking, parts = _split_content(message.content)
        details = message.reasoning_details or ()
        # Gateways copy the same reasoning into several fields, so only one of them counts.
        reasoning = message.reasoning or message.reasoning_content or thinking or _text_of(details)
        ids = choice.token_ids
        if ids is None and message.token_id is not None:
            ids = [message.token_id]
        yield Step(index, text, reasoning, ids, _logprobs(choice.logprobs, text))
        calls = message.tool_calls or []
        if message.function_call is not None and not calls:
            calls = [WireToolCall(function=message.function_call)]
        if calls and index not in self._routers:
            self._routers[index] = ToolCallRouter(index)
        for call in calls:
            yield self._routers[index].route(call, whole=choice.delta is None)
        for extra in (*parts, *_extras(message, calls)):
            yield ExtraStep(index, extra)


def _logprobs(wire: WireLogprobs | float | None, text: str) -> Sequence[TokenLogprob] | None:
    if isinstance(wire, WireLogprobs):
        return entries(wire)
    return None if wire is None else [TokenLogprob(text, wire)]


def _split_content(content: str | list[Any] | None) -> tuple[str, str, list[Extra]]:
    """Text, reasoning and the rest. Mistral and Databricks send a list of typed parts."""
    if not isinstance(content, list):
        return content or "", "", []
    text, thinking, others = [], [], []
    for part in shallow(content):
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind == "text":
            text.append(_text_of(part))
        elif kind in ("thinking", "reasoning"):
            thinking.append(_text_of(part.get("thinking") or part))
        else:
            others.append(Extra("citation" if kind == "reference" else "other", part))
    return "".join(text), "".join(thinking), others


def _text_of(value: Any) -> str:
    """The text in a string, a part, or a list of parts."""
    if isinstance(value, dict):
        return _text_of(value.get("text") or value.get("summary"))
    if isinstance(value, list):
        return "".join(map(_text_of, shallow(value)))
    return value if isinstance(value, str) else ""


def _extras(message: _Message, calls: list[WireToolCall]) -> Iterator[Extra]:
    if message.refusal:
        yield Extra("refusal", message.refusal)
    for block in (*(message.reasoning_details or ()), *(message.thinking_blocks or ())):
        signature = block.get("signature") or block.get("data")
        if signature and isinstance(signature, str):
            yield Extra("signature", signature)
    for content in (message.extra_content, *(call.extra_content for call in calls)):
        match content:
            case {"google": {"thought_signature": str(signature)}}:
                yield Extra("signature", signature)
    for annotation in shallow(message.annotations or []):
        yield Extra("citation", annotation)
    for tool in shallow(message.executed_tools or []):
        yield Extra("server_tool", tool)
