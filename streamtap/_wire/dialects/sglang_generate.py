"""SGLang's native `/generate`.

By default each event repeats everything so far; a server flag makes them deltas, and nothing on
the wire says which. Prefixes cannot tell, as a model may repeat a token. `completion_tokens` can:
it is always a running total, so a list that long is cumulative. Some versions mix the two modes,
so each list is judged for itself.

    sampled     7    7    9
    cumulative  [7]  [7, 7]  [7, 7, 9]   with `completion_tokens` 1, 2, 3
    deltas      [7]  [7]     [9]         with the same counts
    abort       [7]  [7]     [9, 9]      still 1, 2, 3: see `_resends`
"""

from collections.abc import Iterator
from math import nan
from typing import Any, Generic, TypeVar

from msgspec import Struct
from msgspec.json import Decoder

from ..._core.deltas import JSON_EVENT, Count, Delta, Event, Snapshot, Step, TokenLogprob
from ..._core.findings import IDS_DISAGREE
from ..._core.json import Unreadable, decode
from ..._core.limits import MAX_CHOICES
from ..._core.record import Alternative, TokenId
from ..._core.text import TextBuffer
from .base import BuiltinDialect, Index, IndexCheck, RequestShape, Size, identity
from .errors import server_error
from .routing import RoutingFacts, fields, name, number
from .token_data import FlatMask, MaskRows, WireSpan, routed_experts, weight_spans

T = TypeVar("T")


class _Triple(Struct, array_like=True, frozen=True, gc=False):
    logprob: float | None
    id: TokenId | None = None
    text: str | None = None


class _Finish(Struct):
    type: str
    matched: Any = None  # the stop string, or the stop token's id
    message: Any = None
    status_code: int | None = None


class _Meta(FlatMask):
    id: Any = None
    finish_reason: _Finish | None = None
    prompt_tokens: Size | None = None
    completion_tokens: Size | None = None
    output_token_logprobs: list[_Triple] | None = None
    output_top_logprobs: list[list[_Triple] | None] | None = None
    input_token_logprobs: list[_Triple] | None = None
    weight_versions: list[WireSpan] | None = None
    weight_version: str | int | None = None
    output_token_sampling_mask: MaskRows | None = None
    routed_experts: str | None = None


class _WireEvent(Struct):
    meta_info: _Meta | None = None
    index: Index | None = None
    text: str | None = None
    output_ids: list[TokenId] | None = None
    prompt_token_ids: list[TokenId] | None = None
    error: Any = None


_EVENT = Decoder(_WireEvent)


class _Growing(Generic[T]):
    """A list that events extend, or send again from its start."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self.cumulative: bool | None = None  # the first event fits both modes

    def take(self, sent: list[T], total: int) -> list[T]:
        """Return the items that are new."""
        cumulative = len(sent) >= total
        # The mode shows only in an event that adds to earlier items. A first `[7]` of 1 fits both.
        if self.items and sent and total > len(self.items):
            self.cumulative = cumulative
        new = sent[len(self.items) :] if cumulative else sent
        self.items += new
        return new


class _Sample:
    """The state of one choice."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.ids: _Growing[int] = _Growing()
        self.scores: _Growing[_Triple] = _Growing()
        self.mask_rows = 0
        self.total = 0
        self.text = TextBuffer()
        self.prompt: list[int] | None = None
        self.prompt_scored = False

    def read(self, wire: _WireEvent, meta: _Meta) -> Iterator[Delta]:
        ids, scores = wire.output_ids or [], meta.output_token_logprobs or []
        top = meta.output_top_logprobs or []
        total = meta.completion_tokens
        if total is None and (self.total or self.text):
            raise Unreadable("without `completion_tokens` it could be a delta or the whole")
        # Only a first event gets here without a count, and that one is whole in either mode.
        total = max(len(ids), len(scores)) if total is None else total
        aborted = meta.finish_reason is not None and meta.finish_reason.type == "abort"
        resent = aborted and self._resends(ids, scores, total, meta)
        if resent:
            yield from self._check_resend(ids, scores, total)
            ids = ids[:-1]
            if len(scores) > total:  # those still unsent, then all of them: keep the former
                scores, top = scores[:-total], top[:-total]
        yield from self._check_repeated_part(ids, scores, total)
        new_ids, new_scores = self.ids.take(ids, total), self.scores.take(scores, total)
        # Text has no count of its own, so it is taken to come as the ids beside it do.
        whole_text = len(ids or scores) >= total if ids or scores else self.ids.cumulative
        yield from self._read_text(wire.text, whole=whole_text, resent=resent)
        entries = _entries(new_scores, top[-len(new_scores) :] if len(top) == len(scores) else [])
        yield Step(
            self.index,
            token_ids=None if wire.output_ids is None else new_ids,
            logprobs=None if meta.output_token_logprobs is None else entries,
            sampling_mask=self._new_mask_rows(meta.output_token_sampling_mask or [], total),
        )
        self.total = total

    def _new_mask_rows(self, rows: MaskRows, total: int) -> MaskRows:
        """Rows come as the logprobs do. They are large, so only their number is kept here."""
        new = rows[-total:][self.mask_rows :] if len(rows) >= total else rows
        self.mask_rows += len(new)
        return new

    def _resends(self, ids: list[int], scores: list[_Triple], total: int, meta: _Meta) -> bool:
        """Whether this abort event repeats what was sent, as for a queued request in delta mode.

        The server then appends the last id once more, and the whole text and all logprobs. After
        `[5]` and `[6]`, with 7 still unsent, the event has `[7, 7]` and a count of 3. To take it
        as it comes would add a token that was never sampled.
        """
        known = self.ids.items
        # Its last id must equal the one before it, which may be in the previous event.
        if self.ids.cumulative or not ids or [*known[-1:], *ids][-2:-1] != ids[-1:]:
            return False
        # After `[7]`, an event `[7, 7]` with a count of 2 could also be an ordinary cumulative
        # one. Surplus logprobs decide that, or else the prompt count, which only this abort lacks.
        if len(ids) == total > 1 and ids[: len(known)] == known and self.ids.cumulative is None:
            return len(scores) > total or (not scores and meta.prompt_tokens is None)
        # Otherwise it has one id too many. A lost event would hide that, but not the prompt count.
        return len(known) + len(ids) == total + 1 or (meta.prompt_tokens is None and len(ids) > 1)

    def _check_resend(self, ids: list[int], scores: list[_Triple], total: int) -> Iterator[Delta]:
        """With no logprobs to confirm it, a resend is safe only if both readings agree.

        After `[5]`, the event `[5, 6, 6]` with a count of 3 is 5, 6, 6 as the whole, and 5, 5, 6
        as a delta with its last id again.
        """
        known = self.ids.items
        also_whole = len(ids) == total and ids[: len(known)] == known
        if also_whole and not scores and self.ids.cumulative is None and ids != known + ids[:-1]:
            what = "The abort event reads as a delta or as the whole, with different ids"
            yield IDS_DISAGREE.fault(what, self.index)

    def _check_repeated_part(
        self, ids: list[int], scores: list[_Triple], total: int
    ) -> Iterator[Delta]:
        """A cumulative list must begin with what came before, or it is another response's."""
        changed_ids = len(ids) >= total and _departs(ids, self.ids.items)
        changed_scores = len(scores) >= total and _departs(scores, self.scores.items)
        if changed_ids or changed_scores:
            what = "An event that repeats the earlier tokens gives different ones"
            yield IDS_DISAGREE.fault(what, self.index)

    def _read_text(self, text: str | None, *, whole: bool | None, resent: bool) -> Iterator[Delta]:
        if not text and not whole:
            return
        text = text or ""
        if resent:
            # The text still unsent, then all of it. After "ab", "cabc" is "c" and "abc": what it
            # has beyond the known text is the unsent part twice, so half of that is dropped.
            text = text[max(0, len(text) - len(self.text.text())) // 2 :]
        elif not whole:
            # With no list to go by, or lists in both modes, only the text itself can tell.
            unsure = whole is None or self.scores.cumulative
            if not (unsure and text.startswith(self.text.text())):
                self.text.write(text)
                yield Step(self.index, text)
                return
        self.text.replace(text)
        yield Snapshot("text", text, self.index)  # not a suffix: a stop string can shorten it

    def read_prompt(self, wire: _WireEvent, meta: _Meta) -> Iterator[Delta]:
        if wire.prompt_token_ids is not None and wire.prompt_token_ids != self.prompt:
            self.prompt = wire.prompt_token_ids
            yield Snapshot("prompt_token_ids", self.prompt, self.index)
        if meta.input_token_logprobs and not self.prompt_scored:
            self.prompt_scored = True
            values = [nan if t.logprob is None else t.logprob for t in meta.input_token_logprobs]
            # `logprob_start_len` skips the start, and positions must still match the prompt's ids.
            skipped = [nan] * (len(self.prompt or ()) - len(values))
            yield Snapshot("prompt_logprobs", skipped + values, self.index)


class SGLangGenerate(BuiltinDialect):
    name = "sglang.generate"
    paths = ("/generate",)
    request = RequestShape(
        prompt=("text", "input_ids"), prompt_ids=("input_ids",), settings=("sampling_params",)
    )
    ends_with_done = True

    def __init__(self) -> None:
        self._samples: dict[int, _Sample] = {}
        self._indexes = IndexCheck()
        self._position = 0
        self._finished_id: object = None

    @staticmethod
    def recognises(payload: dict[str, Any]) -> bool:
        return "meta_info" in payload and "embedding" not in payload

    @staticmethod
    def routing_facts(payload: dict[str, Any]) -> RoutingFacts:
        meta, choices = fields(payload.get("meta_info")), (number(payload.get("index")) or 0,)
        return RoutingFacts(
            name(meta.get("id")),
            trait="index" in payload,
            choices=choices,
            finished=choices if meta.get("finish_reason") else (),
            content=True,
            listed_as_choices=True,
        )

    def read(self, event: Event) -> list[Delta]:
        wire = decode(_EVENT, event.data)
        deltas: list[Delta] = [Snapshot("error", server_error(wire.error))] if wire.error else []
        if (meta := wire.meta_info) is None:
            return deltas
        index = self._index(wire, meta, event)
        deltas += self._indexes.check(wire.index, tokens=True)
        if index not in self._samples:
            self._samples[index] = _Sample(index)
            deltas += identity(engine="sglang")
        deltas += identity(response_id=meta.id)
        deltas += self._samples[index].read(wire, meta)
        deltas += self._samples[index].read_prompt(wire, meta)
        deltas += _ending(meta, index)
        return [*deltas, Count(index, meta.completion_tokens, meta.prompt_tokens)]

    def _index(self, wire: _WireEvent, meta: _Meta, event: Event) -> int:
        """An unstreamed batch is an array of finished samples, numbered only by their order."""
        if wire.index is not None:
            return wire.index
        if event.event == JSON_EVENT and self._finished_id not in (None, meta.id):
            if self._position + 1 == MAX_CHOICES:
                raise Unreadable(f"the batch has more than {MAX_CHOICES} choices")
            self._position += 1
        self._finished_id = (meta.id or object()) if meta.finish_reason else None
        return self._position


def _departs(whole: list[T], known: list[T]) -> bool:
    return whole[: len(known)] != known[: len(whole)]


def _entries(scores: list[_Triple], top: list[list[_Triple] | None]) -> list[TokenLogprob]:
    alternatives = [tuple(Alternative(t.text, t.logprob, t.id) for t in row or ()) for row in top]
    return [
        TokenLogprob(score.text, score.logprob, score.id, alternatives[at] if top else None)
        for at, score in enumerate(scores)
    ]


def _ending(meta: _Meta, index: int) -> Iterator[Delta]:
    if meta.weight_versions is not None:
        yield Snapshot("weight_versions", weight_spans(meta.weight_versions), index)
    if meta.weight_version is not None:
        yield Snapshot("weight_version", str(meta.weight_version), index)
    if (mask := meta.flat_mask()) is not None:
        yield Snapshot("sampling_mask", mask, index)
    if meta.routed_experts is not None:
        yield Snapshot("routed_experts", routed_experts(meta.routed_experts), index)
    if (finish := meta.finish_reason) is not None:
        yield Snapshot("finish_reason", finish.type, index)
        if stop := name(finish.matched):
            yield Snapshot("stop_string", stop, index)
        if (finish.status_code or 0) >= 400:  # a failure is an abort with a status, and no more
            error = {"message": finish.message or "aborted", "code": finish.status_code}
            yield Snapshot("error", server_error(error))
