"""Reads lines as events.

A log cannot be trusted to keep the blank lines that end events, so here an event ends where its
JSON does. Whatever looks like part of an event and cannot be read is passed on as damaged.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._core.deltas import JSON_EVENT, KEEP_ALIVES, OVERSIZED_EVENT, Event
from .._core.json import Unreadable, loads
from .._wire.dialects import recognise
from .._wire.sizes import SizeLimit
from .braces import Braces
from .forms.terminal import STATUS_LINE
from .items import Item, PayloadItems, damaged_item, skipped_item, text_item

ReadRecord = Callable[[dict[str, Any], int], list[Item] | None]

_ARRAY_START = re.compile(rb"\[\s*(?=\{|$)")
_GAP = re.compile(rb"(?:[\s,]|%b)*+" % BOM_UTF8)
# Files are joined with `cat`, and one that was cut has no line end.
_GLUED = re.compile(rb'data: ?\{\s*"\w|event: ?[\w.-]+\s*$|HTTP/[123](?:\.\d)? \d{3}[\w ]*$')
_BROKEN = (
    "an event that is broken over lines, by a terminal that wraps them or by other output in its "
    "middle; save the stream alone, with `>` or `-o`"
)
_WRITTEN_LINE_END = re.compile(rb"\\[nr]|#01[25]")  # syslog writes the second kind


def _parsed(data: bytes) -> Any:
    try:
        return loads(data)
    except Unreadable:
        return None


def _is_whole_payload(line: bytes) -> bool:
    if not line.startswith(b"{"):
        return False
    payload = _parsed(line.rstrip(b", "))
    return isinstance(payload, dict) and recognise(payload) is not None


class _Value:
    """A JSON object that has not ended yet."""

    def __init__(self, line: int, limit: int, *, bare: bool) -> None:
        self.line = line
        self.bare = bare
        self.braces = Braces()
        self.text = bytearray()
        self.indented = False
        self._limit = SizeLimit(limit)

    @property
    def is_oversized(self) -> bool:
        return self._limit.is_passed(len(self.text), self.text)


class EventReader:
    """`arrays` numbers the JSON arrays. `read_record` is offered each object with no `data:`."""

    def __init__(
        self,
        payloads: PayloadItems,
        arrays: Iterator[int],
        read_record: ReadRecord,
        event_bytes: int,
    ) -> None:
        self._event_bytes = event_bytes
        self._payloads, self._arrays, self._read_record = payloads, arrays, read_record
        self._line = 0
        self._name = ""
        self._comment = self._complaint = b""
        self._value: _Value | None = None
        self._array = 0
        self._broken_at = -2
        """The last line that ended in the middle of a string, or only went on with that."""

    @property
    def is_between_events(self) -> bool:
        return not (self._value or self._name or self._array or self._complaint)

    def read(self, number: int, line: bytes | None) -> Iterable[Item]:
        self._line = number
        if line is not None and self.is_between_events:
            if not line:
                return ()
            if line.startswith(b"data: {") and (payload := _parsed(data := line[6:])) is not None:
                return (self._payloads.of(payload, Event(data), number, 0, bare=False),)
        return self._read_in_full(number, line)

    def _read_in_full(self, number: int, line: bytes | None) -> Iterator[Item]:
        complaint, self._complaint = self._complaint, b""
        if complaint and line == b"":
            yield damaged_item(Event(complaint, "error"), number - 1)
        elif line is None:
            yield from self._give_up()
            yield damaged_item(Event(b"", OVERSIZED_EVENT), number)
        elif self._value is not None and self._continues(self._value, line):
            yield from self._scan(line if self._value.bare else line.removeprefix(b"data:"), 0)
        else:
            if self._value is not None:
                yield from self._give_up()
            if line or self._name:
                yield from self._scan(line, 0)

    def close(self) -> Iterator[Item]:
        yield from self._give_up()
        yield from self._end_event()
        yield from self._abandon_array()

    def _continues(self, value: _Value, line: bytes) -> bool:
        """Whether a line is more of an object that is open, or shows that the object was cut."""
        if not line.strip():
            return value.bare  # in a stream, a blank line ends the event
        if line.startswith(b"event:") or STATUS_LINE.match(line):
            return False
        if line.startswith(b"data:"):  # an event may have several such lines
            if value.bare:
                return False
            line = line[5:].removeprefix(b" ")
        if line.startswith(b"[DONE]"):
            return False
        if value.indented and line.rstrip() in (b"{", b"[{"):
            return False  # only the start of the next object is so far left
        value.indented |= line[:1].isspace()
        return not _is_whole_payload(line)

    def _scan(self, line: bytes, at: int | None) -> Iterator[Item]:
        """Read one thing after another, as several can share a line."""
        if not line.strip() and self._value is None:
            yield from self._end_event()
        items: list[Item] = []
        while at is not None and at < len(line):
            if self._value is None:
                at = self._read_start(line, at, items)
            else:
                at = self._read_value(self._value, line, at, items)
            yield from items
            items.clear()

    def _read_start(self, line: bytes, at: int, items: list[Item]) -> int | None:
        """Return where to go on, or `None` at the line's end. So does `_read_value`."""
        whole_line = at == 0
        if not line.startswith(b"data:", at) and (gap := _GAP.match(line, at)):
            at = gap.end()
        if line.startswith(b"data:", at):
            items += self._abandon_array()
            return self._read_data(line, at + 5 + line.startswith(b" ", at + 5), items)
        if line.startswith(b"{'", at) and b"'data:" in line:  # its text is escaped once more
            items.append(text_item(line[at:], self._line))
            return None
        if line.startswith(b"{", at):
            return self._open_value(line, at, items, bare=True)
        if line.startswith(b"[DONE]", at):
            return self._read_data(line, at, items)
        if whole_line and line.startswith(b"error:", at):
            return self._read_error(line, at + len(b"error:"), items)
        if array := _ARRAY_START.match(line, at):
            items += self._abandon_array()
            self._array = next(self._arrays)
            return array.end()
        if self._array and line.startswith(b"]", at):
            self._array = 0
            return at + 1
        items += self._read_other(line[at:], whole_line=whole_line)
        return None

    def _read_error(self, line: bytes, at: int, items: list[Item]) -> int | None:
        """llama.cpp's field, in place of `data:`. Programs complain in the same words, so one that
        is not JSON counts only as an event of its own, with a blank line after it."""
        if line[at:].lstrip().startswith(b"{"):
            self._name = "error"
            return self._open_value(line, at, items, bare=False)
        if self._payloads.framed:
            self._complaint = line[at:].strip()
        else:
            items.append(text_item(line, self._line))
        return None

    def _read_data(self, line: bytes, at: int, items: list[Item]) -> int | None:
        if line.startswith(b"{", at) or line[at:].lstrip().startswith(b"{"):
            return self._open_value(line, at, items, bare=False)
        data = line[at:].strip()
        if data.startswith(b"[DONE]"):
            items.append(Item("done", self._line, self._event(b"[DONE]", bare=False)))
            return line.index(b"]", at) + 1
        if self._name in KEEP_ALIVES:
            self._name = ""
        elif data:
            event, glued = self._event(data, bare=False), bool(_GLUED.search(data))
            items.append(damaged_item(event, self._line, glued=glued))
        return None

    def _read_other(self, text: bytes, *, whole_line: bool) -> Iterator[Item]:
        if text.startswith(b"event:"):
            yield from self._end_event()
            name, glued, _ = text[6:].partition(b"data:")
            self._name = name.strip().decode(errors="replace")
            if glued:
                yield from self._scan(text, 6 + len(name))
        elif text.startswith(b":"):
            self._comment = text[1:]
        elif status := STATUS_LINE.match(text):
            yield from self._abandon_array()
            yield Item("status", self._line, http_status=int(status[1]))
        elif _is_part_of_json(text, whole_line=whole_line) or self._ends_broken_text(text):
            yield damaged_item(self._event(text, bare=False), self._line, self._array)
            if self._broken_at == self._line - 1:
                yield skipped_item(text, self._line, _BROKEN)
            elif end := _WRITTEN_LINE_END.match(text):
                what = f"events whose line ends are written as `{end[0].decode()}`"
                yield skipped_item(text, self._line, what)
        elif text and not text.startswith((b"id:", b"retry:")):
            if self._broken_at == self._line - 1:
                self._broken_at = self._line  # a long text may be wrapped many times
            item = text_item(text, self._line)
            if whole_line or item.kind == "skipped":  # a remark after an event is nothing
                yield item

    def _ends_broken_text(self, text: bytes) -> bool:
        return self._broken_at == self._line - 1 and b'"}' in text and text.endswith(b"}")

    def _open_value(self, line: bytes, at: int, items: list[Item], *, bare: bool) -> int | None:
        # Nearly every value fills its line. Trying that for each of many on one line is quadratic.
        if at <= len(b"data: ") and (payload := _parsed(data := line[at:])) is not None:
            items += self._items(payload, data, self._line, bare=bare)
            return None
        self._value = _Value(self._line, self._event_bytes, bare=bare)
        return at

    def _read_value(self, value: _Value, line: bytes, at: int, items: list[Item]) -> int | None:
        end = value.braces.end_in(line, at)
        if end is not None:
            data = bytes(value.text) + line[at:end]
            if (payload := _parsed(data)) is not None:
                self._value = None
                items += self._items(payload, data, value.line, bare=value.bare)
                return end
        # `data: {"id": "a", "chodata: {"id": "b", ...}`: the damage stops where the next begins.
        if glued := _GLUED.search(line, at + 1):
            value.text += line[at : glued.start()] + b"\n"
            items += self._give_up(glued=True)
            return glued.start()
        stop = end if self._array else None  # in an array, the next item may still be sound
        value.text += line[at:stop] + b"\n"
        if value.braces.in_string:  # which no JSON is, at the end of a line
            self._broken_at = self._line
        is_hopeless = value.braces.in_string or value.braces.too_deep or value.is_oversized
        if end is not None or is_hopeless:
            items += self._give_up()
        return stop

    def _items(self, payload: Any, data: bytes, line: int, *, bare: bool) -> list[Item]:
        if bare and (held := self._read_record(payload, line)) is not None:
            return held
        event = Event(data, JSON_EVENT) if bare else self._event(data, bare=False)
        return [self._payloads.of(payload, event, line, self._array, bare=bare)]

    def _event(self, data: bytes, *, bare: bool) -> Event:
        name, self._name = self._name, ""
        return Event(data, name or (JSON_EVENT if bare else "message"))

    def _give_up(self, *, glued: bool = False) -> Iterator[Item]:
        value, self._value = self._value, None
        if value is None:
            return
        data = bytes(value.text).strip()
        if value.bare:
            data = _up_to_bad_byte(data)
        if value.is_oversized:
            yield damaged_item(Event(b"", OVERSIZED_EVENT), value.line, self._array)
        elif value.bare and not data.lstrip(b"{ \n\t").startswith(b'"'):
            yield text_item(data, value.line)  # a Python dict, or a title in braces
        else:
            yield damaged_item(
                self._event(data, bare=value.bare), value.line, self._array, glued=glued
            )

    def _end_event(self) -> Iterator[Item]:
        if self._name == "error":  # with no data: older Dynamo puts the reason in a comment
            yield damaged_item(Event(self._comment, "error"), self._line)
        self._name, self._comment = "", b""

    def _abandon_array(self) -> Iterator[Item]:
        """An array that never closes was cut, even if it was cut between two items."""
        array, self._array = self._array, 0
        if array:
            yield damaged_item(Event(b"["), self._line, array)


def _up_to_bad_byte(data: bytes) -> bytes:
    """A dialect skips fields that it does not know, so would see no damage in a logger's record."""
    try:
        data.decode()
    except UnicodeDecodeError as error:
        return data[: error.end]
    return data


def _is_part_of_json(text: bytes, *, whole_line: bool) -> bool:
    """The tail of an event whose start is lost."""
    if text.startswith((b"* ", b"> ", b"< ")):
        return False
    return b'":' in text and (text.rstrip().endswith((b"}", b",")) or not whole_line)
