"""Streams to measure on, with the fields and key order that the servers write."""

import json
import random

READ_BYTES = 64 * 1024
_LETTERS = "etaoinshrdlucmfwyp"


def _event(payload, name=None):
    heading = f"event: {name}\n" if name else ""
    return f"{heading}data: {json.dumps(payload, separators=(',', ':'))}\n\n".encode()


def _tokens(count):
    """Each token's id, text and logprob."""
    draw = random.Random(0)
    for _ in range(count):
        text = " " + "".join(draw.choices(_LETTERS, k=draw.randint(2, 6)))
        yield draw.randrange(150_000), text, -draw.expovariate(1.0)


def _chat_chunk(choices, **more):
    envelope = {"id": "chatcmpl-9f1c2b7a4d3e8f60", "object": "chat.completion.chunk"}
    return _event(
        {**envelope, "created": 1798168326, "model": "qwen3-8b", "choices": choices, **more}
    )


def vllm_chat(count, *, top=0, tool=False):
    """A chat stream with ids and logprobs. With `tool`, the tokens are one call's arguments."""
    role = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
    if tool:
        function = {"name": "write", "arguments": '{"text":"'}
        role["delta"]["tool_calls"] = [
            {"index": 0, "id": "c1", "type": "function", "function": function}
        ]
    events = [_chat_chunk([role], prompt_token_ids=list(range(100)))]
    for at, (id, text, logprob) in enumerate(_tokens(count)):
        entry = {"token": text, "logprob": logprob, "bytes": list(text.encode())}
        call = {"index": 0, "function": {"arguments": text}}
        choice = {
            "index": 0,
            "delta": {"tool_calls": [call]} if tool else {"content": text},
            "logprobs": {"content": [{**entry, "top_logprobs": [entry] * top}]},
            "finish_reason": "length" if at == count - 1 else None,
            "token_ids": [id],
        }
        events.append(_chat_chunk([choice]))
    usage = {"prompt_tokens": 100, "total_tokens": 100 + count, "completion_tokens": count}
    return [*events, _chat_chunk([], usage=usage), b"data: [DONE]\n\n"]


def responses(count):
    texts = [text for _, text, _ in _tokens(count)]
    part = {"type": "output_text", "text": "", "annotations": []}
    item = {"id": "msg_b17b63e70651669d", "type": "message", "role": "assistant", "content": []}
    whole_item = {**item, "status": "completed", "content": [{**part, "text": "".join(texts)}]}
    response = {"id": "resp_1", "object": "response", "model": "qwen3-8b", "output": []}
    usage = {"input_tokens": 100, "output_tokens": count}
    final = {**response, "status": "completed", "output": [whole_item], "usage": usage}
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0}
    payloads = [
        ("created", {"response": {**response, "status": "in_progress"}}),
        ("output_item.added", {"output_index": 0, "item": item}),
        ("content_part.added", {**place, "part": part}),
        *(("output_text.delta", {**place, "delta": text, "logprobs": []}) for text in texts),
        ("output_item.done", {"output_index": 0, "item": whole_item}),
        ("completed", {"response": final}),
    ]
    return [
        _event({"type": f"response.{kind}", "sequence_number": at, **fields}, f"response.{kind}")
        for at, (kind, fields) in enumerate(payloads)
    ]


def messages(count):
    usage = {"input_tokens": 100, "output_tokens": 1}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "content": [], "usage": usage}
    ending = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": count}}
    payloads = [
        ("message_start", {"message": {**message, "model": "qwen3-8b"}}),
        ("content_block_start", {"index": 0, "content_block": {"type": "text", "text": ""}}),
        *(
            ("content_block_delta", {"index": 0, "delta": {"type": "text_delta", "text": text}})
            for _, text, _ in _tokens(count)
        ),
        ("content_block_stop", {"index": 0}),
        ("message_delta", ending),
        ("message_stop", {}),
    ]
    return [_event({"type": kind, **fields}, kind) for kind, fields in payloads]


def in_large_reads(events):
    body = b"".join(events)
    return [body[at : at + READ_BYTES] for at in range(0, len(body), READ_BYTES)]
