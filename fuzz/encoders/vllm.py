"""vLLM's chat, completions and generate routes, and Dynamo in front of it."""

from dataclasses import replace
from functools import partial

from ..truth import ids_of, text_of
from .wire import (
    DONE,
    Event,
    Wire,
    chat_delta,
    chat_logprobs,
    chat_message,
    envelope,
    finish_of,
    legacy_logprobs,
    total_usage,
    usage,
)

_CHUNK = "chat.completion.chunk"
_FINGERPRINT = {"system_fingerprint": "vllm-0.33.0-7207792c"}


def _spelled(id):
    return {"token": f"token_id:{id}", "bytes": []}


def _numbered(id):
    return {"token_id": id, "rank": 1}


def _choice(step, **content):
    return {
        "index": step.sample.index,
        **content,
        "finish_reason": finish_of(step),
        "stop_reason": None,
        "token_ids": ids_of(step.tokens),
        "weight_versions": step.sample.spans if step.last else None,
    }


def _role(sample):
    delta = {"role": "assistant", "content": ""}
    return {"index": sample.index, "delta": delta, "logprobs": None, "finish_reason": None}


def _running(sample, count, counts):
    return {"usage": usage(len(sample.prompt), count)} if counts == "each" else {}


def chat(generation, *, counts="sum", spelled=False):
    for sample in generation.samples:
        more = {"prompt_token_ids": None if spelled else sample.prompt}
        yield Event(envelope(_CHUNK, [_role(sample)], **more, **_running(sample, 0, counts)))
    for step in generation.steps:
        delta = chat_delta(step, "reasoning")
        choice = _choice(step, delta=delta, logprobs=chat_logprobs(step.tokens))
        if spelled:
            choice |= {"token_ids": None, "logprobs": chat_logprobs(step.tokens, _spelled)}
        yield Event(envelope(_CHUNK, [choice], **_running(step.sample, step.end, counts)))
    if counts:
        yield Event(envelope(_CHUNK, [], usage=total_usage(generation), **_FINGERPRINT))
    yield DONE


def chat_whole(generation):
    choices = [
        _choice(s, message=chat_message(s.sample, "reasoning"), logprobs=chat_logprobs(s.tokens))
        for s in generation.whole_steps
    ]
    more = {"usage": total_usage(generation), "prompt_token_ids": generation.prompts[0]}
    return envelope("chat.completion", choices, **more, **_FINGERPRINT)


def _completion(step, echo):
    prompt = step.sample.prompt if step.start == 0 else None
    logprobs = legacy_logprobs(step.tokens, prompt if echo and prompt else ())
    return _choice(step, text=text_of(step.tokens), logprobs=logprobs, prompt_token_ids=prompt)


def completions(generation, *, counts="sum", echo=False):
    for step in generation.steps:
        running = _running(step.sample, step.end, counts)
        yield Event(envelope("text_completion", [_completion(step, echo)], **running))
    yield Event(envelope("text_completion", [], usage=total_usage(generation), **_FINGERPRINT))
    yield DONE


def completions_whole(generation, *, echo=False):
    choices = [_completion(step, echo) for step in generation.whole_steps]
    return envelope("text_completion", choices, usage=total_usage(generation), **_FINGERPRINT)


def _generated(steps, name=_numbered, **more):
    choices = [
        _choice(step, text=text_of(step.tokens), logprobs=chat_logprobs(step.tokens, name))
        for step in steps
    ]
    return {"request_id": "generate-tokens-1", "usage": None, "choices": choices, **more}


def generate(generation, *, name=_numbered):
    for at, step in enumerate(generation.steps):
        prompt = {} if at else {"prompt_token_ids": step.sample.prompt}
        yield Event(_generated([step], name, **prompt))
    yield Event(_generated([], usage=total_usage(generation)))
    yield DONE


def generate_whole(generation):
    more = {"usage": total_usage(generation), "prompt_token_ids": generation.prompts[0]}
    return _generated(generation.whole_steps, **more)


def dynamo(generation):
    """Ids come twice: with each step, and whole on the finish chunk."""
    for step in generation.steps:
        choice = {
            "index": 0,
            "delta": {"role": "assistant", **chat_delta(step, "reasoning_content")},
            "logprobs": chat_logprobs(step.tokens),
            "finish_reason": finish_of(step),
        }
        nvext = {"completion_token_ids": ids_of(step.tokens)}
        if step.last:
            nvext["engine_data"] = {
                "completion_token_ids": ids_of(step.so_far),
                "completion_logprobs": [token.logprob for token in step.so_far],
                "prompt_token_ids": step.sample.prompt,
                "finished": True,
            }
        yield Event(envelope(_CHUNK, [choice], nvext=nvext))
    yield Event(envelope(_CHUNK, [], usage=total_usage(generation)))
    yield DONE


_CHAT = Wire("vllm-chat", "openai.chat", chat, chat_whole, prompt_ids=True, spans=True)
_COMPLETIONS = Wire(
    "vllm-completions",
    "openai.completions",
    completions,
    completions_whole,
    shape={"parsed": False},
    prompt_ids=True,
    spans=True,
)
_GENERATE = replace(
    _COMPLETIONS,
    name="vllm-generate",
    dialect="vllm.generate",
    stream=generate,
    whole=generate_whole,
)

WIRES = [
    _CHAT,
    replace(_CHAT, name="vllm-chat-running", stream=partial(chat, counts="each"), counts="each"),
    replace(
        _CHAT, name="vllm-chat-no-usage", stream=partial(chat, counts=None), whole=None, counts=None
    ),
    Wire("vllm-chat-ids-in-labels", "openai.chat", partial(chat, spelled=True), spans=True),
    _COMPLETIONS,
    replace(
        _COMPLETIONS,
        name="vllm-completions-echo",
        stream=partial(completions, echo=True),
        whole=partial(completions_whole, echo=True),
        request={"echo": True},
    ),
    replace(
        _COMPLETIONS,
        name="vllm-completions-two-prompts",
        stream=partial(completions, counts="each"),
        shape={"parsed": False, "prompts": 2, "choices": 2},
        counts="each",
    ),
    _GENERATE,
    replace(
        _GENERATE, name="vllm-generate-0.31", stream=partial(generate, name=_spelled), whole=None
    ),
    Wire("dynamo-chat", "openai.chat", dynamo, shape={"choices": 1}, prompt_ids=True),
]
