"""Messages and Responses, generated through Chat.

On vLLM and SGLang alike, only Chat gives every id with its logprob. So the caller's request is
converted, Chat generates, and the reply is written again in the caller's dialect, event by event.
"""

from ..._core.json import dumps
from ..endpoints import MESSAGES, RESPONSES
from ..needs import Json
from ..relay import ReplyFilter, StreamFilter, WholeFilter
from ..unstreamed import as_stream
from .converter import ReplyConverter
from .messages import MessagesConverter
from .requests import ChatConversion, StaysOffChat, has_later_system
from .responses import ResponsesConverter

__all__ = ["ChatConversion", "StaysOffChat", "error_body", "has_later_system", "reply_filter"]

_CONVERTERS: dict[str, type[ReplyConverter]] = {
    MESSAGES: MessagesConverter,
    RESPONSES: ResponsesConverter,
}


def reply_filter(
    endpoint: str, request: Json, status: int, content_type: str, *, from_whole: bool = False
) -> ReplyFilter:
    """`from_whole`: the caller asked for a stream, and Chat was asked for a whole reply."""
    converter = _CONVERTERS[endpoint](request)
    if status != 200:
        return WholeFilter(lambda body: converter.refusal(status, body))
    if from_whole:
        return as_stream(converter.whole_as_events)
    return StreamFilter(converter.event) if request.get("stream") else WholeFilter(converter.whole)


def error_body(path: str, status: int, message: str) -> bytes:
    """An error as the API at `path` writes one. All but Messages use OpenAI's form."""
    is_messages = path.rstrip("/").removesuffix("/count_tokens").endswith("/messages")
    return dumps((MessagesConverter if is_messages else ResponsesConverter).error(status, message))
