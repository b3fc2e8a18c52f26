"""The objects of one list in a JSON file, without holding the file."""

import re
from collections.abc import Iterator

from ..._core.json import Unreadable, loads
from ..braces import Braces
from ..notices import LogError
from ..round_trips import MAX_ENTRY_BYTES, TOO_LARGE, ArchiveEntry

_NOT_A_GAP = re.compile(rb"[^\s,]")
_KEY_BYTES = 256


class _Cursor:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self.chunk = b""
        self.at = 0
        self.line = 1

    def move_to(self, at: int) -> None:
        self.line += self.chunk.count(b"\n", self.at, at)
        self.at = at

    def refill(self, keep: int = 0) -> bool:
        """Go on to the next chunk, but keep this one's last bytes before it."""
        self.move_to(max(self.at, len(self.chunk) - keep))
        more = next(self._chunks, None)
        self.chunk, self.at = self.chunk[self.at :] + (more or b""), 0
        return more is not None

    def find(self, pattern: re.Pattern[bytes], keep: int = 0) -> re.Match[bytes] | None:
        while (found := pattern.search(self.chunk, self.at)) is None:
            if not self.refill(keep):
                return None
        self.move_to(found.start())
        return found


def json_entries(chunks: Iterator[bytes], key: bytes) -> Iterator[ArchiveEntry]:
    cursor = _Cursor(chunks)
    if (opening := cursor.find(re.compile(rb'"%b"\s*:\s*\[' % key), _KEY_BYTES)) is None:
        return
    cursor.move_to(opening.end())
    while (found := cursor.find(_NOT_A_GAP)) and found[0] == b"{":
        yield _read_object(cursor)
    if found is None or found[0] != b"]":
        raise LogError(f"its list of exchanges is cut or damaged at line {cursor.line}")


def _read_object(cursor: _Cursor) -> ArchiveEntry:
    line, braces, text, size = cursor.line, Braces(), bytearray(), 0
    while True:
        end = braces.end_in(cursor.chunk, cursor.at)
        piece = cursor.chunk[cursor.at : end]
        size += len(piece)
        text += piece if size <= MAX_ENTRY_BYTES else b""
        if end is not None:
            cursor.move_to(end)
            break
        if not cursor.refill():
            raise LogError(f"the exchange at line {line} never ends: the file is cut or damaged")
    if size > MAX_ENTRY_BYTES:
        return ArchiveEntry(line, damage=TOO_LARGE)
    try:
        return ArchiveEntry(line, loads(bytes(text)))
    except Unreadable as reason:
        return ArchiveEntry(line, damage=str(reason))
