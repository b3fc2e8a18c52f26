"""The stub's routes that sample nothing: they render, tokenise, count and score."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

from msgspec import Meta, Struct

from .._core.errors import UsageError
from . import _tokenizer as tokenizer
from ._endpoints import Chat, Endpoint, Messages, Responses
from ._endpoints.base import CREATED, Json, parse, usage
from ._sampling import StubToken, score


class _Text(Struct):
    prompt: str | None = None


class _Ids(Struct):
    tokens: list[int]


class _Scoring(Struct):
    prompt: Annotated[list[int], Meta(min_length=1)] | str
    prompt_logprobs: int | None = None
    model: str = "stub"
    return_weight_versions: bool = False


def _render(kind: type[Endpoint], body: object) -> Json:
    return {"token_ids": kind(body, "").prompt, "sampling_params": {}}


def _tokenize(body: object) -> Json:
    text = parse(body, _Text).prompt
    ids = Chat(body, "").prompt if text is None else tokenizer.encode(text)
    return {"count": len(ids), "tokens": ids}


def _detokenize(body: object) -> Json:
    return {"prompt": tokenizer.decode(parse(body, _Ids).tokens)}


def _count_tokens(body: object) -> Json:
    return {"input_tokens": len(Messages(body, "").prompt)}


def _score(body: object) -> Json:
    """Completions, as far as scoring needs it: the reply is always the end token alone."""
    request = parse(body, _Scoring)
    if request.prompt_logprobs is None:
        raise UsageError("the stub serves Completions only to score, with `prompt_logprobs`")
    ids = tokenizer.encode(request.prompt) if isinstance(request.prompt, str) else request.prompt
    scores = [None, *map(_scored, score(ids)[1:])]
    choice = {"index": 0, "text": "", "finish_reason": "stop", "prompt_logprobs": scores}
    if request.return_weight_versions:
        choice["weight_versions"] = [{"version": "default", "start": 0, "end": 1}]
    head = {"id": "cmpl-stub", "object": "text_completion", "created": CREATED}
    return {**head, "model": request.model, "choices": [choice], "usage": usage(ids, 1)}


def _scored(token: StubToken) -> Json:
    label = token.piece.decode(errors="ignore")
    return {str(token.id): {"logprob": token.logprob, "rank": 1, "decoded_token": label}}


QUERIES: dict[str, Callable[[object], Json]] = {
    "/v1/chat/completions/render": partial(_render, Chat),
    "/v1/messages/render": partial(_render, Messages),
    "/v1/responses/render": partial(_render, Responses),
    "/v1/messages/count_tokens": _count_tokens,
    "/v1/completions": _score,
    "/tokenize": _tokenize,
    "/detokenize": _detokenize,
}
