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
        while end := self._end_of_event(max(start, resume)):
            events.append(bytes(unfinished[start:end]))
            start = end
        del unfinished[:start]
        return events

    def _end_of_event(self, start: int) -> int | None:
        """A pattern is slow to pass a prompt's ids, so `find` takes it to the line's end."""
        text = self._unfinished
        feed = text.find(b"\n", start)
        carriage_return = text.find(b"\r", start, len(text) if feed < 0 else feed)
        line_end = feed if carriage_return < 0 else carriage_return
        ending = None if line_end < 0 else self._ending.search(text, line_end)
        return ending and ending.end()

    def close(self) -> bytes:
        """What came after the last ending."""
        rest, self._unfinished = bytes(self._unfinished), bytearray()
        return rest


def pieces_of(chunk: bytes) -> list[bytes]:
    """A chunk, cut after each event that ends within it."""
    cutter = EventCutter()
    return [piece for piece in (*cutter.feed(chunk), cutter.close()) if piece]
