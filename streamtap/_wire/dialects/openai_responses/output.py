"""Tracks what has been said of each output item, so that nothing is said twice."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal

from ...._core.deltas import Delta, ExtraStep, Snapshot, Step, TokenLogprob, ToolCallStep
from ...._core.findings import CONTENT_DISAGREES
from ...._core.json import as_text, convert, shallow
from ...._core.record import Extra
from ...._core.text import TextBuffer
from .wire import ContentPart, OutputItem, WireEvent

Channel = Literal["text", "reasoning", "summary", "refusal", "arguments"]

_KINDS = {
    "message": "message",
    "reasoning": "reasoning",
    "function_call": "call",
    "custom_tool_call": "call",
}
_KIND_OF_CHANNEL = {
    "text": "message",
    "refusal": "message",
    "reasoning": "reasoning",
    "summary": "reasoning",
    "arguments": "call",
}


class _Tracked:
    """An item that the stream has spoken of."""

    def __init__(self, kind: str, slot: int) -> None:
        self.kind = kind
        self.slot = slot
        self.said: defaultdict[Channel, TextBuffer] = defaultdict(TextBuffer)
        self.voice: Channel | None = None
        self.has_id = False
        self.named = False
        self.scored = False
        self.finished = False
        self.opening: dict[str, Any] | None = None


class Output:
    def __init__(self) -> None:
        self._items: list[_Tracked] = []
        self._by_id: dict[str | None, _Tracked] = {}
        self._by_index: dict[int | None, _Tracked] = {}

    def append(self, wire: WireEvent, channel: Channel, text: str) -> list[Delta]:
        item, kind = self._by_id.get(wire.item_id), _KIND_OF_CHANNEL[channel]
        if item is None or item.kind != kind:
            item = self._find(kind, wire.item_id, wire.output_index)
            # The item is known by another id, so this event may be from another response.
            if wire.logprobs and wire.item_id and item.has_id and wire.item_id not in self._by_id:
                what = f"Tokens came under the id {wire.item_id!r:.80}, which is not their item's"
                return [
                    Snapshot("change_of_id", what, 0),
                    *_say(item, channel, text, wire.logprobs),
                ]
        return _say(item, channel, text, wire.logprobs)

    @property
    def scored(self) -> bool:
        """Whether any logprobs have come."""
        return any(item.scored for item in self._items)

    def finish_part(self, wire: WireEvent, channel: Channel) -> list[Delta]:
        item = self._find(_KIND_OF_CHANNEL[channel], wire.item_id, wire.output_index)
        whole = as_text(wire.text or wire.refusal or wire.arguments or wire.input)
        return [] if item.said.get(channel) else _say(item, channel, whole, wire.logprobs)

    def open_item(self, wire: WireEvent, data: dict[str, Any]) -> Iterator[Delta]:
        item = self._by_id.get(_id_of(data))
        repeated = item is not None and item is self._by_index.get(wire.output_index, item)
        if item is None or item.finished or item.kind != _kind_of(data) or not repeated:
            item = self._track(
                _kind_of(data), wire.output_index, data.get("id"), data.get("call_id")
            )
        item.opening = data
        yield Step(0)
        if item.kind == "call":
            yield from _name_call(item, convert(data, OutputItem))

    def finish_item(self, wire: WireEvent, data: dict[str, Any]) -> Iterator[Delta]:
        item = self._find(_kind_of(data), _id_of(data), wire.output_index)
        yield Step(0)
        yield from _complete(item, data)

    def finish(self, output: list[dict[str, Any]]) -> Iterator[Delta]:
        """Add what only the final response has. Its ids may be new, so order pairs items."""
        streamed: defaultdict[str, list[_Tracked]] = defaultdict(list)
        for item in self._items:
            streamed[item.kind].append(item)
        final: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)
        for data in output:
            final[_kind_of(data)].append(data)
        earlier = {kind: iter(items) for kind, items in streamed.items()}
        for data in output:
            kind = _kind_of(data)
            if len(streamed[kind]) > len(final[kind]):
                continue  # the final response merged or dropped items, so order says nothing
            known = self._by_id.get(_id_of(data))
            in_order = next(earlier.get(kind, iter(())), None)
            match = known if known is not None and known.kind == kind else in_order
            yield from _complete(match or self._track(kind, None), data)
        yield from self.close()

    def close(self) -> Iterator[Delta]:
        """Keep a server-run item that was opened and never closed."""
        for item in self._items:
            if item.opening and not item.finished and item.kind not in _KIND_OF_CHANNEL.values():
                yield from _complete(item, item.opening)

    def _find(self, kind: str, id: str | None, index: int | None) -> _Tracked:
        # By id first, as gpt-oss's indexes are off by one; then by index, as Copilot's ids change.
        item = self._by_id.get(id)
        if item is None or item.kind != kind:
            item = self._by_index.get(index)
        if not id and index is None and self._items:
            item = self._items[-1]
        return item if item is not None and item.kind == kind else self._track(kind, index, id)

    def _track(self, kind: str, index: int | None, *ids: object) -> _Tracked:
        item = _Tracked(kind, len(self._items))
        item.has_id = any(ids)
        self._items.append(item)
        self._by_id.update((id, item) for id in ids if id and isinstance(id, str))
        if index is not None:
            self._by_index[index] = item
        return item


def _kind_of(data: dict[str, Any]) -> str:
    kind = as_text(data.get("type", "message"))
    return _KINDS.get(kind, f"other {kind}")


def _id_of(data: dict[str, Any]) -> str:
    return as_text(data.get("id") or data.get("call_id"))  # llama.cpp's calls have only the latter


def _say(
    item: _Tracked, channel: Channel, text: str, logprobs: list[TokenLogprob] | None = None
) -> list[Delta]:
    item.said[channel].write(text)
    if logprobs:
        item.scored = True
    else:
        logprobs = None  # servers send an empty list when none were asked for
    if channel == "text":
        return [Step(0, text, None, None, logprobs)]
    if channel == "reasoning" or channel == "summary":
        # An item's summary restates its reasoning, so only the one that came first counts.
        item.voice = item.voice or (channel if text else None)
        return [Step(0, None, text if channel == item.voice else None, None, logprobs)]
    scores: list[Delta] = [Step(0, logprobs=logprobs)] if logprobs else []
    if channel == "arguments":
        return [ToolCallStep(0, item.slot, arguments=text), *scores]
    return [ExtraStep(0, Extra("refusal", text)), *scores] if text else scores


def _name_call(item: _Tracked, wire: OutputItem) -> Iterator[Delta]:
    name = "" if item.named else wire.name or ""
    item.named |= bool(name)
    yield ToolCallStep(0, item.slot, wire.call_id or wire.id or "", name)


def _complete(item: _Tracked, data: dict[str, Any]) -> Iterator[Delta]:
    """Say whatever the whole item has that its deltas did not."""
    first_time, item.finished = not item.finished, True
    if item.kind not in _KIND_OF_CHANNEL.values():
        if first_time:
            is_tool = "call" in item.kind or "mcp" in item.kind or "tool" in item.kind
            yield ExtraStep(0, Extra("server_tool" if is_tool else "other", shallow(data)))
        return
    wire = convert(data, OutputItem)
    parts = (
        [ContentPart(text=wire.content)] if isinstance(wire.content, str) else wire.content or []
    )
    if item.kind == "call":
        yield from _name_call(item, wire)
    for channel, whole in _contents(item.kind, wire, parts):
        said = item.said[channel].text()
        if whole != said and whole.startswith(said):
            yield from _say(item, channel, whole[len(said) :])
        elif not said.startswith(whole) and whole.strip() != said.strip():
            yield CONTENT_DISAGREES.fault(f"An item's final {channel} differs from its deltas", 0)
    if not item.scored and (logprobs := [entry for part in parts for entry in part.logprobs or ()]):
        item.scored = True
        yield Step(0, logprobs=logprobs)
    if first_time:
        if wire.encrypted_content:
            yield ExtraStep(0, Extra("signature", wire.encrypted_content))
        for part in parts:
            yield from (ExtraStep(0, Extra("citation", a)) for a in shallow(part.annotations or []))


def _contents(kind: str, wire: OutputItem, parts: list[ContentPart]) -> list[tuple[Channel, str]]:
    if kind == "call":
        return [("arguments", as_text(wire.input if wire.arguments is None else wire.arguments))]
    text = "".join(part.text or "" for part in parts)
    if kind == "reasoning":
        return [("reasoning", text), ("summary", "".join(p.text or "" for p in wire.summary or ()))]
    return [("text", text), ("refusal", "".join(part.refusal or "" for part in parts))]
