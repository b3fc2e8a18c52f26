"""Reads a choice's `logprobs`, in either of its two forms."""

from typing import Any

from ...._core.deltas import TokenLogprob
from ...._core.json import convert
from ...._core.record import Alternative
from .wire import WireLogprobs


def entries(logprobs: WireLogprobs) -> list[TokenLogprob] | None:
    if logprobs.token_logprobs is not None and not logprobs.content:
        return _from_arrays(logprobs, logprobs.token_logprobs)
    if logprobs.reasoning_content is None and logprobs.refusal is None:
        return logprobs.content
    parts = (logprobs.reasoning_content, logprobs.content, logprobs.refusal)
    return [entry for part in parts for entry in part or ()]


def _from_arrays(arrays: WireLogprobs, values: list[float | None]) -> list[TokenLogprob]:
    def beside(array: list[Any] | None) -> list[Any]:
        # One of another length cannot be matched to the values by position.
        return array if array is not None and len(array) == len(values) else [None] * len(values)

    columns = beside(arrays.tokens), values, beside(arrays.token_ids), beside(arrays.top_logprobs)
    return [
        TokenLogprob(token, logprob, id, _alternatives(top) if top else None)
        for token, logprob, id, top in zip(*columns, strict=True)
    ]


def _alternatives(top: dict[str, float | None] | list[Any]) -> tuple[Alternative, ...]:
    if isinstance(top, list):
        return convert(top, tuple[Alternative, ...])
    return tuple(Alternative(token, logprob) for token, logprob in top.items())
