"""Rewrites a reply's body on its way to the caller, however the bytes are cut."""

import json
import re
from collections.abc import Callable
from typing import Any, Protocol

import orjson

from .needs import Json

_BLANK_LINE = re.compile(rb"\r?\n\r?\n")
_LINE_END = re.compile(rb"\n")
_DATA_LINE = re.compile(rb"(?m)^data: ?(.*?)\r?$")


class ReplyFilter(Protocol):
    """Takes the engine's decoded body, and gives the caller's."""

    def feed(self, chunk: bytes) -> bytes:
        """What can be released now, which may be nothing."""

    def close(self) -> bytes:
        """The rest, once the engine's body has ended."""


class WholeFilter:
    """For a body that is one JSON value."""

    def __init__(self, rewrite: Callable[[bytes], bytes]) -> None:
        self._rewrite = rewrite
        self._held = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        self._held += chunk
        return b""

    def close(self) -> bytes:
        body, self._held = bytes(self._held), bytearray()
        return self._rewrite(body) if body else b""


class StreamFilter:
    """Gives `rewrite` each server-sent event, or each line, with the bytes that end it.

    Unlike a parser it keeps comments and framing, so what is not rewritten passes byte for byte.
    """

    def __init__(self, rewrite: Callable[[bytes], bytes], *, lines: bool = False) -> None:
        self._rewrite = rewrite
        self._ending = _LINE_END if lines else _BLANK_LINE
        self._held = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        held = self._held
        # A live read is nearly always one whole event of one line.
        if not held and chunk.endswith(b"\n\n") and chunk.find(b"\n") == len(chunk) - 2:
            return self._rewrite(chunk)
        resume = max(len(held) - 3, 0)  # an ending may have begun in the last chunk
        held += chunk
        pieces, start = [], 0
        for end in [match.end() for match in self._ending.finditer(held, resume)]:
            pieces.append(self._rewrite(bytes(held[start:end])))
            start = end
        del held[:start]
        return b"".join(pieces)

    def close(self) -> bytes:
        rest, self._held = bytes(self._held), bytearray()
        return self._rewrite(rest) if rest else b""


def data_span(event: bytes) -> tuple[int, int]:
    """Where an event's data lies. It is empty for a comment. Engines write it on one line."""
    if event.startswith(b"data: ") and event.endswith(b"}\n\n"):
        return 6, len(event) - 2
    found = _DATA_LINE.search(event)
    return found.span(1) if found else (0, 0)


def edited(data: bytes, edit: Callable[[Json], bool]) -> bytes | None:
    """JSON after `edit` has changed it in place, or `None` if that says to drop it.

    What is not JSON, such as `[DONE]`, comes back as it is.
    """
    dumps: Callable[[Any], bytes] = orjson.dumps
    try:
        value = orjson.loads(data)
    except orjson.JSONDecodeError:
        try:  # engines send -Infinity and lone surrogates, which only this library keeps
            value, dumps = json.loads(data), _dumps_leniently
        except (ValueError, RecursionError):
            return data
    if type(value) is dict:
        return dumps(value) if edit(value) else None
    if type(value) is list:  # the replies to a batch
        return dumps([item for item in value if type(item) is not dict or edit(item)])
    return data


def dumps(value: Any) -> bytes:
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:  # a lone surrogate, or an integer of over 64 bits
        return _dumps_leniently(value)


def _dumps_leniently(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
