"""OpenAI's Chat Completions, as the engines and the compatible providers write it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce
from operator import iadd
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder

from ..._core.deltas import Delta, ExtraStep, Restated, Snapshot, Step, TokenLogprob
from ..._core.json import as_text, shallow
from ..._core.record import Extra, TokenId, ToolCall
from .base import Index, RequestShape
from .choices.extensions import restore_moved
from .choices.reader import ChoicesDialect, choices_in
from .choices.runs import RunTypes
from .choices.tool_calls import ToolCallRouter, WireFunction, WireToolCall
from .choices.wire import Chunk, EngineFields, WireChoice, WireLogprobs, entries
from .ordinary import narrowed
from .routing import fields
from .token_data import GymTokens, nan_for_null


class _MessageTokens(EngineFields, gc=False):
    """What rides on a message: NeMo Gym's fields, and an engine's if a gateway moved them."""

    generation_token_ids: list[TokenId | str] | None = None
    generation_log_probs: list[float | None] | None = None


class _Message(_MessageTokens, gc=False):
    role: Any = None
    # Cloudflare parses what the model wrote, and sends an object or a number in place of the text.
    content: str | list[Any] | dict[str, Any] | int | None = None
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
    provider_specific_fields: _MessageTokens | None = None  # LiteLLM

    @property
    def says_anything(self) -> bool:
        said = self.content or self.reasoning or self.reasoning_content
        return bool(said or self.tool_calls or self.function_call)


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


# An ordinary choice as vLLM, SGLang and OpenAI write it. The type above has fifty fields that can
# only be null, and to fill those in is a tenth of a capture's work. These refuse them as unknown.


class _CommonDelta(Struct, forbid_unknown_fields=True, gc=False):
    role: None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ORDINARY_CALL] | None = None  # type: ignore[valid-type]


class _CommonLogprobs(Struct, forbid_unknown_fields=True, gc=False):
    content: list[TokenLogprob] | None = None
    refusal: None = None


class _CommonChoice(Struct, forbid_unknown_fields=True, gc=False):
    index: Index
    delta: _CommonDelta
    logprobs: _CommonLogprobs | None = None
    finish_reason: None = None
    token_ids: list[TokenId] | None = None
    stop_reason: None = None
    matched_stop: None = None


class OpenAIChat(ChoicesDialect[_Choice]):
    name = "openai.chat"
    paths = ("/chat/completions",)
    request = RequestShape(conversation=("messages",))
    decoder = Decoder(Chunk[_Choice])
    ordinary = RunTypes(_ORDINARY_CHOICE, _CommonChoice)

    def __init__(self) -> None:
        super().__init__()
        self._routers: dict[int, ToolCallRouter] = {}
        self._streams = False  # a delta has come
        self._with_extras: set[int] = set()

    @staticmethod
    def recognises(payload: dict[str, Any]) -> bool:
        choices = choices_in(payload)
        if any("delta" in choice or "message" in choice for choice in choices):
            return True
        if any("text" in choice for choice in choices):
            return False
        # There is no shape to go by in a reply that only ran the prompt, or that Azure filtered.
        return "choices" in payload and str(payload.get("object")).startswith("chat.completion")

    def is_whole(self, chunk: Chunk[_Choice]) -> bool:
        return all(
            choice.delta is None or _is_only_message(choice) for choice in chunk.choices or ()
        )

    def only_opens(self, choice: _Choice) -> bool:
        return choice.delta is not None and bool(choice.delta.role)

    def join(self, choices: list[Any]) -> list[_Choice]:
        """This must take each field that `_ORDINARY_CHOICE` allows."""
        if len(choices) == 1 and isinstance(choices[0], _Choice):
            return choices
        text, reasoning, calls = [], [], []
        for choice in choices:
            delta = choice.delta
            if delta.content:
                text.append(delta.content)
            if delta.reasoning or delta.reasoning_content:
                reasoning.append(delta.reasoning or delta.reasoning_content)
            if delta.tool_calls:
                calls += delta.tool_calls
        said = _Message(
            content="".join(text) or None, reasoning="".join(reasoning) or None, tool_calls=calls
        )
        with suppress(TypeError, ValueError, AttributeError):  # most events have one of each
            one_id = [id for choice in choices for (id,) in [choice.token_ids]]
            one_score = [score for choice in choices for (score,) in [choice.logprobs.content]]
            return [_Choice(delta=said, token_ids=one_id, logprobs=WireLogprobs(one_score))]
        ids = [choice.token_ids for choice in choices]
        scores = [choice.logprobs and choice.logprobs.content for choice in choices]
        joined = _Choice(delta=said, token_ids=_joined(ids))
        logprobs = WireLogprobs(_joined(scores))
        if _sizes(ids) == _sizes(scores):
            joined.logprobs = logprobs
            return [joined]
        # Some event had more ids than logprobs, or fewer. Their totals could hide that from the
        # merger, so the two go apart.
        return [joined, _Choice(delta=_Message(), logprobs=logprobs)]

    def read_content(self, choice: _Choice, index: int) -> list[Delta]:
        """Read the choice's `delta` or its `message`. Some servers send both.

        - Perplexity's unstreamed reply has an empty delta beside the message.
        - Its stream has the message so far beside each delta, which is ignored until the finish.
        - Gateways end a stream with the whole message, which restates the deltas and adds nothing.
        """
        delta, message = choice.delta, choice.message
        if not self._streams and (delta is None or _is_only_message(choice)):
            return self._read_message(choice, message or _Message(), index, whole=True)
        self._streams = True
        if delta is None and message is not None:
            return [Step(index), *self._read_closing(choice, message, index)]
        deltas = self._read_message(choice, delta or _Message(), index, whole=False)
        if message is not None and choice.finish_reason:
            deltas += self._read_closing(_Choice(), message, index)
        return deltas

    def _read_message(
        self, choice: _Choice, message: _Message, index: int, *, whole: bool
    ) -> list[Delta]:
        text, reasoning, parts = _said(message)
        others = _token_data(choice, message, index, whole=whole)
        ids = choice.token_ids
        if ids is None and message.token_id is not None:
            ids = [message.token_id]
        deltas: list[Delta] = [Step(index, text, reasoning, ids, _logprobs(choice, text)), *others]
        if message.tool_calls or message.function_call:
            self._add_calls(message, index, deltas, whole=whole)
        if extras := [ExtraStep(index, extra) for extra in (*parts, *_extras(message))]:
            self._with_extras.add(index)
        return deltas + extras

    def _read_closing(self, choice: _Choice, message: _Message, index: int) -> list[Delta]:
        """A whole message after deltas. It fills in what they left out, and must agree."""
        text, reasoning, parts = _said(message)
        router = ToolCallRouter(index)
        steps = [router.route(call, whole=True) for call in _calls_in(message)]
        calls = tuple(ToolCall(step.id, step.name, step.arguments) for step in steps)
        deltas = _token_data(choice, message, index, whole=True)
        deltas.append(Snapshot("restated", Restated(text or "", reasoning or "", calls), index))
        if choice.token_ids is not None:
            deltas.append(Snapshot("token_ids", choice.token_ids, index))
        if scores := _logprobs(choice, text):
            deltas.append(Snapshot("logprobs", nan_for_null(s.logprob for s in scores), index))
        if index not in self._with_extras:
            deltas += (ExtraStep(index, extra) for extra in (*parts, *_extras(message)))
            self._with_extras.add(index)
        return deltas

    def _add_calls(
        self, message: _Message, index: int, deltas: list[Delta], *, whole: bool
    ) -> None:
        if (router := self._routers.get(index)) is None:
            router = self._routers[index] = ToolCallRouter(index)
        for call in _calls_in(message):
            deltas.append(router.route(call, whole=whole))
            if call.extra_content is not None:
                deltas += (
                    ExtraStep(index, extra) for extra in _gemini_signature(call.extra_content)
                )


def _is_only_message(choice: _Choice) -> bool:
    says_nothing = choice.delta is None or not choice.delta.says_anything
    return says_nothing and choice.message is not None and bool(choice.finish_reason)


def _calls_in(message: _Message) -> list[WireToolCall]:
    older = [WireToolCall(function=message.function_call)] if message.function_call else []
    return message.tool_calls or older


def _said(message: _Message) -> tuple[str | None, str | None, list[Extra]]:
    """The message's text, its reasoning, and its other parts."""
    # Gateways copy the same reasoning into several fields, so only one of them counts.
    content, reasoning = message.content, message.reasoning or message.reasoning_content
    if message.reasoning_details and not reasoning:
        reasoning = _text_of(message.reasoning_details)
    if content is None or isinstance(content, str):
        return content, reasoning, []
    if isinstance(content, list) and all(map(_is_part, content)):
        text, thinking, parts = _split_content(content)
        return text, message.reasoning or message.reasoning_content or thinking or reasoning, parts
    return as_text(content), reasoning, []


def _is_part(value: Any) -> bool:
    """Whether this is a part of a message, and not an item of a list that the model wrote."""
    return isinstance(value, str) or not fields(value).keys().isdisjoint(("type", "text"))


def _logprobs(choice: _Choice, text: str | None) -> list[TokenLogprob] | None:
    if isinstance(wire := choice.logprobs, WireLogprobs):
        return entries(wire)
    return [TokenLogprob(text, wire)] if isinstance(wire, float) else None


def _token_data(choice: _Choice, message: _Message, index: int, *, whole: bool) -> list[Delta]:
    """Ids and logprobs on the message, or in its `provider_specific_fields`."""
    deltas: list[Delta] = []
    for place in filter(None, (message, message.provider_specific_fields)):
        deltas += restore_moved(choice, place, index)
        values = place.generation_log_probs
        gym = GymTokens(None, place.generation_token_ids, values)
        if whole:
            deltas += gym.snapshots(index)
            continue
        deltas += restore_moved(choice, EngineFields(token_ids=gym.ids()), index)
        if values is not None and choice.logprobs is None:
            choice.logprobs = WireLogprobs(token_logprobs=values)
    return deltas


def _joined(lists: list[list[Any] | None]) -> list[Any] | None:
    """`None` if no event had the field, which is not the same as an empty list."""
    items: list[Any] = reduce(iadd, filter(None, lists), [])
    return items if items or [] in lists else None


def _sizes(lists: list[list[Any] | None]) -> list[int]:
    return [len(items) if items else 0 for items in lists]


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
