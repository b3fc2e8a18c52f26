"""What an encoder is, and the shapes that several engines share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..truth import REASONING, text_of


class Event(NamedTuple):
    payload: dict | str
    name: str | None = None


DONE = Event("[DONE]")


def every(step):
    return step.tokens


def with_text(step):
    return [token for token in step.tokens if token.text]


def openai_finish(sample):
    return "tool_calls" if sample.calls and sample.finish == "stop" else sample.finish


@dataclass(frozen=True, repr=False)
class Wire:
    """One engine's way to write a generation, and what a reader can expect to find in it."""

    name: str
    dialect: str
    stream: Callable
    """From a generation to its events."""
    whole: Callable | None = None
    """From a generation to the JSON body of the same reply, not streamed."""
    shape: dict = field(default_factory=dict)
    """The generations that the engine can make, as arguments to `generations`."""
    ids: Callable | None = every
    """From a step to those of its tokens whose ids are streamed. `None` if none ever are."""
    logprobs: Callable | None = every
    counts: str | None = "sum"
    """`sum` over the choices, `each` choice's own, or `None`."""
    prompt_ids: bool = False
    spans: bool = False
    finish: Callable = openai_finish
    request: dict = field(default_factory=dict)
    ndjson: bool = False

    def __repr__(self):
        return self.name


def usage(prompt, completion):
    return {
        "prompt_tokens": prompt,
        "total_tokens": prompt + completion,
        "completion_tokens": completion,
    }


def total_usage(generation):
    return usage(generation.prompt_tokens, generation.completion_tokens)


def finish_of(step):
    return openai_finish(step.sample) if step.last else None


def scored(token, name):
    """A logprob entry. `name` gives the keys that say which token an id is."""
    top = [{**name(id), "logprob": logprob} for id, logprob in token.top]
    return {**top[0], "top_logprobs": top}


def labelled(id):
    return {"token": f"<{id}>", "bytes": list(f"<{id}>".encode())}


def chat_logprobs(tokens, name=labelled):
    return {"content": [scored(token, name) for token in tokens]} if tokens else None


def legacy_logprobs(tokens, echoed=()):
    """The parallel arrays of /v1/completions. An echoed prompt's first token has no logprob."""
    prompt = [None, *[-50.0] * len(echoed)][: len(echoed)]
    return {
        "text_offset": [-1] * (len(echoed) + len(tokens)),
        "token_logprobs": prompt + [token.logprob for token in tokens],
        "tokens": [f"<{id}>" for id in (*echoed, *(token.id for token in tokens))],
        "top_logprobs": [logprob and {"<0>": logprob} for logprob in prompt]
        + [{f"<{id}>": logprob for id, logprob in token.top} for token in tokens],
    }


def chat_delta(step, reasoning_key):
    delta = {
        "content": text_of(step.tokens),
        reasoning_key: text_of(step.tokens, REASONING),
        "tool_calls": list(_call_fragments(step)),
    }
    return {key: value for key, value in delta.items() if value}


def _call_fragments(step):
    for number, call in enumerate(step.sample.calls):
        function = {"arguments": text_of(step.tokens, number)}
        if step.opens(number) and any(token.channel == number for token in step.tokens):
            function["name"] = call.name
            yield {"index": number, "id": call.id, "type": "function", "function": function}
        elif function["arguments"]:
            yield {"index": number, "function": function}


def chat_message(sample, reasoning_key):
    return {
        "role": "assistant",
        "content": text_of(sample.tokens) or None,
        reasoning_key: text_of(sample.tokens, REASONING) or None,
        "tool_calls": [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in sample.calls
        ],
    }


def envelope(kind, choices, **more):
    return {"id": "r1", "object": kind, "created": 1, "model": "m", "choices": choices, **more}
