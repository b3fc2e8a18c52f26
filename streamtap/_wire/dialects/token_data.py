"""Token data that several engines encode alike: spans, prompt logprobs, masks, experts."""

import base64
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from math import nan
from typing import Any

from msgspec import Struct

from ..._core.deltas import Delta, Snapshot
from ..._core.json import Unreadable, convert
from ..._core.packed import TokenIds
from ..._core.record import RoutedExperts, SamplingMask, TokenId, WeightSpan
from .base import Size

_DIGITS = re.compile(r"[0-9]{1,10}")
_NPY_MAGIC = b"\x93NUMPY"
_NPY_HEADER = re.compile(
    rb"'descr': *'([<>|=]?\w+)'.*'fortran_order': *False.*'shape': *\(([\d, ]*)\)"
)


class WireSpan(Struct):
    version: str | int
    start: Size
    end: Size


class PromptLogprob(Struct):
    logprob: float | None = None


PromptLogprobs = list[dict[str, PromptLogprob] | None]


MaskRows = list[list[TokenId] | None]


class FlatMask(Struct, kw_only=True):
    """SGLang's sampling mask as two arrays, plain or in base64. It is never streamed."""

    output_token_sampling_mask_flat: list[TokenId] | None = None
    output_token_sampling_mask_flat_b64: str | None = None
    output_token_sampling_mask_row_lengths: list[TokenId] | None = None
    output_token_sampling_mask_row_lengths_b64: str | None = None

    def flat_mask(self) -> SamplingMask | None:
        ids = self.output_token_sampling_mask_flat
        counts = self.output_token_sampling_mask_row_lengths
        if self.output_token_sampling_mask_flat_b64 is not None:
            ids = ids_from_base64(self.output_token_sampling_mask_flat_b64)
        if self.output_token_sampling_mask_row_lengths_b64 is not None:
            counts = ids_from_base64(self.output_token_sampling_mask_row_lengths_b64)
        if ids is None or counts is None:
            return None
        if sum(counts) != len(ids):
            raise Unreadable("the rows of its sampling mask do not add up to the mask's ids")
        return SamplingMask(TokenIds(ids), TokenIds(counts))


class GymTokens(Struct, gc=False):
    """NeMo Gym's bundle, which rides on a Chat message or on a Responses item."""

    prompt_token_ids: list[TokenId] | None = None
    generation_token_ids: list[TokenId | str] | None = None
    generation_log_probs: list[float | None] | None = None

    def ids(self) -> list[int] | None:
        """Older versions write each id as a string of digits."""
        if (ids := self.generation_token_ids) is None:
            return None
        return convert([int(id) if _DIGITS.fullmatch(str(id)) else id for id in ids], list[TokenId])

    def snapshots(self, choice: int) -> Iterator[Delta]:
        if self.prompt_token_ids is not None:
            yield Snapshot("prompt_token_ids", self.prompt_token_ids, choice)
        if (ids := self.ids()) is not None:
            yield Snapshot("token_ids", ids, choice)
        if self.generation_log_probs:
            yield Snapshot("logprobs", nan_for_null(self.generation_log_probs), choice)


def nan_for_null(logprobs: Iterable[float | None]) -> list[float]:
    return [nan if value is None else value for value in logprobs]


class _ExpertsObject(Struct):
    data: str
    dtype: str = "int32"
    shape: tuple[Size, ...] | None = None
    start: Size | None = None


def weight_spans(spans: Sequence[WireSpan]) -> tuple[WeightSpan, ...]:
    return tuple(WeightSpan(str(span.version), span.start, span.end) for span in spans)


def prompt_logprobs(positions: PromptLogprobs, prompt: Sequence[int] | None) -> list[float]:
    """Pick the prompt's own token out of each position's candidates. vLLM lists it first."""
    values = []
    for at, candidates in enumerate(positions):
        by_id = candidates or {}
        key = str(prompt[at]) if prompt and len(prompt) == len(positions) else next(iter(by_id), "")
        logprob = by_id[key].logprob if key in by_id else None
        values.append(nan if logprob is None else logprob)
    return values


def routed_experts(value: str | dict[str, Any]) -> RoutedExperts:
    """vLLM sends a base64 .npy file, SGLang bare base64 int32, and Dynamo an object."""
    wire = _ExpertsObject(value) if isinstance(value, str) else convert(value, _ExpertsObject)
    data = _from_base64(wire.data)
    if not data.startswith(_NPY_MAGIC):
        return RoutedExperts(data, wire.dtype, wire.shape, wire.start)
    header_end = data.find(b"\n", 10) + 1  # the header's length field may itself hold that byte
    header = _NPY_HEADER.search(data[10 : min(header_end, 1024)])
    if header is None:
        raise Unreadable("its routed experts have a .npy header that is not understood")
    shape = tuple(int(size) for size in re.findall(rb"\d+", header[2]))
    return RoutedExperts(data[header_end:], header[1].decode(), shape, wire.start)


def ids_from_base64(text: str) -> list[int]:
    """Little-endian int32, as TensorRT-LLM packs a prompt and SGLang a sampling mask."""
    data = _from_base64(text)
    if len(data) % 4:
        raise Unreadable("its base64 ids are not a whole number of int32 values")
    return convert(struct.unpack(f"<{len(data) // 4}i", data), list[TokenId])


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError as error:
        raise Unreadable(f"it holds broken base64 ({error})") from error
