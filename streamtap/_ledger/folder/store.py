"""Writes append-only JSON Lines files in a folder, one at a time.

No two writers share a file, so nothing is locked, and a network file system will do. Anyone may
take a file away at any moment: the writer looks for its file before each write and again after it,
and if it is gone, repeats the write in a new one. So whoever renames a file and then reads it
misses nothing. `prune` rests on that.
"""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..._core.progress import watching_indexing
from ..errors import Moved, PartlyStored, StorageError, is_disk_full, storage_errors
from ..format.bases import Bases
from ..format.entries import Entry
from ..format.episode_entries import new_stream, positioned
from ..permissions import make_folder
from ..store import Encode, Limits, PathStore, Store, afresh, as_it_is
from .files import SkippedFile, list_folder, recognise
from .output import OutputFile
from .reader import FolderReader

_FILES_CHECKED = 8  # a newer streamtap's files are the latest, and there may be thousands
_MOVES_IN_A_WRITE = 10

_closed_streams: dict[tuple[int, Path], tuple[str, int]] = {}
"""By process and folder. A cursor grows with each stream, so the next ledger takes up the last."""


class FolderStore(PathStore):
    def __init__(self, path: Path, limits: Limits, *, fsync: bool = False) -> None:
        super().__init__(path, limits, fsync=fsync)
        self._file: OutputFile | None = None
        self._position: tuple[str, int] | None = None
        """This writer's stream of episode entries, and its last number."""

    def create(self) -> None:
        with storage_errors("create", self.path):
            if self.path.exists() and not self.path.is_dir():
                raise StorageError(
                    f"cannot create the ledger {self.path}: it is a file. "
                    "Name a directory, or a path that ends in .db for SQLite."
                )
            if self.path.exists():
                self._check_versions()
            try:
                self._open().append([], self.on_progress)
            except OSError as error:
                if not is_disk_full(error):
                    self._release()
                    raise

    def reader(self) -> FolderReader:
        return FolderReader(self.path)

    def for_child(self) -> Store:
        if self._file is not None:
            self._file.close()
        return FolderStore(self.path, self.limits, fsync=self._fsync)

    def _check_versions(self) -> None:
        files = sorted(item for item in list_folder(self.path).files.items() if ".jsonl" in item[0])
        for name, stamp in files[-_FILES_CHECKED:]:
            with suppress(Moved, SkippedFile, OSError):
                recognise(name, stamp)

    def _append(self, items: Sequence[Encode]) -> None:
        waiting, stored, moves = deque(items), set[str](), 0
        self._leave_if_moved()
        while queue := self._rescued or waiting:
            file = self._file or self._open()
            taken, entries = self._fill(queue, self.limits.file_bytes - file.size)
            try:
                file.append(entries, self.on_progress)
            except OSError as error:
                if self._leave_if_moved() and (moves := moves + 1) < _MOVES_IN_A_WRITE:
                    continue  # over NFS, a file that another host removed fails as it is written
                stored |= set() if self._fsync else _record_ids(file.landed)
                message = f"cannot write to the ledger {self.path}: {error.strerror}"
                raise PartlyStored(message, frozenset(stored)) from error
            if self._leave_if_moved():
                if (moves := moves + 1) < _MOVES_IN_A_WRITE:
                    continue
                raise PartlyStored(f"the files in {self.path} keep vanishing", frozenset(stored))
            if isinstance(queue, deque):
                stored |= _record_ids(entries)
                for _ in range(taken):
                    queue.popleft()
            else:
                del queue[:taken]
            if file.size >= self.limits.file_bytes and _may_end_a_file(entries):
                self._release()

    def _fill(self, items: Sequence[Encode], room: int) -> tuple[int, list[Entry]]:
        """How many of the items go into a file with so much room, and their entries."""
        taken, entries = 0, list[Entry]()
        for item in items:
            entries += (own := self._encode(item))
            taken += 1
            room -= sum(len(entry.line) + 1 for entry in own)
            if room <= 0 and _may_end_a_file(own):
                break
        return taken, entries

    def _append_episode_entries(self, drafts: Sequence[Entry]) -> None:
        stream, last = self._position or self._first_position()
        entries, last = positioned(drafts, stream, last)
        self._position = stream, last  # even if the write fails, as part of it may have landed
        self._append(list(map(as_it_is, entries)))

    def _first_position(self) -> tuple[str, int]:
        closed = _closed_streams.pop((os.getpid(), self.path), None)
        if not self.path.exists():
            return new_stream(()), 0
        with self._own_reader() as reader:
            streams = reader.streams()
            if closed is not None and streams.get(closed[0]) == closed[1]:
                return closed
            # After a `prune` of everything, only its own entries still show whose ledger this is.
            known = streams or [entry.stream for entry in reader.episode_entries(None)]
            return new_stream(known), 0

    def _tidy(self, *, last: bool) -> None:
        try:
            self._append([])
        finally:
            if last:
                self._release()
                if self._position is not None and self._position[1]:
                    _closed_streams[os.getpid(), self.path], self._position = self._position, None

    def _leave_if_moved(self) -> bool:
        if (file := self._file) is None or file.is_in_place():
            return False
        try:
            if missing := file.missing_from_copies():
                with self._own_reader() as reader:
                    self._rescued += afresh(missing, reader.earlier_entries())
            if file.destroyed:
                reason = f"a file in {self.path} was truncated long after it was copied"
                self.on_loss(file.destroyed, StorageError(reason))
        finally:
            self._release()
        return True

    def _open(self) -> OutputFile:
        self._mode = make_folder(self.path, self._mode)
        self._file = OutputFile(self.path, fsync=self._fsync, recent_bytes=self.limits.recent_bytes)
        return self._file

    def _release(self) -> None:
        file, self._file, self._bases = self._file, None, Bases()
        if file is not None:
            file.close()

    @contextmanager
    def _own_reader(self) -> Iterator[FolderReader]:
        """For the writer's thread, on which a host's first look at the folder is no stall."""
        with watching_indexing(lambda *_: self.on_progress()), self.reader() as reader:
            yield reader


def _may_end_a_file(entries: Sequence[Entry]) -> bool:
    """Not if a record is to follow. Read alone, a file that ends in its mark shows a hole."""
    return entries[-1].head.kind not in ("begin", "raw")


def _record_ids(entries: Sequence[Entry]) -> set[str]:
    return {entry.head.id for entry in entries if entry.head.kind == "record"}
