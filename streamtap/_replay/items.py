"""What a log holds, once its lines have been read."""

import re
from typing import Any, Literal

from msgspec import Struct

from .._core.deltas import NOISE_EVENT, Event
from .._wire.dialects import recognise
from .._wire.dialects.base import BuiltinDialect
from .._wire.dialects.choices.cues import choices_cues
from .._wire.dialects.cues import Cues, name, number
from .._wire.dialects.errors import error_in

Kind = Literal["payload", "error", "done", "damaged", "noise", "skipped", "status"]
"""`skipped` is noise with an event somewhere inside it."""

_REMEMBERED_IDS = 4096
_NO_CUES = Cues()
_ID = re.compile(rb'"(?:id|request_id|responseId|item_id)":\s*"([\w.:-]{1,200})"')
_WRAPPED_EVENT = re.compile(rb'data: ?\{\\*"')
_SHARED_KEYS = frozenset({"choices", "sequence_number"})


class Item(Struct, frozen=True, gc=False):
    kind: Kind
    line: int
    event: Event
    cues: Cues = _NO_CUES
    dialect: str | None = None
    array: int = 0
    """Which of the log's JSON arrays it is in, counted from 1."""
    counts: bool = False
    """It has the server's usage."""
    glued: bool = False
    """It is damaged because another event begins inside it."""
    http_status: int | None = None


class PayloadItems:
    """Makes items of parsed payloads."""

    def __init__(self) -> None:
        self._framed = False
        self._dialects: dict[str, type[BuiltinDialect]] = {}
        """By response id. Checking that one still fits is much quicker than detecting it."""

    def of(self, payload: Any, event: Event, line: int, array: int, *, bare: bool) -> Item:
        """`bare` JSON has no `data:` before it, and may be anything that a program logged."""
        if not isinstance(payload, dict):
            return damaged_item(event, line, array)
        if (dialect := self._dialect_of(payload)) is not None:
            cues = dialect.cues(payload)
        elif "choices" in payload:
            cues = choices_cues(payload)
        else:
            cues = Cues(name(payload.get("id")))
        # Programs log `{"error": "..."}` too. Among servers, only unframed Ollama does.
        if bare and self._framed and dialect is None and isinstance(payload.get("error"), str):
            return noise_item(event.data, line)
        if dialect is not None:
            self._framed = not bare
        if not cues.choices and (event.event == "error" or error_in(payload) is not None):
            position = number(payload.get("sequence_number"))
            cues = Cues(cues.id, position=position, numbered=position is not None)
            return Item("error", line, event, cues, None, array)
        if (
            bare
            and dialect is None
            and cues.id not in self._dialects
            and _SHARED_KEYS.isdisjoint(payload)
        ):
            return noise_item(event.data, line)
        named, counts = dialect.name if dialect else None, bool(payload.get("usage"))
        return Item("payload", line, event, cues, named, array, counts)

    def _dialect_of(self, payload: dict[str, Any]) -> type[BuiltinDialect] | None:
        if (id := name(payload.get("id"))) is None:
            return recognise(payload)
        if (known := self._dialects.get(id)) is not None and known.recognises(payload):
            return known
        if len(self._dialects) >= _REMEMBERED_IDS:
            self._dialects.clear()
        if (found := recognise(payload)) is not None:
            self._dialects[id] = found
        return found


def damaged_item(event: Event, line: int, array: int = 0, *, glued: bool = False) -> Item:
    if event.event == "error":  # its data need not be JSON
        return Item("error", line, event, array=array)
    found = _ID.search(event.data, 0, 4096)
    return Item(
        "damaged", line, event, Cues(found[1].decode() if found else None), None, array, glued=glued
    )


def noise_item(text: bytes, line: int) -> Item:
    kind: Kind = "skipped" if _WRAPPED_EVENT.search(text) else "noise"
    return Item(kind, line, Event(text[:200], NOISE_EVENT))


def status_item(http_status: int, line: int) -> Item:
    return Item("status", line, Event(b""), http_status=http_status)
