"""vLLM's token-in, token-out endpoint, as 0.33 writes it."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from msgspec import Meta, Struct, field

from .._sampling import StubChoice, StubStep, StubToken
from . import base
from .base import Json


class _SamplingParams(Struct):
    n: base.ChoiceCount | None = None
    seed: int | None = None
    max_tokens: base.Positive | None = None
    logprobs: base.TopCount | None = None


class _Request(Struct):
    token_ids: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(min_length=1)]
    sampling_params: _SamplingParams = field(default_factory=_SamplingParams)
    model: str | None = None
    request_id: str | None = None
    stream: bool | None = None
    stream_options: base.StreamOptions | None = None
    return_token_ids: bool | None = None


class Generate(base.Endpoint):
    def __init__(self, body: object, serial: str) -> None:
        self._request = request = base.parse(body, _Request)
        self._head = {
            "request_id": f"generate-tokens-{request.request_id or serial}",
            "output_mode": "tokens",
        }
        self._unsent = {"prompt_token_ids": request.token_ids} if request.return_token_ids else {}
        self.prompt = request.token_ids
        self.streamed = bool(request.stream)
        self._final_count, self._running_count = base.stream_options(
            request.stream_options, self.streamed
        )
        self.limit = request.sampling_params.max_tokens
        self.choices = request.sampling_params.n or 1
        self.seed = request.sampling_params.seed

    def opening(self, samples: list[StubChoice]) -> Iterator[bytes]:
        return iter(())

    def step(self, sample: StubChoice, step: StubStep) -> Iterator[bytes]:
        choice = self._choice(sample, step.tokens, finished=step is sample.steps[-1])
        usage = base.usage(self.prompt, step.sampled) if self._running_count else None
        yield base.data_event({**self._head, "usage": usage, **self._unsent, "choices": [choice]})
        self._unsent = {}

    def closing(self, samples: list[StubChoice]) -> Iterator[bytes]:
        if self._final_count:
            yield base.data_event({**self._head, "usage": self._usage(samples), "choices": []})
        yield base.DONE

    def whole(self, samples: list[StubChoice]) -> Json:
        return {
            **self._head,
            "model": self._request.model or "stub",
            "created": base.CREATED,
            "usage": self._usage(samples),
            **self._unsent,
            "choices": [self._choice(sample, sample.tokens, finished=True) for sample in samples],
        }

    def _usage(self, samples: list[StubChoice]) -> Json:
        return base.usage(self.prompt, sum(sample.count for sample in samples))

    def _choice(self, sample: StubChoice, tokens: Sequence[StubToken], *, finished: bool) -> Json:
        top = self._request.sampling_params.logprobs
        return {
            "index": sample.index,
            "finish_reason": sample.finish_reason if finished else None,
            "stop_reason": None,
            "token_ids": [token.id for token in tokens],
            "weight_versions": sample.spans() if finished else None,
            "logprobs": None if top is None else {"content": [_logprob(t, top) for t in tokens]},
        }


def _logprob(token: StubToken, top_count: int) -> Json:
    top = token.top(max(top_count, 1))
    ranked = sorted(top, key=lambda other: -other.logprob)
    entries = [
        {"token_id": other.id, "logprob": other.logprob, "rank": ranked.index(other) + 1}
        for other in top
    ]
    return {**entries[0], "top_logprobs": entries}
