"""The fields that engines put around, and inside, a `choices` list."""

from typing import Any, Generic, TypeVar

from msgspec import UNSET, Struct

from ...._core.deltas import TokenLogprob
from ...._core.json import convert
from ...._core.record import Alternative, TokenId
from ..base import Index, Size
from ..token_data import FlatMask, MaskRows, PromptLogprobs, WireSpan


class WireLogprobs(Struct, gc=False):
    content: list[TokenLogprob] | None = None
    reasoning_content: list[TokenLogprob] | None = None  # DeepSeek
    refusal: list[TokenLogprob] | None = None
    # The older form: parallel arrays.
    token_logprobs: list[float | None] | None = None
    tokens: list[str | None] | None = None
    top_logprobs: list[dict[str, float | None] | list[Any] | None] | None = None
    token_ids: list[TokenId | None] | None = None  # Together


class ScoredId(Struct, array_like=True, gc=False):
    """SGLang's `[logprob, id, text]`."""

    logprob: float | None
    id: TokenId


def entries(logprobs: WireLogprobs) -> list[TokenLogprob] | None:
    """The logprobs in order, whichever form they came in."""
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


class ChoiceMeta(FlatMask):
    """SGLang's `metadata`, and its per-choice `meta_info`."""

    weight_versions: list[WireSpan] | None = None
    weight_version: str | int | None = None
    completion_tokens: Size | None = None
    output_token_sampling_mask: MaskRows | None = None
    # Before SGLang 0.5.18, a Chat reply has its ids nowhere else.
    output_token_logprobs: list[ScoredId] | None = None
    routed_experts: str | None = None


class EngineFields(Struct, gc=False):
    """What engines add to a choice. LiteLLM moves all of it into `provider_specific_fields`."""

    token_ids: list[TokenId] | None = None
    response_token_ids: list[TokenId] | None = None  # SGLang chat, not streamed
    prompt_token_ids: list[TokenId] | None = None
    prompt_logprobs: PromptLogprobs | None = None
    weight_versions: list[WireSpan] | None = None
    routed_experts: str | dict[str, Any] | None = None
    sampling_mask: MaskRows | None = None
    stop_reason: Any = None  # vLLM and TensorRT-LLM: the stop string, or the stop token's id
    matched_stop: Any = None  # SGLang: the same
    disaggregated_params: Any = None  # TensorRT-LLM
    meta_info: ChoiceMeta | None = None


class WireChoice(EngineFields, gc=False):
    index: Index | None = None
    finish_reason: str | None = None
    provider_specific_fields: EngineFields | None = None
    error: Any = None  # OpenRouter


class CompletionDetails(Struct):
    reasoning_tokens: Size | None = None


class WireUsage(Struct, gc=False):
    prompt_tokens: Size | None = None
    completion_tokens: Size | None = None
    total_tokens: Size | None = None
    completion_tokens_details: CompletionDetails | None = None


class Timings(Struct):
    """llama.cpp's, which come even when usage does not."""

    predicted_n: int | None = None
    prompt_n: int | None = None
    cache_n: int = 0
    draft_n: int = 0


class SGLangExtension(Struct):
    input_ids: list[TokenId] | None = None
    output_ids: list[list[TokenId] | None] | None = None
    routed_experts: str | None = None


class DynamoEngineData(Struct):
    prompt_token_ids: list[TokenId] | None = None
    completion_token_ids: list[TokenId] | None = None
    completion_logprobs: list[float | None] | None = None
    finished: bool = True


class DynamoExtension(Struct):
    # Its `token_ids` are left out on purpose: they are the router's view of the prompt.
    prompt_token_ids: list[TokenId] | None = None
    completion_token_ids: list[TokenId] | None = None
    prompt_logprobs: PromptLogprobs | None = None
    routed_experts: str | dict[str, Any] | None = None
    engine_data: DynamoEngineData | None = None
    stop_reason: Any = None
    detailed_finish_reason: Any = None


class GroqExtension(Struct):
    usage: WireUsage | None = None
    error: Any = None


C = TypeVar("C", bound=WireChoice)


class Chunk(Struct, Generic[C], gc=False):
    """One event of a stream, or a whole reply."""

    choices: list[C] | None = None
    usage: WireUsage | None = None
    error: Any = None
    prompt_token_ids: list[TokenId] | None = None
    timings: Timings | None = None
    sglext: SGLangExtension | None = None
    nvext: DynamoExtension | None = None


class _ChoiceTells(Struct):
    matched_stop: Any = UNSET
    avg_decoded_tokens_per_iter: Any = UNSET


class Envelope(Struct):
    """The fields that only matter at a stream's start and end, which other events skip decoding."""

    id: Any = None
    request_id: Any = None
    model: Any = None
    object: Any = None
    message: Any = None
    system_fingerprint: Any = None
    choices: list[_ChoiceTells] | None = None
    prompt_token_ids_b64: str | None = None
    prompt_logprobs: PromptLogprobs | None = None
    prompt_progress: Any = None
    metadata: Any = None
    citations: Any = None
    kv_transfer_params: Any = None  # vLLM
    provider_specific_fields: EngineFields | None = None  # LiteLLM, in a stream
    x_groq: GroqExtension | None = None
