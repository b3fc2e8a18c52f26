"""Brings the tables of a folder's cache in line with a listing of the folder.

Files are known by their content. One that has grown, or has only a new name, keeps its rows. Any
other change drops them, and the file is read again.
"""

import sqlite3
import time
from collections.abc import Iterable
from contextlib import closing
from zlib import crc32

import msgspec
from msgspec.structs import replace

from ..._core.values import decode_json, encode_json
from ..format.lookup_keys import lookup_keys_of, unpack
from ..index import tables
from .files import (
    COMPACTING,
    ENDING_BYTES,
    Content,
    LedgerFile,
    Listing,
    SkippedFile,
    Stamp,
    read_at,
    recognise,
    skipping,
)
from .lines import Flaw, LineReader

_ADD_ENTRY = f"INSERT INTO entries VALUES ({tables.HEAD_VALUES}, ?, ?, ?, ?, ?)"


class Indexed(msgspec.Struct, frozen=True):
    """A file, and how much of it the rows cover."""

    file: LedgerFile
    end: int = 0
    lines: int = 0
    """How many there are before `end`."""
    ending: int = 0
    """A checksum of the last bytes before `end`, which shows whether the file is still the same."""
    flaws: tuple[Flaw, ...] = ()
    torn: bool = False
    is_whole: bool = False
    """Whether it was read to the end that its stamp gives."""


def load_files(connection: sqlite3.Connection) -> dict[int, Indexed]:
    rows = connection.execute("SELECT number, state FROM files")
    return {number: decode_json(state, Indexed) for number, state in rows}


class CatchUp:
    """One transaction's work. It stops at `deadline`, and the next goes on from there."""

    def __init__(
        self, connection: sqlite3.Connection, files: dict[int, Indexed], deadline: float
    ) -> None:
        self._connection = connection
        self._deadline = deadline
        self.files = dict(files)

    def run(self, listing: Listing, foreign: dict[str, Stamp]) -> bool:
        """True if all is indexed. `foreign` remembers the files that are no ledger's."""
        stamps = listing.files
        same = {n for n, it in self.files.items() if stamps.get(it.file.path) == it.file.stamp}
        unclaimed = self.files.keys() - same
        for name in sorted(stamps.keys() - {self.files[n].file.path for n in same}):
            if foreign.get(name) != stamps[name]:
                try:
                    if not self._take_up(name, stamps[name], unclaimed):
                        foreign[name] = stamps[name]
                except (SkippedFile, OSError) as error:
                    listing.skipped.append(skipping(name, error))
        self.drop(unclaimed)
        for number, known in list(self.files.items()):
            try:
                if not known.is_whole and not self._read_on(number, known):
                    return False
            except PermissionError as error:
                listing.skipped.append(skipping(known.file.path, error))
                self.drop([number])
        return True

    def drop(self, numbers: Iterable[int]) -> None:
        execute = self._connection.execute
        for number in numbers:
            rows = execute("SELECT seq, lookup_keys FROM entries WHERE file = ?", [number])
            keys = ((hashed, seq) for seq, joined in rows for hashed in unpack(joined))
            self._connection.executemany(tables.DROP_LOOKUP_KEY, keys)
            if execute("DELETE FROM entries WHERE file = ?", [number]).rowcount:
                execute("UPDATE edition SET value = randomblob(8)")
            execute("DELETE FROM files WHERE number = ?", [number])
            del self.files[number]

    def _take_up(self, name: str, stamp: Stamp, unclaimed: set[int]) -> bool:
        """Give a new or changed file the rows that still fit it. False if it is no ledger's."""
        for number in unclaimed:  # the usual case, which need not be recognised again
            before = self.files[number].file
            has_grown = before.stamp.inode == stamp.inode and before.stamp.size < stamp.size
            has_entries = self.files[number].lines > 1 and not before.coding
            is_candidate = before.path == name and has_grown and has_entries
            if is_candidate and self._claim(number, before._replace(stamp=stamp), unclaimed):
                return True
        if (file := recognise(name, stamp)) is None:
            return False
        alike = [number for number in unclaimed if self.files[number].file.id == file.id]
        if not any(self._claim(number, file, unclaimed) for number in alike):
            self._keep(None, Indexed(file))
        return True

    def _claim(self, number: int, file: LedgerFile, unclaimed: set[int]) -> bool:
        known = self.files[number]
        if not _fits(file, known):
            return False
        unclaimed.remove(number)
        if known.is_whole and file.coding:  # such a file never grows
            self._keep(number, replace(known, file=file))
        else:  # it is kept once it has been read on
            self.files[number] = replace(known, file=file, is_whole=False)
        return True

    def _read_on(self, number: int, known: Indexed) -> bool:
        """Index more of a file. True if that was all of it."""
        file, flaws = known.file, list(known.flaws)
        reader, is_whole = LineReader(known.end, known.lines), True
        (seq,) = self._connection.execute("SELECT ifnull(max(seq), 0) FROM entries").fetchone()
        rows, keys = [], list[tuple[bytes, int]]()
        with closing(Content(file)) as content:
            for start, entry in reader.entries(file, content, flaws.append):
                seq += 1
                hashes = lookup_keys_of(entry)
                place = number, start, len(entry.line), entry.crc
                rows.append((*tables.head_values(seq, entry), *place, b"".join(hashes)))
                keys += ((hashed, seq) for hashed in hashes)
                ends_line = start + len(entry.line) + 2 >= reader.offset
                if ends_line and reader.offset < content.size and time.monotonic() > self._deadline:
                    is_whole = False
                    break
            size = min(reader.offset, ENDING_BYTES)
            ending = crc32(content.read(reader.offset - size, size))
            torn = is_whole and reader.is_torn(file, content)
            content.check_not_renamed()
        self._connection.executemany(_ADD_ENTRY, rows)
        self._connection.executemany(tables.ADD_LOOKUP_KEY, keys)
        state = Indexed(file, reader.offset, reader.lines, ending, tuple(flaws), torn, is_whole)
        self._keep(number, state)
        return is_whole

    def _keep(self, number: int | None, known: Indexed) -> None:
        row = number, encode_json(known)
        stored = self._connection.execute("INSERT OR REPLACE INTO files VALUES (?, ?)", row)
        self.files[stored.lastrowid or 0] = known


def _fits(file: LedgerFile, known: Indexed) -> bool:
    """Whether the file still has the bytes that were indexed, and the flaws that were found."""
    if COMPACTING in file.path or COMPACTING in known.file.path:
        return False
    if file.coding:
        return True  # its id has its size
    size = min(known.end, ENDING_BYTES)
    checks = [(known.end - size, size, known.ending), *(flaw[:3] for flaw in known.flaws)]
    with closing(Content(file)) as content:
        return known.end <= content.size and all(
            crc32(read_at(content.raw, start, size)) == crc for start, size, crc in checks
        )
