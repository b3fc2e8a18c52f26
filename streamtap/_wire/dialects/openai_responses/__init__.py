"""OpenAI's Responses.

The same content can come three times: as deltas, in an item's closing event, and in the final
response. Servers leave out any of them, and OpenAI rounds the logprobs in the last two. So the
first to say something counts, and later ones only add what is still missing.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec.json import Decoder
from msgspec.structs import replace

from ...._core.deltas import NOT_PAYLOADS, Count, Delta, End, Event, Snapshot, TokenLogprob
from ...._core.findings import RESPONSES_MIXED
from ...._core.json import Unreadable, convert, decode
from ..base import BuiltinDialect, RequestShape, identity
from ..errors import server_error
from ..ordinary import narrowed
from ..routing import RoutingFacts, fields, name, number, objects
from ..token_data import GymTokens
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
# Only these run on. Of a call's arguments, the merger needs to see where each fragment ends.
_SPOKEN = ("text", "reasoning", "summary")
_ORDINARY = Decoder(
    narrowed(
        WireEvent,
        keep=["sequence_number", "item_id", "output_index", "logprobs"],
        type=Literal[tuple(kind for kind, channel in _DELTAS.items() if channel in _SPOKEN)],
        delta=str,
    )
)


class OpenAIResponses(BuiltinDialect):
    name = "openai.responses"
    paths = ("/responses",)
    request = RequestShape(conversation=("input",), system=("instructions",))

    def __init__(self) -> None:
        self._output = Output()
        self._sequence = SequenceCheck()
        self._created: list[Any] = []  # the id that `response.created` gave, once it has come
        self._spoke = False
        self._lead: WireEvent | None = None  # the delta last read, which a run may continue
        self._texts: list[str] = []
        self._logprobs: list[TokenLogprob] = []

    @staticmethod
    def recognises(payload: dict[str, Any]) -> bool:
        output = payload.get("output")
        if isinstance(output, list) and payload.keys() & {"status", "usage"}:
            # Other APIs have an `output` list too, such as Replicate's of plain strings.
            typed = all("type" in fields(item) for item in output)
            if typed or payload.get("object") == "response":
                return True
        return str(payload.get("type")).startswith("response.")

    @staticmethod
    def routing_facts(payload: dict[str, Any]) -> RoutingFacts:
        kind, whole = name(payload.get("type")), "type" not in payload
        response = payload if whole else fields(payload.get("response"))
        items = [*objects(response.get("output")), fields(payload.get("item"))]
        ids = [payload.get("item_id"), *(item.get("id") or item.get("call_id") for item in items)]
        return RoutingFacts(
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
        self._lead = None
        trouble = self._check_creation(wire) if wire.type == "response.created" else []
        # An error counts beside a token too, and whatever its number: a proxy's own may have 0.
        if wire.error or wire.type in ("error", "response.error"):
            trouble.append(Snapshot("error", server_error(wire.error or wire.as_error())))
        if (number := wire.sequence_number) is None or self._sequence.advance(number):
            return trouble + self._read(wire, event)
        repeated, faults = self._sequence.explain(number)
        return [*trouble, *faults, *(() if repeated else self._read(wire, event))]

    def take_run(self, events: Sequence[Event]) -> int:
        if (lead := self._lead) is None:
            return 0
        decode, texts, taken = _ORDINARY.decode, self._texts, 0
        due = None if lead.sequence_number is None else self._sequence.due
        for event in events:
            try:
                wire = decode(event.data)
            except (ValueError, RecursionError):
                break
            if (
                wire.sequence_number != due
                or wire.type != lead.type
                or wire.item_id != lead.item_id
                or wire.output_index != lead.output_index
                or event.event in NOT_PAYLOADS
            ):
                break
            texts.append(wire.delta)
            if wire.logprobs:
                self._logprobs += wire.logprobs
            if due is not None:
                due += 1
            taken += 1
        if due is not None:
            self._sequence.due = due
        return taken

    def end_run(self) -> list[Delta]:
        texts, logprobs, self._texts, self._logprobs = self._texts, self._logprobs, [], []
        if self._lead is None:
            return []
        joined = replace(self._lead, logprobs=logprobs)
        return self._output.append(joined, _DELTAS[joined.type], "".join(texts))

    def _check_creation(self, wire: WireEvent) -> list[Delta]:
        """A second response numbers its events from 0, so they would pass for harmless repeats."""
        id = wire.response and wire.response.id
        again = self._spoke and (wire.sequence_number is None or not self._created)
        another = self._created not in ([], [id])
        self._created = [id]
        what = "A second response begins in the same body"
        return [RESPONSES_MIXED.fault(what)] if again or another else []

    def close(self) -> list[Delta]:
        return list(self._output.close())

    def _read(self, wire: WireEvent, event: Event) -> list[Delta]:
        if channel := _DELTAS.get(wire.type):
            if not isinstance(wire.delta, str):
                raise Unreadable("its delta is not a string")
            self._spoke = True
            # A run is not timed, so it must follow text that was.
            self._lead = wire if wire.delta and channel in _SPOKEN else None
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
        elif not wire.type and not wire.error:
            whole = decode(_RESPONSE, event.data)
            status = whole.status or ("completed" if whole.output else None)
            yield from self._read_response(whole, status if status in _FINAL_STATUSES else None)

    def _read_response(self, response: Response, final_status: str | None) -> Iterator[Delta]:
        yield from identity(response_id=response.id, model=response.model)
        if final_status is None:
            return
        # Deltas name no response, so the events around them have to say whose tokens they hold.
        first, last = self._created[0] if self._created else None, response.id
        if self._output.scored and first and last and first != last:
            what = f"The tokens came between the ids {first!r:.80} and {last!r:.80}"
            yield Snapshot("change_of_id", what, 0)
        yield from self._output.finish(response.output or [])
        status = response.status if response.status in _FINAL_STATUSES else final_status
        yield Snapshot("finish_reason", status, 0)
        if (prompt := _only_tokens(response.input_messages)) is not None:
            yield Snapshot("prompt_token_ids", prompt)
        if (ids := _only_tokens(response.output_messages)) is not None:
            yield Snapshot("token_ids", ids, 0)
            yield Snapshot("engine", "vllm")
        # Several such items are several generations, which are no one sequence.
        match [item for item in response.output or () if item.get("generation_token_ids")]:
            case [item]:
                yield from convert(item, GymTokens).snapshots(0)
        if (usage := response.usage) is not None:
            yield Count(None, usage.output_tokens, usage.input_tokens, final=True)
        if response.error or "failed" in (status, final_status):
            yield Snapshot("error", server_error(response.error or "The response failed"))
        yield End()


def _only_tokens(messages: list[RawMessage] | None) -> list[int] | None:
    """vLLM's raw ids. Several messages mean several generations, which are no one sequence."""
    return messages[0].tokens if messages and len(messages) == 1 else None
