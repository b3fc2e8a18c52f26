"""Anthropic's Messages. As on vLLM, it carries no ids, logprobs or weight versions."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from .._sampling import StubChoice, StubPart, StubStep
from .._script import spell_arguments
from .._template import StubTurn
from . import base
from .base import Json, named_event

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "c3R1Yg=="
_BILLING_HEADER = "x-anthropic-billing-header"


class _Block(base.TextPart):
    type: str = "text"
    thinking: str = ""
    name: str = ""
    input: Json = {}
    content: str | list[base.TextPart] | None = None


class _Message(Struct):
    role: str
    content: str | list[_Block]

    def turns(self) -> Iterator[StubTurn]:
        blocks = [_Block(self.content)] if isinstance(self.content, str) else self.content
        results = [block for block in blocks if block.type == "tool_result"]
        yield from (StubTurn("tool", base.text_of(result.content)) for result in results)
        if len(results) < len(blocks) or not blocks:
            reasoning = "".join(block.thinking for block in blocks)
            calls = [(b.name, spell_arguments(b.input)) for b in blocks if b.type == "tool_use"]
            yield StubTurn(self.role, base.text_of(blocks), reasoning, calls)


class _Tool(Struct):
    name: str


class _Request(Struct):
    messages: list[_Message]
    max_tokens: base.Positive | None = None
    model: str = "stub"
    system: str | list[base.TextPart] | None = None
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    thinking: Json | None = None
    stream: bool | None = None
    kv_transfer_params: base.Transfer | None = None

    def system_text(self) -> str:
        """As vLLM does, this leaves out the block that Claude Code changes on each request."""
        if not isinstance(self.system, list):
            return self.system or ""
        return base.text_of([b for b in self.system if not b.text.startswith(_BILLING_HEADER)])


class Messages(base.Endpoint):
    def __init__(self, body: object, serial: str) -> None:
        self._request = request = base.parse(body, _Request)
        self._serial = serial
        self._parts: list[StubPart] = []
        self.streamed = bool(request.stream)
        self.limit = request.max_tokens
        self.thinks = (request.thinking or {}).get("type", "disabled") != "disabled"
        turns = [StubTurn("system", system)] if (system := request.system_text()) else []
        turns += [turn for message in request.messages for turn in message.turns()]
        tools = [tool.name for tool in request.tools or ()]
        self._converse(turns, tools, request.tool_choice, request.kv_transfer_params)

    @staticmethod
    def recognises(request: Mapping[str, Any]) -> bool:
        """Whether a body holds something that Chat does not have."""
        try:
            parsed = base.parse(request, _Request)
        except ValueError:
            return False
        lists = [message.content for message in parsed.messages]
        kinds = {block.type for blocks in lists if isinstance(blocks, list) for block in blocks}
        special = kinds & {"thinking", "tool_use", "tool_result"}
        return bool(parsed.system or parsed.tools or special)

    @staticmethod
    def error(status: int, message: str = base.FAILURE) -> Json:
        kind = "api_error" if status >= 500 else "invalid_request_error"
        return {"type": "error", "error": {"type": kind, "message": message}}

    def opening(self, samples: list[StubChoice]) -> Iterator[bytes]:
        yield named_event("message_start", message=self._message([], None, 0))

    def step(self, sample: StubChoice, step: StubStep) -> Iterator[bytes]:
        if step.part is None:
            return
        if step.part not in self._parts:
            yield from self._stop_block()
            index = len(self._parts)
            self._parts.append(step.part)
            block = self._block(index, StubPart(step.part.kind, step.part.name))
            yield named_event("content_block_start", index=index, content_block=block)
        if step.text:
            yield self._delta(*_DELTAS[step.part.kind], step.text)

    def closing(self, samples: list[StubChoice]) -> Iterator[bytes]:
        (sample,) = samples
        yield from self._stop_block()
        delta = {"stop_reason": _stop_reason(sample), "stop_sequence": None}
        yield named_event("message_delta", delta=delta, usage=self._usage(sample.count))
        yield named_event("message_stop")

    def failure(self) -> Iterator[bytes]:
        yield named_event("error", error=self.error(500)["error"])

    def whole(self, samples: list[StubChoice]) -> Json:
        (sample,) = samples
        content = [self._block(index, part) for index, part in enumerate(sample.parts())]
        return self._message(content, _stop_reason(sample), sample.count)

    def _message(self, content: list[Json], stop_reason: str | None, sampled: int) -> Json:
        return {
            "id": f"msg_{self._serial}",
            "type": "message",
            "role": "assistant",
            "content": content,
            "model": self._request.model,
            "stop_reason": stop_reason,
            "stop_sequence": None,
            "usage": self._usage(sampled),
        }

    def _usage(self, sampled: int) -> Json:
        return {"input_tokens": len(self.prompt), "output_tokens": sampled}

    def _block(self, index: int, part: StubPart) -> Json:
        if part.kind == "text":
            return {"type": "text", "text": part.text}
        if part.kind == "reasoning":
            signature = part.text and _SIGNATURE
            return {"type": "thinking", "thinking": part.text, "signature": signature}
        call_id = f"toolu_{self._serial}_{index}"
        return {"type": "tool_use", "id": call_id, "name": part.name, "input": _input(part.text)}

    def _delta(self, kind: str, key: str, text: str) -> bytes:
        delta = {"type": kind, key: text}
        return named_event("content_block_delta", index=len(self._parts) - 1, delta=delta)

    def _stop_block(self) -> Iterator[bytes]:
        if not self._parts:
            return
        if self._parts[-1].kind == "reasoning":
            yield self._delta("signature_delta", "signature", _SIGNATURE)
        yield named_event("content_block_stop", index=len(self._parts) - 1)


def _stop_reason(sample: StubChoice) -> str | None:
    if sample.finish_reason == "stop":
        return "tool_use" if sample.parts("call") else "end_turn"
    return "max_tokens" if sample.finish_reason == "length" else None


def _input(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except ValueError:
        return {}  # not begun, or cut short by `max_tokens`
