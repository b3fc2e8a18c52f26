"""One file that a writer appends to."""

import errno
import os
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime
from io import FileIO
from pathlib import Path

from ..errors import Moved, StorageError, log
from ..format.entries import Entry, salvage
from ..permissions import as_its_folder
from ..sqlite.moves import inode_of
from .files import ENDING_BYTES, HEADER, Content, ledger_files, lines_of, read_at

_WRITE_BYTES = 256 << 10  # each piece shows that a slow disk is moving


class OutputFile:
    def __init__(self, folder: Path, *, fsync: bool, recent_bytes: int) -> None:
        self._name = new_name()
        self._recent_bytes = recent_bytes
        self._folder, self._path = folder, str(folder / self._name)
        self._fsync = fsync
        self._file = FileIO(self._path, "a+", opener=as_its_folder)
        self.size = 0
        self.landed: list[Entry] = []
        """The entries of the last `append` that lie whole in the file, even if it failed."""
        self.destroyed = 0
        """How many records `missing_from_copies` found in no copy, and could not give back."""
        self._record_ends = array("q")
        self._ending = b""
        self._last_write = 0
        """Its size."""
        self._recent: deque[tuple[int, bytes]] = deque()
        """The last lines written, with their offsets."""
        # Some mounted object stores make up a new inode number for each look at a file.
        self._inode: int | None = os.fstat(self._file.fileno()).st_ino
        self._inode = self._inode if self.is_in_place() else None
        if fsync:
            sync_folder(folder)
            sync_folder(folder.parent)

    def append(self, entries: Sequence[Entry], on_progress: Callable[[], None]) -> None:
        if entries and self.size <= len(HEADER):
            entries = [entries[0].with_head(file=self._name), *entries[1:]]
        # A torn line is ended first, so that it damages nothing else.
        lead = HEADER[self.size :] or (b"" if self._ending.endswith(b"\n") else b"\n")
        offset = self.size + len(lead)
        try:
            self._write(b"\n".join([*(entry.line for entry in entries), b""]), lead, on_progress)
        finally:
            self._note_landed(entries, offset)
        if self._fsync:
            os.fsync(self._file.fileno())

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
            if status.st_nlink and (is_whole or inode_of(self._path) != status.st_ino):
                return []  # it was renamed, and is someone else's now
            if not is_whole:
                self._take_back_stray_write(status.st_size)
            if (copied := self._longest_copy()) is None:
                if not is_whole:
                    log.warning("%s was truncated, and the folder has no copy of it", self._path)
            elif copied[0] < self.size:
                return self._entries_after(*copied, self._all_lines() if is_whole else self._recent)
        return []

    def close(self) -> None:
        self._file.close()

    def _write(self, data: bytes, lead: bytes, on_progress: Callable[[], None]) -> None:
        rest = memoryview(lead + data)
        self._last_write = len(rest)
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
            offset += len(entry.line) + 1
        while self._recent and self._recent[0][0] < self.size - self._recent_bytes:
            self._recent.popleft()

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


def new_name(kind: str = "ledger") -> str:
    return f"{kind}-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z-{os.urandom(4).hex()}.jsonl"


def sync_folder(path: Path) -> None:
    """A new file survives a power cut only once its name does."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
