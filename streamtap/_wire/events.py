"""Cuts a stream into events that keep their bytes, so that each can be held back or rewritten.

The parser in `stages` reads an event's fields. This only finds where it ends, and keeps comments
and framing, so what is not rewritten passes byte for byte.
"""

import re

_BLANK_LINE = re.compile(rb"\r?\n\r?\n|\r\r")
_LINE_END = re.compile(rb"\n")


class EventCutter:
    """Gives each server-sent event, or with `lines` each line, with the bytes that end it."""

    def __init__(self, *, lines: bool = False) -> None:
        self._ending = _LINE_END if lines else _BLANK_LINE
        self._unfinished = bytearray()

    def feed(self, chunk: bytes) -> list[bytes]:
        unfinished = self._unfinished
        # A live read is nearly always one whole event of one line.
        if not unfinished and chunk.endswith(b"\n\n") and chunk.find(b"\n") == len(chunk) - 2:
            return [chunk]
        resume = max(len(unfinished) - 3, 0)  # an ending may have begun in the last chunk
        unfinished += chunk
        events, start = [], 0
        for end in [match.end() for match in self._ending.finditer(unfinished, resume)]:
            events.append(bytes(unfinished[start:end]))
            start = end
        del unfinished[:start]
        return events

    def close(self) -> bytes:
        """What came after the last ending."""
        rest, self._unfinished = bytes(self._unfinished), bytearray()
        return rest


def pieces_of(chunk: bytes) -> list[bytes]:
    """A chunk, cut after each event that ends within it."""
    cutter = EventCutter()
    return [piece for piece in (*cutter.feed(chunk), cutter.close()) if piece]
