"""One choice while it is being merged."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from math import nan
from struct import pack
from typing import Any

from ..._core.deltas import Count, Fault, Restated, Step, TokenLogprob, ToolCallStep
from ..._core.findings import ARGUMENTS_CUMULATIVE, SPANS_INVALID
from ..._core.packed import TokenIds
from ..._core.record import Extra, SamplingMask, ToolCall, WeightSpan
from ..._core.text import TextBuffer, whole_characters
from .._reply import NO_ID, Mismatch, ReplyChoice, TokenEvidence
from .repeats import mended_arguments, with_restated
from .rules import DISPUTED, merge_counts


class _DraftCall:
    __slots__ = ("fragments", "id", "name")

    def __init__(self) -> None:
        self.id = ""
        self.name = ""
        self.fragments: list[str] = []


class DraftChoice:
    def __init__(self) -> None:
        self._text = TextBuffer()
        self._reasoning = TextBuffer()
        self._calls: dict[int, _DraftCall] = {}
        self._extras: list[Extra] = []
        self._tokens = TokenEvidence()
        self._mask_ids = array("i")
        self._mask_counts = array("i")
        self._received = 0  # ids that had come by the last count
        self.snapshots: dict[str, Any] = {}

    @property
    def finished(self) -> bool:
        return self.snapshots.get("finish_reason") is not None

    @property
    def has_ids(self) -> bool:
        spelled = any(label.startswith("token_id:") for label in self._tokens.tokens[:1])
        return spelled or self._size() > 0

    def add_step(self, step: Step) -> None:
        if step.text:
            self._text.write(step.text)
        if step.reasoning:
            self._reasoning.write(step.reasoning)
        tokens = self._tokens
        ids, entries = step.token_ids, step.logprobs
        if ids is not None:
            if tokens.ids is None:
                tokens.ids = array("i")
            tokens.ids.frombytes(pack(f"{len(ids)}i", *ids))  # thrice as quick as `extend`
        if entries is not None:
            self._add_logprobs(entries)
        if len(ids or ()) != len(entries or ()):
            tokens.out_of_step = True
        if step.sampling_mask:
            self._add_mask(step.sampling_mask)

    def _add_logprobs(self, entries: Sequence[TokenLogprob]) -> None:
        tokens = self._tokens
        if tokens.logprobs is None:
            tokens.logprobs = array("d")
        values, labels = [], tokens.tokens
        for entry in entries:
            if entry.id is not None or entry.top_logprobs:
                self._add_details(entry, len(labels))
            values.append(nan if entry.logprob is None else entry.logprob)
            labels.append(entry.token or "")
        tokens.logprobs.frombytes(pack(f"{len(values)}d", *values))

    def _add_mask(self, rows: Sequence[Sequence[int] | None]) -> None:
        for row in rows:
            self._mask_ids.extend(row or ())
            self._mask_counts.append(len(row or ()))

    def _add_details(self, entry: TokenLogprob, position: int) -> None:
        """Most streams have neither of these, so earlier positions are only padded on need."""
        if entry.id is not None:
            ids = self._tokens.logprob_ids
            ids.fromlist([NO_ID] * (position - len(ids)) + [entry.id])
        if entry.top_logprobs:
            top = self._tokens.top_logprobs
            if len(top) < position:
                top += [()] * (position - len(top))
            top.append(entry.top_logprobs)

    def replace_text(self, text: str) -> None:
        self._text.replace(text)

    def add_tool_call(self, step: ToolCallStep) -> None:
        if (call := self._calls.get(step.slot)) is None:
            call = self._calls[step.slot] = _DraftCall()
        if step.id and not call.id:
            call.id = step.id
        if step.name:
            call.name += step.name
        if step.arguments:
            call.fragments.append(step.arguments)

    def add_extra(self, extra: Extra) -> None:
        if extra.kind != "refusal":
            self._extras.append(extra)
        elif self._extras and self._extras[-1].kind == "refusal":
            self._extras[-1].data.append(extra.data)
        else:
            self._extras.append(Extra("refusal", [extra.data]))

    def add_count(self, count: Count) -> None:
        tokens = self._tokens
        if count.completion_tokens:
            counted_before = (tokens.count and tokens.count.completion_tokens) or 0
            received = max(len(tokens.ids or ()), len(tokens.logprob_ids))
            in_step = count.completion_tokens - counted_before == received - self._received
            if not in_step:
                mismatch = Mismatch(
                    counted_before, count.completion_tokens, self._received, received
                )
                tokens.mismatches.append(mismatch)
            self._received = received
        tokens.count = merge_counts(tokens.count, count, final=count.final or self.finished)

    def settle(self, index: int) -> Iterator[Fault]:
        """Fill the snapshots that can only be made once the choice has ended."""
        if self._mask_counts:
            mask = SamplingMask(TokenIds(self._mask_ids), TokenIds(self._mask_counts))
            self.snapshots.setdefault("sampling_mask", mask)
        label = self.snapshots.pop("weight_version", None)
        # Spans come with the finish, so only then is it known that this server has none.
        if label is None or not self.finished or "weight_versions" in self.snapshots:
            return
        if label is DISPUTED:
            # A label names the weights that were loaded when its event was sent, which need not
            # be those that sampled the event's tokens. So the place of the change is unknown.
            yield SPANS_INVALID.fault("The weights changed at an unknown token", index)
        elif size := self._size():
            self.snapshots["weight_versions"] = (WeightSpan(label, 0, size),)

    def _size(self) -> int:
        tokens = self._tokens
        witnesses = (tokens.ids or (), tokens.logprob_ids, *self.snapshots.get("token_ids", ()))
        return max(map(len, witnesses))

    def merged(self, index: int, report: Callable[[Fault], None]) -> ReplyChoice:
        calls = []
        for _, call in sorted(self._calls.items()):
            name, fragments = whole_characters(call.name), call.fragments
            if mended := mended_arguments(fragments):
                report(ARGUMENTS_CUMULATIVE.fault(mended[1].format(name), index))
                fragments = [mended[0]]
            calls.append(ToolCall(call.id, name, whole_characters("".join(fragments))))
        extras = tuple(
            Extra("refusal", whole_characters("".join(extra.data)))
            if extra.kind == "refusal"
            else extra
            for extra in self._extras
        )
        said = Restated(self._text.text(), self._reasoning.text(), tuple(calls))
        if restated := self.snapshots.pop("restated", None):
            said = with_restated(said, restated, index, report)
        return ReplyChoice(
            index,
            said.text,
            said.reasoning,
            said.tool_calls,
            extras,
            self.snapshots.get("finish_reason"),
            self._tokens,
            self.snapshots,
        )
