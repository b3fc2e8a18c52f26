"""A Chat reply, written as OpenAI's Responses."""

import itertools
from typing import Any

from ..._wire.conversation.tools import call_as_item, shown_tools
from ..needs import Json
from .converter import ReplyConverter, ReplyPart
from .requests import LOGPROBS

_ITEM_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_STREAMS = {
    "text": "response.output_text",
    "reasoning": "response.reasoning_text",
    "call": "response.function_call_arguments",
}
# What a response repeats of its request, with the value for a request that is silent.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "metadata", "reasoning", "text")),
    **dict.fromkeys(("temperature", "top_p", "previous_response_id", "user")),
    "parallel_tool_calls": True,
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}


class ResponsesConverter(ReplyConverter):
    def __init__(self, request: Json) -> None:
        super().__init__(request)
        self._sequence = itertools.count()
        self._tools = shown_tools(request.get("tools"))
        self._wants_logprobs = LOGPROBS in (request.get("include") or ())

    @staticmethod
    def error(status: int, message: str) -> Json:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": status}}

    def emit(self, name: str, /, **fields: Any) -> None:
        super().emit(name, sequence_number=next(self._sequence), **fields)

    def begin(self) -> None:
        for name in ("response.created", "response.in_progress"):
            self.emit(name, response=self._response("in_progress"))

    def begin_part(self, part: ReplyPart) -> None:
        item = self._item(part, "in_progress")
        if part.kind != "call":
            item["content"] = []
        self.emit("response.output_item.added", output_index=part.index, item=item)
        if part.kind != "call":
            self._emit_for(part, "response.content_part.added", part=_content(part))

    def extend_part(self, part: ReplyPart, text: str, logprobs: list[Json]) -> None:
        if self._is_disguised(part):
            return  # what the agent is to get shows only once the arguments are whole
        logprobs = logprobs if self._wants_logprobs else []
        part.logprobs += logprobs
        more = {"logprobs": logprobs} if part.kind == "text" else {}
        self._emit_for(part, f"{_STREAMS[part.kind]}.delta", delta=text, **more)

    def end_part(self, part: ReplyPart) -> None:
        done = f"{_STREAMS[part.kind]}.done"
        if part.kind == "call":
            self._end_call(part, self._done(part))
        else:
            more = {"logprobs": part.logprobs} if part.kind == "text" else {}
            self._emit_for(part, done, text=part.text, **more)
            self._emit_for(part, "response.content_part.done", part=_content(part))
        self.emit("response.output_item.done", output_index=part.index, item=self._done(part))

    def _end_call(self, part: ReplyPart, item: Json) -> None:
        if item["type"] == "function_call":
            self._emit_for(part, f"{_STREAMS['call']}.done", name=item["name"], arguments=part.text)
        elif item["type"] == "custom_tool_call":
            self._emit_for(part, "response.custom_tool_call_input.delta", delta=item["input"])
            self._emit_for(part, "response.custom_tool_call_input.done", input=item["input"])

    def _is_disguised(self, part: ReplyPart) -> bool:
        """Whether it is a call to a tool that only the model takes for a function."""
        tool = self._tools.get(part.name)
        return part.kind == "call" and tool is not None and tool.kind != "function"

    def end(self) -> None:
        response = self.result()
        self.emit(f"response.{response['status']}", response=response)

    def fail(self, status: int, message: str) -> None:
        """The SDK raises only for an event with an `error` field; others wait for the second."""
        error = {"code": "server_error", "message": message}
        self.emit("error", **error, param=None, **self.error(status, message))
        self.emit("response.failed", response=self._response("failed") | {"error": error})

    def result(self) -> Json:
        response = self._response("completed" if self._finished else "incomplete")
        if self.finish_reason == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response | {"output": list(map(self._done, self.parts)), "usage": self._usage()}

    @property
    def _finished(self) -> bool:
        return self.finish_reason in ("stop", "tool_calls")

    def _response(self, status: str) -> Json:
        repeated = {
            name: default if self.request.get(name) is None else self.request[name]
            for name, default in _REPEATED.items()
        }
        return {
            "id": self.head.get("id"),
            "object": "response",
            "created_at": self.head.get("created"),
            "model": self.head.get("model"),
            "status": status,
            "output": [],
            **dict.fromkeys(("usage", "error", "incomplete_details")),
            **repeated,
        }

    def _usage(self) -> Json:
        prompt, sampled = (self.usage.get(f"{n}_tokens") or 0 for n in ("prompt", "completion"))
        cached = (self.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        reasoned = (self.usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0
        return {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": sampled,
            "output_tokens_details": {"reasoning_tokens": reasoned},
            "total_tokens": prompt + sampled,
        }

    def _done(self, part: ReplyPart) -> Json:
        cut = part is self.parts[-1] and self.finish_reason is not None and not self._finished
        return self._item(part, "incomplete" if cut else "completed")

    def _item(self, part: ReplyPart, status: str) -> Json:
        item = {"id": self._item_id(part), "status": status}
        if part.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_content(part)]}
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_content(part)]}
        return item | call_as_item(self._tools, part.call_id, part.name, part.text)

    def _item_id(self, part: ReplyPart) -> str:
        serial = str(self.head.get("id")).removeprefix("chatcmpl-")
        return f"{_ITEM_PREFIXES[part.kind]}_{serial}_{part.index}"

    def _emit_for(self, owner: ReplyPart, name: str, /, **fields: Any) -> None:
        if owner.kind != "call":
            fields["content_index"] = 0
        self.emit(name, item_id=self._item_id(owner), output_index=owner.index, **fields)


def _content(part: ReplyPart) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": part.logprobs}
