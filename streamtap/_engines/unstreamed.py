"""A whole Chat reply, served as the stream that its caller asked for.

It is for an engine whose streams lack ids or logprobs: see `Knowledge.streams_tokens`.
"""

from collections.abc import Callable, Iterator

from .._core.json import Unreadable, dumps, loads
from .needs import Json
from .relay import ReplyFilter, WholeFilter

_ENDING = ("finish_reason", "matched_stop", "stop_reason")


def unstreamed(request: Json) -> Json:
    fields = {name: value for name, value in request.items() if name != "stream_options"}
    return {**fields, "stream": False}


def as_stream(events_of: Callable[[bytes], bytes]) -> ReplyFilter:
    """A filter that turns one body into server-sent events."""
    made = WholeFilter(events_of)
    made.content_type = "text/event-stream"
    return made


def chat_events(body: bytes, *, with_usage: bool) -> bytes:
    try:
        reply = loads(body)
    except Unreadable:
        reply = None
    if not isinstance(reply, dict) or not isinstance(reply.get("choices"), list):
        failure = {"message": "The engine's reply cannot be read.", "code": 502}
        chunks = [reply if isinstance(reply, dict) and "error" in reply else {"error": failure}]
    else:
        chunks = list(_chunks(reply, with_usage))
    return b"".join(b"data: %b\n\n" % data for data in [*map(dumps, chunks), b"[DONE]"])


def _chunks(reply: Json, with_usage: bool) -> Iterator[Json]:
    head = {name: reply.get(name) for name in ("id", "created", "model")}
    head["object"] = "chat.completion.chunk"
    for choice in reply["choices"]:
        delta = {name: value for name, value in choice["message"].items() if value is not None}
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [{**call, "index": at} for at, call in enumerate(calls)]
        said = {name: v for name, v in choice.items() if name not in ("message", *_ENDING)}
        ending = {name: choice[name] for name in _ENDING if name in choice}
        yield {**head, "choices": [{**said, "delta": delta, "finish_reason": None}]}
        yield {**head, "choices": [{"index": choice["index"], "delta": {}, **ending}]}
    if with_usage:
        yield {**head, "choices": [], "usage": reply.get("usage")}
