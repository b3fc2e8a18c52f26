"""Other places where the parent's reply may be in a request, beside its last model turn.

These only suggest a parent, for tokens to prove. No prefix rests on them.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from .forgiving import split_at_think_tags
from .hashing import digest_turn, squeezed
from .transcript import Input, ModelTurn

Entries = Sequence[Input | ModelTurn]

_OBSERVATION = re.compile(
    r"\n(?:Observation|Result|Output|Tool \w+|```output)\b"
    r"|<(?:tool_response|tool_result|observation|result|information|output)>"
)
_MOST = 4  # of each kind, as all are stored
_LINES = 8
_FILLER = 20  # characters


def cuts(request: Mapping[str, Any], turn: ModelTurn, *, is_prefill: bool) -> tuple[str, ...]:
    """The content of a turn up to each place where a tool's result may begin, longest first.

    ReAct agents such as CrewAI append "Observation: ..." to the reply, and echo the two as one.
    The last reading is the turn without any block of reasoning, as a client may put several inline.
    """
    text = "".join(turn.text)
    places = [found.start() for found in _OBSERVATION.finditer(text)][-_MOST:]
    places += (text.rfind(stop) for stop in stop_strings(request))
    if is_prefill:  # which is rare enough to afford trying each of the last message's first lines
        start = len(text) - len(next(filter(None, reversed(turn.text)), ""))
        lines = islice(re.compile(r"\n+").finditer(text, start), _LINES)
        places += (start, *(line.start() for line in lines))
    heads = (text[:place] for place in sorted(set(places), reverse=True) if place > 0)
    readings = [head for head in heads if head.strip()]
    thoughts, spoken = split_at_think_tags(text)
    if thoughts and squeezed("".join(spoken)) != squeezed(turn.reasoning_and_text()[1]):
        readings.append("".join(spoken))
    turns = (ModelTurn([reading], calls=turn.calls) for reading in readings)
    return tuple(dict.fromkeys(digest_turn(head).content for head in turns))


def earlier_echoes(history: Entries, places: Sequence[int]) -> dict[int, ModelTurn]:
    """Other readings of the echo, by where each begins. `places` are those of the model turns."""
    return dict(islice(_whole_replies(history, places), _MOST)) or _before_filler(history, places)


def _whole_replies(history: Entries, places: Sequence[int]) -> Iterator[tuple[int, ModelTurn]]:
    """The output of a tool that the server ran looks like input, and so cuts one reply in two.

    A request does not show who ran the tool, so each run of such pieces is a reading. The longest
    comes first.
    """
    first = len(places) - 1
    while first > 0 and all(
        isinstance(entry, Input) and entry.may_be_servers
        for entry in history[places[first - 1] + 1 : places[first]]
    ):
        first -= 1
    for start in places[max(first, 0) : -1]:
        whole = ModelTurn()
        for piece in history[start:]:
            if isinstance(piece, ModelTurn):
                whole.text += piece.text
                whole.calls += piece.calls
        yield start, whole


def _before_filler(history: Entries, places: Sequence[int]) -> dict[int, ModelTurn]:
    """Mistral refuses a user's message after a tool's result, so clients put an "OK" between."""
    if len(places) < 2:
        return {}
    real, result, last = history[places[-2]], history[places[-1] - 1], history[places[-1]]
    assert isinstance(real, ModelTurn) and isinstance(result, Input) and isinstance(last, ModelTurn)
    is_filler = not last.calls and sum(map(len, last.text)) <= _FILLER
    return {places[-2]: real} if is_filler and result.role.endswith("tool") else {}


def stop_strings(request: Mapping[str, Any]) -> list[str]:
    stops = request.get("stop") or request.get("stop_sequences")
    listed = stops if isinstance(stops, list) else [stops]
    return [stop for stop in listed[:_MOST] if isinstance(stop, str) and stop]
