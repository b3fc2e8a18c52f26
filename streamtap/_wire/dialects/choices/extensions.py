"""Reads what engines add to the OpenAI shapes."""

from collections.abc import Iterator
from typing import Any

from msgspec import UNSET

from ...._core.deltas import Count, Delta, Snapshot, Step
from ...._core.findings import IDS_DISAGREE
from ...._core.json import Unreadable, convert
from ...._core.limits import MAX_CHOICES
from ...._core.record import ServerError
from ..errors import server_error
from ..token_data import (
    ids_from_base64,
    nan_for_null,
    prompt_logprobs,
    routed_experts,
    weight_spans,
)
from .wire import (
    ChoiceMeta,
    Chunk,
    DynamoExtension,
    EngineFields,
    Envelope,
    SGLangExtension,
    WireChoice,
)

_WEIGHT_FIELDS = ("weight_versions", "weight_version")


def restore_moved(choice: WireChoice, moved: EngineFields | None, index: int) -> list[Delta]:
    """Put back the fields that a gateway moved. Where it copied them instead, ids must agree."""
    faults: list[Delta] = []
    for name in EngineFields.__struct_fields__ if moved is not None else ():
        own, other = getattr(choice, name), getattr(moved, name)
        if own is None:
            setattr(choice, name, other)
        elif name.endswith("token_ids") and other not in (None, own):
            what = f"A choice has two different `{name}`, one in `provider_specific_fields`"
            faults.append(IDS_DISAGREE.fault(what, index))
    return faults


def choice_extensions(choice: WireChoice, index: int) -> Iterator[Delta]:
    if choice.response_token_ids is not None:
        yield Snapshot("token_ids", choice.response_token_ids, index)
    if choice.prompt_token_ids is not None:
        yield Snapshot("prompt_token_ids", choice.prompt_token_ids, index)
    if choice.prompt_logprobs is not None:
        values = prompt_logprobs(choice.prompt_logprobs, choice.prompt_token_ids)
        yield Snapshot("prompt_logprobs", values, index)
    if choice.weight_versions is not None:
        yield Snapshot("weight_versions", weight_spans(choice.weight_versions), index)
    if choice.routed_experts is not None:
        yield Snapshot("routed_experts", routed_experts(choice.routed_experts), index)
    if choice.sampling_mask is not None:
        yield Step(index, sampling_mask=choice.sampling_mask)
    if choice.meta_info is not None:
        yield from _meta(choice.meta_info, index)
    if choice.error:
        yield Snapshot("error", server_error(choice.error))


def chunk_extensions(chunk: Chunk[Any], envelope: Envelope) -> Iterator[Delta]:
    prompt = chunk.prompt_token_ids
    if prompt is None and envelope.prompt_token_ids_b64 is not None:
        prompt = ids_from_base64(envelope.prompt_token_ids_b64)
    if prompt is not None:
        yield Snapshot("prompt_token_ids", prompt)
    if (moved := envelope.provider_specific_fields) and moved.prompt_token_ids is not None:
        yield Snapshot("prompt_token_ids", moved.prompt_token_ids)
    if envelope.prompt_logprobs is not None:
        yield Snapshot("prompt_logprobs", prompt_logprobs(envelope.prompt_logprobs, prompt))
    if isinstance(envelope.metadata, dict) and chunk.choices:
        # SGLang's spans for a whole reply are those of its first choice.
        spans = {name: envelope.metadata.get(name) for name in _WEIGHT_FIELDS}
        yield from _meta(convert(spans, ChoiceMeta), 0)
    if chunk.timings is not None and chunk.timings.draft_n > 0:
        # llama.cpp has no logprob for a token from a speculative round, and writes 0.0.
        yield Snapshot("zero_means_unknown", True)
    if chunk.sglext is not None:
        yield from _sglang(chunk.sglext)
    if chunk.nvext is not None:
        yield from _dynamo(chunk.nvext)
    if error := chunk.error or (envelope.x_groq and envelope.x_groq.error):
        yield Snapshot("error", server_error(error))
    elif envelope.object == "error":
        yield Snapshot("error", server_error(envelope.message))


def engine_of(chunk: Chunk[Any], envelope: Envelope) -> str | None:
    fingerprint = envelope.system_fingerprint
    tells = envelope.choices or ()
    if chunk.nvext is not None:
        return "dynamo"
    if isinstance(fingerprint, str) and fingerprint.startswith("vllm-"):
        return "vllm"
    if fingerprint == "fp_ollama":
        return "ollama"
    if chunk.timings is not None:
        return "llamacpp"
    if chunk.sglext is not None or any(c.matched_stop is not UNSET for c in tells):
        return "sglang"
    if any(c.avg_decoded_tokens_per_iter is not UNSET for c in tells):
        return "tensorrt-llm"
    return None


def _meta(meta: ChoiceMeta, index: int) -> Iterator[Delta]:
    if meta.weight_versions is not None:
        yield Snapshot("weight_versions", weight_spans(meta.weight_versions), index)
    if meta.weight_version is not None:
        yield Snapshot("weight_version", str(meta.weight_version), index)
    if meta.output_token_sampling_mask is not None:
        yield Step(index, sampling_mask=meta.output_token_sampling_mask)
    elif (mask := meta.flat_mask()) is not None:
        yield Snapshot("sampling_mask", mask, index)
    if scored := meta.output_token_logprobs:
        yield Snapshot("token_ids", [token.id for token in scored], index)
        yield Snapshot("logprobs", nan_for_null(token.logprob for token in scored), index)
    if meta.routed_experts is not None:
        yield Snapshot("routed_experts", routed_experts(meta.routed_experts), index)
    if meta.completion_tokens is not None:
        yield Count(index, meta.completion_tokens)


def _sglang(extension: SGLangExtension) -> Iterator[Delta]:
    if extension.input_ids is not None:
        yield Snapshot("prompt_token_ids", extension.input_ids)
    if len(extension.output_ids or ()) > MAX_CHOICES:
        raise Unreadable(f"it has ids for more than {MAX_CHOICES} choices")
    for index, ids in enumerate(extension.output_ids or ()):
        if ids is not None:
            yield Snapshot("token_ids", ids, index)
    if extension.routed_experts is not None:
        yield Snapshot("routed_experts", routed_experts(extension.routed_experts), 0)


def _dynamo(extension: DynamoExtension) -> Iterator[Delta]:
    """Dynamo refuses these fields for more than one choice, so they all belong to the first."""
    whole = extension.engine_data
    for prompt in (extension.prompt_token_ids, whole and whole.prompt_token_ids):
        if prompt is not None:
            yield Snapshot("prompt_token_ids", prompt)
    if extension.prompt_logprobs is not None:
        values = prompt_logprobs(extension.prompt_logprobs, extension.prompt_token_ids)
        yield Snapshot("prompt_logprobs", values)
    if extension.routed_experts is not None:
        yield Snapshot("routed_experts", routed_experts(extension.routed_experts), 0)
    if whole is None:
        return
    if whole.completion_token_ids is not None:
        yield Snapshot("token_ids", whole.completion_token_ids, 0)
    if whole.completion_logprobs is not None:
        yield Snapshot("logprobs", nan_for_null(whole.completion_logprobs), 0)
    if not whole.finished:
        yield Snapshot("error", ServerError("Dynamo's engine did not finish the request"))
