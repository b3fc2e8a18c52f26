"""Turns a scripted reply into the steps of an engine. Knows no wire format, and keeps no state."""

import codecs
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Any, Literal, NamedTuple

from . import _tokenizer as tokenizer
from ._script import StubReply, token_ids_of

PartKind = Literal["reasoning", "text", "call"]
(_END_ID,) = tokenizer.encode(tokenizer.END)
(_ASSISTANT_ID,) = tokenizer.encode(tokenizer.ROLES["assistant"])


class StubToken(NamedTuple):
    id: int
    logprob: float

    @property
    def piece(self) -> bytes:
        return tokenizer.piece_of(self.id)

    def top(self, count: int) -> list["StubToken"]:
        """As in vLLM, the sampled token leads. Each rival takes half the probability left."""
        left = math.log1p(-math.exp(self.logprob))
        rivals = (
            StubToken((self.id + rank) % tokenizer.VOCABULARY_SIZE, left - rank * math.log(2))
            for rank in range(1, count)
        )
        return [self, *rivals][:count]


@dataclass(eq=False)
class StubPart:
    """A run of reasoning, a run of text, or the arguments of one tool call."""

    kind: PartKind
    name: str = ""
    text: str = ""


class StubStep(NamedTuple):
    """What one chunk of a stream has to say."""

    sampled: int
    """How many tokens have been sampled so far."""
    tokens: tuple[StubToken, ...]
    """Empty if the token is dropped, or if the step only reports an abort."""
    part: StubPart | None = None
    """`None` for a mark or an unfinished character, which add to no part."""
    text: str = ""


@dataclass(frozen=True)
class StubChoice:
    """One choice, sampled to its end."""

    index: int
    reply: StubReply
    steps: list[StubStep]
    finish_reason: Literal["stop", "length", "abort"]
    fault_at: int

    @property
    def count(self) -> int:
        return self.steps[-1].sampled

    @property
    def tokens(self) -> list[StubToken]:
        return [token for step in self.steps for token in step.tokens]

    def parts(self, kind: PartKind | None = None) -> list[StubPart]:
        parts = dict.fromkeys(step.part for step in self.steps)
        return [part for part in parts if part and kind in (None, part.kind)]

    def spans(self) -> list[dict[str, Any]]:
        spans: list[dict[str, Any]] = []
        for version, run in groupby(_labels(self.reply.weight_versions, self.count)):
            start = spans[-1]["end"] if spans else 0
            spans.append({"version": version, "start": start, "end": start + len(list(run))})
        return spans


def begun_in(prompt: Sequence[int]) -> list[int]:
    """The start of a reply that a prompt ends in, as one does that continues an aborted reply."""
    last_turn = list(takewhile(lambda id: id not in (_ASSISTANT_ID, _END_ID), reversed(prompt)))
    is_open = len(last_turn) < len(prompt) and prompt[-len(last_turn) - 1] == _ASSISTANT_ID
    return last_turn[::-1] if is_open else []


def sample(index: int, reply: StubReply, prompt: Sequence[int], limit: int | None) -> StubChoice:
    ids, begun = [*token_ids_of(reply), _END_ID], begun_in(prompt)
    if ids[: len(begun)] == begun:
        ids = ids[len(begun) :]
    elif reply.token_ids is None:
        begun = []  # the script says another reply, from its start
    ids = ids[: ids.index(_END_ID) + 1][:limit]
    fault_at = min(reply.fault_at, len(ids) - 1)
    if reply.fault == "abort":
        steps = [*_steps(prompt, ids[:fault_at], begun), StubStep(fault_at, ())]
        return StubChoice(index, reply, steps, "abort", fault_at)
    steps = list(_steps(prompt, ids, begun))
    if reply.fault == "drop":
        steps[fault_at] = steps[fault_at]._replace(tokens=())
    return StubChoice(index, reply, steps, "stop" if ids[-1] == _END_ID else "length", fault_at)


def score(ids: Sequence[int]) -> list[StubToken]:
    """Each id with the logprob that it has, or would have, when sampled at its position."""
    return [token for step in _steps((), ids) for token in step.tokens]


def _steps(
    prompt: Iterable[int], ids: Iterable[int], begun: Iterable[int] = ()
) -> Iterator[StubStep]:
    """As with a real model, a logprob depends on the token and on all that came before it."""
    context = zlib.crc32(b"".join(map(b"%d,".__mod__, prompt)))
    parser = _ReplyParser()
    for token_id in begun:
        parser.feed(tokenizer.piece_of(token_id))
    parser.forget_text()
    for count, token_id in enumerate(ids, start=1):
        context = zlib.crc32(b"%d," % token_id, context)
        token = StubToken(token_id, -(context % 2048 + 1) / 1024)  # exact as a float32 too
        yield StubStep(count, (token,), *parser.feed(token.piece))


def _labels(changes: Mapping[int, str], count: int) -> Iterator[str]:
    label = "default"  # what vLLM reports until a label is set
    for position in range(count):
        label = changes.get(position, label)
        yield label


class _ReplyParser:
    """Sorts sampled pieces into parts, as an engine's reasoning and tool parsers do."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._part = StubPart("text")
        self._naming = False

    def feed(self, piece: bytes) -> tuple[StubPart | None, str]:
        text = self._decoder.decode(piece)
        if text in tokenizer.MARKS:
            return self._mark(text), ""
        if self._naming:
            self._part.name += text
            return None, ""
        self._part.text += text
        return self._part if text else None, text

    def forget_text(self) -> None:
        self._part.text = ""

    def _mark(self, mark: str) -> StubPart | None:
        """Returns the tool call whose name this mark completes, if any."""
        if mark == tokenizer.ARGUMENTS and self._naming:
            self._naming = False
            return self._part
        self._naming = mark == tokenizer.CALL
        kind: PartKind = "reasoning" if mark == tokenizer.THINK else "text"
        self._part = StubPart("call" if self._naming else kind)
        return None
