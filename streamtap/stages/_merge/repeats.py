"""What a server says twice: a call's arguments, or a whole message at the end of its stream."""

import json
import re
from collections.abc import Callable
from itertools import dropwhile, pairwise
from typing import Any

from ..._core.deltas import Fault, Restated
from ..._core.findings import CONTENT_DISAGREES
from ..._core.json import Unreadable, is_json, loads
from ..._core.record import ToolCall

_PLACEHOLDER = "{}"
_OPENING = re.compile(r"\s*(?=\{)")
_AGAIN = "The arguments to {!r} are sent again whole"


def mended_arguments(fragments: list[str]) -> tuple[str, str] | None:
    """The JSON that was meant, if the fragments do not join into it, and a message for the name.

    Each mending drops only what says nothing or is said again. Two different objects, as in
    `{"a":1}` and `{"b":2}`, stay as they came: to choose between them would be a guess.
    """
    if len(fragments) < 2 or is_json("".join(fragments)):
        return None
    real = list(dropwhile(lambda fragment: fragment.strip() == _PLACEHOLDER, fragments))
    real = real or [_PLACEHOLDER]
    if real[-1].strip() == _PLACEHOLDER and _is_object("".join(real[:-1])):
        del real[-1]
    if len(real) < len(fragments) and _is_object(joined := "".join(real)):
        return joined, "The arguments to {!r} come with a placeholder, an empty object"
    if len(real) > 1 and is_json(last := real[-1]):
        if all(later.startswith(earlier) for earlier, later in pairwise(real)):
            return last, "Each fragment of the arguments to {!r} repeats the one before"
        if last.startswith("".join(real[:-1])):
            return last, _AGAIN
    copies = _objects("".join(real))
    if len(copies) > 1 and all(value == copies[0][1] for _, value in copies):
        return copies[0][0], _AGAIN
    return None


def _is_object(text: str) -> bool:
    return text.lstrip().startswith("{") and is_json(text)


def _objects(text: str) -> list[tuple[str, str]]:
    """Each one's text and its plainest spelling, if the text is nothing but JSON objects."""
    found, decoder, end = [], json.JSONDecoder(), 0
    while opening := _OPENING.match(text, end):
        try:
            value, end = decoder.raw_decode(text, opening.end())
            found.append((text[opening.end() : end], json.dumps(value, sort_keys=True)))
        except (ValueError, RecursionError):
            return []
    return [] if text[end:].strip() else found


def with_restated(
    streamed: Restated, restated: Restated, index: int, report: Callable[[Fault], None]
) -> Restated:
    """What was streamed, with any part that was not taken from the closing message."""
    pairs = {
        "text": (streamed.text.strip(), restated.text.strip()),
        "reasoning": (streamed.reasoning.strip(), restated.reasoning.strip()),
        "tool calls": (_gists(streamed.tool_calls), _gists(restated.tool_calls)),
    }
    for part, (first, again) in pairs.items():
        if first and again and first != again:
            what = f"The closing message differs from the deltas in its {part}"
            report(CONTENT_DISAGREES.fault(what, index))
    return Restated(
        streamed.text or restated.text,
        streamed.reasoning or restated.reasoning,
        streamed.tool_calls or restated.tool_calls,
    )


def _gists(calls: tuple[ToolCall, ...]) -> list[tuple[str, Any]]:
    return [(call.name, _parsed(call.arguments)) for call in calls]


def _parsed(arguments: str) -> Any:
    try:
        return loads(arguments or _PLACEHOLDER)
    except Unreadable:
        return arguments
