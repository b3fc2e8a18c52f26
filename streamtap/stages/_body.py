"""Leniency, kept beside the strict parser: the forms that response bodies really take."""

import re
from collections.abc import Sequence

from .._core.deltas import NOISE_EVENT, Event
from ._json_body import JSONArrayParser, JSONLinesParser
from ._sse import BOM, SSEParser

_PREVIEW_BYTES = 80
_PADDING = re.compile(rb"(?:\s+|%s)*+" % BOM)


class BodyParser:
    """Turns any response body into events: an event stream, NDJSON, a JSON object or an array.

    Unlike `SSEParser`, it keeps a last event that has no blank line after it.
    """

    def __init__(self) -> None:
        self._parser: SSEParser | JSONLinesParser | JSONArrayParser | None = None
        self._start = b""
        self._quiet = True  # no event so far

    def feed(self, chunk: bytes) -> list[Event]:
        """Take bytes, cut anywhere, and return the events that they complete."""
        events: list[Event] = []
        self._feed_all((chunk,), events)
        return events

    def _feed_all(self, chunks: Sequence[bytes], events: list[Event]) -> None:
        for chunk in chunks:
            if self._quiet or self._parser is None:
                events += self._feed_opening(chunk)
            else:
                events += self._parser.feed(chunk)

    def close(self) -> list[Event]:
        """The body has ended: return the events that were still held."""
        events = self._parser.close() if self._parser else []
        if self._quiet and not events and self._start:
            events = [Event(self._start, NOISE_EVENT)]
        self._parser, self._start = None, b""
        return events

    def _feed_opening(self, chunk: bytes) -> list[Event]:
        if self._parser is None:
            chunk = _PADDING.sub(b"", self._start + chunk, count=1)
            if BOM.startswith(chunk):
                self._start = chunk
                return []
            self._start = b""
            self._parser = _parser_for(chunk)
        self._start += chunk[: _PREVIEW_BYTES - len(self._start)]
        events = self._parser.feed(chunk)
        self._quiet = not events
        return events


def _parser_for(opening: bytes) -> SSEParser | JSONLinesParser | JSONArrayParser:
    if opening.startswith(b"{"):
        return JSONLinesParser()
    if opening.startswith(b"["):
        return JSONArrayParser()
    return _LenientSSEParser()


class _LenientSSEParser(SSEParser):
    """Also surfaces what the standard ignores but a server meant, or damage left behind."""

    def __init__(self) -> None:
        super().__init__()
        self._stray = bytearray()
        self._comment = b""
        self._unknown = b""
        self._error = b""

    def close(self) -> list[Event]:
        return self.feed(b"\n\n")

    def _read_other(self, line: bytes) -> None:
        if line.startswith(b":"):
            self._comment = line[1:]
        elif line.startswith(b"error:") and not self._stray:
            self._error = line[6:].strip()  # llama.cpp's of 2025, in place of `data:`
        elif self._stray or b"{" in line:
            # JSON outside a data field: Gemini's errors, or an event whose `data:` was damaged.
            self._stray += line + b"\n"
        elif not line.startswith(b"retry:"):
            self._unknown = line

    def _dispatch(self, events: list[Event]) -> None:
        if self._name == "error" and not self._data:
            self._data.append(self._comment)  # older Dynamo puts the reason in a comment
        if self._unknown and len(self._data) > 1:
            # JSON over many lines can lose one and stay valid. With this after it, it cannot.
            self._data.append(self._unknown)
        super()._dispatch(events)
        if self._error:
            events.append(Event(self._error, "error"))
        if self._stray:
            events.append(Event(bytes(self._stray)))
            self._stray.clear()
        self._comment = self._unknown = self._error = b""
