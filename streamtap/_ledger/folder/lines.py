"""Reads the entries of one JSON Lines file in order, and tells damage from a write in progress."""

import time
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from ..errors import Damaged, check_version, warn
from ..format.entries import Entry, parse_entry, salvage
from .files import ANY_HEADER, Content, LedgerFile


class Flaw(NamedTuple):
    """A part of a file that had to be skipped."""

    start: int
    size: int
    crc: int
    """Of its bytes, by which an index knows that it has been repaired."""
    line: int
    what: str

    def warn(self, path: str) -> None:
        warn(f"{path}, line {self.line}: skipped {self.what}")


class LineReader:
    """Goes through one file, and later on from where it stopped."""

    def __init__(self, offset: int = 0, lines: int = 0) -> None:
        self.offset = offset
        self.lines = lines

    def entries(
        self, file: LedgerFile, content: Content, on_flaw: Callable[[Flaw], object]
    ) -> Iterator[tuple[int, Entry]]:
        """Each sound entry, with its offset. It stops before a last line that is not whole."""
        number = int.from_bytes(file.id)
        for line in content.lines(self.offset):
            start, ended = self.offset, line[-1] == 10
            try:
                found = [(0, parse_entry(line.rstrip(), number))]
            except Damaged as error:
                found = list(salvage(line, number))
                if not found and not ended:
                    break  # its writer may yet finish it
                if _has_damage(line, found, file):
                    what = f"a damaged line: {error}"
                    on_flaw(Flaw(start, len(line), crc32(line), self.lines + 1, what))
            self.offset += len(line)
            self.lines += ended
            for offset, entry in found:
                yield start + offset, entry
        if content.trouble is not None:
            what = f"the rest, as {content.trouble}"
            on_flaw(Flaw(self.offset, 0, 0, self.lines + 1, what))

    def is_torn(self, file: LedgerFile, content: Content) -> bool:
        """Whether, after `entries`, the start of an entry is left over."""
        rest = content.read(self.offset, min(content.size - self.offset, 4096))
        return content.trouble is None and _has_damage(rest, [], file)


def warn_of_torn_tail(file: LedgerFile, lines: int) -> None:
    if time.time() - file.stamp.modified_ns / 1e9 < 1:
        time.sleep(0.05)  # more likely a write in progress than a torn one
    with suppress(FileNotFoundError):
        if Path(file.path).stat().st_size == file.stamp.size:
            what = "a torn tail, left by a write that did not finish"
            Flaw(0, 0, 0, lines + 1, what).warn(file.path)


def _has_damage(line: bytes, found: list[tuple[int, Entry]], file: LedgerFile) -> bool:
    rest = line.removeprefix(BOM_UTF8).strip()
    if not found and (header := ANY_HEADER.match(rest)):  # not only first: files get joined
        check_version(int(header[1]), file.path)
        return False
    return bool(rest) and [rest] != [entry.line for _, entry in found]
