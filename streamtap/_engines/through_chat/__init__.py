"""Messages and Responses on vLLM, generated through Chat.

vLLM's Messages has no ids, and its streamed Responses lacks the logprobs of all but visible text.
Chat has both. So the engine renders the caller's request, Chat generates from those very ids, and
the reply is written again in the caller's dialect, event by event.
"""

from ..._core.errors import UsageError
from ..endpoints import MESSAGES, RESPONSES, endpoint_at
from ..needs import Json
from ..relay import ReplyFilter, StreamFilter, WholeFilter, dumps
from .messages import MessagesWriter
from .requests import can_serve, chat_request
from .responses import ResponsesWriter
from .writer import Writer

__all__ = ["can_serve", "chat_request", "error_body", "reply_filter"]

_WRITERS: dict[str, type[Writer]] = {MESSAGES: MessagesWriter, RESPONSES: ResponsesWriter}


def reply_filter(endpoint: str, request: Json, status: int, content_type: str) -> ReplyFilter:
    writer = _WRITERS[endpoint](request)
    if status != 200:
        return WholeFilter(lambda body: writer.refusal(status, body))
    return StreamFilter(writer.event) if request.get("stream") else WholeFilter(writer.whole)


def error_body(path: str, status: int, message: str) -> bytes:
    """An error as the API at `path` writes one. All but Messages use OpenAI's form."""
    try:
        writer = _WRITERS.get(endpoint_at(path.removesuffix("/count_tokens")), ResponsesWriter)
    except UsageError:
        writer = ResponsesWriter
    return dumps(writer.error(status, message))
