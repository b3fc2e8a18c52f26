"""Turns events into bytes in every way that the standards allow, and cuts the bytes anywhere."""

import json
from dataclasses import dataclass
from itertools import cycle

from hypothesis import strategies as st


@dataclass(frozen=True)
class Framing:
    line_end: str = "\n"
    space: str = " "
    escaped: bool = False
    """Characters outside ASCII are written as `\\u` escapes."""
    indent: int | None = None
    """With a number, a payload takes many `data` lines."""
    keep_alive: str = ""
    bom: bool = False

    def json(self, payload, indent=None):
        if isinstance(payload, str):
            return payload
        return json.dumps(payload, ensure_ascii=self.escaped, indent=indent, separators=(",", ":"))

    def whole(self, payload):
        return self.json(payload, self.indent).encode()

    def ndjson(self, events):
        end = "\r\n" if "\r" in self.line_end else "\n"
        return [(self.json(event.payload) + end).encode() for event in events]

    def sse(self, events):
        """The bytes of each event."""
        frames = [self._frame(event).replace("\n", self.line_end).encode() for event in events]
        return [b"\xef\xbb\xbf" * self.bom + frames[0], *frames[1:]]

    def _frame(self, event):
        fields = [("event", event.name)] if event.name else []
        fields += [("data", line) for line in self.json(event.payload, self.indent).split("\n")]
        lines = [f"{name}:{self.space}{value}\n" for name, value in fields]
        return "".join([self.keep_alive, *lines, "\n"])


framings = st.just(Framing()) | st.builds(
    Framing,
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    space=st.sampled_from([" ", ""]),
    escaped=st.booleans(),
    indent=st.sampled_from([None, None, None, 1]),
    keep_alive=st.sampled_from(["", ": keep-alive\n\n", ":\n", "\n", "retry: 5\n", "id: 1\n"]),
    bom=st.booleans(),
)

read_sizes = st.lists(st.integers(0, 9) | st.integers(10, 700), min_size=1, max_size=6).filter(any)
"""The sizes of successive reads, over and over. A read may be empty."""


def cut(body, sizes):
    chunks, at = [], 0
    for size in cycle(sizes):
        if at >= len(body):
            break
        chunks.append(body[at : at + size])
        at += size
    return chunks
