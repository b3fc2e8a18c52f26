"""Rewrites a reply's body on its way to the caller, however the bytes are cut."""

import json
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import orjson

from .._core.errors import CaptureError
from .needs import Json

logger = logging.getLogger("streamtap")

_BLANK_LINE = re.compile(rb"\r?\n\r?\n")
_LINE_END = re.compile(rb"\n")
_DATA_LINE = re.compile(rb"(?m)^data: ?(.*?)\r?$")


class ReplyFilter(ABC):
    """Takes the engine's decoded body, and gives the caller's.

    A piece that cannot be rewritten passes as it is, unless the filter is strict.
    """

    strict = False

    def __init__(self, rewrite: Callable[[bytes], bytes]) -> None:
        self._unguarded = rewrite
        self._held = bytearray()
        self._logged = False

    @abstractmethod
    def feed(self, chunk: bytes) -> bytes:
        """What can be released now, which may be nothing."""

    def close(self) -> bytes:
        """The rest, once the engine's body has ended."""
        rest, self._held = bytes(self._held), bytearray()
        return self._rewrite(rest) if rest else b""

    def _rewrite(self, piece: bytes) -> bytes:
        try:
            return self._unguarded(piece)
        except Exception as error:
            if self.strict:
                raise CaptureError(f"Steering failed with {type(error).__name__}") from error
            if not self._logged:
                self._logged = True
                logger.error("A reply could not be rewritten; it goes on", exc_info=error)
            return piece


class WholeFilter(ReplyFilter):
    """For a body that is one JSON value."""

    def feed(self, chunk: bytes) -> bytes:
        self._held += chunk
        return b""


class StreamFilter(ReplyFilter):
    """Gives `rewrite` each server-sent event, or each line, with the bytes that end it.

    Unlike a parser it keeps comments and framing, so what is not rewritten passes byte for byte.
    """

    def __init__(
        self,
        rewrite: Callable[[bytes], bytes],
        *,
        lines: bool = False,
        release: Callable[[], bytes] = bytes,
    ) -> None:
        super().__init__(rewrite)
        self._release = release  # gives what `rewrite` has kept back, when the body ends
        self._ending = _LINE_END if lines else _BLANK_LINE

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
        return super().close() + self._release()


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
