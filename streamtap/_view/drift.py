"""The two id sequences of a drifted link, paired up around the point where they part."""

from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import islice, zip_longest
from typing import NamedTuple

from .._core.record import Choice, Record
from .calls import ShownCall
from .tokens import Token, labels_by_position
from .vocabulary import Vocabulary

_BEFORE = 5
_AFTER = 9
_LOOKAHEAD = 64
"""How far to look for the place where the sequences meet again."""
_LONGEST_BLANK = 3


class Pair(NamedTuple):
    """A token of the parent's prompt and completion, beside one of the call's prompt."""

    parent: Token | None
    prompt: Token | None
    same: bool


def parting(call: ShownCall, vocabulary: Vocabulary | None) -> list[Pair]:
    """Nothing, unless the call's link is `drifted`."""
    parent, prompt, at = call.parent, call.record.prompt_token_ids, call.link.diverges_at
    if parent is None or prompt is None or at is None:
        return []
    (choice,) = (choice for choice in parent.choices if choice.index == call.link.parent_choice)
    return _pair_up(parent, choice, prompt, at, vocabulary)


def _pair_up(
    parent: Record, choice: Choice, prompt: Sequence[int], at: int, vocabulary: Vocabulary | None
) -> list[Pair]:
    """Pair `choice` of `parent` with a `prompt` that differs from position `at` on."""
    context = choice.prompt_token_ids or parent.prompt_token_ids or ()
    labels = dict(enumerate(labels_by_position(parent, choice), len(context)))
    start, end = max(at - _BEFORE, 0), at + _LOOKAHEAD
    left = _window([*context, *(choice.token_ids or ())], start, end, vocabulary)
    left = [t._replace(text=labels.get(t.position)) if t.text is None else t for t in left]
    right = _window(prompt, start, end, vocabulary)
    shared = at - start
    after = list(islice(_align(left[shared:], right[shared:]), _AFTER))
    if sum(None in (pair.parent, pair.prompt) for pair in after) > _LONGEST_BLANK:
        # One side has a long run that the other lacks, such as reasoning that was dropped. Lining
        # them up would leave the other blank, so each shows what it has at these positions.
        unlike = zip_longest(left[shared : shared + _AFTER], right[shared : shared + _AFTER])
        after = [Pair(ours, theirs, same=False) for ours, theirs in unlike]
    return [*_alike(left[:shared], right[:shared]), *after]


def _window(ids: Sequence[int], start: int, end: int, vocabulary: Vocabulary | None) -> list[Token]:
    ids = ids[start:end]
    texts = vocabulary.pieces(ids) if vocabulary else [None] * len(ids)
    return [Token(start + at, id, texts[at]) for at, id in enumerate(ids)]


def _align(left: list[Token], right: list[Token]) -> Iterator[Pair]:
    matcher = SequenceMatcher(None, [t.id for t in left], [t.id for t in right], autojunk=False)
    ours = theirs = 0
    for left_at, right_at, size in matcher.get_matching_blocks():
        if size == 1 and left_at + size < len(left):
            continue  # one token in common is chance
        if ours == len(left):
            return  # the parent has ended, and the rest of the prompt is the next turn
        unlike = zip_longest(left[ours:left_at], right[theirs:right_at])
        yield from (Pair(a, b, same=False) for a, b in unlike)
        ours, theirs = left_at + size, right_at + size
        yield from _alike(left[left_at:ours], right[right_at:theirs])


def _alike(left: list[Token], right: list[Token]) -> Iterator[Pair]:
    for ours, theirs in zip(left, right, strict=False):
        yield Pair(ours, theirs._replace(text=ours.text), same=True)
