"""One conversation, written out as each API's requests and replies. No reply has token ids."""

import json
from typing import NamedTuple

import streamtap

SCHEMA = {"type": "object", "properties": {"path": {"$ref": "#/$defs/path"}}}
TOOL = {"name": "read", "description": "Reads a file."}
CHAT_TOOLS = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]


class User(NamedTuple):
    text: str
    image: str | None = None
    """A PNG in base64."""


class Model(NamedTuple):
    text: str
    reasoning: str = ""
    calls: tuple = ()
    """Pairs of an id and arguments."""


class Results(NamedTuple):
    results: tuple
    """Pairs of a call's id and a text."""


def in_chat_form(system, turns):
    """What a row must hold, whatever the API was."""
    messages = [{"role": "system", "content": system}] if system else []
    for turn in turns:
        if isinstance(turn, User):
            url = {"url": f"data:image/png;base64,{turn.image}"}
            parts = [{"type": "text", "text": turn.text}, {"type": "image_url", "image_url": url}]
            messages.append({"role": "user", "content": parts if turn.image else turn.text})
        elif isinstance(turn, Results):
            messages += [{"role": "tool", "content": t, "tool_call_id": i} for i, t in turn.results]
        else:
            calls = [
                {"id": id, "type": "function", "function": {"name": "read", "arguments": text}}
                for id, text in ((id, json.dumps(arguments)) for id, arguments in turn.calls)
            ]
            more = {"reasoning_content": turn.reasoning, "tool_calls": calls}
            said = {"role": "assistant", "content": turn.text}
            messages.append(said | {name: value for name, value in more.items() if value})
    return messages


def chat(system, turns, reply, id, **_):
    (message,) = in_chat_form(None, [reply])
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    request = {"model": "m", "messages": in_chat_form(system, turns), "tools": CHAT_TOOLS}
    return request, {"id": id, "object": "chat.completion", "model": "m", "choices": [choice]}


def _blocks(turn):
    if isinstance(turn, Results):
        return [{"type": "tool_result", "tool_use_id": i, "content": t} for i, t in turn.results]
    text = [{"type": "text", "text": turn.text}]
    if isinstance(turn, User):
        source = {"type": "base64", "media_type": "image/png", "data": turn.image}
        return text + [{"type": "image", "source": source}] * bool(turn.image)
    thinking = [{"type": "thinking", "thinking": turn.reasoning, "signature": "s"}]
    calls = [{"type": "tool_use", "id": i, "name": "read", "input": a} for i, a in turn.calls]
    return thinking * bool(turn.reasoning) + text + calls


def messages(system, turns, reply, id, **_):
    listed = [
        {"role": "assistant" if isinstance(turn, Model) else "user", "content": _blocks(turn)}
        for turn in turns
    ]
    listed[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}  # which moves every turn
    tools = [TOOL | {"input_schema": SCHEMA}]
    body = {"id": id, "type": "message", "role": "assistant", "model": "m"}
    body |= {"content": _blocks(reply), "stop_reason": "end_turn"}
    return {"model": "m", "system": system, "messages": listed, "tools": tools}, body


def _items(turn):
    if isinstance(turn, Results):
        kind = "function_call_output"
        return [{"type": kind, "call_id": id, "output": text} for id, text in turn.results]
    if isinstance(turn, User):
        image = {"type": "input_image", "image_url": f"data:image/png;base64,{turn.image}"}
        parts = [{"type": "input_text", "text": turn.text}] + [image] * bool(turn.image)
        return [{"role": "user", "content": parts}]
    thought = [{"type": "reasoning_text", "text": turn.reasoning}]
    said = [{"type": "output_text", "text": turn.text}]
    return [
        *[{"type": "reasoning", "summary": [], "content": thought}] * bool(turn.reasoning),
        {"type": "message", "role": "assistant", "content": said},
        *(
            {"type": "function_call", "call_id": i, "name": "read", "arguments": json.dumps(a)}
            for i, a in turn.calls
        ),
    ]


def responses(system, turns, reply, id, **_):
    request = {"model": "m", "instructions": system, "input": [i for t in turns for i in _items(t)]}
    request["tools"] = [{"type": "function", "parameters": SCHEMA} | TOOL, {"type": "web_search"}]
    body = {"id": id, "object": "response", "model": "m", "status": "completed"}
    return request, body | {"output": _items(reply)}


def stateful_responses(system, turns, reply, id, *, parent=None):
    request, body = responses(system, turns[-1:], reply, id)
    return request | {"previous_response_id": parent}, body


def _gemini_parts(turn):
    if isinstance(turn, Results):
        answers = ({"id": i, "name": "read", "response": json.loads(t)} for i, t in turn.results)
        return [{"functionResponse": answer} for answer in answers]
    if isinstance(turn, User):
        image = {"inlineData": {"mimeType": "image/png", "data": turn.image}}
        return [{"text": turn.text}] + [image] * bool(turn.image)
    calls = [{"functionCall": {"id": i, "name": "read", "args": a}} for i, a in turn.calls]
    thought = [{"text": turn.reasoning, "thought": True}] * bool(turn.reasoning)
    return [*thought, {"text": turn.text}, *calls]


def gemini(system, turns, reply, id, **_):
    def content(turn):
        return {
            "role": "model" if isinstance(turn, Model) else "user",
            "parts": _gemini_parts(turn),
        }

    request = {"contents": [content(turn) for turn in turns]}
    request["systemInstruction"] = system and {"parts": [{"text": system}]}
    request["tools"] = [{"functionDeclarations": [TOOL | {"parameters": SCHEMA}]}]
    candidate = {"content": content(reply), "finishReason": "STOP"}
    return request, {"responseId": id, "modelVersion": "m", "candidates": [candidate]}


APIS = [chat, messages, responses, stateful_responses, gemini]


def record_of(request, body, rollout="r", labels=(), **options):
    labels = dict(labels) | ({"rollout": rollout} if rollout else {})
    options = {"keep_messages": True} | options
    capture = streamtap.Capture(request=request, labels=labels, **options)
    capture.feed(json.dumps(body).encode())
    return capture.close()


def tool_loop(results, api=chat, *, task=None, system="Be brief.", **options):
    """The records of an agent that reads each of `results` in turn, and its whole conversation."""
    turns, records, parent = [task or User("Find the word.")], [], None
    for number, result in enumerate([*results, None]):
        calls = () if result is None else ((f"c{number}", {"path": f"{number}.txt"}),)
        reply, id = Model(f"Step {number}.", calls=calls), f"{options.get('rollout')}-{number}"
        records.append(record_of(*api(system, turns, reply, id, parent=parent), **options))
        turns, parent = [*turns, reply], id
        if result is not None:
            turns.append(Results(((f"c{number}", result),)))
    return records, in_chat_form(system, turns)


def stored(path, records):
    with streamtap.Ledger(path, keep_messages=True) as ledger:
        for record in records:
            ledger.write(record)
    return path
