"""OpenAI's Responses.

The same content can come three times: as deltas, in an item's closing event, and in the final
response. Servers leave out any of them, and OpenAI rounds the logprobs in the last two. So the
first to say something counts, and later ones only add what is still missing.
"""

from collections.abc import Iterator
from typing import Any

from msgspec.json import Decoder

from ...._core.deltas import Count, Delta, End, Event, Snapshot
from ...._core.json import Unreadable, decode
from ..base import BuiltinDialect, RequestShape, identity
from ..cues import Cues, fields, name, number, objects
from ..errors import server_error
from .output import Channel, Output
from .sequence import SequenceCheck
from .wire import RawMessage, Response, WireEvent

_EVENT = Decoder(WireEvent)
_RESPONSE = Decoder(Response)

_CHANNELS: dict[str, Channel] = {
    "response.output_text": "text",
    "response.reasoning_text": "reasoning",
    "response.reasoning": "reasoning",
    "response.reasoning_summary_text": "summary",
    "response.refusal": "refusal",
    "response.function_call_arguments": "arguments",
    "response.custom_tool_call_input": "arguments",
}
_DELTAS = {f"{prefix}.delta": channel for prefix, channel in _CHANNELS.items()}
_DONES = {f"{prefix}.done": channel for prefix, channel in _CHANNELS.items()}
_FINAL_STATUSES = ("completed", "incomplete", "failed", "cancelled")
_TERMINAL = {f"response.{status}": status for status in _FINAL_STATUSES}


class OpenAIResponses(BuiltinDialect):
    name = "openai.responses"
    paths = ("/responses",)
    request = RequestShape(conversation=("input",), system=("instructions",))

    def __init__(self) -> None:
        self._output = Output()
        self._sequence = SequenceCheck()

    @staticmethod
    def recognises(payload: dict[str, Any]) -> bool:
        whole = isinstance(payload.get("output"), list) and payload.keys() & {"status", "usage"}
        return bool(whole) or str(payload.get("type")).startswith("response.")

    @staticmethod
    def cues(payload: dict[str, Any]) -> Cues:
        kind, whole = name(payload.get("type")), "type" not in payload
        response = payload if whole else fields(payload.get("response"))
        items = [*objects(response.get("output")), fields(payload.get("item"))]
        ids = [payload.get("item_id"), *(item.get("id") or item.get("call_id") for item in items)]
        return Cues(
            name(response.get("id") or payload.get("response_id")),
            parts=tuple(filter(None, map(name, ids))),
            opens="surely" if whole or kind == "response.created" else None,
            ends=whole or kind in _TERMINAL,
            content=not response,
            position=number(payload.get("sequence_number")),
            numbered=True,
            id_may_change=True,  # Copilot's differs in every event
        )

    def read(self, event: Event) -> list[Delta]:
        wire = decode(_EVENT, event.data)
        if (number := wire.sequence_number) is None or self._sequence.advance(number):
            return self._read(wire, event)
        repeated, faults = self._sequence.explain(number)
        return [*faults] if repeated else [*faults, *self._read(wire, event)]

    def close(self) -> list[Delta]:
        return list(self._output.close())

    def _read(self, wire: WireEvent, event: Event) -> list[Delta]:
        if channel := _DELTAS.get(wire.type):
            if not isinstance(wire.delta, str):
                raise Unreadable("its delta is not a string")
            return self._output.append(wire, channel, wire.delta)
        return list(self._read_structure(wire, event))

    def _read_structure(self, wire: WireEvent, event: Event) -> Iterator[Delta]:
        if channel := _DONES.get(wire.type):
            yield from self._output.finish_part(wire, channel)
        elif wire.item is not None and wire.type == "response.output_item.added":
            yield from self._output.open_item(wire, wire.item)
        elif wire.item is not None and wire.type == "response.output_item.done":
            yield from self._output.finish_item(wire, wire.item)
        elif wire.response is not None:
            yield from self._read_response(wire.response, _TERMINAL.get(wire.type))
        elif wire.type in _TERMINAL:
            raise Unreadable("it ends the response but does not hold it")
        elif wire.type == "error" or wire.error:
            yield Snapshot("error", server_error(wire.error or wire.as_error()))
        elif not wire.type:
            whole = decode(_RESPONSE, event.data)
            status = whole.status or ("completed" if whole.output else None)
            yield from self._read_response(whole, status if status in _FINAL_STATUSES else None)

    def _read_response(self, response: Response, final_status: str | None) -> Iterator[Delta]:
        yield from identity(response_id=response.id, model=response.model)
        if final_status is None:
            return
        yield from self._output.finish(response.output or [])
        status = response.status if response.status in _FINAL_STATUSES else final_status
        yield Snapshot("finish_reason", status, 0)
        if (prompt := _only_tokens(response.input_messages)) is not None:
            yield Snapshot("prompt_token_ids", prompt)
        if (ids := _only_tokens(response.output_messages)) is not None:
            yield Snapshot("token_ids", ids, 0)
            yield Snapshot("engine", "vllm")
        if (usage := response.usage) is not None:
            yield Count(None, usage.output_tokens, usage.input_tokens, final=True)
        if response.error or "failed" in (status, final_status):
            yield Snapshot("error", server_error(response.error or "The response failed"))
        yield End()


def _only_tokens(messages: list[RawMessage] | None) -> list[int] | None:
    """vLLM's raw ids. Several messages mean several generations, which are no one sequence."""
    return messages[0].tokens if messages and len(messages) == 1 else None
