"""The unit that both stores hold: one line of JSON that carries its own checksum.

    {"crc32":"1c291ca3","kind":"record","id":"...","rollout":"7","key":"...","body":{...}}

Everything needed to file an entry comes before `body`, so that a scan need not parse the bulk.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from zlib import crc32

import msgspec

from ..._core.values import encode_json, from_json
from ..errors import Damaged

START = re.compile(rb'\{"crc32":"[0-9a-f]{8}","kind":"')
_CHECKED_FROM = len(b'{"crc32":"00000000",')
_BODY = b',"body":'  # cannot occur inside a JSON string, where a quote is escaped


class Head(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    kind: str
    """`begin`, `record`, `raw`, `withdrawn`, `episode` or `retired`. Readers skip any other."""
    id: str
    rollout: str | None = None
    response_id: str | None = None
    key: str | None = None
    """What later prompts call this record. Unlike its id, it is new each time it is written."""
    clues: str | None = None
    """The hashes by which a later request finds this record (see `lookup_keys`)."""
    stream: str | None = None
    """With `number`, the position of an `episode` entry (see `episode_entries`)."""
    number: int | None = None
    file: str | None = None
    """In a file's first entry, the name that its writer gave it. So no two files begin alike."""


_HEAD = msgspec.json.Decoder(Head)


class Entry(NamedTuple):
    head: Head
    line: bytes
    """Without a line end."""
    file: int = 0
    """Tells apart the files that one reader's entries come from."""

    @property
    def crc(self) -> int:
        return int(self.line[10:18], 16)

    def body(self) -> Any:
        return msgspec.json.decode(self.body_text())

    def body_text(self) -> memoryview:
        return memoryview(self.line)[self.line.index(_BODY) + len(_BODY) : -1]

    def with_head(self, **changes: Any) -> "Entry":
        return _assemble(msgspec.structs.replace(self.head, **changes), self.body_text())


def make_entry(head: Head, body: Any) -> Entry:
    return _assemble(head, msgspec.json.encode(body))


def _assemble(head: Head, body: bytes | memoryview) -> Entry:
    fields = encode_json(head)
    checked = b"".join((fields[1:-1], _BODY, body, b"}"))
    return Entry(head, b'{"crc32":"%08x",%b' % (crc32(checked), checked))


def parse_entry(line: bytes, file: int = 0) -> Entry:
    if not START.match(line):
        raise Damaged("it is not a ledger entry")
    if line[10:18] != b"%08x" % crc32(memoryview(line)[_CHECKED_FROM:]):
        raise Damaged("its checksum does not match")
    try:
        fields = line[: line.index(_BODY)] + b"}"
        try:
            return Entry(_HEAD.decode(fields), line, file)
        except msgspec.ValidationError:  # a label that JSON cannot carry is a tagged object
            return Entry(from_json(msgspec.json.decode(fields), Head), line, file)
    except (ValueError, TypeError) as error:
        raise Damaged(str(error)) from error


def salvage(line: bytes, file: int = 0) -> Iterator[tuple[int, Entry]]:
    """The sound entries in any line, with their offsets. A lost line end joins two."""
    with suppress(Damaged):
        yield 0, parse_entry(line.rstrip(), file)
        return
    starts = [found.start() for found in START.finditer(line)]
    for start, end in zip(starts, [*starts[1:], len(line)], strict=False):
        try:
            yield start, parse_entry(line[start : line.rfind(b"}", start, end) + 1], file)
        except Damaged:
            continue
