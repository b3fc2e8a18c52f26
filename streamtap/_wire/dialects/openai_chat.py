"""OpenAI's Chat Completions, as the engines and the compatible providers write it."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder

from ..._core.deltas import Delta, ExtraStep, Step, TokenLogprob
from ..._core.json import shallow
from ..._core.record import Extra, TokenId
from .base import RequestShape
from .choices.logprobs import entries
from .choices.reader import ChoicesDialect, choices_in
from .choices.runs import ordinary_decoder
from .choices.tool_calls import ToolCallRouter, WireFunction, WireToolCall
from .choices.wire import Chunk, WireChoice, WireLogprobs
from .ordinary import narrowed


class _Message(Struct, gc=False):
    role: Any = None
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


_ORDINARY_CALL = narrowed(
    WireToolCall,
    keep=["index", "id"],
    function=narrowed(WireFunction, keep=["name"], arguments=str),
)
_ORDINARY_CHOICE = narrowed(
    _Choice,
    keep=["index", "token_ids"],
    delta=narrowed(
        _Message,
        keep=["reasoning", "reasoning_content"],
        content=str | None,
        tool_calls=list[_ORDINARY_CALL] | None,  # type: ignore[valid-type]
    ),
    logprobs=narrowed(WireLogprobs, keep=["content"]) | None,
)


class OpenAIChat(ChoicesDialect[_Choice]):
    name = "openai.chat"
    paths = ("/chat/completions",)
    request = RequestShape(conversation=("messages",))
    decoder = Decoder(Chunk[_Choice])
    decode_ordinary = ordinary_decoder(_ORDINARY_CHOICE)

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

    def only_opens(self, choice: _Choice) -> bool:
        return choice.delta is not None and bool(choice.delta.role)

    def join(self, choices: list[Any]) -> list[_Choice]:
        text, reasoning = [], []
        calls: list[WireToolCall] = []
        ids: list[int] = []
        scores: list[TokenLogprob] = []
        has_ids = has_scores = uneven = False
        for choice in choices:
            delta = choice.delta
            if delta.content:
                text.append(delta.content)
            if delta.reasoning or delta.reasoning_content:
                reasoning.append(delta.reasoning or delta.reasoning_content)
            if delta.tool_calls:
                calls += delta.tool_calls
            if choice.token_ids is not None:
                has_ids = True
                ids += choice.token_ids
            if choice.logprobs is not None and choice.logprobs.content is not None:
                has_scores = True
                scores += choice.logprobs.content
            if len(ids) != len(scores):
                uneven = True
        said = _Message(content="".join(text), reasoning="".join(reasoning), tool_calls=calls)
        logprobs = WireLogprobs(scores) if has_scores else None
        joined = _Choice(delta=said, token_ids=ids if has_ids else None)
        if uneven:  # some event had more of one than of the other, and the merger must see that
            return [joined, _Choice(delta=_Message(), logprobs=logprobs)]
        joined.logprobs = logprobs
        return [joined]

    def read_content(self, choice: _Choice, index: int) -> list[Delta]:
        # Perplexity sends the message so far beside each delta.
        message = choice.delta or choice.message or _Message()
        text = message.content
        # Gateways copy the same reasoning into several fields, so only one of them counts.
        reasoning = message.reasoning or message.reasoning_content
        ids = choice.token_ids
        parts: list[Extra] | None = None
        if isinstance(text, list):
            text, thinking, parts = _split_content(text)
            reasoning = reasoning or thinking
        if message.reasoning_details and not reasoning:
            reasoning = _text_of(message.reasoning_details)
        if ids is None and message.token_id is not None:
            ids = [message.token_id]
        wire = choice.logprobs
        if isinstance(wire, WireLogprobs):
            logprobs = entries(wire)
        else:
            logprobs = [TokenLogprob(text, wire)] if isinstance(wire, float) else None
        deltas: list[Delta] = [Step(index, text, reasoning, ids, logprobs)]
        if message.tool_calls or message.function_call:
            self._add_calls(message, index, deltas, whole=choice.delta is None)
        if (
            parts
            or message.refusal
            or message.reasoning_details
            or message.thinking_blocks
            or message.extra_content
            or message.annotations
            or message.executed_tools
        ):
            deltas += (ExtraStep(index, extra) for extra in (*(parts or ()), *_extras(message)))
        return deltas

    def _add_calls(
        self, message: _Message, index: int, deltas: list[Delta], *, whole: bool
    ) -> None:
        if (router := self._routers.get(index)) is None:
            router = self._routers[index] = ToolCallRouter(index)
        for call in message.tool_calls or [WireToolCall(function=message.function_call)]:
            deltas.append(router.route(call, whole=whole))
            if call.extra_content is not None:
                deltas += (
                    ExtraStep(index, extra) for extra in _gemini_signature(call.extra_content)
                )


def _split_content(content: Sequence[Any]) -> tuple[str, str, list[Extra]]:
    """Text, reasoning and the rest. Mistral and Databricks send a list of typed parts."""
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


def _extras(message: _Message) -> Iterator[Extra]:
    if message.refusal:
        yield Extra("refusal", message.refusal)
    for block in (*(message.reasoning_details or ()), *(message.thinking_blocks or ())):
        signature = block.get("signature") or block.get("data")
        if signature and isinstance(signature, str):
            yield Extra("signature", signature)
    yield from _gemini_signature(message.extra_content)
    for annotation in shallow(message.annotations or []):
        yield Extra("citation", annotation)
    for tool in shallow(message.executed_tools or []):
        yield Extra("server_tool", tool)


def _gemini_signature(extra_content: Any) -> Iterator[Extra]:
    match extra_content:
        case {"google": {"thought_signature": str(signature)}}:
            yield Extra("signature", signature)
