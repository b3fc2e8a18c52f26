"""Variants of a request whose renderings show where the template ends the model's last turn.

A stand-in keeps the new items, the options, the tools' names and the call ids, since the ids after
the turn may depend on those. All older text becomes one character, and older turns are left out.
So it is short however long the conversation is, and any old text that a template prints after the
turn shows as a difference from the real rendering.
"""

from itertools import takewhile
from typing import Any

from .items import SYSTEM_ROLES, TEXT_PARTS, is_models, items_key, items_of, makes_call
from .needs import Json

_REASONING_FIELDS = ("reasoning", "reasoning_content", "thinking")
# Digits, because no template trims them and tokenizers do not join them to punctuation.
_MARKERS = "7342568901"


class StandIns:
    """Splits a text-only request into its history, the echoed turn, and `new_count` new items."""

    def __init__(self, request: Json, new_count: int) -> None:
        self._request = request
        items = items_of(request)
        end = start = len(items) - new_count
        while start and is_models(items[start - 1]):
            start -= 1
        self._history, self._echo, self._new = items[:start], items[start:end], items[end:]
        # A reply that ended as its stand-in does would seem to have no old text there.
        last_texts = [text.rstrip()[-1:] for item in self._echo for text in _texts(item)]
        self._marker, self._other, *_ = sorted(_MARKERS, key=last_texts.__contains__)

    def first_request(self) -> Json:
        """The request as it was before the model had said anything."""
        opening = list(takewhile(lambda item: not is_models(item), self._history))
        if all(item.get("role") in SYSTEM_ROLES for item in opening):
            # The agent opened with a greeting of its own, and some templates insist on a user.
            opening.append({"role": "user", "content": self._marker})
        return {**self._request, items_key(self._request): opening}

    def parent_request(self) -> Json:
        """The request that the echoed turn answered."""
        return {**self._request, items_key(self._request): self._history}

    def plain(self) -> Json:
        return self._build(self._marker, self._new)

    def marked(self) -> Json:
        """With a character before each new text.

        Each, and not only the first: a template may lift a later system message to the top, where
        the parent's ids would leave it out. Marked, it makes the renderings differ before the seam.
        """
        return self._build(self._marker, [_marked_item(item, self._marker) for item in self._new])

    def other_ending(self) -> Json:
        """With another character for the reply."""
        return self._build(self._other, self._new)

    def _build(self, reply: str, new: list[Json]) -> Json:
        marker, body = self._marker, dict(self._request)
        for key in ("system", "instructions"):
            if body.get(key):
                body[key] = marker
        if isinstance(body.get("tools"), list):
            body["tools"] = [_described(tool, marker) for tool in body["tools"]]
        roles = [item["role"] for item in self._history if item.get("role") in SYSTEM_ROLES]
        history = [{"role": role, "content": marker} for role in [*roles[:1], "user"]]
        echo = [_replaced_item(item, reply) for item in self._echo]
        if not any(map(_shows, echo)):
            # Most templates drop old reasoning, and the seam would then reach back past the turn.
            echo = _with_text(echo, reply)
        return {**body, items_key(body): [*history, *echo, *new]}


def _texts(item: Json) -> list[str]:
    content = item.get("content") or ""
    return [content] if isinstance(content, str) else [str(p.get("text", "")) for p in content]


def _shows(item: Json) -> bool:
    """Whether an item of the model's has text or a tool call."""
    return item.get("type") != "reasoning" and (any(_texts(item)) or makes_call(item))


def _with_text(echo: list[Json], text: str) -> list[Json]:
    if echo and echo[-1].get("role") == "assistant":
        return [*echo[:-1], {**echo[-1], "content": text}]
    return [*echo, {"role": "assistant", "content": text}]


def _described(tool: Any, marker: str) -> Any:
    if isinstance(tool, dict) and isinstance(tool.get("function"), dict):
        return {**tool, "function": _described(tool["function"], marker)}
    return {**tool, "description": marker} if isinstance(tool, dict) and "name" in tool else tool


def _replaced_item(item: Json, marker: str) -> Json:
    """An item of the model's, in the same shape, with the marker for all that it said."""
    item, arguments = dict(item), f'{{"{marker}": "{marker}"}}'
    if item.get("type") == "function_call":
        return {**item, "arguments": arguments}
    for name in _REASONING_FIELDS:
        if item.get(name):
            item[name] = marker
    if item.get("tool_calls"):
        item["tool_calls"] = [
            {**call, "function": {**(call.get("function") or {}), "arguments": arguments}}
            for call in item["tool_calls"]
        ]
    content = item.get("content")
    if content and isinstance(content, list):
        item["content"] = [_replaced_part(part, marker) for part in content]
    elif content:
        item["content"] = marker
    return item


def _replaced_part(part: Json, marker: str) -> Json:
    if part["type"] == "tool_use":
        return {**part, "input": {marker: marker}}
    return part | {name: marker for name in ("text", "thinking", "refusal") if name in part}


def _marked_item(item: Json, marker: str) -> Json:
    key = "output" if item.get("type") == "function_call_output" else "content"
    return {**item, key: _marked(item.get(key), marker)}


def _marked(content: Any, marker: str) -> Any:
    if not content or isinstance(content, str):
        return marker + (content or "")
    return [_marked_part(part, marker) for part in content]


def _marked_part(part: Json, marker: str) -> Json:
    if part["type"] in TEXT_PARTS:
        return {**part, "text": marker + str(part.get("text") or "")}
    return _marked_item(part, marker) if part["type"] == "tool_result" else part
