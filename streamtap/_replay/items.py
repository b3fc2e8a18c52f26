"""What a log holds, once its lines have been read."""

import json
import re
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from .._core.deltas import JSON_EVENT, NOISE_EVENT, Event
from .._wire.dialects import recognise, routing_facts_of
from .._wire.dialects.base import BuiltinDialect, Dialect
from .._wire.dialects.choices.routing import facts_of_choices
from .._wire.dialects.errors import error_in
from .._wire.dialects.routing import RoutingFacts, name, number
from .._wire.other_apis import api_of, may_hold_a_reply
from .authors import Process
from .notices import READABLE
from .round_trips import RoundTrip, SavedRequest

Kind = Literal[
    "payload", "error", "done", "damaged", "status", "round_trip", "other_api", "skipped", "noise"
]
"""`skipped` may hold a response and was not understood. `noise` shows no trace of one."""

_REMEMBERED_IDS = 4096
_NO_FACTS = RoutingFacts()
_NO_EVENT = Event(b"")
_ID = re.compile(rb'"(?:id|request_id|responseId|item_id)\\*":\s*\\*"([\w.:-]{1,200})\\*"')
_SHARED_KEYS = frozenset({"choices", "sequence_number"})
_LOGGERS_KEYS = frozenset({"level", "levelname", "severity", "logger", "msg", "log", "MESSAGE"})
_PYTHON = re.compile(rb"""\{'\w+': |\b[A-Z]\w+\(\w+=""")


class Asked(NamedTuple):
    """What a log's record says of the call, beside an event of its response."""

    request: SavedRequest
    http_status: int | None = None


class Item(Struct, frozen=True, gc=False):
    kind: Kind
    line: int
    event: Event = _NO_EVENT
    facts: RoutingFacts = _NO_FACTS
    dialect: str | None = None
    array: int = 0
    """Which of the log's JSON arrays it is in, counted from 1."""
    counts: bool = False
    """It has the server's usage."""
    glued: bool = False
    """It is damaged because another event begins inside it."""
    asked: Asked | None = None
    process: Process = ()
    """The container, process or request that logged it, if the log says."""
    http_status: int | None = None
    round_trip: RoundTrip | None = None
    reason: str = ""
    """Why it is skipped, or the name of the other API."""

    @property
    def size(self) -> int:
        return len(self.round_trip.body if self.round_trip else self.event.data)

    @property
    def is_whole_reply(self) -> bool:
        """It both opens and ends a response, as the body of an unstreamed call does."""
        return self.facts.ends and self.facts.opens is not None

    @property
    def servers_id(self) -> str:
        """The response's id without what `written_by` adds."""
        return (self.facts.id or "").rpartition("\0")[2]

    def written_by(self, process: Process) -> "Item":
        """Its ids become that process's own, as a gateway and its server may both log a stream."""
        prefix = "".join(value + "\0" for _, value in process)
        id, parts = self.facts.id, tuple(prefix + part for part in self.facts.parts)
        facts = replace(self.facts, id=id and prefix + id, parts=parts)
        return replace(self, facts=facts, process=process + self.process)


class PayloadItems:
    """Makes items of parsed payloads. `own` is a dialect of the user's, which all are then in."""

    def __init__(self, own: type[Dialect] | None) -> None:
        self._own = own
        self.framed = False
        """The last payload had `data:` before it."""
        self._dialects: dict[str, type[BuiltinDialect]] = {}
        """By response id. Checking that one still fits is much quicker than detecting it."""

    def is_payload(self, value: dict[str, Any]) -> bool:
        """Whether this object, found among anything else, is a reply or an event of one."""
        if value.get("type") == "message" and value.keys().isdisjoint(("stop_reason", "usage")):
            return False  # a turn of a conversation
        dialect = recognise(value)
        if dialect is not None and value.keys() & {"usage", "usageMetadata"}:
            return True
        # The right keys are not enough: a program's `{"candidates": ["a"]}` says nothing.
        facts = None
        if self._own is not None:
            facts = routing_facts_of(self._own, value, event_of(value))
        if facts is None and dialect is not None:
            facts = dialect.routing_facts(value)
        if facts is None:
            return False
        return any((facts.content, facts.finished, facts.opens, facts.ends, facts.id))

    def of(self, payload: Any, event: Event, line: int, array: int, *, bare: bool) -> Item:
        """The item for a payload. One that is `bare` had no `data:`, and may be anything."""
        if not isinstance(payload, dict):
            return damaged_item(event, line, array)
        dialect = self._dialect_of(payload)
        if dialect is not None:
            self.framed = not bare
        elif bare and self._is_a_programs_own(payload):
            return _noise_item(event.data, line)

        facts, dialect_name = self._facts(payload, event, dialect)
        is_whole_reply = facts.ends and facts.opens
        if is_whole_reply and not bare and dialect and dialect.ends_with_done:
            # Some servers close a stream with the whole message, which begins no new response.
            facts = replace(facts, opens=None, ends=False)
        if not facts.choices and _is_error(payload, event):
            position = number(payload.get("sequence_number"))
            facts = RoutingFacts(facts.id, position=position, numbered=position is not None)
            return Item("error", line, event, facts, None, array)
        if dialect_name is None:
            if api := api_of(payload):
                return Item("other_api", line, event, reason=api)
            may_be_of_a_reply = facts.id in self._dialects or payload.keys() & _SHARED_KEYS
            if bare and not may_be_of_a_reply:
                return _noise_item(event.data, line)
        return Item("payload", line, event, facts, dialect_name, array, bool(payload.get("usage")))

    def _is_a_programs_own(self, payload: dict[str, Any]) -> bool:
        """Programs log `{"error": "..."}` too. Among servers, only unframed Ollama does."""
        if self.framed and isinstance(payload.get("error"), str):
            return True
        return not _LOGGERS_KEYS.isdisjoint(payload) and _SHARED_KEYS.isdisjoint(payload)

    def _facts(
        self, payload: dict[str, Any], event: Event, dialect: type[BuiltinDialect] | None
    ) -> tuple[RoutingFacts, str | None]:
        """With the name of the dialect that they are in, if there is one."""
        if self._own is not None:
            return _own_facts(self._own, payload, event, dialect), self._own.name
        if dialect is not None:
            return dialect.routing_facts(payload), dialect.name
        if "choices" in payload:  # such as the last chunk, which has usage and an empty list
            return facts_of_choices(payload), None
        return RoutingFacts(name(payload.get("id"))), None

    def _dialect_of(self, payload: dict[str, Any]) -> type[BuiltinDialect] | None:
        if (id := name(payload.get("id"))) is None:
            return recognise(payload)
        if (known := self._dialects.get(id)) is not None and known.recognises(payload):
            return known
        if len(self._dialects) >= _REMEMBERED_IDS:
            self._dialects.clear()
        if (found := recognise(payload)) is not None:
            self._dialects[id] = found
        return found


def _own_facts(
    own: type[Dialect], payload: dict[str, Any], event: Event, builtin: type[BuiltinDialect] | None
) -> RoutingFacts:
    facts = routing_facts_of(own, payload, event)
    if facts is None and builtin is not None:
        facts = builtin.routing_facts(payload)
    if facts is None:
        # An event that shows nothing when read alone may still mean something in its place.
        return RoutingFacts(content=True)
    only_names_the_response = facts.id and not (facts.content or facts.finished or facts.ends)
    return replace(facts, opens="unless_repeated") if only_names_the_response else facts


def _is_error(payload: dict[str, Any], event: Event) -> bool:
    return event.event == "error" or error_in(payload) is not None


def _noise_item(text: bytes, line: int) -> Item:
    return Item("noise", line, Event(text[:200], NOISE_EVENT))


def event_of(payload: Any, name: str = JSON_EVENT) -> Event:
    """The event for a payload that a log holds parsed. Unlike orjson, this keeps a NaN."""
    return Event(json.dumps(payload, separators=(",", ":")).encode(), name)


def damaged_item(event: Event, line: int, array: int = 0, *, glued: bool = False) -> Item:
    if event.event == "error":  # its data need not be JSON
        return Item("error", line, event, array=array)
    return Item("damaged", line, event, _id_in(event.data), None, array, glued=glued)


def text_item(text: bytes, line: int) -> Item:
    """For text that is no event."""
    if not may_hold_a_reply(text):
        return _noise_item(text, line)
    if _PYTHON.search(text, 0, 600):
        return skipped_item(text, line, "a printed Python dict or object, which is not JSON")
    return skipped_item(text, line, "an event that is wrapped in an unknown way")


def skipped_item(text: bytes, line: int, what: str) -> Item:
    reason = f"skipped {what} ({READABLE})"
    return Item("skipped", line, Event(text[:200], NOISE_EVENT), _id_in(text), reason=reason)


def _id_in(text: bytes) -> RoutingFacts:
    found = _ID.search(text, 0, 4096)
    return RoutingFacts(found[1].decode()) if found else _NO_FACTS
