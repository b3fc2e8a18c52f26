"""An agent's calls to the stub engine, in any of the three conversational dialects."""

import streamtap
from streamtap.testing import StubEngine, StubReply
from tests.engines.calls import CHAT, body_for, post


def user(text):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


def said(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def called(arguments, id="call_1"):
    function = {"name": "look", "arguments": arguments}
    return said(None, tool_calls=[{"id": id, "type": "function", "function": function}])


def result(text="ok", id="call_1"):
    return {"role": "tool", "tool_call_id": id, "content": text}


def ask(conversation, reply="Fine.", *, path=CHAT, rollout="r", labels=None, **fields):
    """The record of one call. `reply` is a `StubReply`, its text, or a list of either."""
    key = "input" if path.endswith("responses") else "messages"
    body = body_for(path, **{key: conversation}, **fields)
    with streamtap.labels(**({"rollout": rollout} if rollout else {}), **(labels or {})):
        return post(StubEngine(lambda _: reply), path, body).record


def thinking(text, reasoning):
    return StubReply(text, reasoning=reasoning)


def looking(arguments):
    return StubReply(tool_calls=[("look", arguments)])


def links(*records):
    """For each record: its link's kind, its parent's position among `records`, and the cause."""
    position = {record.id: at for at, record in enumerate(records)}
    found = {link.call: link for r in streamtap.rollouts(records[::-1]) for link in r.links}
    return [(found[id].kind, position.get(found[id].parent), found[id].cause) for id in position]
