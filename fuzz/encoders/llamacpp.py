"""llama.cpp's server, which loses tokens, and Ollama, which runs on it."""

import json
from functools import partial

from ..truth import REASONING, ids_of, text_of
from .wire import (
    DONE,
    Event,
    Wire,
    chat_delta,
    chat_logprobs,
    envelope,
    finish_of,
    labelled,
    scored,
    usage,
    with_text,
)

_CHUNK = "chat.completion.chunk"
_ONE_TOKEN_A_STEP = {"batched": False}
_PLAIN = {"batched": False, "parsed": False, "choices": 1}


def _named(id):
    return {"id": id, **labelled(id)}


def _whole_characters(step):
    """Nothing is sent for a token after which the text ends inside a character."""
    return [token for token in step.tokens if not token.mid_character]


def _timings(step):
    return {"timings": {"cache_n": 1, "prompt_n": len(step.sample.prompt) - 1} | _made(step)}


def _made(step):
    return {"predicted_n": step.end, "predicted_ms": 1.5}


def _usage(step):
    return {"usage": usage(len(step.sample.prompt), step.end), **_timings(step)}


def chat(generation, *, include_usage=True, timings_per_token=False):
    for step in generation.steps:
        choice = {"finish_reason": finish_of(step), "index": step.sample.index}
        if step.start == 0 and _whole_characters(step):
            yield Event(envelope(_CHUNK, [choice | {"delta": {"role": "assistant"}}]))
        choice["delta"] = chat_delta(step, "reasoning_content")
        if step.last and include_usage:  # each choice has its own usage chunk, with no index
            yield Event(envelope(_CHUNK, [choice]))
            yield Event(envelope(_CHUNK, [], **_usage(step)))
        elif step.last:
            yield Event(envelope(_CHUNK, [choice], **_timings(step)))
        elif choice["delta"]:
            if tokens := with_text(step):
                choice["logprobs"] = chat_logprobs(tokens, _named)
            yield Event(envelope(_CHUNK, [choice], **(_timings(step) if timings_per_token else {})))
    yield DONE


def completions(generation):
    for step in generation.steps:
        if (tokens := _whole_characters(step)) or step.last:
            choice = {
                "text": text_of(tokens),
                "index": step.sample.index,
                "logprobs": chat_logprobs(tokens, _named),
                "finish_reason": finish_of(step),
            }
            yield Event(
                envelope("text_completion", [choice], **(_usage(step) if step.last else {}))
            )
    yield DONE


def _stop_type(sample):
    return {"stop": "eos", "length": "limit"}[sample.finish]


def _native(step, tokens):
    payload = {
        "index": 0,
        "content": text_of(tokens),
        "tokens": ids_of(tokens),
        "stop": step.last,
        "id_slot": 0,
        "tokens_predicted": step.end,
        "tokens_evaluated": len(step.sample.prompt),
    }
    if tokens:
        payload["completion_probabilities"] = [scored(token, _named) for token in tokens]
    if step.last:
        payload |= {"model": "m", "stop_type": _stop_type(step.sample), **_timings(step)}
    return payload


def native(generation):
    for step in generation.steps:
        if step.start == 0:  # a progress event has a dummy id, and the slot's last count
            stale = {"tokens": [0], "tokens_predicted": 9, "prompt_progress": {"processed": 0}}
            yield Event(_native(step, []) | stale)
        if (tokens := _whole_characters(step)) or step.last:
            yield Event(_native(step, tokens))


def native_whole(generation):
    (step,) = generation.whole_steps
    return _native(step, _whole_characters(step)) | {"tokens": ids_of(step.tokens)}


def _ollama(step, route):
    text, thinking = text_of(step.tokens), text_of(step.tokens, REASONING)
    content = {"thinking": thinking} if thinking else {}
    if route == "generate":
        content["response"] = text
    else:
        content = {"message": {"role": "assistant", "content": text, **content}}
        if step.last and step.sample.calls:
            content["message"]["tool_calls"] = [
                {"id": c.id, "function": {"name": c.name, "arguments": json.loads(c.arguments)}}
                for c in step.sample.calls
            ]
    payload = {"model": "m", "created_at": "2026-01-01T00:00:00Z", **content, "done": step.last}
    if tokens := with_text(step):
        payload["logprobs"] = [scored(token, labelled) for token in tokens]
    if step.last:
        counts = {"prompt_eval_count": len(step.sample.prompt), "eval_count": step.end}
        payload |= {"done_reason": step.sample.finish, **counts}
        if route == "generate":  # a re-tokenisation of the right length, which is no evidence
            payload["context"] = step.sample.prompt + [5] * step.end
    return payload


def ollama(generation, *, route):
    return [Event(_ollama(s, route)) for s in generation.steps if s.last or with_text(s)]


def _chat_wire(name, **options):
    carried = {"ids": with_text, "logprobs": with_text, "counts": "each"}
    return Wire(name, "openai.chat", partial(chat, **options), shape=_ONE_TOKEN_A_STEP, **carried)


def _ollama_wire(route, shape):
    return Wire(
        f"ollama-{route}",
        "ollama",
        partial(ollama, route=route),
        lambda generation: _ollama(*generation.whole_steps, route),
        shape=shape,
        ids=None,
        logprobs=with_text,
        finish=lambda sample: sample.finish,
        ndjson=True,
    )


_LOSSY = {"shape": _PLAIN, "ids": _whole_characters, "logprobs": _whole_characters}

WIRES = [
    _chat_wire("llamacpp-chat"),
    _chat_wire("llamacpp-chat-timings", include_usage=False, timings_per_token=True),
    Wire("llamacpp-completions", "openai.completions", completions, **_LOSSY),
    Wire(
        "llamacpp-native", "llamacpp.completion", native, native_whole, finish=_stop_type, **_LOSSY
    ),
    _ollama_wire("chat", _PLAIN | {"parsed": True}),
    _ollama_wire("generate", _PLAIN),
]
