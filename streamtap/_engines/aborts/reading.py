"""What an engine's event, or its whole reply, shows of how far the reply has come."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.json import Decoder

from ..._core.json import Unreadable, decode, loads
from ..._wire.finish_reasons import CALLED_OFF
from ..._wire.long_prompts import set_prompt_aside

Channel = Literal["reasoning", "content", "tool_calls"]

_BUSY = (429, 502, 503, 504)


class Said(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None


class _Unread(Struct, gc=False):
    pass


class _Logprobs(Struct, gc=False):
    content: list[_Unread] | None = None


class ChatChoice(Struct, gc=False):
    delta: Said | None = None
    message: Said | None = None
    text: str | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    logprobs: _Logprobs | None = None

    def count(self) -> int:
        """How many tokens it holds."""
        if self.token_ids is not None or self.logprobs is None:
            return len(self.token_ids or ())
        return len(self.logprobs.content or ())

    def speech(self) -> list[tuple[Channel, str]]:
        """What a client would show or act on, in the order in which a model says it."""
        said = self.delta or self.message or Said(self.text)
        speech: list[tuple[Channel, str]] = []
        if reasoning := said.reasoning or said.reasoning_content:
            speech.append(("reasoning", reasoning))
        if said.content:
            speech.append(("content", said.content))
        if said.tool_calls:
            speech.append(("tool_calls", ""))
        return speech


class SglangIds(Struct, gc=False):
    input_ids: list[int] | None = None
    output_ids: list[list[int]] | None = None


class ChatPayload(Struct, gc=False):
    """Of Chat or Completions."""

    id: str | None = None
    created: Any = None
    choices: list[ChatChoice] | None = None
    prompt_token_ids: list[int] | None = None
    sglext: SglangIds | None = None
    usage: dict[str, Any] | None = None
    error: Any = None
    long_prompt: Any = None
    """Not of the wire: the prompt's ids as JSON text, if the fields above have only the first."""

    @property
    def has_prompt(self) -> bool:
        return bool(self.prompt_token_ids or (self.sglext and self.sglext.input_ids))

    def prompt(self) -> list[int]:
        """It is decoded only now, as most replies are never aborted. Empty if there is none."""
        if self.long_prompt is None:
            return self.prompt_token_ids or (self.sglext and self.sglext.input_ids) or []
        try:
            return decode(_IDS, self.long_prompt)
        except Unreadable:
            return []

    @property
    def is_abort(self) -> bool:
        return any(choice.finish_reason in CALLED_OFF for choice in self.choices or ())

    @property
    def is_busy(self) -> bool:
        """A paused vLLM turns a stream away with such an event, under status 200."""
        return isinstance(self.error, dict) and self.error.get("code") in _BUSY


_CHAT = Decoder(ChatPayload)
_IDS = Decoder(list[int])


def read_chat(data: bytes) -> ChatPayload | None:
    data, long_prompt = set_prompt_aside(data)
    try:
        payload = decode(_CHAT, data)
    except Unreadable:
        return None
    payload.long_prompt = long_prompt
    return payload


def is_native_abort(data: bytes) -> bool:
    """On an engine's own Messages or Responses, an abort is an end that gives no reason."""
    try:
        payload = loads(data)
    except Unreadable:
        return False
    if not isinstance(payload, dict):
        return False
    if payload.get("type") in ("message", "message_delta"):
        ending = payload.get("delta", payload)
        return isinstance(ending, dict) and ending.get("stop_reason") in (None, *CALLED_OFF)
    response = payload.get("response", payload)
    status = response.get("status") if isinstance(response, dict) else None
    return status in CALLED_OFF or (
        status == "incomplete" and not response.get("incomplete_details")
    )
