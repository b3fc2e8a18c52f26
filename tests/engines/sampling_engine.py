"""An engine that really samples, from five fixed logits, and keeps the true logprob of each token.

It shares no code with streamtap's idea of sampling. The stub only writes its replies.
"""

import json
import math
import random

import httpx

from streamtap.testing import StubReply

from .calls import CHAT
from .steered import stub

LOGITS = dict(zip(b"vwxyz", (1.7, 1.0, 0.2, -0.4, -1.1), strict=True))
OFF = {
    "temperature": 1,
    "top_p": 1,
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
}
LENGTH = 6


def logprobs_under(settings, said=()):
    """Penalties, then the temperature, then the filters, in vLLM's order."""
    logits = dict(LOGITS)
    for id in set(said):
        penalty = settings["repetition_penalty"]
        logits[id] = logits[id] / penalty if logits[id] > 0 else logits[id] * penalty
        logits[id] -= settings["presence_penalty"] + settings["frequency_penalty"] * said.count(id)
    ranked = sorted(logits, key=logits.get, reverse=True)
    if settings["temperature"] == 0:
        return {ranked[0]: 0.0}
    weights = {id: math.exp(logits[id] / settings["temperature"]) for id in ranked}
    kept = [id for id in ranked if weights[id] >= settings["min_p"] * weights[ranked[0]]]
    kept = kept[: settings["top_k"]] if settings["top_k"] > 0 else kept
    total = sum(weights[id] for id in kept)
    while len(kept) > 1 and sum(weights[id] for id in kept[:-1]) >= settings["top_p"] * total:
        kept.pop()
    return {id: math.log(weights[id] / sum(map(weights.get, kept))) for id in kept}


class SamplingEngine:
    """`mode` is what its logprobs come after: nothing (`raw`), the temperature, or everything."""

    def __init__(self, mode="raw", defaults=None, *, owner="vllm", renders=True):
        self.mode, self.defaults, self.owner, self.renders = mode, defaults or {}, owner, renders
        self.truth = {}
        """By a reply's ids: the logprobs that they were drawn with, and the settings in force."""
        self.generations = []
        self._random = random.Random(0)
        self._write = stub(lambda body: StubReply(token_ids=body["drawn"]))

    def client(self):
        return httpx.Client(transport=httpx.MockTransport(self), base_url="http://127.0.0.1")

    def __call__(self, request):
        path, body = request.url.path, json.loads(request.content or "{}")
        if path == "/v1/models":
            return httpx.Response(200, json={"data": [{"id": "m", "owned_by": self.owner}]})
        if path == "/server_info" and self.owner == "sglang":
            return httpx.Response(200, json={"version": "1.0.1", "tool_call_parser": "qwen"})
        if path.endswith("/render") and not (self.renders and self.owner == "vllm"):
            return httpx.Response(403 if self.owner == "vllm" else 404)
        settings = OFF | self.defaults | {n: body[n] for n in OFF if body.get(n) is not None}
        if path == CHAT:
            return self._generate(body, settings)
        status, answer = self._write(path, request.content)
        if path.endswith("/render") and status == 200:
            return httpx.Response(200, json=json.loads(answer) | {"sampling_params": settings})
        return httpx.Response(status, content=answer)

    def _generate(self, body, settings):
        self.generations.append(body)
        ids, true, shown = [], [], []
        for _ in range(min(body.get("max_tokens") or LENGTH, LENGTH)):
            drawn_from = logprobs_under(settings, ids)
            shown.append(logprobs_under(self._seen_by_logprobs(settings), ids))
            ids += self._random.choices([*drawn_from], [*map(math.exp, drawn_from.values())])
            true.append(drawn_from[ids[-1]])
        self.truth[tuple(ids)] = true, settings
        own = {"drawn": ids, "max_tokens": len(ids), "return_token_ids": True}
        _, answer = self._write(CHAT, json.dumps(body | own).encode())
        steps = zip(ids, shown, strict=True)
        if not body.get("stream"):
            return httpx.Response(200, json=_scored(json.loads(answer), steps, body))
        chunks = [json.loads(line[6:]) for line in answer.splitlines() if line[6:7] == b"{"]
        lines = [*(json.dumps(_scored(chunk, steps, body)) for chunk in chunks), "[DONE]"]
        events = "".join(f"data: {line}\n\n" for line in lines)
        return httpx.Response(200, text=events, headers={"content-type": "text/event-stream"})

    def _seen_by_logprobs(self, settings):
        if self.mode == "raw" or settings["temperature"] == 0:
            return OFF
        return (
            settings if self.mode == "processed" else OFF | {"temperature": settings["temperature"]}
        )


def _scored(payload, steps, request):
    for choice in payload["choices"]:
        for entry in (choice.get("logprobs") or {}).get("content", ()):
            id, table = next(steps)
            rivals = [{"token": chr(other), "logprob": value} for other, value in table.items()]
            entry |= {
                "logprob": table[id],
                "top_logprobs": rivals[: request.get("top_logprobs", 0)],
            }
    return payload
