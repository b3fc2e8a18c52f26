"""SGLang's chat, completions and /generate routes."""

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
)

_CHUNK = "chat.completion.chunk"


def _choice(sample, finish=None, **content):
    return {"index": sample.index, **content, "finish_reason": finish, "matched_stop": None}


def _if_any_text(step):
    """With no parser loaded, a step that has no text is not sent, and its logprobs are lost."""
    return step.tokens if text_of(step.tokens) else []


def chat(generation, *, parser=True, framed=False):
    def chunk(sample, **content):
        return Event(envelope(_CHUNK, [_choice(sample, **content)], id=f"{sample.index:032x}"))

    for step in generation.steps:
        if step.start == 0:
            yield chunk(step.sample, delta={"role": "assistant", "content": ""}, logprobs=None)
        if tokens := step.tokens if parser else _if_any_text(step):
            delta = {"reasoning_content": None, **chat_delta(step, "reasoning_content")}
            yield chunk(step.sample, delta=delta, logprobs=chat_logprobs(tokens))
    for step in generation.whole_steps:
        yield chunk(step.sample, finish=finish_of(step), delta={"reasoning_content": None})
    ids = {
        "input_ids": generation.prompts[0],
        "output_ids": [ids_of(sample.tokens) for sample in generation.samples],
    }
    last = f"{generation.steps[-1].sample.index:032x}"  # the id of the choice that spoke last
    name = "sglext_ids" if framed else None
    yield Event(envelope(_CHUNK, [], id=last, usage=None, sglext=ids), name)
    yield Event(envelope(_CHUNK, [], id=last, usage=total_usage(generation)))
    yield DONE


def chat_whole(generation):
    choices = [
        _choice(
            step.sample,
            finish_of(step),
            message=chat_message(step.sample, "reasoning_content"),
            logprobs=chat_logprobs(step.tokens),
            prompt_token_ids=step.sample.prompt,
            response_token_ids=ids_of(step.tokens),
        )
        for step in generation.whole_steps
    ]
    return envelope("chat.completion", choices, usage=total_usage(generation))


def completions(generation):
    for step in generation.steps:
        choice = _choice(
            step.sample,
            finish_of(step),
            text=text_of(step.tokens),
            logprobs=legacy_logprobs(step.tokens),
            token_ids=ids_of(step.tokens),
        )
        if step.start == 0:
            choice["prompt_token_ids"] = step.sample.prompt
        yield Event(envelope("text_completion", [choice], usage=None))
    yield Event(envelope("text_completion", [], usage=total_usage(generation)))
    yield DONE


def _generated(step, tokens):
    meta = {
        "id": f"{step.sample.index:032x}",
        "finish_reason": {"type": step.sample.finish} if step.last else None,
        "prompt_tokens": len(step.sample.prompt),
        "weight_version": "current",
        "output_token_logprobs": [[token.logprob, token.id, None] for token in tokens],
        "output_top_logprobs": [[[lp, id, None] for id, lp in token.top] for token in tokens],
        "output_token_logprobs_length": step.end,
        "completion_tokens": step.end,
    }
    if step.last:
        meta["weight_versions"] = step.sample.spans
    return {
        "text": text_of(tokens),
        "output_ids": ids_of(tokens),
        "meta_info": meta,
        "prompt_token_ids": step.sample.prompt,
    }


def generate(generation, *, cumulative):
    for step in generation.steps:
        index = {"index": step.sample.index} if len(generation.samples) > 1 else {}
        yield Event(_generated(step, step.so_far if cumulative else step.tokens) | index)
    yield DONE


def generate_whole(generation):
    replies = [_generated(step, step.tokens) for step in generation.whole_steps]
    return replies if len(replies) > 1 else replies[0]


CUMULATIVE = Wire(
    "sglang-generate-cumulative",
    "sglang.generate",
    partial(generate, cumulative=True),
    generate_whole,
    shape={"parsed": False},
    counts="each",
    prompt_ids=True,
    spans=True,
)
INCREMENTAL = replace(
    CUMULATIVE, name="sglang-generate-incremental", stream=partial(generate, cumulative=False)
)

WIRES = [
    Wire("sglang-chat", "openai.chat", partial(chat, framed=True), chat_whole, prompt_ids=True),
    Wire(
        "sglang-chat-no-parser",
        "openai.chat",
        partial(chat, parser=False),
        shape={"parsed": False},
        logprobs=_if_any_text,
        prompt_ids=True,
    ),
    Wire(
        "sglang-completions",
        "openai.completions",
        completions,
        shape={"parsed": False},
        prompt_ids=True,
    ),
    CUMULATIVE,
    INCREMENTAL,
]
