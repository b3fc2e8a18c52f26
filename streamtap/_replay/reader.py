"""Reads a log's lines as items: through the forms, then as events, and again inside records."""

from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import Any, Self

from msgspec.structs import replace

from .._core.deltas import JSON_EVENT, Event
from .._core.limits import MAX_EVENT_BYTES
from .._wire.dialects.base import Dialect
from .authors import Process
from .decoding import line_batches
from .events import EventReader
from .forms import Unread, Unwrapped, Unwrapper
from .items import Asked, Item, PayloadItems, event_of, skipped_item
from .pieces import Pieces
from .records import Held, RecordReader
from .round_trips import RoundTrip

_MAX_DEPTH = 4  # records within records: a shipper's, Docker's, the program's
_TOO_DEEP = "a record that is nested too deep"
_MAX_FIELDS = 1024
# Fields in which a program writes all its messages, and not only the chunks of a stream.
_MESSAGE_KEYS = frozenset({"msg", "message", "MESSAGE", "log", "event", "text", "textPayload"})


class LogReader:
    """An iterator of one log's items."""

    def __init__(self, chunks: Iterator[bytes], own: type[Dialect] | None) -> None:
        self._batches = line_batches(chunks, MAX_EVENT_BYTES)
        self.payloads = PayloadItems(own)
        self._reader = _LineReader(self.payloads, count(1), depth=0)
        self._ready: deque[Item] = deque()
        self._lines: list[bytes | None] = []
        self._before = 0  # how many lines came before those
        self._at = 0
        self._ended = False
        self._plain: list[Event] = []
        self._plain_after: dict[int, int] = {}
        """For each place in `_lines` at which a plain event ends, the index of the next."""
        self._plain_ends: list[int] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        while not self._ready:
            if self._at < len(self._lines):
                self._at += 1
                self._ready += self._reader.read(self.line, self._lines[self._at - 1])
            elif (lines := next(self._batches, None)) is not None:
                self._before, self._lines, self._at = self.line, lines, 0
                self._plain_after = {}
            elif self._ended:
                raise StopIteration
            else:
                self._ended = True
                self._ready += self._reader.close(self.line)
        return self._ready.popleft()

    @property
    def line(self) -> int:
        """The number of the last line that was read."""
        return self._before + self._at

    def plain_events(self) -> tuple[list[Event], int]:
        """Events, and the index of the next to come, for as long as the log is a plain stream.

        They are not parsed. A caller that can read some of them at once then calls `skip_to`.
        """
        if self._ready or not self._reader.is_idle:
            return [], 0
        if self._at not in self._plain_after:
            self._plain, self._plain_ends = _plain_events(self._lines, self._at)
            self._plain_after = {end: at for at, end in enumerate([self._at, *self._plain_ends])}
        return self._plain, self._plain_after[self._at]

    def skip_to(self, index: int) -> None:
        self._at = self._plain_ends[index - 1]


def _plain_events(lines: list[bytes | None], start: int) -> tuple[list[Event], list[int]]:
    """The events up to the first line of any other kind, and the place after each."""
    events, ends, name = [], [], "message"
    for at in range(start, len(lines)):
        if (line := lines[at]) is None:
            break
        if line[:7] == b"data: {":
            events.append(Event(line[6:], name))
            ends.append(at + 1)
            name = "message"
        elif name != "message" or (line and line[:7] != b"event: "):
            break
        elif line:
            name = line[7:].decode(errors="replace").strip()
    return events, ends


class _LineReader:
    """Reads the lines of a log, or those that one field of its records holds."""

    def __init__(self, payloads: PayloadItems, arrays: Iterator[int], depth: int) -> None:
        self._payloads, self._arrays, self._depth = payloads, arrays, depth
        self._forms = Unwrapper()
        self._events = EventReader(payloads, arrays, self._read_record)
        self._records = RecordReader(payloads.is_payload)
        self._fields: dict[object, _Field] = {}
        self._has_records = False

    @property
    def is_idle(self) -> bool:
        return not self._forms.busy and self._events.is_between_events

    def read(self, number: int, line: bytes | None) -> list[Item]:
        if line is None:
            return list(self._events.read(number, None))
        return self._read_unwrapped(number, self._forms.unwrap(line))

    def close(self, number: int) -> list[Item]:
        items = [*self._read_unwrapped(number, self._forms.flush()), *self._events.close()]
        return items + [item for field in self._fields.values() for item in field.close()]

    def _read_unwrapped(self, number: int, lines: Unwrapped) -> list[Item]:
        items: list[Item] = []
        for line in lines:
            if isinstance(line, Unread):
                items.append(skipped_item(line.text, number, line.what))
            else:
                items += self._events.read(number, line)
        if self._has_records:  # damage in an array of records is damage to what they hold
            return [replace(item, array=0) if item.kind == "damaged" else item for item in items]
        return items

    def _read_record(self, record: dict[str, Any], number: int) -> list[Item] | None:
        """`None` if this bare object holds nothing, and so may be a payload itself."""
        try:
            if not (found := self._records.held_in(record)):
                return None
            self._has_records = True
            return [item for held in found for item in self._read_held(held, record, number)]
        except RecursionError:
            return [skipped_item(b"", number, _TOO_DEEP)]

    def _read_held(self, held: Held, record: dict[str, Any], number: int) -> list[Item]:
        path, value, asked, _, author = held
        if isinstance(value, RoundTrip):
            return [Item("round_trip", number, round_trip=value)]
        if isinstance(value, dict):
            event = event_of(value, "error" if record.get("event") == "error" else JSON_EVENT)
            item = self._payloads.of(value, event, number, 0, bare=True)
            return _of_call([item], asked, author.process)
        if self._depth == _MAX_DEPTH:
            return [skipped_item(value, number, _TOO_DEEP)]
        key = path, author
        field = self._fields.pop(key, None)
        items = field.close() if field and field.asked != asked else []
        if field is None or field.asked != asked:
            field = _Field(_LineReader(self._payloads, self._arrays, self._depth + 1), held)
        self._fields[key] = field
        if len(self._fields) > _MAX_FIELDS:
            items += self._fields.pop(next(iter(self._fields))).close()  # the longest unused
        return items + field.read(number, value)


class _Field:
    """The text that one field holds, record after record."""

    def __init__(self, reader: _LineReader, first: Held) -> None:
        self._reader, self.asked, self._process = reader, first.asked, first.author.process
        self._pieces = Pieces(among_messages=first.path[-1] in _MESSAGE_KEYS)
        self._number = 0

    def read(self, number: int, text: bytes) -> list[Item]:
        self._number = number
        return _of_call(self._items(self._pieces.add(text)), self.asked, self._process)

    def close(self) -> list[Item]:
        items = self._items(self._pieces.flush()) + self._reader.close(self._number)
        return _of_call(items, self.asked, self._process)

    def _items(self, lines: list[bytes]) -> list[Item]:
        return [item for line in lines for item in self._reader.read(self._number, line)]


def _of_call(items: list[Item], asked: Asked | None, process: Process) -> list[Item]:
    if process:
        items = [item.written_by(process) for item in items]
    return items if asked is None else [replace(item, asked=asked) for item in items]
