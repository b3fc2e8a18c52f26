"""Gemini, as its client library's types describe it. It has no terminal event."""

import json

from ..truth import REASONING, text_of
from .wire import Event, Wire


def _finish(sample):
    return {"stop": "STOP", "length": "MAX_TOKENS"}[sample.finish]


def _answer(step):
    """Thoughts are counted, but their tokens are not sent."""
    return [token for token in step.tokens if token.channel != REASONING]


def _scored(id, logprob):
    return {"token": f"<{id}>", "tokenId": id, "logProbability": logprob}


def _parts(step):
    if thought := text_of(step.tokens, REASONING):
        yield {"text": thought, "thought": True}
    if text := text_of(step.tokens):
        yield {"text": text}
    for call in step.sample.calls if step.last else ():
        yield {
            "functionCall": {"id": call.id, "name": call.name, "args": json.loads(call.arguments)}
        }


def _candidate(step):
    candidate = {"content": {"role": "model", "parts": list(_parts(step))}}
    if step.sample.index:  # protobuf leaves out a zero
        candidate["index"] = step.sample.index
    if tokens := _answer(step):
        candidate["logprobsResult"] = {
            "chosenCandidates": [_scored(token.id, token.logprob) for token in tokens],
            "topCandidates": [{"candidates": [_scored(*top) for top in t.top]} for t in tokens],
        }
    if step.last:
        candidate["finishReason"] = _finish(step.sample)
    return candidate


def _reply(generation, steps, sent):
    answers = sum(len(_answer(step)) for step in sent)
    counts = {
        "promptTokenCount": generation.prompt_tokens,
        "candidatesTokenCount": answers,
        "thoughtsTokenCount": sum(len(step.tokens) for step in sent) - answers,
    }
    return {
        "candidates": [_candidate(step) for step in steps],
        "usageMetadata": {name: count for name, count in counts.items() if count},
        "modelVersion": "m",
        "responseId": "r1",
    }


def stream(generation):
    for at, step in enumerate(generation.steps):
        yield Event(_reply(generation, [step], generation.steps[: at + 1]))


def whole(generation):
    return _reply(generation, generation.whole_steps, generation.whole_steps)


def array(generation):
    """Without `alt=sse`, the stream is one JSON array."""
    return [event.payload for event in stream(generation)]


_CARRIED = {"ids": _answer, "logprobs": _answer, "finish": _finish}

WIRES = [
    Wire("gemini", "gemini", stream, array, shape={"choices": 1}, **_CARRIED),
    Wire("gemini-candidates", "gemini", stream, whole, shape={"parsed": False}, **_CARRIED),
]
