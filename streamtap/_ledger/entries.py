"""The unit that both stores hold: one line of JSON that carries its own checksum.

    {"crc32":"1c291ca3","kind":"record","id":"...","rollout":"7","key":"...","body":{...}}

Everything needed to file an entry comes before `body`, so that a scan need not parse the bulk.
"""

import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple
from zlib import crc32

import msgspec

from .._core.values import from_json, to_json
from .errors import Damaged

START = re.compile(rb'\{"crc32":"[0-9a-f]{8}","kind":"')
_CHECKED_FROM = len(b'{"crc32":"00000000",')
_BODY = b',"body":'  # cannot occur inside a JSON string, where a quote is escaped

Field = Literal["rollout", "response_id"]
Match = tuple[Field, str | None]
"""Selects the entries whose field has this value."""


class Head(msgspec.Struct, frozen=True):
    kind: str
    """`begin`, `record` or `raw`. Readers skip any other."""
    id: str
    rollout: str | None = None
    response_id: str | None = None
    key: str | None = None
    """What later prompts call this record. Unlike its id, it is new each time it is written."""

    def matches(self, match: Match | None) -> bool:
        return match is None or getattr(self, match[0]) == match[1]


class Entry(NamedTuple):
    head: Head
    line: bytes
    """Without a line end."""

    def body(self) -> Any:
        return msgspec.json.decode(memoryview(self.line)[self.line.index(_BODY) + len(_BODY) : -1])


def make_entry(head: Head, body: Any) -> Entry:
    fields = msgspec.json.encode(to_json(head))[1:-1]
    checked = b"%b%b%b}" % (fields, _BODY, msgspec.json.encode(body))
    return Entry(head, b'{"crc32":"%08x",%b' % (crc32(checked), checked))


def parse_entry(line: bytes) -> Entry:
    if not START.match(line):
        raise Damaged("it is not a ledger entry")
    if line[10:18] != b"%08x" % crc32(memoryview(line)[_CHECKED_FROM:]):
        raise Damaged("its checksum does not match")
    try:
        fields = msgspec.json.decode(line[: line.index(_BODY)] + b"}")
        return Entry(from_json(fields, Head), line)
    except (ValueError, TypeError) as error:
        raise Damaged(str(error)) from error


def salvage(line: bytes) -> Iterator[tuple[int, Entry]]:
    """The sound entries in a damaged line, with their offsets: a lost line end joins two."""
    starts = [found.start() for found in START.finditer(line)]
    for start, end in zip(starts, [*starts[1:], len(line)], strict=False):
        try:
            yield start, parse_entry(line[start : line.rfind(b"}", start, end) + 1])
        except Damaged:
            continue
