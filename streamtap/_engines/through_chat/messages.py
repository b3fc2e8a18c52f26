"""A Chat reply, written as Anthropic's Messages."""

import json
from typing import Any

from ..needs import Json
from .converter import ReplyConverter, ReplyPart

_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_SIGNATURE = "dW5zaWduZWQ="  # "unsigned". Clients drop thinking that has none; vLLM checks none.


class MessagesConverter(ReplyConverter):
    @staticmethod
    def error(status: int, message: str) -> Json:
        kind = _ERRORS.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}

    def begin(self) -> None:
        self.emit("message_start", message=self.result())

    def begin_part(self, part: ReplyPart) -> None:
        self.emit("content_block_start", index=part.index, content_block=_block(part))

    def extend_part(self, part: ReplyPart, text: str, logprobs: list[Json]) -> None:
        kind, key = _DELTAS[part.kind]
        self.emit("content_block_delta", index=part.index, delta={"type": kind, key: text})

    def end_part(self, part: ReplyPart) -> None:
        if part.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _SIGNATURE}
            self.emit("content_block_delta", index=part.index, delta=delta)
        self.emit("content_block_stop", index=part.index)

    def end(self) -> None:
        self.emit("message_delta", delta=self._ending(), usage=self._usage())
        self.emit("message_stop")

    def fail(self, status: int, message: str) -> None:
        self.emit("error", error=self.error(status, message)["error"])

    def result(self) -> Json:
        return {
            "id": self.head.get("id"),
            "type": "message",
            "role": "assistant",
            "model": self.head.get("model"),
            "content": [_block(part) for part in self.parts],
            **self._ending(),
            "usage": self._usage(),
        }

    def _ending(self) -> Json:
        reason = "max_tokens" if self.finish_reason == "length" else None  # as vLLM tells an abort
        if self.finish_reason in ("stop", "tool_calls"):
            calls = [part for part in self.parts if part.kind == "call"]
            reason = "tool_use" if calls else "end_turn"
            # A call that a stop string cut short must not be run.
            if self.stop_string and not (calls and all(_input(c) is not None for c in calls)):
                return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_string}
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> Json:
        """Unlike Chat's count of the prompt, Anthropic's leaves out what was cached."""
        prompt = self.usage.get("prompt_tokens") or self.prompt_length
        usage = {"input_tokens": prompt, "output_tokens": self.usage.get("completion_tokens") or 0}
        if cached := (self.usage.get("prompt_tokens_details") or {}).get("cached_tokens"):
            usage |= {"input_tokens": prompt - cached, "cache_read_input_tokens": cached}
        return usage


def _block(part: ReplyPart) -> Json:
    if part.kind == "text":
        return {"type": "text", "text": part.text}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": part.text and _SIGNATURE}
    return {"type": "tool_use", "id": part.call_id, "name": part.name, "input": _input(part) or {}}


def _input(call: ReplyPart) -> Any:
    """`None` if the arguments have not begun, or were cut short."""
    try:
        return json.loads(call.text)
    except (ValueError, RecursionError):
        return None
