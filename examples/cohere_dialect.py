"""Cohere's v2 chat, as a dialect of your own. It uses nothing but streamtap's public names.

    client = streamtap.attach(httpx.Client(), ledger, dialect=CohereChat)
    records = streamtap.replay("cohere.log", dialect=CohereChat)

With `logprobs: true`, Cohere sends token ids beside the text. Its count also covers tokens that it
does not send, such as markup, and streamtap then calls the choice `partial`, as it should.
"""

import json

from streamtap import Extra, ServerError
from streamtap.stages import (
    Count,
    Dialect,
    End,
    ExtraStep,
    Snapshot,
    Step,
    TokenLogprob,
    ToolCallStep,
)


class CohereChat(Dialect):
    name = "cohere.chat"
    paths = ("/v2/chat",)

    def read(self, event):
        payload = json.loads(event.data)  # a ValueError marks this one event as unreadable
        try:
            return list(_read(payload))
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError("it does not have the shape of Cohere's events") from error

    @staticmethod
    def request_as_chat(request):
        """Its messages and tools are Chat's already. Two of its settings have other names."""
        names = {"p": "top_p", "k": "top_k"}
        return {names.get(name, name): value for name, value in request.items()}


def _read(payload):
    kind, delta = payload.get("type"), payload.get("delta") or {}
    message = delta.get("message") or {}
    if kind == "message-start":
        yield Snapshot("response_id", payload["id"])
    elif kind in ("content-start", "content-delta"):
        yield _content(message["content"])
        yield _tokens(payload.get("logprobs") or {})
    elif kind == "tool-plan-delta":
        yield Step(0, reasoning=message["tool_plan"])
    elif kind in ("tool-call-start", "tool-call-delta"):
        yield _call(payload.get("index", 0), message["tool_calls"])
    elif kind == "citation-start":
        yield ExtraStep(0, Extra("citation", message["citations"]))
    elif kind == "message-end":
        yield from _ending(delta)
    elif kind in ("content-end", "tool-call-end", "citation-end"):
        yield Step(0)  # nothing new, but it shows `replay` that the event is this dialect's
    elif kind is None and isinstance(payload["message"], str):
        yield Snapshot("error", ServerError(payload["message"]))
    elif kind is None:
        yield from _whole_reply(payload)


def _whole_reply(reply):
    message = reply["message"]
    yield Snapshot("response_id", reply["id"])
    yield Step(0, reasoning=message.get("tool_plan"))
    yield from map(_content, message.get("content") or ())
    yield from map(_tokens, reply.get("logprobs") or ())
    for slot, call in enumerate(message.get("tool_calls") or ()):
        yield _call(slot, call)
    for citation in message.get("citations") or ():
        yield ExtraStep(0, Extra("citation", citation))
    yield from _ending(reply)


def _content(part):
    return Step(0, text=part.get("text"), reasoning=part.get("thinking"))


def _tokens(item):
    logprobs = [TokenLogprob(logprob=value) for value in item.get("logprobs") or ()]
    return Step(0, token_ids=item.get("token_ids"), logprobs=logprobs or None)


def _call(slot, call):
    function = call["function"]
    name, arguments = function.get("name") or "", function.get("arguments") or ""
    return ToolCallStep(0, slot, call.get("id") or "", name, arguments)


def _ending(end):
    """The finish reason, then the count, and only then the end."""
    yield Snapshot("finish_reason", end["finish_reason"], 0)
    if end["finish_reason"] in ("ERROR", "TIMEOUT"):
        yield Snapshot("error", ServerError(end.get("error") or end["finish_reason"]))
    # `billed_units` leaves tokens out, so it cannot check the ids. Counts may come as `3.0`.
    if tokens := (end.get("usage") or {}).get("tokens"):
        yield Count(0, int(tokens["output_tokens"]), int(tokens["input_tokens"]))
    yield End()
