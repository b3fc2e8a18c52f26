"""Messages and Responses on vLLM, generated through Chat.

vLLM's Messages has no ids, and its streamed Responses lacks the logprobs of all but visible text.
Chat has both. So the engine renders the caller's request, Chat generates from those very ids, and
the reply is written again in the caller's dialect, event by event.
"""

from ..endpoints import MESSAGES, RESPONSES
from ..needs import Json
from ..relay import ReplyFilter, StreamFilter, WholeFilter, dumps
from .converter import ReplyConverter
from .messages import MessagesConverter
from .requests import can_serve, chat_request
from .responses import ResponsesConverter

__all__ = ["can_serve", "chat_request", "error_body", "reply_filter"]

_CONVERTERS: dict[str, type[ReplyConverter]] = {
    MESSAGES: MessagesConverter,
    RESPONSES: ResponsesConverter,
}


def reply_filter(endpoint: str, request: Json, status: int, content_type: str) -> ReplyFilter:
    converter = _CONVERTERS[endpoint](request)
    if status != 200:
        return WholeFilter(lambda body: converter.refusal(status, body))
    return StreamFilter(converter.event) if request.get("stream") else WholeFilter(converter.whole)


def error_body(path: str, status: int, message: str) -> bytes:
    """An error as the API at `path` writes one. All but Messages use OpenAI's form."""
    is_messages = path.rstrip("/").removesuffix("/count_tokens").endswith("/messages")
    return dumps((MessagesConverter if is_messages else ResponsesConverter).error(status, message))
