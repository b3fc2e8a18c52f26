"""Reads a Chat reply, streamed or whole, for a subclass to write in its own dialect."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Literal

from ..._core.json import Unreadable, dumps, loads
from ..._wire.long_prompts import set_prompt_aside
from ..needs import Json
from ..relay import data_span

PartKind = Literal["reasoning", "text", "call"]


@dataclass(eq=False)
class ReplyPart:
    """A run of reasoning, a run of text, or one tool call."""

    kind: PartKind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class ReplyConverter(ABC):
    """One reply. It ends properly only if Chat's did, so a cut stream stays a cut stream.

    The reply keeps Chat's id and tool call ids. The record has those, and so a reward that names
    the response, and a request that echoes the calls, both find it.
    """

    def __init__(self, request: Json) -> None:
        self.request = request
        self.head: Json = {}
        """The first chunk's id, model and time."""
        self.prompt_length = 0
        self.parts: list[ReplyPart] = []
        self.usage: Json = {}
        self.finish_reason: str | None = None
        self.stop_string: str | None = None
        self._calls: dict[object, ReplyPart] = {}
        self._open: list[ReplyPart] = []
        self._events: list[bytes] = []
        self._ended = False

    @staticmethod
    @abstractmethod
    def error(status: int, message: str) -> Json: ...

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def begin_part(self, part: ReplyPart) -> None: ...

    @abstractmethod
    def extend_part(self, part: ReplyPart, text: str, logprobs: list[Json]) -> None: ...

    @abstractmethod
    def end_part(self, part: ReplyPart) -> None: ...

    @abstractmethod
    def end(self) -> None: ...

    @abstractmethod
    def fail(self, status: int, message: str) -> None: ...

    @abstractmethod
    def result(self) -> Json:
        """The reply as one object."""

    def emit(self, name: str, /, **fields: Any) -> None:
        self._events.append(
            b"event: %b\ndata: %b\n\n" % (name.encode(), dumps({"type": name, **fields}))
        )

    def event(self, event: bytes) -> bytes:
        """The events that one of Chat's becomes."""
        start, end = data_span(event)
        if self._ended:
            return b""
        if start == end:
            return event  # a comment, which keeps the connection alive
        if event[start:end] == b"[DONE]":
            self._end()
        elif (chunk := self._payload(event[start:end])) is None:
            self._fail({"error": "The engine sent an event that cannot be read."})
        elif chunk.get("error"):
            self._fail(chunk)
        elif self.head or chunk.get("choices"):  # SGLang may send the prompt's ids by themselves
            self._read(chunk, "delta")
        return self._taken_events()

    def whole_as_events(self, body: bytes) -> bytes:
        reply = self._payload(body) or {"error": "The engine sent a reply that cannot be read."}
        if reply.get("error"):
            self._fail(reply)
        else:
            self._read(reply, "message")
            self._end()
        return self._taken_events()

    def _payload(self, data: bytes) -> Json | None:
        """Of the prompt's ids, only their number is of use here."""
        data, prompt = set_prompt_aside(data)
        if (payload := _object(data)) is not None and (ids := payload.get("prompt_token_ids")):
            self.prompt_length = len(ids) if prompt is None else prompt.count(b",") + 1
        return payload

    def _taken_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def whole(self, body: bytes) -> bytes:
        reply = self._payload(body)
        if reply is None:
            return body  # it was cut short, which the client then sees for itself
        if reply.get("error"):
            return self.refusal(500, body)
        self._read(reply, "message")
        return dumps(self.result())

    def refusal(self, status: int, body: bytes) -> bytes:
        return dumps(self.error(status, _message(_object(body)) or body.decode(errors="replace")))

    def _read(self, chunk: Json, key: str) -> None:
        if not self.head:
            self.head = {name: chunk.get(name) for name in ("id", "model", "created")}
            self.begin()
        self.usage = chunk.get("usage") or self.usage
        for choice in chunk.get("choices") or ():
            said = choice.get(key) or {}
            reasoning = said.get("reasoning") or said.get("reasoning_content")
            if reasoning and self.request.get("include_reasoning") is not False:
                self._add(self._run_of("reasoning"), reasoning, [])
            if text := said.get("content"):
                logprobs = (choice.get("logprobs") or {}).get("content") or []
                self._add(self._run_of("text"), text, logprobs)
            for position, call in enumerate(said.get("tool_calls") or ()):
                self._read_call(call.get("index", position), call)
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            if isinstance(stop := choice.get("stop_reason") or choice.get("matched_stop"), str):
                self.stop_string = stop

    def _read_call(self, key: object, call: Json) -> None:
        function = call.get("function") or {}
        if key not in self._calls:
            self._calls[key] = self._new_part("call", call.get("id"), function.get("name"))
        if arguments := function.get("arguments"):
            self._add(self._calls[key], arguments, [])

    def _run_of(self, kind: PartKind) -> ReplyPart:
        if self.parts and self.parts[-1].kind == kind:
            return self.parts[-1]
        return self._new_part(kind)

    def _new_part(
        self, kind: PartKind, id: str | None = None, name: str | None = None
    ) -> ReplyPart:
        # A parser may send the last of one call's arguments after it has begun the next part.
        # Clients act on a call when it ends, so it stays open until its arguments are whole.
        unfinished = [p for p in self._open if p.kind == "call" and _object(p.text) is None]
        self._end_parts([part for part in self._open if part not in unfinished])
        part = ReplyPart(kind, len(self.parts), id or "", name or "")
        self.parts.append(part)
        self._open = [*unfinished, part]
        self.begin_part(part)
        return part

    def _add(self, part: ReplyPart, text: str, logprobs: list[Json]) -> None:
        part.pieces.append(text)
        self.extend_part(part, text, logprobs)

    def _end_parts(self, parts: list[ReplyPart]) -> None:
        for part in parts:
            self.end_part(part)

    def _end(self) -> None:
        if self.finish_reason is None:
            return self._fail({"error": "The engine ended its stream before the reply."})
        self._ended = True
        self._end_parts(self._open)
        return self.end()

    def _fail(self, chunk: Json) -> None:
        self._ended = True
        code = chunk["error"].get("code") if isinstance(chunk["error"], dict) else None
        self.fail(code if isinstance(code, int) else 500, _message(chunk))


def _object(data: bytes | str) -> Json | None:
    try:
        value = loads(data)
    except Unreadable:
        return None
    return value if isinstance(value, dict) else None


def _message(failure: Json | None) -> str:
    error = (failure or {}).get("error") or failure or ""
    return str(error.get("message") or error) if isinstance(error, dict) else str(error)
