"""A folder's index, as one process uses it. Writers only append, and readers bring it up to date.

Each look at the folder costs a `stat` for each file, and reads only what no one on this host has
indexed yet. Invariants:

- A `FolderView` is made in the transaction that finished indexing a listing, so it never holds
  half of another process's work.
- Rows that a view has seen stay until the cache's `edition` changes. Each query checks that.
- Whatever goes wrong with the cache costs time, and changes no answer. A damaged one is made
  again, and where none can be kept, as on a full disk, the tables are held in memory.
"""

import os
import sqlite3
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import msgspec

from ..._core.progress import report_indexing
from ..errors import Moved, StorageError, log
from ..sqlite.connection import SafeConnection, failed_with, transaction
from ..sqlite.moves import inode_of
from . import cache
from .files import LedgerFile, Listing, Stamp, list_folder, reading_order
from .indexing import CatchUp, Indexed, load_files

_TURN_SECONDS = 0.1
"""How long one transaction indexes, while other processes wait for the cache."""
_PATIENCE_SECONDS = 10.0
"""How long to wait for a process that holds the cache and gets nothing done."""
_REBUILDS = 3


class FolderView:
    """A folder at one moment."""

    def __init__(self, listing: Listing, files: dict[int, Indexed], top: int, edition: bytes):
        self.listing = listing
        self.files = files
        self.top = top
        self.edition = edition
        self.streams: dict[str, int] | None = None
        """Kept by the first reader that asks, as a waiting follower asks at each look."""

    @cached_property
    def ranks(self) -> dict[int, int]:
        """The number of each file, in reading order, with its place in that order."""
        numbers = sorted(self.files, key=lambda number: reading_order(self.files[number].file))
        return {number: rank for rank, number in enumerate(numbers)}


class FolderIndex:
    """Any thread may use it. Its lock is held for one query or transaction, never for a look-up."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._cache = cache.cache_of(path)
        self._link = SafeConnection(self._cache, self._connect)
        self._inode: int | None = None
        self._in_memory = False
        self._failures = 0
        self._waiting_since: float | None = None
        self._view: FolderView | None = None
        self._files: dict[int, Indexed] = {}
        self._version: int | None = None
        """SQLite's `data_version` when `_files` was true. It changes with others' commits."""
        self._foreign: dict[str, Stamp] = {}
        self._doubted: set[LedgerFile] = set()

    def look(self) -> FolderView:
        """The folder as it is now."""
        view, seconds, backlog = self._try_look(_TURN_SECONDS), _TURN_SECONDS, None
        while view is None:
            time.sleep(0.001)  # so that others get their turn
            view = self._try_look(seconds)
            done, total = _bytes_indexed(self._files if view is None else view.files)
            report_indexing(done, total)
            if backlog is not None and total - done > backlog:
                seconds *= 2  # writers are outrunning us
            backlog = total - done
        return view

    def query(self, view: FolderView, query: str, values: Sequence[object]) -> list[Any]:
        """Raises `Moved` if the cache no longer has all that `view` saw."""
        with self._link.lock:
            try:
                rows = self._link.fetch(query, values)
                # Afterwards is enough, as no edition comes twice.
                if self._link.fetch("SELECT value FROM edition", ()) == [(view.edition,)]:
                    return rows
            except sqlite3.Error as error:
                self._recover(error)
            if self._view is view:
                self._view = None
            raise Moved

    def doubt(self, file: LedgerFile) -> None:
        """Have the next look read this file again, as a line was not where its row said."""
        with self._link.lock:
            self._doubted.add(file)
            self._view = None

    def _try_look(self, seconds: float) -> FolderView | None:
        """Index for about so long. `None` if there is more to do."""
        with self._link.lock:
            listing = list_folder(self._path)
            if self._view is not None and listing == self._view.listing:
                return self._view
            self._view = None
            try:
                with suppress(Moved):
                    self._take_turn(listing, seconds)
                    self._failures = 0
                self._waiting_since = None
            except sqlite3.Error as error:
                if failed_with(error, sqlite3.SQLITE_BUSY):
                    self._wait_or_give_up(error)
                else:
                    self._recover(error)
            return self._view

    def _take_turn(self, listing: Listing, seconds: float) -> None:
        if not self._in_memory and inode_of(self._cache) != self._inode:
            self._link.close()  # it was discarded, and others may have made a new one
        with self._link.use() as connection:
            with transaction(connection):
                (version,) = connection.execute("PRAGMA data_version").fetchone()
                if version != self._version:
                    self._files, self._version = _load(connection), version
                    # With an older listing than theirs, we would take new files for removed ones.
                    listing = list_folder(self._path)
                work = CatchUp(connection, self._files, time.monotonic() + seconds)
                work.drop([n for n, known in self._files.items() if known.file in self._doubted])
                self._foreign = {n: s for n, s in self._foreign.items() if n in listing.files}
                is_done = work.run(listing, self._foreign)
                top, edition = connection.execute(
                    "SELECT (SELECT ifnull(max(seq), 0) FROM entries), (SELECT value FROM edition)"
                ).fetchone()
            self._files = work.files
            self._doubted.clear()
            self._view = FolderView(listing, work.files, top, edition) if is_done else None

    def _wait_or_give_up(self, error: sqlite3.Error) -> None:
        """Another process holds the cache. It may be at work on a first look, or be stopped."""
        before = self._files
        with suppress(sqlite3.Error), self._link.use() as connection:
            self._files, self._version = _load(connection), None
        if self._waiting_since is None or self._files != before:
            self._waiting_since = time.monotonic()
        elif time.monotonic() - self._waiting_since > _PATIENCE_SECONDS:
            self._go_on_in_memory(error)

    def _connect(self) -> sqlite3.Connection:
        self._version = None
        if not self._in_memory:
            try:
                connection = cache.open_cache(self._cache, self._path)
                self._inode = inode_of(self._cache)
                return connection
            except OSError as error:
                raise sqlite3.OperationalError(str(error)) from error
            except sqlite3.Error:
                self._inode = inode_of(self._cache)
                raise
        return cache.open_in_memory()

    def _recover(self, error: sqlite3.Error) -> None:
        if self._in_memory:
            raise StorageError(f"cannot index the ledger {self._path}: {error}") from error
        self._failures += 1
        if self._failures > _REBUILDS or failed_with(error, sqlite3.SQLITE_FULL):
            self._go_on_in_memory(error)
            return
        self._link.close()
        is_passing = failed_with(error, sqlite3.SQLITE_BUSY, sqlite3.SQLITE_IOERR)
        if not is_passing and self._inode is not None and inode_of(self._cache) == self._inode:
            cache.discard(self._cache)

    def _go_on_in_memory(self, error: sqlite3.Error) -> None:
        log.info("The index of %s is kept in memory, as its cache failed: %s", self._path, error)
        self._link.close()
        self._in_memory = True


def _load(connection: sqlite3.Connection) -> dict[int, Indexed]:
    try:
        return load_files(connection)
    except (msgspec.DecodeError, ValueError, TypeError) as error:
        raise sqlite3.DatabaseError(str(error)) from error


def _bytes_indexed(files: dict[int, Indexed]) -> tuple[int, int]:
    """How many are, and of how many. Only a file that is not compressed counts in part."""
    done = total = 0
    for known in files.values():
        total += known.file.stamp.size
        if known.is_whole:
            done += known.file.stamp.size
        elif not known.file.coding:
            done += known.end
    return done, total


@lru_cache(maxsize=16)
def index_of(path: Path) -> FolderIndex:
    """One for each folder, shared by all that read it in this process."""
    return FolderIndex(path)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=index_of.cache_clear)
