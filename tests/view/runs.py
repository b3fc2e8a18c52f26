"""Agents' runs against the stub, with their messages kept."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import streamtap
from streamtap.testing import StubEngine, StubReply
from tests.corpus import capture
from tests.engines.calls import CHAT, body_for, post
from tests.rollouts.agent import result, said, system, user

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("read", "reader")]


def call(messages, reply="Fine.", *, path=CHAT, labels=None, **fields):
    """The record of one call, with its messages."""
    body = body_for(path, **{"input" if "responses" in path else "messages": messages}, **fields)
    with ThreadPoolExecutor(1) as pool:  # the browser's driver has this thread's event loop
        exchange = pool.submit(post, StubEngine(lambda _: reply), path, body).result()
    labels = {"rollout": "r"} | (labels or {})
    return capture(*exchange.chunks, request=body, labels=labels, keep_messages=True)


def use_tool(ledger, messages, tool, answer, **labels):
    """One turn, which is then added to `messages` with its result."""
    reply = StubReply(tool_calls=[(tool, {"page": len(messages) // 2})])
    ledger.write(record := call(messages, reply, tools=TOOLS, labels=labels))
    (made,) = record.choices[0].tool_calls
    function = {"name": made.name, "arguments": made.arguments}
    messages.append(
        said("", tool_calls=[{"id": made.id, "type": "function", "function": function}])
    )
    messages.append(result(answer, made.id))


@contextmanager
def kept(path):
    with streamtap.Ledger(path, keep_messages=True, strict=True) as ledger:
        yield ledger


def long_episode(path):
    """30 turns. A sub-agent works during turn 10, and turn 20 is cut off at its first attempt."""
    messages = [system("Be brief."), user("Find the word")]
    with kept(path) as ledger:
        episode = ledger.episode(rollout="r")
        for turn in range(1, 30):
            if turn == 20:
                ledger.write(call(messages, StubReply("The quiet fox", fault="cut"), tools=TOOLS))
            use_tool(ledger, messages, "reader" if turn == 5 else "read", f"Result {turn}.")
            if turn == 10:
                errand = [user("Run an errand")]
                use_tool(ledger, errand, "read", "The errand's result.", agent="scout")
                ledger.write(call(errand, "Errand done.", tools=TOOLS, labels={"agent": "scout"}))
        ledger.write(call(messages, "The word is fox.", tools=TOOLS))
        episode.finish()
    return path


def in_order():
    """What a reader of `long_episode` must meet."""
    words = ["Be brief.", "Find the word"]
    for turn in range(1, 30):
        if turn == 11:
            words[-1:-1] = ["sub-agent scout", "Run an errand", "errand's result", "Errand done."]
        words += [f"({json.dumps({'page': turn})})", f"Result {turn}."]
    return [*words, "The word is fox."]


def assert_in_order(text, words):
    for word in words:
        _, found, text = text.partition(word)
        assert found, word
