"""Whether two replies say the same, though a proxy has put one into another form."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .._core.record import Choice
from .._wire.conversation.hashing import canonical_arguments, squeezed
from .._wire.conversation.reading import read_reply
from .._wire.conversation.transcript import ModelTurn

DISTINCTIVE = 20
"""Characters. A shorter reply, such as "Yes.", turns up in conversations that are not related."""

_MARK = re.compile(r"<[^<>\s][^<>]{0,60}>|\[/?[A-Z_]{3,20}\]")  # <|im_end|>, </think>, [TOOL_CALLS]
_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})|\\+[nrtbf]")
_WORD = re.compile(r"\w+")
# Beside its marks, a model writes a few words around a call: "name", "arguments", a channel, an id.
_WORDS_AROUND_A_CALL = 8
_CHANNEL_NAMES = len("analysis" + "assistant" + "final")


class Wording(NamedTuple):
    """A reply with no whitespace, and with its calls' JSON in one spelling."""

    reasoning: str
    text: str
    calls: tuple[tuple[str, str], ...]
    turn: ModelTurn

    @classmethod
    def of(cls, choices: Sequence[Choice]) -> "Wording":
        """Of replies that a proxy serves as one. It has run all the calls but the last reply's."""
        turn = read_reply(choices[-1])
        turn.text[:0] = (choice.text for choice in choices[:-1])
        turn.reasoning[:0] = (choice.reasoning for choice in choices[:-1])
        calls = tuple((call.name, canonical_arguments(call.arguments)) for call in turn.calls)
        reasoning, text = turn.reasoning_and_text()
        return cls(squeezed(reasoning), squeezed(text), calls, turn)

    @property
    def is_silent(self) -> bool:
        return not (self.reasoning or self.text or self.calls)

    def contradicts(self, sampled: "Wording") -> bool:
        """A proxy may hold the reasoning back. Other reasoning is of another reply."""
        if not self.reasoning or not sampled.reasoning:
            return False
        return not sampled.reasoning.startswith(self.reasoning)

    def equals(self, sampled: "Wording") -> bool:
        if not (self.text or self.calls):
            return self[:3] == sampled[:3]
        return (self.text, self.calls) == (sampled.text, sampled.calls)

    def is_parsed_from(self, sampled: "Wording") -> bool:
        """Whether this is what a parser makes of raw text, with its marks and written-out calls.

        <think>hm</think>Hello<|im_end|>        Hello
        <tool_call>{"name": "ls"}</tool_call>   a call of `ls`
        analysishmassistantfinalHello           Hello, with the reasoning "hm"
        """
        if sampled.calls:
            return False  # the engine has parsed it already
        if self.calls:
            return self._has_the_words_of(sampled.turn.reasoning_and_text()[1])
        raw = "".join(sampled.turn.text)
        pieces = [piece for piece in map(squeezed, _MARK.split(raw)) if piece]
        unmarked = "".join(pieces)
        if not self.text or not unmarked.endswith(self.text):
            return False
        if self.text in (pieces[-1], unmarked):
            return True
        # An engine that drops special tokens leaves gpt-oss's channel names: "analysis", "final".
        thought = unmarked.removesuffix(self.text)
        if not self.reasoning or self.reasoning not in thought:
            return False
        return len(thought) - len(self.reasoning) <= _CHANNEL_NAMES

    def holds(self, sampled: "Wording") -> bool:
        """Whether this is the sampled reply with something added, such as a footer."""
        long_enough = len(sampled.text) >= DISTINCTIVE or bool(sampled.calls)
        return long_enough and sampled.text in self.text and self.calls == sampled.calls

    def begins(self, sampled: "Wording") -> bool:
        """Whether this is the start of the sampled reply. Nothing is the start of any."""
        names = [name for name, _ in self.calls]
        return (
            not self.contradicts(sampled)
            and sampled.text.startswith(self.text)
            and names == [name for name, _ in sampled.calls[: len(names)]]
        )

    def _has_the_words_of(self, raw: str) -> bool:
        """Models write calls as JSON, XML or Python. The words are the same in all of them."""
        values = [value for call in self.turn.calls for value in _values(call.arguments)]
        served = _words(*self.turn.text, *(name for name, _ in self.calls), *values)
        sampled = _words(raw)
        unexplained = sampled - served - _words(*self.turn.reasoning, *_MARK.findall(raw))
        return served <= sampled and unexplained.total() <= _WORDS_AROUND_A_CALL * len(self.calls)


def says_the_same(one: Choice, other: Choice) -> bool:
    return Wording.of([one])[:3] == Wording.of([other])[:3]


def begins_like(whole: Choice, part: Choice) -> bool:
    """Whether `part` is the start of `whole`, by words and by any ids that both have."""
    ids, start = whole.token_ids, part.token_ids
    if ids and start and ids[: len(start)] != start:
        return False
    return Wording.of([part]).begins(Wording.of([whole]))


def _values(arguments: str) -> list[str]:
    try:
        return list(_leaves(json.loads(arguments)))
    except (ValueError, RecursionError):
        return [arguments]


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield str(value)  # the others have several spellings, such as `None` and `null`


def _words(*texts: str) -> Counter[str]:
    plain = _ESCAPE.sub(lambda found: chr(int(found[1], 16)) if found[1] else " ", " ".join(texts))
    return Counter(_WORD.findall(plain))
