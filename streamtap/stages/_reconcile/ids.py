"""Gathers a choice's ids from every place that an engine puts them, and compares those places."""

import re
from collections.abc import Iterator, Sequence

from msgspec import Struct

from ..._core.deltas import Fault
from ..._core.findings import IDS_DISAGREE
from ..._core.limits import MAX_TOKEN_ID
from ..._core.packed import Logprobs, TokenIds
from ..._core.record import Alternative
from .._reply import NO_ID, ReplyChoice

_SPELLED_ID = re.compile(r"token_id:([0-9]{1,10})")


class Scores(Struct, frozen=True):
    """A choice's logprobs, with what came beside each. All four have the same length."""

    logprobs: Logprobs
    tokens: Sequence[str]
    ids: TokenIds
    """`NO_ID` where the logprob did not name its token."""
    top: Sequence[tuple[Alternative, ...]]

    def after(self, start: int) -> "Scores":
        return Scores(
            self.logprobs[start:], self.tokens[start:], self.ids[start:], self.top[start:]
        )

    @property
    def name_their_ids(self) -> bool:
        return self.ids != TokenIds([NO_ID]) * len(self.ids)


def scores_of(choice: ReplyChoice) -> Scores | None:
    """The streamed logprobs, unless a final list has more of them."""
    evidence = choice._tokens
    whole = choice._snapshots.get("logprobs")
    if whole is not None and len(whole) > len(evidence.logprobs or ()):
        size = len(whole)
        return Scores(Logprobs(whole), [""] * size, TokenIds([NO_ID]) * size, [()] * size)
    if evidence.logprobs is None:
        return None
    size = len(evidence.logprobs)
    ids = TokenIds(evidence.logprob_ids) or _spelled_ids(evidence.tokens)
    top = evidence.top_logprobs + [()] * (size - len(evidence.top_logprobs))
    padding = TokenIds([NO_ID]) * (size - len(ids))
    return Scores(Logprobs(evidence.logprobs), evidence.tokens, ids + padding, top)


def _spelled_ids(tokens: Sequence[str]) -> TokenIds:
    """The ids in labels like `token_id:7`. A model can write that too, so all must be such."""
    ids = []
    for token in tokens:
        spelled = _SPELLED_ID.fullmatch(token)
        if spelled is None or int(spelled[1]) > MAX_TOKEN_ID:
            return TokenIds()
        ids.append(int(spelled[1]))
    return TokenIds(ids)


def choose_ids(choice: ReplyChoice, scores: Scores | None) -> tuple[TokenIds | None, list[Fault]]:
    """The fullest witness, if every other one only omits ids. Otherwise the first, and a fault."""
    witnesses = list(_witnesses(choice, scores))
    if not witnesses:
        return None, []
    fullest_name, fullest = max(witnesses, key=lambda witness: len(witness[1]))
    for name, ids in witnesses:
        if ids != fullest and not _only_omits(ids, fullest):
            at = next(i for i, (a, b) in enumerate(zip(ids, fullest, strict=False)) if a != b)
            what = f"At token {at}, {fullest_name} has id {fullest[at]} but {name} has {ids[at]}"
            return witnesses[0][1], [IDS_DISAGREE.fault(what, choice.index, at, at + 1)]
    return fullest, []


def _witnesses(choice: ReplyChoice, scores: Scores | None) -> Iterator[tuple[str, TokenIds]]:
    if choice._tokens.ids is not None:
        yield "the id stream", TokenIds(choice._tokens.ids)
    for ids in choice._snapshots.get("token_ids", ()):
        yield "a final id list", TokenIds(ids)
    if scores is not None and scores.name_their_ids:
        yield "the logprob list", TokenIds(id for id in scores.ids if id != NO_ID)


def _only_omits(short: TokenIds, full: TokenIds) -> bool:
    remaining = iter(full)
    return all(id in remaining for id in short)
