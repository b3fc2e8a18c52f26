"""Splits a body that is JSON, not an event stream, into its values."""

import json
import re

from .._core.deltas import JSON_EVENT, OVERSIZED_EVENT, Event
from .._core.limits import MAX_EVENT_BYTES
from .._wire.sizes import SizeLimit

_BETWEEN_ITEMS = re.compile(r"[\s,]*")


class JSONLinesParser:
    """One object on each line (NDJSON), or one object over many lines.

    Pretty-printers indent what is nested, so a brace that opens a line opens a value.
    """

    def __init__(self) -> None:
        self._value = bytearray()
        self._size = 0
        self._limit = SizeLimit(MAX_EVENT_BYTES)
        self._lines = 0  # that the value has ended so far
        self._at_line_start = True

    def feed(self, chunk: bytes) -> list[Event]:
        events: list[Event] = []
        *lines, unfinished = chunk.split(b"\n")
        for line in lines:
            self._hold(line, events)
            self._lines += 1
            self._at_line_start = True
            if self._lines == 1 and self._value[-2:].rstrip().endswith(b"}"):
                events += self.close()
            else:
                self._value += b"\n" * (self._size < self._limit.most)
                self._size += 1
        self._hold(unfinished, events)
        return events

    def close(self) -> list[Event]:
        value, oversized = bytes(self._value).strip(), self._size > self._limit.most
        self._limit = SizeLimit(MAX_EVENT_BYTES)
        self._value.clear()
        self._size = self._lines = 0
        if oversized:
            return [Event(b"", OVERSIZED_EVENT)]
        return [Event(value, JSON_EVENT)] if value else []

    def _hold(self, piece: bytes, events: list[Event]) -> None:
        if not piece:
            return
        if self._at_line_start and piece.startswith(b"{"):
            events += self.close()
        self._at_line_start = False
        self._size += len(piece)
        if self._limit.is_passed(self._size, self._value, piece):
            self._value.clear()
        else:
            self._value += piece


class JSONArrayParser:
    """An array of payloads, as Gemini streams and SGLang answers a batch. It counts as one event
    towards the size limit, and its items come out when it ends."""

    def __init__(self) -> None:
        self._body = bytearray()
        self._limit = SizeLimit(MAX_EVENT_BYTES)
        self._size = 0

    def feed(self, chunk: bytes) -> list[Event]:
        self._size += len(chunk)
        if self._limit.is_passed(self._size, self._body, chunk):
            self._body.clear()
        else:
            self._body += chunk
        return []

    def close(self) -> list[Event]:
        if self._size > self._limit.most:
            return [Event(b"", OVERSIZED_EVENT)]
        # Latin-1 maps bytes to characters one to one, so the items keep their exact bytes.
        items = _split_array(self._body.decode("latin-1"))
        self._body.clear()
        return [Event(item.encode("latin-1"), JSON_EVENT) for item in items]


def _split_array(text: str) -> list[str]:
    """The text of each object. From the first thing that is not one, the rest is one last item."""
    items = []
    decoder = json.JSONDecoder()
    at = text.find("[") + 1
    while (gap := _BETWEEN_ITEMS.match(text, at)) and text.startswith("{", at := gap.end()):
        try:
            _, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError):
            break
        items.append(text[at:end])
        at = end
    rest = text[at:].strip()
    if not items:
        return [text]
    # An array that never closes was cut, even if it was cut between two items.
    return items if rest == "]" else [*items, "[" + rest]
