"""OpenAI's Responses, with the token ids that vLLM adds under `enable_response_messages`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct

from ..._core.errors import UsageError
from .._sampling import StubChoice, StubPart, StubStep, StubToken
from .._template import StubTurn
from .._tokenizer import decode
from . import base
from .base import Json

_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_STREAMS = {
    "text": "response.output_text",
    "reasoning": "response.reasoning_text",
    "call": "response.function_call_arguments",
}


class _Item(Struct):
    type: str = "message"
    role: str = "assistant"
    content: str | list[base.TextPart] | None = None
    output: str | list[base.TextPart] | None = None
    name: str = ""
    arguments: str = ""


class _Request(Struct):
    input: str | list[_Item]
    model: str = "stub"
    request_id: str | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Json] | None = None
    tool_choice: Any = None
    reasoning: Json | None = None
    seed: int | None = None
    max_output_tokens: base.Positive | None = None
    stream: bool | None = None
    include: list[str] | None = None
    top_logprobs: base.TopCount | None = None
    enable_response_messages: bool = False
    kv_transfer_params: base.Transfer | None = None


class Responses(base.Endpoint):
    def __init__(self, body: object, serial: str) -> None:
        self._request = request = base.parse(body, _Request)
        if request.previous_response_id is not None:
            raise UsageError("the stub stores nothing, so it cannot use `previous_response_id`")
        self._serial = request.request_id or serial
        self._sequence = itertools.count()
        self._parts: list[StubPart] = []
        self.streamed = bool(request.stream)
        self.limit = request.max_output_tokens
        self.seed = request.seed
        self.thinks = (request.reasoning or {}).get("effort") not in (None, "none")
        tools = [str(tool["name"]) for tool in request.tools or () if "name" in tool]
        self._converse(_turns(request), tools, request.tool_choice, request.kv_transfer_params)

    def opening(self, samples: list[StubChoice]) -> Iterator[bytes]:
        for name in ("response.created", "response.in_progress"):
            yield self._event(name, response=self._response("in_progress"))

    def step(self, sample: StubChoice, step: StubStep) -> Iterator[bytes]:
        if step.part is None:
            return
        if step.part not in self._parts:
            yield from self._end_item(sample)
            yield from self._begin_item(step.part)
        if step.text:
            more = {"logprobs": self._logprobs(step.tokens)} if step.part.kind == "text" else {}
            yield self._part_event(f"{_STREAMS[step.part.kind]}.delta", delta=step.text, **more)

    def closing(self, samples: list[StubChoice]) -> Iterator[bytes]:
        yield from self._end_item(samples[0])
        response = self.whole(samples)
        yield self._event(f"response.{response['status']}", response=response)

    def failure(self) -> Iterator[bytes]:
        error = {"code": "server_error", "message": base.FAILURE}
        yield self._event("response.failed", response=self._response("failed", error=error))

    def whole(self, samples: list[StubChoice]) -> Json:
        (sample,) = samples
        output = [self._done_item(sample, index, part) for index, part in enumerate(sample.parts())]
        response = self._response("completed", output=output, usage=self._usage(sample))
        if sample.finish_reason == "length":
            response.update(status="incomplete", incomplete_details={"reason": "max_output_tokens"})
        if self._request.enable_response_messages:
            response["input_messages"] = _raw_messages(self.prompt)
            response["output_messages"] = _raw_messages([token.id for token in sample.tokens])
        return response

    def _response(self, status: str, **fields: Any) -> Json:
        return {
            "id": f"resp_{self._serial}",
            "object": "response",
            "created_at": base.CREATED,
            "model": self._request.model,
            "status": status,
            "output": [],
            "parallel_tool_calls": True,
            "tool_choice": self._request.tool_choice or "auto",
            "tools": self._request.tools or [],
            "usage": None,
            "input_messages": None,
            "output_messages": None,
            **fields,
        }

    def _usage(self, sample: StubChoice) -> Json:
        reasoned = sum(bool(step.part and step.part.kind == "reasoning") for step in sample.steps)
        return {
            "input_tokens": len(self.prompt),
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": sample.count,
            "output_tokens_details": {"reasoning_tokens": reasoned},
            "total_tokens": len(self.prompt) + sample.count,
        }

    def _begin_item(self, part: StubPart) -> Iterator[bytes]:
        index = len(self._parts)
        self._parts.append(part)
        item = self._item(index, part, "in_progress")
        yield self._event("response.output_item.added", output_index=index, item=item)
        if part.kind == "text":
            yield self._part_event("response.content_part.added", part=self._text("", ()))

    def _end_item(self, sample: StubChoice) -> Iterator[bytes]:
        if not self._parts:
            return
        index, part = len(self._parts) - 1, self._parts[-1]
        item, done = self._done_item(sample, index, part), f"{_STREAMS[part.kind]}.done"
        if part.kind == "call":
            yield self._part_event(done, name=part.name, arguments=part.text)
        elif part.kind == "reasoning":
            yield self._part_event(done, text=part.text)
        else:
            yield self._part_event(done, text=part.text, logprobs=[])
            yield self._part_event("response.content_part.done", part=item["content"][0])
        yield self._event("response.output_item.done", output_index=index, item=item)

    def _item(self, index: int, part: StubPart, status: str) -> Json:
        """An output item with nothing in it yet."""
        item = {"id": self._item_id(index, part), "status": status}
        if part.kind == "text":
            return {**item, "type": "message", "role": "assistant", "content": []}
        if part.kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": []}
        call = {"call_id": f"call_{self._serial}_{index}", "name": part.name, "arguments": ""}
        return {**item, "type": "function_call", **call}

    def _done_item(self, sample: StubChoice, index: int, part: StubPart) -> Json:
        item = self._item(index, part, "completed")
        if part.kind == "call":
            return {**item, "arguments": part.text}
        if part.kind == "reasoning":
            return {**item, "content": [{"type": "reasoning_text", "text": part.text}]}
        # vLLM streams the logprobs of visible text only, but a whole reply has them all.
        steps = [step for step in sample.steps if step.part is part or not self.streamed]
        tokens = [token for step in steps for token in step.tokens]
        return {**item, "content": [self._text(part.text, tokens)]}

    def _item_id(self, index: int, part: StubPart) -> str:
        return f"{_PREFIXES[part.kind]}_{self._serial}_{index}"

    def _text(self, text: str, tokens: Sequence[StubToken]) -> Json:
        logprobs = self._logprobs(tokens)
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _logprobs(self, tokens: Sequence[StubToken]) -> list[Json]:
        if "message.output_text.logprobs" not in (self._request.include or ()):
            return []
        top = self._request.top_logprobs or 0
        return [{**_entry(t), "top_logprobs": list(map(_entry, t.top(top)))} for t in tokens]

    def _part_event(self, event: str, /, **fields: Any) -> bytes:
        index, part = len(self._parts) - 1, self._parts[-1]
        if part.kind != "call":
            fields["content_index"] = 0
        return self._event(event, item_id=self._item_id(index, part), output_index=index, **fields)

    def _event(self, event: str, /, **fields: Any) -> bytes:
        return base.named_event(event, sequence_number=next(self._sequence), **fields)


def _turns(request: _Request) -> list[StubTurn]:
    """Consecutive items from the model make one turn."""
    turns = [StubTurn("system", request.instructions)] if request.instructions else []
    if isinstance(request.input, str):
        return [*turns, StubTurn("user", request.input)]
    for item in request.input:
        role = "tool" if item.type == "function_call_output" else item.role
        if not (turns and turns[-1].role == role == "assistant"):
            turns.append(StubTurn(role))
        if item.type == "function_call":
            turns[-1].calls.append((item.name, item.arguments))
        elif item.type == "reasoning":
            turns[-1].reasoning += base.text_of(item.content)
        else:
            turns[-1].text += base.text_of(item.content or item.output)
    return turns


def _entry(token: StubToken) -> Json:
    label = token.piece.decode(errors="ignore")
    return {"token": label, "bytes": list(token.piece), "logprob": token.logprob}


def _raw_messages(ids: list[int]) -> list[Json]:
    return [{"message": decode(ids), "tokens": ids, "type": "raw_message_tokens"}]
