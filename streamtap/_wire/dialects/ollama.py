"""Ollama's native `/api/chat` and `/api/generate`.

Its `context` looks like token ids, but is the prompt and the text tokenised again. It is not what
was sampled, so it is never read.
"""

from datetime import datetime
from typing import Any

from msgspec import Struct
from msgspec.json import Decoder

from ..._core.deltas import Count, Delta, End, Event, Snapshot, Step, TokenLogprob, ToolCallStep
from ..._core.json import as_text, decode
from .base import BuiltinDialect, RequestShape, Size, identity
from .choices.tool_calls import WireFunction
from .errors import server_error
from .routing import RoutingFacts, fields, name, number


class _ToolCall(Struct):
    function: WireFunction
    id: str | None = None


class _Message(Struct, gc=False):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Line(Struct, gc=False):
    model: Any = None
    message: _Message | None = None
    response: str | None = None
    thinking: str | None = None
    logprobs: list[TokenLogprob] | None = None
    done: bool | None = None
    done_reason: str | None = None
    prompt_eval_count: Size | None = None
    eval_count: Size | None = None
    error: Any = None


_LINE = Decoder(_Line)


class Ollama(BuiltinDialect):
    name = "ollama"
    paths = ("/api/chat", "/api/generate")
    request = RequestShape(
        conversation=("messages",), system=("system",), prompt=("prompt",), settings=("options",)
    )

    def __init__(self) -> None:
        self._calls = 0
        self._identified = False

    @staticmethod
    def recognises(payload: dict[str, Any]) -> bool:
        return isinstance(payload.get("done"), bool) and bool(
            payload.keys() & {"message", "response"}
        )

    @staticmethod
    def routing_facts(payload: dict[str, Any]) -> RoutingFacts:
        time, nanoseconds = (
            _seconds(payload.get("created_at")),
            number(payload.get("total_duration")),
        )
        message = fields(payload.get("message")) or payload
        said = any(map(message.get, ("content", "response", "thinking", "tool_calls")))
        return RoutingFacts(
            time=time,
            began_at=time - nanoseconds / 10**9 if time and nanoseconds else None,
            trait=name(payload.get("model")),
            ends=payload.get("done") is True,
            content=True,
            only_ends=payload.get("done") is True and not said,
            most_events=number(payload.get("eval_count")),
        )

    def read(self, event: Event) -> list[Delta]:
        line = decode(_LINE, event.data)
        if line.error:
            return [Snapshot("error", server_error(line.error))]
        deltas = [] if self._identified else identity(model=line.model, engine="ollama")
        self._identified = True
        message = line.message or _Message(line.response, line.thinking)
        deltas.append(Step(0, message.content, message.thinking, None, line.logprobs))
        for call in message.tool_calls or ():  # each comes whole
            self._calls += 1
            name, arguments = call.function.name or "", as_text(call.function.arguments)
            deltas.append(ToolCallStep(0, self._calls, call.id or "", name, arguments))
        if line.done:
            if line.done_reason is not None:
                deltas.append(Snapshot("finish_reason", line.done_reason, 0))
            deltas += [Count(0, line.eval_count, line.prompt_eval_count, final=True), End()]
        return deltas


def _seconds(timestamp: Any) -> float | None:
    try:
        return datetime.fromisoformat(timestamp).timestamp()
    except (TypeError, ValueError, OverflowError, OSError):
        return None
