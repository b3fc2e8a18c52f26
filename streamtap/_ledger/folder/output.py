"""One file that a writer appends to, and indexes as it goes."""

import errno
import os
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path

from ..errors import StorageError, log
from ..format.entries import Entry, salvage
from . import index as jsonl_index
from .files import (
    HEADER,
    INDEX_FOLDER,
    Content,
    Moved,
    Stamp,
    file_id,
    ledger_files,
    lines_of,
    list_folder,
    read_at,
)
from .index import ENDING_BYTES, Tail

_WRITE_BYTES = 256 << 10  # each piece shows that a slow disk is moving
_RECENT_BYTES = 8 << 20
# The most that a reader in a new process has to read for each writer that is at work.
_UNINDEXED_ENTRIES, _UNINDEXED_BYTES = 256, 2 << 20
_WORTH_AN_INDEX = 256 << 10


class OutputFile:
    def __init__(self, folder: Path, *, fsync: bool) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._name = f"ledger-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z-{os.urandom(4).hex()}.jsonl"
        self._folder, self._path = folder, str(folder / self._name)
        self._fsync = fsync
        self._file = FileIO(self._path, "a+")
        self.size = 0
        self.landed: list[Entry] = []
        """The entries of the last `append` that lie whole in the file, even if it failed."""
        self.destroyed = 0
        """How many records `missing_from_copies` found in no copy, and could not give back."""
        self._record_ends = array("q")
        self._lines = 0
        self._ending = b""
        self._last_write = 0
        """Its size."""
        self._tail: Tail | None = None
        self._is_sound = True
        self._recent: deque[tuple[int, bytes]] = deque()
        """The last lines written, with their offsets."""
        # Some mounted object stores make up a new inode number for each look at a file.
        self._inode: int | None = os.fstat(self._file.fileno()).st_ino
        self._inode = self._inode if self.is_in_place() else None
        if fsync:
            sync_folder(folder)
            sync_folder(folder.parent)

    def append(self, entries: Sequence[Entry], on_progress: Callable[[], None]) -> None:
        if is_first := bool(entries) and self.size <= len(HEADER):
            entries = [entries[0].with_head(file=self._name), *entries[1:]]
        # A torn line is ended first, so that it damages nothing else.
        lead = HEADER[self.size :] or (b"" if self._ending.endswith(b"\n") else b"\n")
        offset = self.size + len(lead)
        if is_first:
            self._tail = Tail(file_id(HEADER + entries[0].line), 0, 0)
        try:
            self._write(b"\n".join([*(entry.line for entry in entries), b""]), lead, on_progress)
        except OSError:
            self._is_sound = False  # a reader will index the rest, and note the torn line
            raise
        finally:
            self._note_landed(entries, offset)
        if self._fsync:
            os.fsync(self._file.fileno())
        if (tail := self._tail) is not None and self.size >= _WORTH_AN_INDEX:
            unindexed = self.size - tail.span.start
            if tail.entries >= _UNINDEXED_ENTRIES or unindexed >= _UNINDEXED_BYTES:
                self.save_index()

    def is_in_place(self) -> bool:
        """Whether its path still leads to this file, and to all that was written to it."""
        try:
            status = os.stat(self._path)  # noqa: PTH116 (it runs twice for each write)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
                return False
            raise
        return self._inode is None or (status.st_ino, status.st_size) == (self._inode, self.size)

    def missing_from_copies(self) -> list[Entry]:
        """Once it is out of place: what was written while someone was copying it.

        `gzip`, logrotate's `copytruncate`, and `cp` followed by `mv` all read the file and then
        destroy it, with whatever came in between. If the folder has no copy at all, the file was
        shipped or removed on purpose, and nothing is brought back.
        """
        with suppress(OSError, StorageError):
            status = os.fstat(self._file.fileno())
            is_whole = status.st_size >= self.size and self._still_ends_right()
            if is_whole and status.st_nlink:
                return []  # it was only renamed
            if not is_whole:
                self._take_back_stray_write(status.st_size)
            if (copied := self._longest_copy()) is None:
                if not is_whole:
                    log.warning("%s was truncated, and the folder has no copy of it", self._path)
            elif copied[0] < self.size:
                return self._entries_after(*copied, self._all_lines() if is_whole else self._recent)
        return []

    def save_index(self) -> None:
        tail, index = self._tail, self._folder / INDEX_FOLDER
        if tail is None or not tail.entries or not self._is_sound:
            return
        self._tail = Tail(tail.span.file, self.size, self._lines)
        with suppress(OSError):  # it is only a cache, and the first reader to miss it makes it
            if self.size >= _WORTH_AN_INDEX or index.exists() or self._folder_is_large():
                stamp = Stamp.of(os.fstat(self._file.fileno()))
                tail.reach(self.size, self._lines, self._ending, (stamp, self._name))
                jsonl_index.save(index, [tail])

    def close(self) -> None:
        self._file.close()

    def _write(self, data: bytes, lead: bytes, on_progress: Callable[[], None]) -> None:
        rest = memoryview(lead + data)
        self._last_write = len(rest)
        self._lines += len(lead) > 0
        while rest:
            written = os.write(self._file.fileno(), rest[:_WRITE_BYTES])
            self.size += written
            self._ending = (self._ending + rest[:written][-ENDING_BYTES:])[-ENDING_BYTES:]
            rest = rest[written:]
            on_progress()

    def _note_landed(self, entries: Sequence[Entry], offset: int) -> None:
        self.landed = []
        for entry in entries:
            if offset + len(entry.line) > self.size:
                break
            self.landed.append(entry)
            self._recent.append((offset, entry.line))
            if entry.head.kind == "record":
                self._record_ends.append(offset + len(entry.line))
            if self._tail is not None and self._is_sound:
                self._tail.add(offset, entry)
            offset += len(entry.line) + 1
        self._lines += len(self.landed)
        while self._recent and self._recent[0][0] < self.size - _RECENT_BYTES:
            self._recent.popleft()

    def _folder_is_large(self) -> bool:
        files = list_folder(self._folder).files
        return sum(files[name].size for name in files if ".jsonl" in name) >= _WORTH_AN_INDEX

    def _still_ends_right(self) -> bool:
        self._file.seek(self.size - len(self._ending))
        return self._file.read(len(self._ending)) == self._ending

    def _take_back_stray_write(self, size: int) -> None:
        """A busy writer often lands one more write in the file that was just truncated.

        Its prompts borrow from what was cut, and it would be read before the sound one that
        repeats it in the next file. A file that holds anything else is not ours to touch.
        """
        ending = self._ending[-size:]
        if 0 < size <= self._last_write and read_at(self._file, size - len(ending), size) == ending:
            self._file.truncate(0)

    def _longest_copy(self) -> tuple[int, bytes] | None:
        """Its size, and its last bytes."""
        while True:
            copies = []
            with suppress(Moved):
                for file in ledger_files(self._folder)[0]:
                    if file.first_name == self._name and file.stamp.size:
                        with closing(Content(file)) as content:
                            size = min(content.size, ENDING_BYTES)
                            copies.append((content.size, content.read(content.size - size, size)))
                return max(copies, default=None)

    def _all_lines(self) -> Iterator[tuple[int, bytes]]:
        offset = 0
        for line in lines_of(self._file, 0, self.size):
            yield offset, line.removesuffix(b"\n")
            offset += len(line)

    def _entries_after(
        self, size: int, ending: bytes, lines: Iterable[tuple[int, bytes]]
    ) -> list[Entry]:
        """The entries that do not lie whole in a copy of this `size`."""
        missing = list[Entry]()
        for offset, line in lines:
            if offset < size <= offset + len(line) + 1:
                part = (line + b"\n")[: size - offset][-len(ending) :]
                if not ending.endswith(part):
                    return []  # it is shorter because someone has edited it
            if offset + len(line) > size:
                missing += (entry for _, entry in salvage(line))
        uncopied = sum(end > size for end in self._record_ends)
        self.destroyed = uncopied - sum(entry.head.kind == "record" for entry in missing)
        return missing


def sync_folder(path: Path) -> None:
    """A new file survives a power cut only once its name does."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
