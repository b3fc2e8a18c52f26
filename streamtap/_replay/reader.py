"""Reads a log's lines as items: through the forms, then as events, and again inside records.

    {"log": "INFO data: {...}\\n", "time": ...}     the log's `_LineReader` finds a record,
            "INFO data: {...}\\n"                   whose `_Field` makes lines of its text,
                  data: {...}                      which a `_LineReader` of its own reads.

Most of a log is one response's tokens, event after event, each wrapped as the one before. Those
need none of this: `plain_events` gives them unparsed, for a capture to read in one go.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from .._core.deltas import JSON_EVENT, Event
from .._core.json import loads
from .authors import Process
from .decoding import line_batches
from .events import EventReader
from .forms import Unread, Unwrapped, Unwrapper
from .items import Asked, Item, PayloadItems, event_of, skipped_item
from .options import Options
from .pieces import Pieces
from .records import Envelope, Held, RecordReader
from .round_trips import RoundTrip

_MAX_DEPTH = 4  # records within records: a shipper's, Docker's, the program's
_TOO_DEEP = "a record that is nested too deep"
_MAX_FIELDS = 1024
# Fields in which a program writes all its messages, and not only the chunks of a stream.
_MESSAGE_KEYS = frozenset({"msg", "message", "MESSAGE", "log", "event", "text", "textPayload"})


class _Shared(NamedTuple):
    """What all the line readers of one log have in common."""

    payloads: PayloadItems
    arrays: Iterator[int]
    """Gives each JSON array its number."""
    event_bytes: int


class LogReader:
    """An iterator of one log's items."""

    def __init__(self, chunks: Iterator[bytes], options: Options) -> None:
        shared = _Shared(PayloadItems(options.own_dialect), count(1), options.limits.event_bytes)
        self._batches = line_batches(chunks, shared.event_bytes)
        self._reader = _LineReader(shared, depth=0)
        self._ready: deque[Item] = deque()
        self._lines: list[bytes | None] = []
        self._before = 0  # how many lines came before those
        self._at = 0
        self._ended = False
        self._plain: list[Event] = []
        self._plain_ends: list[int] = []
        """The place in `_lines` after each plain event."""
        self._plain_after: dict[int, int] = {}
        """For each such place, the index of the next plain event."""

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        while not self._ready:
            if self._at < len(self._lines):
                self._at += 1
                self._ready += self._reader.read(self._line, self._lines[self._at - 1])
            elif (lines := next(self._batches, None)) is not None:
                self._before, self._lines, self._at = self._line, lines, 0
                self._plain_after = {}
            elif self._ended:
                raise StopIteration
            else:
                self._ended = True
                self._ready += self._reader.close(self._line)
        return self._ready.popleft()

    @property
    def _line(self) -> int:
        """The number of the last line that was read."""
        return self._before + self._at

    def plain_events(self) -> tuple[list[Event], int]:
        """Events, and the index of the next to come, for as long as the log is a plain stream.

        They are not parsed. A caller that can read some of them at once then calls `skip_to`.
        """
        if self._ready or not self._reader.is_idle:
            return [], 0
        if self._at not in self._plain_after:
            to_come = map(self._lines.__getitem__, range(self._at, len(self._lines)))
            lines = self._reader.plain_lines(to_come)
            self._plain, self._plain_ends = _plain_events(lines, self._at)
            self._plain_after = {end: at for at, end in enumerate([self._at, *self._plain_ends])}
        return self._plain, self._plain_after[self._at]

    def skip_to(self, index: int) -> Item:
        """Pass over the plain events before this one, and return the last of them as an item.

        Raises `Unreadable` if that one is not JSON. The events are passed over all the same.
        """
        self._at = self._plain_ends[index - 1]
        return self._reader.plain_item(self._line, self._plain[index - 1])


def _plain_events(lines: Iterable[bytes | None], start: int) -> tuple[list[Event], list[int]]:
    """The events up to the first line of any other kind, and the place after each."""
    events, ends, name = [], [], "message"
    for after, line in enumerate(lines, start + 1):
        if line is None:
            break
        if line[:7] == b"data: {":
            events.append(Event(line[6:], name))
            ends.append(after)
            name = "message"
        elif name != "message":  # a name with no data after it
            break
        elif line[:7] == b"event: ":
            name = line[7:].decode(errors="replace").strip()
        elif line:
            break
    return events, ends


class _LineReader:
    """Reads the lines of a log, or those that one field of its records holds."""

    def __init__(self, shared: _Shared, depth: int) -> None:
        self._shared, self._depth = shared, depth
        self._forms = Unwrapper()
        self._events = EventReader(
            shared.payloads, shared.arrays, self._read_record, shared.event_bytes
        )
        self._records = RecordReader(shared.payloads.is_payload)
        self._fields: dict[object, _Field] = {}
        """By path and author, with the longest unused first."""
        self._has_records = False
        self._last: tuple[Envelope, _Field] | None = None
        """Set if the last line was a record that held an event as text, and nothing else."""

    @property
    def is_idle(self) -> bool:
        """Whether nothing is half read, here or in the field that the last line added to."""
        if self._forms.busy or not self._events.is_between_events:
            return False
        return self._last is None or self._last[1].is_idle

    def read(self, number: int, line: bytes | None) -> list[Item]:
        self._last = None
        if line is None:
            return list(self._events.read(number, None))
        return self._read_unwrapped(number, self._forms.unwrap(line))

    def close(self, number: int) -> list[Item]:
        items = self._read_unwrapped(number, self._forms.flush())
        items += self._events.close()
        for field in self._fields.values():
            items += field.close()
        return items

    def plain_lines(self, lines: Iterable[bytes | None]) -> Iterable[bytes | None]:
        """The line inside each of these, for as long as they are wrapped as the last one was."""
        if self._last is not None:
            envelope, field = self._last
            return field.reader.plain_lines(envelope.lines_in(self._forms.plain_lines(lines)))
        # With nothing to take off, there is nothing to check: a run takes only sound events.
        return self._forms.plain_lines(lines) if self._forms.knows_prefixes else lines

    def plain_item(self, number: int, event: Event) -> Item:
        """The item that `read` would give for an event among the `plain_lines`."""
        if self._last is None:
            return self._shared.payloads.of(loads(event.data), event, number, 0, bare=False)
        _, field = self._last
        return field.reader.plain_item(number, event).written_by(field.process)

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
            items = [item for held in found for item in self._read_held(held, record, number)]
        except RecursionError:
            return [skipped_item(b"", number, _TOO_DEEP)]
        self._last = None
        field = self._fields.get((found[0].path, found[0].author))
        if items and field and (envelope := Envelope.of(record, found)):
            self._last = envelope, field
        return items

    def _read_held(self, held: Held, record: dict[str, Any], number: int) -> list[Item]:
        value = held.value
        if isinstance(value, RoundTrip):
            return [Item("round_trip", number, round_trip=value)]
        if isinstance(value, dict):
            event = event_of(value, "error" if record.get("event") == "error" else JSON_EVENT)
            item = self._shared.payloads.of(value, event, number, 0, bare=True)
            return _of_call([item], held.asked, held.author.process)
        if self._depth == _MAX_DEPTH:
            return [skipped_item(value, number, _TOO_DEEP)]
        return self._read_text(held, value, number)

    def _read_text(self, held: Held, text: bytes, number: int) -> list[Item]:
        items: list[Item] = []
        key = held.path, held.author
        field = self._fields.pop(key, None)
        if field is not None and field.asked != held.asked:  # another request, so another stream
            items += field.close()
            field = None
        if field is None:
            field = _Field(_LineReader(self._shared, self._depth + 1), held)
        self._fields[key] = field
        if len(self._fields) > _MAX_FIELDS:
            longest_unused = next(iter(self._fields))
            items += self._fields.pop(longest_unused).close()
        return items + field.read(number, text)


class _Field:
    """The text that one field holds, record after record."""

    def __init__(self, reader: _LineReader, first: Held) -> None:
        self.reader, self.asked, self.process = reader, first.asked, first.author.process
        self._pieces = Pieces(among_messages=first.path[-1] in _MESSAGE_KEYS)
        self._number = 0

    @property
    def is_idle(self) -> bool:
        return not self._pieces.holding and self.reader.is_idle

    def read(self, number: int, text: bytes) -> list[Item]:
        self._number = number
        return _of_call(self._items(self._pieces.add(text)), self.asked, self.process)

    def close(self) -> list[Item]:
        items = self._items(self._pieces.flush()) + self.reader.close(self._number)
        return _of_call(items, self.asked, self.process)

    def _items(self, lines: list[bytes]) -> list[Item]:
        return [item for line in lines for item in self.reader.read(self._number, line)]


def _of_call(items: list[Item], asked: Asked | None, process: Process) -> list[Item]:
    if process:
        items = [item.written_by(process) for item in items]
    return items if asked is None else [replace(item, asked=asked) for item in items]
