"""Server-sent events, parsed as the WHATWG standard says (HTML, section 9.2.6).

Each byte is scanned in the call that brings it and never again, and at most one event is held.
`_read_lines` is the whole algorithm; the methods above it are shortcuts for the usual shapes.
"""

from .._core.deltas import OVERSIZED_EVENT, Event
from .._core.limits import MAX_EVENT_BYTES
from .._wire.sizes import SizeLimit

BOM = b"\xef\xbb\xbf"
# As integers, because `13 in chunk` is several times faster than `b"\r" in chunk`.
LF, CR = 10, 13
_MAX_HEADINGS = _MAX_HEADING_BYTES = 128


class SSEParser:
    """Turns bytes, cut anywhere, into events.

    An event over 64 MiB, or 1 GiB if it has routed experts, is replaced by an empty one named
    `streamtap.oversized`.
    """

    def __init__(self) -> None:
        self._start: bytes | None = b""  # the first bytes, while they could still be a BOM
        self._after_cr = False
        self._idle = False  # between events, with nothing held
        self._line = bytearray()
        self._data: list[bytes] = []
        self._size = 0
        self._limit = SizeLimit(MAX_EVENT_BYTES)
        self._name = ""
        self._id = ""
        # The names of events by the bytes before their `data: `, as learnt from `event:` lines.
        self._headings = {b"": "message"}
        self._heading = b""  # the one last seen

    def feed(self, chunk: bytes) -> list[Event]:
        """Take bytes, cut anywhere, and return the events that they complete."""
        # A live read is nearly always one whole event with one line of data.
        if self._idle and CR not in chunk and len(chunk) <= MAX_EVENT_BYTES:
            heading, _, rest = chunk.partition(b"data: ")
            data, _, ending = rest.partition(b"\n")
            if ending == b"\n" and heading in self._headings:
                return [Event(data, self._headings[heading], self._id)]
        events = self._read_blocks(self._normalise(chunk))
        self._idle = not (self._size or self._after_cr) and self._start is None
        return events

    def close(self) -> list[Event]:
        """The standard discards an event that the stream ends in."""
        return []

    def _normalise(self, chunk: bytes) -> bytes:
        """Drop a leading BOM, and make every line end LF."""
        if self._start is not None:
            chunk = self._start + chunk
            if len(chunk) < len(BOM) and BOM.startswith(chunk):
                self._start = chunk
                return b""
            self._start = None
            chunk = chunk.removeprefix(BOM)
        if not chunk:
            return chunk
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        return chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if CR in chunk else chunk

    def _read_blocks(self, text: bytes) -> list[Event]:
        """Take the usual events whole, and leave all else to `_read_lines`."""
        events: list[Event] = []
        if LF not in text:
            self._hold(text)
            return events
        if len(text) > MAX_EVENT_BYTES:
            self._read_lines(text, events)
            return events
        # Events mostly have the name of the one before. Each piece after the first follows a blank
        # line and that heading, so it opens such an event.
        opening, name = self._heading + b"data: ", self._headings[self._heading]
        separator = b"\n\n" + opening
        first, *pieces = text.split(separator)
        if not pieces:
            self._read_headed_blocks(first, events)
            return events
        self._read_headed_blocks(first + b"\n\n", events)
        last = pieces.pop()
        id = self._id
        usual = [Event(piece, name, id) for piece in pieces if LF not in piece]
        if len(usual) == len(pieces):
            events += usual
        else:
            self._read_headed_blocks(opening + separator.join(pieces) + b"\n\n", events)
        self._read_headed_blocks(opening + last, events)
        return events

    def _read_headed_blocks(self, text: bytes, events: list[Event]) -> None:
        *blocks, rest = text.split(b"\n\n")
        for block in blocks:
            heading, found, data = block.partition(b"data: ")
            if found and heading in self._headings and LF not in data and not self._size:
                events.append(Event(data, self._headings[heading], self._id))
                self._heading = heading
            else:
                self._read_lines(block + b"\n\n", events)
        self._read_lines(rest, events)

    def _read_lines(self, text: bytes, events: list[Event]) -> None:
        *lines, unfinished = text.split(b"\n")
        for line in lines:
            if self._line:
                self._hold(line)
                whole = bytes(self._line)
                self._line.clear()
                self._read_field(whole)
            elif line:
                self._size += len(line)
                self._read_field(line)
            else:
                self._dispatch(events)
        self._hold(unfinished)

    def _hold(self, piece: bytes) -> None:
        self._size += len(piece)
        if self._size <= MAX_EVENT_BYTES or not self._is_oversized(piece):
            self._line += piece
        elif piece:
            self._line[:] = b":"  # all that matters now is that the line is not blank

    def _is_oversized(self, piece: bytes) -> bool:
        return self._limit.is_passed(self._size, self._line, piece)

    def _read_field(self, line: bytes) -> None:
        if self._size > MAX_EVENT_BYTES and self._is_oversized(line):
            return
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            self._data.append(value)
        elif name == b"event":
            self._name = value.decode(errors="replace")
            if len(self._headings) < _MAX_HEADINGS and len(line) < _MAX_HEADING_BYTES:
                self._headings[line + b"\n"] = self._name or "message"
        elif name == b"id":
            if 0 not in value:
                self._id = value.decode(errors="replace")
        else:
            self._read_other(line)

    def _read_other(self, line: bytes) -> None:
        """Comments, `retry` and unknown fields mean nothing to a reader that never reconnects."""

    def _dispatch(self, events: list[Event]) -> None:
        if self._size > self._limit.most:
            events.append(Event(b"", OVERSIZED_EVENT, self._id))
        elif self._data:
            events.append(Event(b"\n".join(self._data), self._name or "message", self._id))
        if self._size > MAX_EVENT_BYTES:
            self._limit = SizeLimit(MAX_EVENT_BYTES)
        self._data.clear()
        self._size = 0
        self._name = ""
