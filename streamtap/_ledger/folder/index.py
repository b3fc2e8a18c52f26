"""A folder's index: segments, which say where the entries with each tag lie.

Hosts share the folder and no lock, so a segment is written once, under a random name, and never
changed. Anyone may add one, or merge some and remove them. It is only a cache:

- A segment says which spans of which files it covers. What none covers is read from the file, so
  a missing segment costs time and nothing else. Two that overlap cost only space.
- Each part of it has a checksum, so a damaged one is dropped and never hides an entry.

A segment is sorted rows in pages, then a `_Directory`, then that directory's size and checksum.
"""

import heapq
import os
import struct
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import suppress
from io import FileIO
from itertools import groupby, islice
from pathlib import Path
from zlib import crc32

import msgspec
from msgspec.structs import replace

from ..format import lookup_keys as tags
from ..format.entries import Entry
from .files import ID_BYTES, Stamp, read_at
from .lines import Flaw

PLACE = struct.Struct(f">{ID_BYTES}sQQ")
"""Where an entry lies: its file's id, its offset and its size. A row is a tag and a place."""
ENDING_BYTES = 512

_SUFFIX = f".v{tags.VERSION}"
_ROW_BYTES = tags.TAG_BYTES + PLACE.size
_PAGE_ROWS = 128
_PAGE_BYTES = _PAGE_ROWS * _ROW_BYTES
_FOOTER = struct.Struct(">II")
_MERGED_AT_ONCE = 4
_UNMERGED_ROWS = 1 << 18  # a merge runs on a writer's thread, and larger ones would hold it up


class Stale(Exception):
    """A segment is damaged, or has been merged into another since it was listed."""


class Span(msgspec.Struct, frozen=True, array_like=True):
    """The part of a file that some rows cover, and what else a reader must know of it."""

    file: bytes
    start: int = 0
    end: int = 0
    lines: int = 0
    """How many there are before `end`."""
    ending: int = 0
    """A checksum of the last bytes before `end`, which shows whether the file is still the same."""
    streams: dict[str, tuple[int, int]] = {}
    """The lowest and highest number of each stream's notes."""
    flaws: tuple[Flaw, ...] = ()
    whole: tuple[Stamp, str] | None = None
    """The stamp and first name of the file when `end` was its end. It saves opening the file."""

    def then(self, later: "Span") -> "Span":
        """This span and one that starts within it, or where it ends."""
        last = later if (later.end, bool(later.whole)) >= (self.end, bool(self.whole)) else self
        flaws = tuple(sorted({*self.flaws, *later.flaws}))
        streams = widest([self.streams, later.streams])
        return replace(last, start=self.start, streams=streams, flaws=flaws)


def widest(ranges: Iterable[dict[str, tuple[int, int]]]) -> dict[str, tuple[int, int]]:
    found: dict[str, tuple[int, int]] = {}
    for streams in ranges:
        for stream, (low, high) in streams.items():
            before = found.get(stream, (low, high))
            found[stream] = min(low, before[0]), max(high, before[1])
    return found


def joined(spans: Iterable[Span]) -> list[Span]:
    """The same cover, in as few spans as can be."""
    found: list[Span] = []
    for span in sorted(spans, key=lambda span: (span.file, span.start, span.end)):
        if found and found[-1].file == span.file and span.start <= found[-1].end:
            found[-1] = found[-1].then(span)
        else:
            found.append(span)
    return found


class Tail:
    """Rows that are in no segment yet. It only grows, so others may read it meanwhile."""

    def __init__(self, file: bytes, start: int, lines: int) -> None:
        self.span = Span(file, start, start, lines)
        self.entries = 0
        self._places: dict[bytes, list[bytes]] = {}
        self._streams: dict[str, tuple[int, int]] = {}
        self._flaws: list[Flaw] = []

    def add(self, offset: int, entry: Entry) -> None:
        place, head = PLACE.pack(self.span.file, offset, len(entry.line)), entry.head
        for tag in tags.tags_of(entry):
            self._places.setdefault(tag, []).append(place)
        if head.stream and head.number:
            low, high = self._streams.get(head.stream, (head.number, head.number))
            self._streams[head.stream] = min(low, head.number), max(high, head.number)
        self.entries += 1

    def add_flaw(self, flaw: Flaw) -> None:
        self._flaws.append(flaw)

    def reach(self, end: int, lines: int, ending: bytes, whole: tuple[Stamp, str] | None) -> None:
        """Say that every entry before `end` has been added."""
        span, streams, flaws = self.span, dict(self._streams), tuple(dict.fromkeys(self._flaws))
        self.span = Span(span.file, span.start, end, lines, crc32(ending), streams, flaws, whole)

    def places(self, tag: bytes) -> Iterable[bytes]:
        return self._places.get(tag, ())

    def rows(self) -> Iterator[bytes]:
        return (tag + place for tag, places in self._places.items() for place in places)


class _Directory(msgspec.Struct, array_like=True):
    rows: int
    spans: list[Span]
    last_tags: list[bytes]
    """Of each page."""
    checksums: list[int]


class IndexSegment:
    def __init__(self, path: str) -> None:
        self.path = path
        try:
            with FileIO(path) as file:
                end = os.fstat(file.fileno()).st_size - _FOOTER.size
                size, checksum = _FOOTER.unpack(read_at(file, end, _FOOTER.size))
                data = read_at(file, end - size, size) if size <= end else b""
            if crc32(data) != checksum:
                raise ValueError("its checksum does not match")
            self._directory = msgspec.msgpack.decode(data, type=_Directory)
        except (OSError, ValueError, struct.error) as error:
            raise Stale(path) from error
        self.spans = self._directory.spans

    def places(self, tag: bytes) -> Iterator[bytes]:
        last_tags = self._directory.last_tags
        for number in range(bisect_left(last_tags, tag), len(last_tags)):
            page = self._page(number)
            at = page.find(tag)
            while at >= 0:
                if at % _ROW_BYTES == 0:
                    yield page[at + tags.TAG_BYTES : at + _ROW_BYTES]
                at = page.find(tag, at + 1)
            if last_tags[number] != tag:
                return

    def rows(self) -> Iterator[bytes]:
        for number in range(len(self._directory.last_tags)):
            page = self._page(number)
            yield from [page[at : at + _ROW_BYTES] for at in range(0, len(page), _ROW_BYTES)]

    def _page(self, number: int) -> bytes:
        start = number * _PAGE_BYTES
        try:  # opened each time, as a large index has more segments than a process may keep open
            with FileIO(self.path) as file:
                size = min(_PAGE_BYTES, self._directory.rows * _ROW_BYTES - start)
                page = read_at(file, start, size)
        except OSError as error:
            raise Stale(self.path) from error
        if crc32(page) != self._directory.checksums[number]:
            raise Stale(self.path)
        return page


def segments_in(folder: Path) -> list[str]:
    try:
        names = os.listdir(folder)  # noqa: PTH208 (a Path for each costs more than the listing)
    except OSError:
        return []
    return [f"{folder}{os.sep}{name}" for name in sorted(names) if name.endswith(_SUFFIX)]


def save(folder: Path, tails: Sequence[Tail]) -> None:
    """Write a segment, and merge it with others of its size, so that there are never many."""
    _write(folder, [tail.span for tail in tails], sorted(r for tail in tails for r in tail.rows()))
    while alike := _alike(segments_in(folder)):
        try:
            rewrite(folder, [IndexSegment(path) for path in alike])
        except Stale as error:
            if not discard(error.args[0]):
                return  # someone else is merging them


def rewrite(
    folder: Path, segments: Sequence[IndexSegment], keep: Container[bytes] | None = None
) -> None:
    """Replace segments with one. With `keep`, only the files with those ids stay in it."""
    spans = [s for segment in segments for s in segment.spans if keep is None or s.file in keep]
    rows: Iterable[bytes] = (row for row, _ in groupby(heapq.merge(*(s.rows() for s in segments))))
    if keep is not None:
        rows = (row for row in rows if row[tags.TAG_BYTES : tags.TAG_BYTES + ID_BYTES] in keep)
    if spans:
        _write(folder, spans, rows)
    for segment in segments:
        Path(segment.path).unlink(missing_ok=True)
    for left in folder.glob("*.part"):
        with suppress(OSError):
            if time.time() - left.stat().st_mtime > 24 * 3600:  # its writer was killed
                left.unlink()


def discard(path: str) -> bool:
    try:
        Path(path).unlink()
    except OSError:
        return False
    return True


def _alike(paths: list[str]) -> list[str]:
    by_size: dict[int, list[str]] = defaultdict(list)
    for path in paths:
        rows = Path(path).name.partition("-")[0]
        if rows.isdecimal() and int(rows) < _UNMERGED_ROWS:
            by_size[max(int(rows) - 1, 1023).bit_length() + 1 >> 1].append(path)
    full = (alike for alike in by_size.values() if len(alike) >= _MERGED_AT_ONCE)
    return next(full, [])[: 2 * _MERGED_AT_ONCE]


def _write(folder: Path, spans: list[Span], rows: Iterable[bytes]) -> None:
    folder.mkdir(exist_ok=True)
    name, directory, rest = os.urandom(8).hex(), _Directory(0, joined(spans), [], []), iter(rows)
    part = folder / f"{name}.part"
    try:
        with part.open("wb") as file:
            while page := list(islice(rest, _PAGE_ROWS)):
                file.write(data := b"".join(page))
                directory.rows += len(page)
                directory.last_tags.append(page[-1][: tags.TAG_BYTES])
                directory.checksums.append(crc32(data))
            data = msgspec.msgpack.encode(directory)
            file.write(data + _FOOTER.pack(len(data), crc32(data)))
        part.rename(folder / f"{directory.rows:09d}-{name}{_SUFFIX}")
    finally:
        part.unlink(missing_ok=True)
