"""The shapes of Responses events and items."""

from typing import Any

from msgspec import Struct

from ...._core.deltas import TokenLogprob
from ...._core.record import TokenId
from ..base import Size


class ContentPart(Struct):
    type: str = ""
    text: str | None = None
    refusal: str | None = None
    logprobs: list[TokenLogprob] | None = None
    annotations: list[Any] | None = None


class OutputItem(Struct):
    """A message, reasoning or a function call. Other items are kept as they came."""

    content: list[ContentPart] | str | None = None
    summary: list[ContentPart] | None = None
    encrypted_content: str | None = None
    name: str | None = None
    call_id: str | None = None
    id: str | None = None
    arguments: Any = None
    input: Any = None  # a custom tool's free text


class RawMessage(Struct):
    tokens: list[TokenId] | None = None


class ResponseUsage(Struct):
    input_tokens: Size | None = None
    output_tokens: Size | None = None


class Response(Struct):
    id: Any = None
    model: Any = None
    status: str | None = None
    output: list[dict[str, Any]] | None = None
    usage: ResponseUsage | None = None
    error: Any = None
    input_messages: list[RawMessage] | None = None
    output_messages: list[RawMessage] | None = None


class WireEvent(Struct, gc=False):
    type: str = ""
    sequence_number: int | None = None
    item_id: str | None = None
    output_index: int | None = None  # gpt-oss starts at -1
    delta: Any = None
    logprobs: list[TokenLogprob] | None = None
    item: dict[str, Any] | None = None
    response: Response | None = None
    # The whole of a part, in its closing event:
    text: Any = None
    refusal: Any = None
    arguments: Any = None
    input: Any = None
    # An error, nested or flat:
    error: Any = None
    message: Any = None
    code: Any = None

    def as_error(self) -> dict[str, Any]:
        return {"message": self.message or "no reason given", "code": self.code}
