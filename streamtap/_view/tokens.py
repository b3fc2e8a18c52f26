"""A choice as a run of tokens, with its gaps and weight changes marked.

A view must not claim more than its record does. A logprob goes beside an id only if they are known
to pair, a placeholder is never shaded, and a gap is placed only where the server's counts place it.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from math import log
from typing import Literal, NamedTuple

from .._core.findings import (
    LOGPROB_INVALID,
    LOGPROBS_MISALIGNED,
    SPANS_INVALID,
    TOKEN_GAP,
    TOKENS_MISSING,
    FindingKind,
)
from .._core.record import Alternative, Choice, Finding, Record
from ..stages._reconcile.alignment import is_real
from .vocabulary import Vocabulary

SHADES = ("≥ 90%", "≥ 50%", "≥ 20%", "≥ 5%", "< 5%")
"""The probabilities of each shade, from none to the strongest."""
_SHADE_FLOORS = tuple(log(probability) for probability in (0.9, 0.5, 0.2, 0.05))
_ID_AS_LABEL = re.compile(r"token_id:\d+")  # vLLM, with `return_tokens_as_token_ids`


class Token(NamedTuple):
    position: int
    """Its place among the sampled tokens, those that never came included."""
    id: int | None = None
    text: str | None = None
    logprob: float | None = None
    alternatives: tuple[Alternative, ...] = ()
    leeway: int = 0
    """How much later it may really be, as tokens are missing near it in places unknown."""

    @property
    def place(self) -> str:
        last = self.position + self.leeway
        return f"{self.position} to {last}" if self.leeway else str(self.position)

    @property
    def shade(self) -> int | None:
        """An index into `SHADES`."""
        if self.logprob is None:
            return None
        return sum(self.logprob < floor for floor in _SHADE_FLOORS)


class Mark(NamedTuple):
    """Something to say between two tokens."""

    kind: Literal["gap", "weights", "skip"]
    label: str


class Strip(NamedTuple):
    items: list[Token | Mark]
    note: str | None = None
    """What a reader must know so as not to misread the items."""


class _Gap(NamedTuple):
    """`missing` tokens belong somewhere among the received ones from `first` up to `last`."""

    first: int
    last: int
    missing: int
    at: int
    """Where its mark goes."""
    mark: Mark


def strips(record: Record, choice: Choice, vocabulary: Vocabulary | None) -> list[Strip]:
    """One strip; or two, if the ids and the logprobs do not pair; or none, if neither came."""
    scored = _scored_tokens(record, choice, vocabulary)
    if choice.token_ids is None:
        return [Strip([*scored], "The server sent logprobs but no ids.")] if scored else []
    if _paired(record, choice):
        return [Strip(_with_marks(record, choice, _named(choice.token_ids, scored, vocabulary)))]
    items = _with_marks(record, choice, _named(choice.token_ids, None, vocabulary))
    if not scored:
        return [Strip(items, "The server sent ids but no logprobs.")]
    return [
        Strip(items, "The ids. They are not shaded, as the logprobs do not pair with them."),
        Strip([*scored], "The logprobs, under the server's own labels."),
    ]


def labels_by_position(record: Record, choice: Choice) -> Sequence[str | None]:
    """The server's text for each of the choice's ids, or nothing if it cannot be matched up."""
    return [_label(text) for text in choice.tokens or ()] if _paired(record, choice) else []


def _findings(record: Record, choice: Choice, kind: FindingKind) -> list[Finding]:
    return [f for f in record.findings if f.code == kind.code and f.choice in (None, choice.index)]


def _paired(record: Record, choice: Choice) -> bool:
    if choice.token_ids is None or choice.logprobs is None:
        return False
    if len(choice.token_ids) != len(choice.logprobs):
        return False
    # Placeholders spoil `aligned` too, but leave the other logprobs where they belong.
    return choice.aligned or (
        bool(_findings(record, choice, LOGPROB_INVALID))
        and not _findings(record, choice, LOGPROBS_MISALIGNED)
    )


def _label(text: str | None) -> str | None:
    return None if text is None or _ID_AS_LABEL.fullmatch(text) else text


def _scored_tokens(record: Record, choice: Choice, vocabulary: Vocabulary | None) -> list[Token]:
    labels, tops = choice.tokens or (), choice.top_logprobs or ()
    suspect = [range(f.start or 0, f.end or 0) for f in _findings(record, choice, LOGPROB_INVALID)]
    tokens = []
    for at, logprob in enumerate(choice.logprobs or ()):
        top = tops[at] if at < len(tops) else ()
        made_up = logprob == 0.0 and not top and any(at in positions for positions in suspect)
        tokens.append(
            Token(
                at,
                text=_label(labels[at]) if at < len(labels) else None,
                logprob=None if made_up else _real(logprob),
                alternatives=tuple(_alternative(other, vocabulary) for other in top),
            )
        )
    return tokens


def _real(logprob: float | None) -> float | None:
    return logprob if logprob is not None and is_real(logprob) else None


def _alternative(other: Alternative, vocabulary: Vocabulary | None) -> Alternative:
    text = _label(other.token)
    if text is None and other.id is not None and vocabulary:
        text = vocabulary.piece(other.id)
    return Alternative(text, _real(other.logprob), other.id)


def _named(
    ids: Sequence[int], scored: list[Token] | None, vocabulary: Vocabulary | None
) -> list[Token]:
    tokens = scored or [Token(at) for at in range(len(ids))]
    bare = any(token.text is None for token in tokens)
    pieces = vocabulary.pieces(ids) if vocabulary and bare else [None] * len(ids)
    return [
        token._replace(id=id, text=piece if token.text is None else token.text)
        for token, id, piece in zip(tokens, ids, pieces, strict=True)
    ]


def _with_marks(record: Record, choice: Choice, tokens: list[Token]) -> list[Token | Mark]:
    gaps = list(_gaps(record, choice, len(tokens)))
    tokens = _positioned(tokens, gaps)
    marks = [*((gap.at, gap.mark) for gap in gaps), *_weight_changes(record, choice)]
    items: list[Token | Mark] = []
    done = 0
    for before, mark in sorted(marks, key=lambda placed: placed[0]):
        items += [*tokens[done:before], mark]
        done = before
    return items + tokens[done:]


def _positioned(tokens: list[Token], gaps: list[_Gap]) -> list[Token]:
    if not gaps:
        return tokens
    shifts, leeways = [0] * (len(tokens) + 1), [0] * (len(tokens) + 1)
    for gap in gaps:
        first, last = min(gap.first, len(tokens)), min(gap.last, len(tokens))
        leeways[first] += gap.missing
        leeways[last] -= gap.missing
        shifts[last] += gap.missing
    moves = zip(tokens, accumulate(shifts), accumulate(leeways), strict=False)
    return [t._replace(position=t.position + shift, leeway=leeway) for t, shift, leeway in moves]


def _gaps(record: Record, choice: Choice, size: int) -> Iterator[_Gap]:
    placed = 0
    for finding in _findings(record, choice, TOKEN_GAP):
        if finding.start is None or finding.end is None:
            continue
        # The range is in sampled positions, and may hold tokens that did come.
        width = finding.end - finding.start
        missing = finding.count or _count_in_an_old_message(finding) or width
        among = f" among the next {width}" if missing < width else ""
        first = max(finding.start - placed, 0)
        mark = Mark("gap", f"gap: {missing} missing{among}")
        yield _Gap(first, first + width - missing, missing, first, mark)
        placed += missing
    if _findings(record, choice, TOKENS_MISSING):
        counted = record.usage and record.usage.completion_tokens
        if len(record.choices) > 1 or not counted:
            if not placed:
                yield _Gap(
                    0, size, 0, size, Mark("gap", "gap: tokens may be missing, place unknown")
                )
        elif (unplaced := counted - size - placed) > 0:
            mark = Mark("gap", f"gap: {unplaced} missing, place unknown")
            yield _Gap(0, size, unplaced, size, mark)
    elif choice.verdict == "partial" and not placed:
        yield _Gap(0, size, 0, size, Mark("gap", "gap: tokens may be missing"))


def _count_in_an_old_message(finding: Finding) -> int | None:
    """A stored finding may have no `count`. Its message then begins with it."""
    stated = re.match(r"\d+", finding.message)
    return int(stated[0]) if stated else None


def _weight_changes(record: Record, choice: Choice) -> Iterator[tuple[int, Mark]]:
    if _findings(record, choice, SPANS_INVALID):
        return  # their positions are not those of these tokens
    spans = choice.weight_versions or ()
    for before, span in pairwise(spans):
        if span.version != before.version:
            yield span.start, Mark("weights", f"weights {before.version} → {span.version}")
