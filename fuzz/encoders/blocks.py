"""Responses and Messages, which stream one block of content after another."""

import json
from functools import partial
from itertools import groupby

from ..truth import REASONING, TEXT, ids_of, text_of
from .wire import Event, Wire, labelled, scored


def _blocks(generation):
    """Each channel in turn, with its tokens grouped as they were sent."""
    runs = [
        (channel, list(tokens))
        for step in generation.steps
        for channel, tokens in groupby(step.tokens, lambda token: token.channel)
    ]
    for channel, group in groupby(runs, lambda run: run[0]):
        yield channel, [tokens for _, tokens in group]


def _visible(step):
    return [token for token in step.tokens if token.channel == TEXT and token.text]


def _logprobs(tokens):
    return [scored(token, labelled) for token in tokens if token.channel == TEXT and token.text]


def _part(channel, tokens):
    if channel == REASONING:
        return {"type": "reasoning_text", "text": text_of(tokens, REASONING)}
    logprobs = _logprobs(tokens)
    return {"type": "output_text", "text": text_of(tokens), "annotations": [], "logprobs": logprobs}


def _item(sample, channel, *, done):
    item = {"id": f"item_{channel}", "status": "completed" if done else "in_progress"}
    if isinstance(channel, int):
        call = sample.calls[channel]
        named = {"call_id": call.id, "name": call.name, "arguments": call.arguments if done else ""}
        return item | {"type": "function_call", **named}
    item["content"] = [_part(channel, sample.tokens)] if done else []
    if channel == REASONING:
        return item | {"type": "reasoning", "summary": []}
    return item | {"type": "message", "role": "assistant"}


def _status(sample):
    return {"stop": "completed", "length": "incomplete"}[sample.finish]


_RESPONSE = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "output": []}


def responses_whole(generation, *, raw_messages):
    (sample,) = generation.samples
    prompt, completion = generation.prompt_tokens, generation.completion_tokens
    response = _RESPONSE | {
        "status": _status(sample),
        "output": [_item(sample, channel, done=True) for channel, _ in _blocks(generation)],
        "usage": {
            "input_tokens": prompt,
            "output_tokens": completion,
            "total_tokens": prompt + completion,
        },
    }
    if raw_messages:
        raw = {"type": "raw_message_tokens", "message": ""}
        response["input_messages"] = [raw | {"tokens": sample.prompt}]
        response["output_messages"] = [raw | {"tokens": ids_of(sample.tokens)}]
    return response


def _item_events(sample, channel, runs):
    whole = text_of(sample.tokens, channel)
    if isinstance(channel, int):
        for tokens in runs:
            yield "function_call_arguments.delta", {"delta": text_of(tokens, channel)}
        yield "function_call_arguments.done", {"arguments": whole}
        return
    first = {"content_index": 0}
    kind = "output_text" if channel == TEXT else "reasoning_text"
    yield "content_part.added", first | {"part": _part(channel, [])}
    for tokens in runs:
        if delta := text_of(tokens, channel):
            yield f"{kind}.delta", first | {"delta": delta, "logprobs": _logprobs(tokens)}
    yield f"{kind}.done", first | {"text": whole, "logprobs": []}
    yield "content_part.done", first | {"part": _part(channel, sample.tokens)}


def _response_events(generation, raw_messages):
    (sample,) = generation.samples
    yield "created", {"response": _RESPONSE | {"status": "in_progress"}}
    for at, (channel, runs) in enumerate(_blocks(generation)):
        yield "output_item.added", {"output_index": at, "item": _item(sample, channel, done=False)}
        for kind, fields in _item_events(sample, channel, runs):
            yield kind, {"output_index": at, "item_id": f"item_{channel}", **fields}
        yield "output_item.done", {"output_index": at, "item": _item(sample, channel, done=True)}
    yield _status(sample), {"response": responses_whole(generation, raw_messages=raw_messages)}


def responses(generation, *, raw_messages):
    for number, (kind, fields) in enumerate(_response_events(generation, raw_messages)):
        name = f"response.{kind}"
        yield Event({**fields, "sequence_number": number, "type": name}, name)


def _stop_reason(sample):
    if sample.finish == "length":
        return "max_tokens"
    return "tool_use" if sample.calls else "end_turn"


def _block(sample, channel, *, done):
    text = text_of(sample.tokens, channel) if done else ""
    if channel == TEXT:
        return {"type": "text", "text": text}
    if channel == REASONING:
        return {"type": "thinking", "thinking": text, "signature": ""}
    call = sample.calls[channel]
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(text or "{}")}


def _block_delta(channel, text):
    if channel == TEXT:
        return {"type": "text_delta", "text": text}
    if channel == REASONING:
        return {"type": "thinking_delta", "thinking": text}
    return {"type": "input_json_delta", "partial_json": text}


def messages_whole(generation):
    (sample,) = generation.samples
    return {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": [_block(sample, channel, done=True) for channel, _ in _blocks(generation)],
        "stop_reason": _stop_reason(sample),
        "usage": {
            "input_tokens": generation.prompt_tokens - 1,  # cached tokens are counted apart
            "cache_read_input_tokens": 1,
            "output_tokens": generation.completion_tokens,
        },
    }


def messages(generation):
    def event(kind, **fields):
        return Event({"type": kind, **fields}, kind)

    (sample,), whole = generation.samples, messages_whole(generation)
    opening = {"content": [], "stop_reason": None, "usage": whole["usage"] | {"output_tokens": 1}}
    yield event("message_start", message=whole | opening)
    yield event("ping")
    for at, (channel, runs) in enumerate(_blocks(generation)):
        block = _block(sample, channel, done=False)
        yield event("content_block_start", index=at, content_block=block)
        for tokens in runs:
            delta = _block_delta(channel, text_of(tokens, channel))
            yield event("content_block_delta", index=at, delta=delta)
        yield event("content_block_stop", index=at)
    delta = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    yield event("message_delta", delta=delta, usage={"output_tokens": len(sample.tokens)})
    yield event("message_stop")


def _responses_wire(name, *, raw_messages, **carried):
    return Wire(
        name,
        "openai.responses",
        partial(responses, raw_messages=raw_messages),
        partial(responses_whole, raw_messages=raw_messages),
        shape={"choices": 1},
        logprobs=_visible,
        finish=_status,
        **carried,
    )


RESPONSES = _responses_wire("responses", raw_messages=False, ids=None)
MESSAGES = Wire(
    "messages",
    "anthropic.messages",
    messages,
    messages_whole,
    shape={"choices": 1},
    ids=None,
    logprobs=None,
    finish=_stop_reason,
)

WIRES = [RESPONSES, _responses_wire("vllm-responses", raw_messages=True, prompt_ids=True), MESSAGES]
