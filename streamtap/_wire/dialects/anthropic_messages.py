"""Anthropic's Messages. No server puts token ids or logprobs in it."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.json import Decoder
from msgspec.structs import asdict

from ..._core.deltas import (
    NOT_PAYLOADS,
    Count,
    Delta,
    End,
    Event,
    ExtraStep,
    Snapshot,
    Step,
    ToolCallStep,
)
from ..._core.findings import RESPONSES_MIXED
from ..._core.json import Unreadable, as_text, convert, decode, loads, shallow
from ..._core.record import Extra
from .base import BuiltinDialect, RequestShape, Size, identity
from .errors import server_error
from .ordinary import narrowed
from .routing import RoutingFacts, fields, name, number

_TYPES = (
    *("message", "message_start", "message_delta", "message_stop"),
    *("content_block_start", "content_block_delta", "content_block_stop"),
)


class _Usage(Struct):
    input_tokens: Size | None = None
    cache_read_input_tokens: Size | None = None
    cache_creation_input_tokens: Size | None = None
    output_tokens: Size | None = None


class _Message(Struct):
    id: Any = None
    model: Any = None
    content: list[dict[str, Any]] | None = None
    stop_reason: str | None = None
    stop_sequence: Any = None
    usage: _Usage | None = None


class _Change(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    citation: Any = None
    stop_reason: str | None = None
    stop_sequence: Any = None


class _WireEvent(Struct, gc=False):
    type: str = ""
    index: Size = 0
    delta: _Change | None = None
    content_block: dict[str, Any] | None = None
    message: _Message | str | None = None  # a string in llama.cpp's bare error object
    usage: _Usage | None = None
    error: Any = None


class _Content(Struct):
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    citations: list[Any] | None = None


class _Block(Struct):
    """A content block that is still open."""

    start: dict[str, Any]
    slot: int
    is_call: bool
    input: list[str] | None = None
    """The fragments of its input, or `None` if no delta brought any. A call's are passed on."""
    signature: list[str] = []


_EVENT = Decoder(_WireEvent)
_MESSAGE = Decoder(_Message)
_ORDINARY = Decoder(
    narrowed(
        _WireEvent,
        keep=["index"],
        type=Literal["content_block_delta"],
        delta=narrowed(_Change, keep=["text", "thinking"]),
    )
)


class AnthropicMessages(BuiltinDialect):
    name = "anthropic.messages"
    paths = (
        "/v1/messages",  # with its version, as many other APIs have a /messages
        re.compile(r"/anthropic/models/(?!count-tokens:)[^/]+:(?:streamR|r)awPredict\Z"),  # Vertex
    )
    request = RequestShape(conversation=("messages",), system=("system",))

    def __init__(self) -> None:
        self._open: dict[int, _Block] = {}  # llama.cpp keeps several open at once
        self._opened = 0
        self._counts: dict[str, int] = {}
        self._message_id: Any = None
        self._under_way = False  # the first text has come, and has been timed
        self._text: list[str] = []
        self._thinking: list[str] = []

    @staticmethod
    def recognises(payload: dict[str, Any]) -> bool:
        kind = payload.get("type")
        return kind in _TYPES and (kind != "message" or "content" in payload)

    @staticmethod
    def routing_facts(payload: dict[str, Any]) -> RoutingFacts:
        kind = payload.get("type")
        return RoutingFacts(
            name(fields(payload.get("message")).get("id") or payload.get("id")),
            opens="surely" if kind in ("message_start", "message") else None,
            ends=kind in ("message_stop", "message"),
            content=kind in ("content_block_start", "content_block_delta"),
            position=number(payload.get("index")) if kind == "content_block_start" else None,
        )

    def read(self, event: Event) -> list[Delta]:
        wire = decode(_EVENT, event.data)
        deltas: list[Delta] = [Snapshot("error", server_error(wire.error))] if wire.error else []
        if wire.type == "content_block_delta" and wire.delta is not None:
            return deltas + self._read_change(wire.index, wire.delta, event)
        return [*deltas, *self._read_structure(wire, event)]

    def take_run(self, events: Sequence[Event]) -> int:
        decode, taken = _ORDINARY.decode, 0
        for event in events if self._under_way else ():
            try:
                change = decode(event.data).delta
            except (ValueError, RecursionError):
                break
            if event.event in NOT_PAYLOADS or (change.text is None) == (change.thinking is None):
                break
            if change.text is not None:
                self._text.append(change.text)
            else:
                self._thinking.append(change.thinking)
            taken += 1
        return taken

    def end_run(self) -> list[Delta]:
        text, thinking, self._text, self._thinking = self._text, self._thinking, [], []
        return [Step(0, "".join(text) or None, "".join(thinking) or None)]

    def close(self) -> list[Delta]:
        return [delta for index in list(self._open) for delta in self._close_block(index)]

    def _read_change(self, index: int, change: _Change, event: Event) -> list[Delta]:
        if change.text is not None or change.thinking is not None:
            self._under_way = bool(change.text or change.thinking) or self._under_way
            return [Step(0, change.text, change.thinking)]
        if change.citation is not None:
            return [ExtraStep(0, Extra("citation", shallow(change.citation)))]
        if (block := self._open.get(index)) is None:
            raise Unreadable(f"it continues block {index}, which is not open")
        if change.partial_json is not None:
            block.input = block.input or []
            if block.is_call:
                return [ToolCallStep(0, block.slot, "", "", change.partial_json)]
            block.input.append(change.partial_json)
        elif change.signature is not None:
            block.signature.append(change.signature)
        else:  # a kind of block with deltas of its own, such as compaction
            fields = shallow(loads(event.data)["delta"])
            block.start.update((name, value) for name, value in fields.items() if name != "type")
        return []

    def _read_structure(self, wire: _WireEvent, event: Event) -> Iterator[Delta]:
        if wire.type == "content_block_start" and wire.content_block is not None:
            yield from self._open_block(wire.index, wire.content_block)
        elif wire.type == "content_block_stop":
            yield from self._close_block(wire.index)
        elif wire.type == "message_start" and isinstance(wire.message, _Message):
            yield from self._read_message(wire.message)
        elif wire.type == "message_delta":
            yield from self._read_ending(wire.delta or _Change(), wire.usage)
        elif wire.type == "message_stop":
            yield from (*self.close(), End())
        elif wire.type == "message":
            yield from (*self._read_message(decode(_MESSAGE, event.data)), End())
        elif wire.type.endswith("error") and not wire.error:
            yield Snapshot("error", server_error(loads(event.data)))

    def _read_message(self, message: _Message) -> Iterator[Delta]:
        # Some gateways send the opening event twice, which is harmless before any content.
        if self._opened or self._under_way or self._message_id not in (None, message.id):
            yield RESPONSES_MIXED.fault("A second message begins in the same body")
        self._message_id = message.id
        yield from identity(response_id=message.id, model=message.model)
        for index, block in enumerate(message.content or ()):
            yield from self._open_block(index, block)
            yield from self._close_block(index)
        yield from self._read_ending(message, message.usage)

    def _read_ending(self, ending: _Message | _Change, usage: _Usage | None) -> Iterator[Delta]:
        yield Step(0)
        if ending.stop_reason is not None:
            yield Snapshot("finish_reason", ending.stop_reason, 0)
        if stop := name(ending.stop_sequence):
            yield Snapshot("stop_string", stop, 0)
        if usage is None:
            return
        # Each count is a running total. A later event may omit one, or leave it at zero for "not
        # said". But where it gives the input again, a zero for the cache beside that is meant.
        for kind, count in asdict(usage).items():
            if count is not None:
                meant = count or (usage.input_tokens and kind != "output_tokens")
                self._counts[kind] = count if meant else self._counts.get(kind, 0)
        # `input_tokens` leaves out what the cache served or stored.
        prompt = [count for kind, count in self._counts.items() if kind != "output_tokens"]
        yield Count(None, self._counts.get("output_tokens"), sum(prompt) if prompt else None)

    def _open_block(self, index: int, start: dict[str, Any]) -> Iterator[Delta]:
        yield from self._close_block(index)
        self._opened += 1
        block = _Block(shallow(start), self._opened, is_call=start.get("type") == "tool_use")
        self._open[index] = block
        if block.is_call:
            yield ToolCallStep(0, block.slot, as_text(start.get("id")), as_text(start.get("name")))
        elif start.get("type") in ("text", "thinking"):
            content = convert(start, _Content)
            block.signature.append(content.signature or "")
            yield Step(0, content.text, content.thinking)
            yield from (ExtraStep(0, Extra("citation", item)) for item in content.citations or ())

    def _close_block(self, index: int) -> Iterator[Delta]:
        if (block := self._open.pop(index, None)) is None:
            return
        kind = as_text(block.start.get("type"))
        if block.is_call:
            whole = block.start.get("input")
            # The opening event's `{}` is a placeholder if deltas follow.
            if whole is not None and block.input is None:
                yield ToolCallStep(0, block.slot, arguments=as_text(whole))
        elif kind == "redacted_thinking":
            yield ExtraStep(0, Extra("signature", as_text(block.start.get("data"))))
        elif kind not in ("text", "thinking"):
            yield ExtraStep(0, Extra("server_tool" if "tool" in kind else "other", _filled(block)))
        elif signature := "".join(block.signature):
            yield ExtraStep(0, Extra("signature", signature))


def _filled(block: _Block) -> dict[str, Any]:
    """A server-run block with its streamed input, which stays a string if it was cut short."""
    if not (text := "".join(block.input or ())):
        return block.start
    try:
        return {**block.start, "input": shallow(loads(text))}
    except Unreadable:
        return {**block.start, "input": text}
