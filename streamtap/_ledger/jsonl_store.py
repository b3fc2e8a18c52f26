"""Writes one append-only JSON Lines file in a directory.

No two writers share a file, so nothing is locked, and a network file system will do.
"""

import errno
import os
from collections.abc import Sequence
from contextlib import closing
from datetime import UTC, datetime
from io import FileIO
from itertools import accumulate
from pathlib import Path

from .entries import Entry
from .errors import PartlyStored, StorageError, check_version, storage_errors
from .jsonl_source import HEADER, JsonlSource, candidates, version_of
from .notes import new_stream, positioned
from .store import Store

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FILES_CHECKED = 8  # a newer streamtap's files are the latest, and there may be thousands


class JsonlStore(Store):
    _file: FileIO | None = None
    _size = 0
    _torn = False
    _stream: str | None = None
    _notes = 0

    def create(self) -> None:
        with storage_errors("create", self.path):
            if self.path.exists() and not self.path.is_dir():
                raise StorageError(
                    f"cannot create the ledger {self.path}: it is a file. "
                    "Name a directory, or a path that ends in .db for SQLite."
                )
            if self.path.exists():
                for file in candidates(self.path)[-_FILES_CHECKED:]:
                    check_version(version_of(file) or 0, file)
            try:
                self._write(self._open(), HEADER)
            except OSError as error:
                if error.errno not in DISK_FULL:
                    self._release()
                    raise

    def for_child(self) -> Store:
        self._release()
        return super().for_child()

    def _numbered(self, drafts: Sequence[Entry]) -> Sequence[Entry]:
        if self._stream is None:
            with closing(self._source()) as source:
                self._stream = new_stream(source.streams() if self.path.exists() else ())
        entries, self._notes = positioned(drafts, self._stream, self._notes)
        return entries

    def _source(self) -> JsonlSource:
        return JsonlSource(self.path)

    def _is_in_place(self) -> bool:
        return self._file is None or Path(str(self._file.name)).exists()

    def _append(self, entries: Sequence[Entry]) -> None:
        file = self._file or self._open()
        lead = self._lead()
        start = self._size + len(lead)
        try:
            self._write(file, lead + b"".join(entry.line + b"\n" for entry in entries))
        except OSError as error:
            stored = _records_within(entries, self._size - start)
            message = f"cannot write to the ledger {self.path}: {error.strerror}"
            raise PartlyStored(message, frozenset() if self._fsync else stored) from error
        if self._fsync:
            os.fsync(file.fileno())

    def _lead(self) -> bytes:
        """What must precede the next entry: a torn line is ended, so it damages nothing else."""
        return HEADER[self._size :] or (b"\n" if self._torn else b"")

    def _write(self, file: FileIO, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            written = os.write(file.fileno(), rest)
            self._size += written
            self._torn = rest[written - 1] != ord("\n")
            rest = rest[written:]

    def _open(self) -> FileIO:
        self.path.mkdir(parents=True, exist_ok=True)
        name = f"ledger-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}Z-{os.urandom(4).hex()}.jsonl"
        self._file, self._size, self._torn = FileIO(self.path / name, "a"), 0, False
        if self._fsync:
            _sync_directory(self.path)
            _sync_directory(self.path.parent)
        return self._file

    def _release(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()


def _records_within(entries: Sequence[Entry], size: int) -> frozenset[str]:
    """The ids of the records that lie whole, but for a line end, in the first `size` bytes."""
    ends = accumulate(len(entry.line) + 1 for entry in entries)
    return frozenset(
        entry.head.id
        for entry, end in zip(entries, ends, strict=True)
        if entry.head.kind == "record" and end - 1 <= size
    )


def _sync_directory(path: Path) -> None:
    """A new file survives a power cut only once its name does."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
