"""Rewrites a reply's body on its way to the caller, however the bytes are cut."""

import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable

from .._core.errors import CaptureError
from .._core.json import Unreadable, loads_to_rewrite
from .._wire.events import EventCutter
from .needs import Json

logger = logging.getLogger("streamtap")

_DATA_LINE = re.compile(rb"(?m)^data: ?(.*?)\r?$")


class ReplyFilter(ABC):
    """Takes the engine's decoded body, and gives the caller's.

    A piece that cannot be rewritten passes as it is, unless the filter is strict.
    """

    strict = False
    content_type: str | None = None
    """That of what it gives, if that is not the engine's."""

    def __init__(self, rewrite: Callable[[bytes], bytes]) -> None:
        self._unguarded = rewrite
        self._logged = False

    @abstractmethod
    def feed(self, chunk: bytes) -> bytes:
        """What can be released now, which may be nothing."""

    @abstractmethod
    def close(self) -> bytes:
        """The rest, once the engine's body has ended."""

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

    def __init__(self, rewrite: Callable[[bytes], bytes]) -> None:
        super().__init__(rewrite)
        self._body = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        self._body += chunk
        return b""

    def close(self) -> bytes:
        body, self._body = bytes(self._body), bytearray()
        return self._rewrite(body) if body else b""


class StreamFilter(ReplyFilter):
    """Gives `rewrite` each server-sent event, or each line, with the bytes that end it."""

    def __init__(
        self,
        rewrite: Callable[[bytes], bytes],
        *,
        lines: bool = False,
        release: Callable[[], bytes] = bytes,
    ) -> None:
        super().__init__(rewrite)
        self._release = release  # gives what `rewrite` has kept back, when the body ends
        self._cutter = EventCutter(lines=lines)

    def feed(self, chunk: bytes) -> bytes:
        return b"".join(map(self._rewrite, self._cutter.feed(chunk)))

    def close(self) -> bytes:
        rest = self._cutter.close()
        return (self._rewrite(rest) if rest else b"") + self._release()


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
    try:
        value, write = loads_to_rewrite(data)
    except Unreadable:
        return data
    if type(value) is dict:
        return write(value) if edit(value) else None
    if type(value) is list:  # the replies to a batch
        return write([item for item in value if type(item) is not dict or edit(item)])
    return data
