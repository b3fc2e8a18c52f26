"""Reads a directory of JSON Lines files, or one such file."""

import os
import re
import time
from array import array
from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from .._core.values import text_from_bytes, text_to_bytes
from .entries import START, Entry, Match, parse_entry, salvage
from .errors import FORMAT_VERSION, Damaged, StorageError, check_version, warn
from .source import Selection, Source, scratch_database

HEADER = b'{"format":"streamtap.ledger","version":%d}\n' % FORMAT_VERSION
_ANY_HEADER = re.compile(rb'\{\s*"format":\s*"streamtap\.ledger",\s*"version":\s*(\d{1,9})\b')
_WRITERS_NAME = re.compile(r"ledger-\d{8}T\d{6}\.\d{6}Z-[0-9a-f]{8}\.jsonl")
_SNIFFED_BYTES = 4096
_CATALOG = """
    CREATE TABLE entries (file, start, size, id, rollout, response_id, key);
    CREATE INDEX by_key ON entries (key) WHERE key IS NOT NULL
"""


def version_of(file: Path) -> int | None:
    """The format version of a ledger file; `None` for any other file."""
    with file.open("rb") as stream:
        start = stream.read(_SNIFFED_BYTES).removeprefix(BOM_UTF8)
    if header := _ANY_HEADER.match(start.lstrip()):
        return int(header[1])
    # The first line can be damaged or cut off, like any other.
    ours = _WRITERS_NAME.fullmatch(file.name) or any(map(START.match, start.splitlines()))
    return FORMAT_VERSION if ours else None


def candidates(path: Path) -> list[Path]:
    """The files at `path` that may be a ledger's, oldest first."""
    if not path.is_dir():
        return [path]
    with os.scandir(path) as found:
        names = [item.name for item in found if item.name.endswith(".jsonl") and item.is_file()]
    return [path / name for name in sorted(names)]


@dataclass(slots=True)
class _File:
    path: Path
    number: int
    size: int = 0
    """As it was when last scanned."""
    offset: int = 0
    lines: int = 0


class JsonlSource(Source):
    """Notes where each entry lies as it goes, so a later scan reads only what has been added."""

    in_order = False

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._files: list[_File] = []
        self._known: set[Path] = set()
        self._catalog = scratch_database(_CATALOG)

    def check(self) -> None:
        self._discover()
        if self._files:
            return
        if not self.path.is_dir():
            raise StorageError(
                f"{self.path} is not a streamtap ledger. If it is a saved stream, use `replay`."
            )
        if any(self.path.iterdir()):
            raise StorageError(f"{self.path} is not a streamtap ledger: it has no ledger files")

    def scan(self, match: Match | None) -> Iterator[Entry]:
        if self._files and any(file.offset for file in self._files):
            yield from filter(None, map(self._entry_at, self._catalogued(match)))
        self._discover()
        # Sizes are taken first, or a reader that is slower than the writers would never finish.
        for file, size in [(file, _size(file.path)) for file in self._files]:
            if size > file.size:
                yield from (e for e in self._read_on(file, size) if e.head.matches(match))

    def find(self, key: str) -> Entry | None:
        query = "SELECT file, start, size FROM entries WHERE key = ?"
        place = self._catalog.execute(query, [key]).fetchone()
        return None if place is None else self._entry_at(place)

    def by_rollout(self) -> Iterator[tuple[str | None, int, Selection]]:
        for _ in self.scan(None):
            pass
        self._index("rollout")
        query = """
            SELECT rollout, count(DISTINCT id) FROM entries
            GROUP BY rollout ORDER BY rollout IS NOT NULL, min(rowid)
        """
        for stored, calls in self._catalog.execute(query):
            rollout = None if stored is None else text_from_bytes(stored)
            numbers: dict[int, int] = {}
            places = array("q")
            for file, start, size in self._catalogued(("rollout", rollout)):
                places.extend((numbers.setdefault(file, len(numbers)), start, size))
            yield (
                rollout,
                calls,
                Selection(places, tuple(str(self._files[n].path) for n in numbers)),
            )

    def visit(self, selection: Selection) -> Iterator[Entry]:
        self._files = [_File(Path(name), number) for number, name in enumerate(selection.files)]
        numbers = iter(selection.places)
        for file, start, size in zip(numbers, numbers, numbers, strict=True):
            if (entry := self._entry_at((file, start, size))) is None:
                raise StorageError(
                    f"{selection.files[file]} was changed or removed while being read"
                )
            self._note(file, start, entry)
            yield entry

    def close(self) -> None:
        self._catalog.close()

    def _discover(self) -> None:
        for path in candidates(self.path):
            if path not in self._known and (version := version_of(path)) is not None:
                check_version(version, path)
                self._known.add(path)
                self._files.append(_File(path, len(self._files)))

    def _read_on(self, file: _File, size: int) -> Iterator[Entry]:
        with file.path.open("rb") as stream:
            stream.seek(file.offset)
            while file.offset < size and (line := _next_line(stream)):
                entries = _entries_in(line, file)
                if not entries and not line.endswith(b"\n"):
                    break  # its writer may yet finish it
                start = file.offset
                file.offset += len(line)
                file.lines += line.endswith(b"\n")
                for offset, entry in entries:
                    self._note(file.number, start + offset, entry)
                    yield entry
        file.size = size

    def _note(self, file: int, start: int, entry: Entry) -> None:
        head = entry.head
        if head.kind in ("begin", "record", "episode"):
            names = map(_column, (head.id, head.rollout, head.response_id))
            row = (file, start, len(entry.line), *names, head.key)
            self._catalog.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)", row)

    def _index(self, field: str) -> None:
        self._catalog.execute(f"CREATE INDEX IF NOT EXISTS by_{field} ON entries ({field})")

    def _catalogued(self, match: Match | None) -> Iterator[tuple[int, int, int]]:
        query = "SELECT file, start, size FROM entries {} ORDER BY rowid"
        if match is None:
            return self._catalog.execute(query.format(""))
        self._index(match[0])
        return self._catalog.execute(query.format(f"WHERE {match[0]} IS ?"), [_column(match[1])])

    def _entry_at(self, place: tuple[int, int, int]) -> Entry | None:
        file, start, size = place
        try:
            with self._files[file].path.open("rb") as stream:
                stream.seek(start)
                return parse_entry(stream.read(size), file)
        except (Damaged, FileNotFoundError):
            return None


def _next_line(stream: BinaryIO) -> bytes:
    line = stream.readline()
    if line and not line.endswith(b"\n") and time.time() - os.fstat(stream.fileno()).st_mtime < 1:
        time.sleep(0.05)  # more likely a write in progress than a torn one
        line += stream.readline()
    return line


def _entries_in(line: bytes, file: _File) -> list[tuple[int, Entry]]:
    """The sound entries of a line, each with its offset there. Warns of anything else in it."""
    try:
        return [(0, parse_entry(line.rstrip(), file.number))]
    except Damaged as error:
        reason = str(error)
    entries = list(salvage(line))
    rest = line.removeprefix(BOM_UTF8).strip()
    if not entries and (header := _ANY_HEADER.match(rest)):  # not only first: files get joined
        check_version(int(header[1]), file.path)
    elif rest and [rest] != [entry.line for _, entry in entries]:
        where = f"{file.path}, line {file.lines + 1}"
        if line.endswith(b"\n"):
            warn(f"{where}: skipped a damaged line: {reason}")
        else:
            warn(f"{where}: skipped a torn tail, left by a write that did not finish")
    return entries


def _column(text: str | None) -> bytes | None:
    return None if text is None else text_to_bytes(text)


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except FileNotFoundError:
        return 0
