"""The forgiving digests. Ledgers hold them, so what goes into each must never change."""

import json
from collections.abc import Iterable, Mapping
from functools import lru_cache
from hashlib import sha256
from typing import Any

from ..._core.digests import VERSION, Digests
from .transcript import Input, ModelTurn

_SEED = sha256(b"streamtap conversation %d" % VERSION)
_CONTENT_DIGITS = 32
_MODEL_HEADING = b"1 5:model"  # `framed("model")`
_DETAIL_DIGITS = 16  # only ever compared between turns whose content already matches


class Hasher:
    """Digests a run of messages in one pass, and can be read at any point."""

    def __init__(self, entries: Iterable[Input | ModelTurn] = ()) -> None:
        self._content = _SEED.copy()
        self._details: dict[str, Any] = {}
        for entry in entries:
            self.add(entry)

    def add(self, entry: Input | ModelTurn) -> None:
        if isinstance(entry, Input):
            self._content.update(_input_heading(entry.role))
            self._content.update(_frame(entry.content))
            return
        reasoning, text = entry.reasoning_and_text()
        # Clients trim and join the blocks of a turn, so no whitespace in it can be relied on.
        self._content.update(_MODEL_HEADING + _frame(squeezed(text)))
        if reasoning:
            self._add_detail("reasoning", squeezed(reasoning))
        self._add_detail("text", text)
        for call in entry.calls:
            self._content.update(framed("call", call.name, canonical_arguments(call.arguments)))
            self._add_detail("call_ids", call.id)
            if isinstance(call.arguments, str):
                self._add_detail("arguments", call.arguments)

    def _add_detail(self, name: str, value: str) -> None:
        if value:
            if name not in self._details:
                self._details[name] = _SEED.copy()
            self._details[name].update(_frame(value))

    def digests(self) -> Digests:
        details = {name: h.hexdigest()[:_DETAIL_DIGITS] for name, h in self._details.items()}
        return Digests(self._content.hexdigest()[:_CONTENT_DIGITS], **details)


def digest_turn(turn: ModelTurn) -> Digests:
    return Hasher([turn]).digests()


def digest_detail(data: bytes) -> str:
    """A short digest, for telling apart things whose content is known to match."""
    hasher = _SEED.copy()
    hasher.update(data)
    return hasher.hexdigest()[:_DETAIL_DIGITS]


def digest_values(*values: Any) -> str | None:
    if not any(values):
        return None
    hasher = _SEED.copy()
    hasher.update(framed(*values))
    return hasher.hexdigest()[:_CONTENT_DIGITS]


def framed(*values: Any) -> bytes:
    """Each value goes with its type and length, so that no two lists give the same bytes."""
    return b"".join(map(_frame, values))


def _frame(value: Any) -> bytes:
    is_text = isinstance(value, str)
    data = utf8(value if is_text else _ENCODER.encode(value))
    return b"%d %d:%b" % (is_text, len(data), data)


@lru_cache(maxsize=64)
def _input_heading(role: str) -> bytes:
    return framed("input", role)


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        # A surrogate pair that was streamed in halves comes back as one character.
        joined = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        return joined.encode("utf-8", "surrogatepass")


def squeezed(text: str) -> str:
    return "".join(text.split())


def canonical_arguments(arguments: Any) -> str:
    """The same for every way to write one JSON value. A call with no arguments has `{}`."""
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else _ENCODER.encode(arguments)
    text: str = arguments.strip() or "{}"
    try:
        return _ENCODER.encode(_DECODER.decode(text))
    except (ValueError, RecursionError):
        return text  # a custom tool's free text, or broken JSON


def _number(literal: str) -> int | float:
    value = float(literal)
    return int(value) if value.is_integer() else value  # JavaScript echoes 1.0 as 1


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.model_dump() if hasattr(value, "model_dump") else repr(value)


# The standard library's, as the faster ones refuse NaN, long integers and lone surrogates.
_ENCODER = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=_as_json)
_DECODER = json.JSONDecoder(parse_float=_number, strict=False)
