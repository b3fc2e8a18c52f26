"""What a process knows of a folder: its files, its index, and the rows that the index lacks.

Each look at the folder costs a `stat` for each file, and reads only what no one has indexed yet.
Writers index their own files. What they left undone, as after a kill or in a ledger that an earlier
release wrote, the first reader indexes for all: in the folder, or in a temporary one if it may not.
"""

import os
import tempfile
import threading
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import cached_property, lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from . import index as jsonl_index
from .files import (
    ID_BYTES,
    INDEX_FOLDER,
    Content,
    LedgerFile,
    Listing,
    Moved,
    SkippedFile,
    Stamp,
    list_folder,
    read_at,
    reading_order,
    recognise,
    skipping,
)
from .index import ENDING_BYTES, IndexSegment, Span, Stale, Tail
from .lines import LineReader

# A reader saves what it has indexed once reading that again would be felt.
_UNSAVED_ENTRIES, _UNSAVED_BYTES, _UNSAVED_FILES = 2048, 8 << 20, 64
_ENTRIES_IN_MEMORY = 30_000


class Indexed(NamedTuple):
    file: LedgerFile
    span: Span
    """From its start to its last whole line."""
    torn: bool = False


class FolderView:
    """A folder at one moment."""

    def __init__(
        self, listing: Listing, files: Iterable[Indexed], tables: list[Tail | IndexSegment]
    ) -> None:
        self.listing = listing
        self.files = {known.file.id: known for known in files}
        self.tables = tables

    @cached_property
    def streams(self) -> dict[str, tuple[int, int]]:
        return jsonl_index.widest(known.span.streams for known in self.files.values())

    def in_order(self) -> list[LedgerFile]:
        return sorted((known.file for known in self.files.values()), key=reading_order)


class _Full(Exception):
    """So much has been indexed that it must be saved before any more is."""


class Catalog:
    """Any thread may use it. The lock is held while catching up, never during a look-up."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.RLock()
        self._index_folders = [path / INDEX_FOLDER]
        self._private: tempfile.TemporaryDirectory[str] | None = None
        self._can_save = True
        self._segments: dict[str, IndexSegment] = {}
        self._damaged: set[str] = set()
        self._saved: dict[bytes, Span] = {}
        self._saved_whole: dict[Stamp, Span] = {}
        self._tails: dict[bytes, Tail] = {}
        self._seen: dict[str, tuple[Stamp, Indexed | None]] = {}
        self._snapshot: FolderView | None = None
        self._on_progress: Callable[[], None] = lambda: None

    def snapshot(self, on_progress: Callable[[], None] = lambda: None) -> FolderView:
        while not self._lock.acquire(timeout=1):
            on_progress()  # another thread is indexing
        try:
            self._on_progress = on_progress
            while True:
                with suppress(Moved, _Full):
                    snapshot = self._look()
                    if not self._has_much_unsaved():
                        return snapshot
                if self._has_much_unsaved():
                    self._save()
        finally:
            self._lock.release()

    def distrust(self, segment: str) -> None:
        """Stop using a segment that could not be read."""
        with self._lock:
            if Path(segment).exists() and not jsonl_index.discard(segment):
                self._damaged.add(segment)

    def forget_removed_files(self) -> None:
        """Take the rows of files that are gone out of the index."""
        files = self.snapshot().files
        for segment in list(self._segments.values()):
            if any(span.file not in files for span in segment.spans):
                with suppress(OSError, Stale):
                    jsonl_index.rewrite(Path(segment.path).parent, [segment], keep=files)

    def _look(self) -> FolderView:
        self._load_segments()  # first, so that no segment knows of more than the listing does
        listing = list_folder(self._path)
        if self._snapshot is not None and listing == self._snapshot.listing:
            return self._snapshot
        self._snapshot = None
        self._seen = {n: was for n, was in self._seen.items() if listing.files.get(n) == was[0]}
        files = {known.file.id: known for _, known in self._seen.values() if known}
        changed = sorted(
            listing.files.keys() - self._seen.keys(), key=lambda n: listing.files[n].size
        )
        while changed:
            name = changed.pop()
            try:
                known = self._index(name, listing.files[name], files, changed.append)
            except (SkippedFile, OSError) as error:
                listing.skipped.append(skipping(name, error))
                continue
            self._seen[name] = listing.files[name], known
            if known is not None:
                files[known.file.id] = known
        self._tails = {id: tail for id, tail in self._tails.items() if id in files}
        tables: list[Tail | IndexSegment] = [*self._tails.values()]
        for segment in self._segments.values():
            if any(span.file in files for span in segment.spans):
                tables.append(segment)
            else:
                jsonl_index.discard(segment.path)  # all its files have been shipped
        self._snapshot = FolderView(listing, files.values(), tables)
        return self._snapshot

    def _load_segments(self) -> None:
        while True:
            paths = [p for folder in self._index_folders for p in jsonl_index.segments_in(folder)]
            paths = [path for path in paths if path not in self._damaged]
            if paths == list(self._segments):
                return
            try:
                self._segments = {p: self._segments.get(p) or IndexSegment(p) for p in paths}
                break
            except Stale as error:
                self.distrust(error.args[0])
        spans = jsonl_index.joined(s for segment in self._segments.values() for s in segment.spans)
        before, self._saved = self._saved, {span.file: span for span in spans if span.start == 0}
        self._saved_whole = {span.whole[0]: span for span in self._saved.values() if span.whole}
        changed = {id for id in {*before, *self._saved} if before.get(id) != self._saved.get(id)}
        self._tails = {id: tail for id, tail in self._tails.items() if id not in changed}
        self._seen = {
            name: (stamp, known)
            for name, (stamp, known) in self._seen.items()
            if known is None or known.file.id not in changed
        }
        self._snapshot = None

    def _index(
        self, name: str, stamp: Stamp, taken: dict[bytes, Indexed], redo: Callable[[str], None]
    ) -> Indexed | None:
        whole = self._saved_whole.get(stamp)
        if whole and whole.whole and whole.end == stamp.size and whole.file not in taken:
            return Indexed(LedgerFile(name, stamp, whole.file, whole.whole[1]), whole)
        if (file := recognise(name, stamp)) is None:
            return None
        if (rival := taken.get(file.id)) and rival.file.stamp.size < stamp.size:
            # A file that grows keeps its id, and its copy gives way: a twin's id follows its size.
            del taken[file.id], self._seen[rival.file.path]
            redo(rival.file.path)
        if file.id in taken or not self._fits(file, self._saved.get(file.id)):
            # It begins like another file, or like itself before an edit. Its rows must not mix.
            twin = f"{file.id.hex()} {stamp} {name if file.id in taken else ''!a}".encode()
            file = file._replace(id=blake2b(twin, digest_size=ID_BYTES).digest())
        saved = self._saved.get(file.id)
        if saved is not None and (file.coding or saved.end == stamp.size):
            return Indexed(file, saved)
        tail = self._tails.get(file.id)
        if tail is None or not self._fits(file, tail.span):
            start = saved or Span(file.id)
            tail = self._tails[file.id] = Tail(file.id, start.end, start.lines)
        torn = self._read_on(file, tail)
        return Indexed(file, saved.then(tail.span) if saved else tail.span, torn)

    def _fits(self, file: LedgerFile, span: Span | None) -> bool:
        """Whether the file still has the bytes that were indexed."""
        if span is None or file.coding:  # a compressed file never grows, and its id has its size
            return True
        size = min(span.end, ENDING_BYTES)
        checks = [(span.end - size, size, span.ending), *(flaw[:3] for flaw in span.flaws)]
        with closing(Content(file)) as content:
            return span.end <= content.size and all(
                crc32(read_at(content.raw, start, size)) == crc for start, size, crc in checks
            )

    def _read_on(self, file: LedgerFile, tail: Tail) -> bool:
        """Index the rest of a file, and return whether it ends in a torn line."""
        reader = LineReader(tail.span.end, tail.span.lines)
        room = _ENTRIES_IN_MEMORY - sum(other.entries for other in self._unsaved())
        may_pause, paused = self._can_save and not file.coding, False
        with closing(Content(file)) as content:
            for offset, entry in reader.entries(file, content, tail.add_flaw):
                tail.add(offset, entry)
                self._on_progress()
                ends_line = offset + len(entry.line) + 2 >= reader.offset
                if paused := (room := room - 1) < 0 and may_pause and ends_line:
                    break
            size = min(reader.offset, ENDING_BYTES)
            is_whole = reader.offset == content.size and not file.coding
            whole = (file.stamp, file.first_name) if is_whole else None
            tail.reach(reader.offset, reader.lines, content.read(reader.offset - size, size), whole)
            if paused or (room < 0 and self._can_save):
                raise _Full
            return reader.is_torn(file, content)

    def _unsaved(self) -> list[Tail]:
        return [tail for tail in self._tails.values() if tail.span.end > tail.span.start]

    def _has_much_unsaved(self) -> bool:
        tails = self._unsaved()
        return self._can_save and (
            len(tails) >= _UNSAVED_FILES
            or sum(tail.entries for tail in tails) >= _UNSAVED_ENTRIES
            or sum(tail.span.end - tail.span.start for tail in tails) >= _UNSAVED_BYTES
        )

    def _save(self) -> None:
        tails = self._unsaved()
        try:
            jsonl_index.save(self._index_folders[-1], tails)
            self._load_segments()
        except OSError:
            pass
        if not any(self._tails.get(tail.span.file) is tail for tail in tails):
            return
        # The folder is read-only or full, or does not give back what was put there.
        self._can_save = False
        if self._private is None:
            with suppress(OSError):
                self._private = tempfile.TemporaryDirectory(prefix="streamtap-")
                self._index_folders.append(Path(self._private.name))
                self._can_save = True


@lru_cache(maxsize=16)
def catalog_of(path: Path) -> Catalog:
    """One for each folder, shared by all that read it in this process."""
    return Catalog(path)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=catalog_of.cache_clear)  # a thread may have held a lock
