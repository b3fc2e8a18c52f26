"""Writes a SQLite ledger, which many processes on one host can share.

While it is being written the database is in WAL mode, so that readers and writers never wait for
each other. The last writer to close turns that off, and leaves one plain file that can be read
from anywhere without making any other.

Writers take turns through a lock file, for each write and each checkpoint. Before 3.51.3, SQLite
can corrupt a WAL database when those two race.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from ..errors import StorageError, is_disk_full, storage_errors
from ..format.bases import Bases
from ..format.entries import Entry
from ..permissions import make_database
from ..reader import Reader
from ..store import Encode, Limits, PathStore, Store, afresh
from . import reserve, schema
from .connection import SafeConnection, connect, connect_read_only, failed_with, transaction
from .moves import OpenDatabase, clear_orphans, has_orphans, inode_of
from .reader import SqliteReader

T = TypeVar("T")

_BUSY_SECONDS = 0.2
_TURN_POLL_SECONDS = 0.001
_IDLE_READERS = 8
_PAGE_BYTES, _LOG_PAGES = 4096, 1000  # SQLite's defaults
_PASSING = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_PROTOCOL)


class SqliteStore(PathStore):
    def __init__(
        self, path: Path, limits: Limits, *, fsync: bool = False, keeps_reserve: bool = True
    ) -> None:
        from filelock import FileLock  # here, as it takes longer to import than a look-up does

        super().__init__(path, limits, fsync=fsync)
        self.turn = FileLock(f"{path}-lock", poll_interval=_TURN_POLL_SECONDS)
        self._keeps_reserve = keeps_reserve
        self._link = SafeConnection(path, self._connect, self._before_closing)
        self._database: OpenDatabase | None = None
        self._edition: tuple[int, int] | None = None
        """The database's `schema.edition` when `_bases` began."""
        self._has_logged = False
        self._idle_readers: list[SqliteReader] = []
        self._closed = False

    def create(self) -> None:
        with storage_errors("create", self.path):
            if self.path.is_dir():
                raise StorageError(f"cannot create the ledger {self.path}: it is a directory")
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._check_existing()
            except OSError as error:
                if not is_disk_full(error):
                    raise
            except sqlite3.Error as error:
                if not failed_with(error, *_PASSING):
                    raise

    def reader(self) -> Reader:
        """Each has a connection of its own, which is kept for the next: opening one is slow."""
        try:
            reader = self._idle_readers.pop()
        except IndexError:
            reader = SqliteReader(self.path)
        with storage_errors("read", self.path):
            reader.lend(self._take_back)
        return reader

    def is_gone(self) -> bool:
        """Or empty, as logrotate leaves it. To open that, SQLite would delete the old one's log."""
        try:
            return not self.path.stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            return True

    def for_child(self) -> Store:
        return SqliteStore(self.path, self.limits, fsync=self._fsync)

    def in_turn(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Run `work` while no other writer can, on the database that is at the path now."""
        while True:  # a lock that another program holds is a stall, and not yet a loss
            if self._database is None or not self._database.is_in_place():
                self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with self.turn:
                    self._leave_if_moved()
                    with self._link.use() as connection:
                        # Each time, as a backup that lacks some tables may be restored into it.
                        schema.set_up(connection, self.path, self.on_progress)
                        return work(connection)
            except sqlite3.Error as error:
                if not failed_with(error, sqlite3.SQLITE_BUSY):
                    self._link.close()
                    raise
                time.sleep(0.01)

    def _take_back(self, reader: SqliteReader) -> None:
        self._idle_readers.append(reader)
        self._close_idle_readers(keep=0 if self._closed else _IDLE_READERS)

    def _close_idle_readers(self, keep: int) -> None:
        with suppress(IndexError):
            while len(self._idle_readers) > keep:
                self._idle_readers.pop().close()

    def _check_existing(self) -> None:
        for path in (self.path.parent, self.path):
            if path.exists() and not os.access(path, os.W_OK):
                raise StorageError(f"cannot create the ledger {self.path}: {path} is read-only")
        with self.turn if has_orphans(self.path) or not self.path.exists() else nullcontext():
            self._make_file()  # an empty file is an empty ledger
        reader = SafeConnection(self.path, lambda: connect_read_only(self.path, _BUSY_SECONDS))
        with closing(reader), reader.use() as connection:
            schema.is_set_up(connection, self.path)
        if Path(f"{self.path}-wal").exists():
            # A killed writer may have left it. The last connection to close folds a log in.
            writer = SafeConnection(self.path, lambda: connect(self.path, "mode=rw", 0))
            with closing(writer), writer.use() as connection:
                connection.execute("PRAGMA application_id")

    def _make_file(self) -> None:
        clear_orphans(self.path)
        self._mode = make_database(self.path, self._mode)

    def _append(self, items: Sequence[Encode]) -> None:
        while True:
            bases, rescued = self._bases, len(self._rescued)
            entries = [entry for item in (*self._rescued, *items) for entry in self._encode(item)]
            if self.in_turn(partial(self._insert, entries, bases)):
                del self._rescued[:rescued]
                return

    def _insert(self, entries: list[Entry], bases: Bases, connection: sqlite3.Connection) -> bool:
        """False if what the entries borrow from may have gone since they were made."""
        with transaction(connection):
            edition = schema.edition(connection)
            if self._edition not in (None, edition):
                self._bases = Bases()
            self._edition = edition
            if bases is not self._bases:
                return False
            schema.insert(connection, entries)
        self._has_logged = True
        if (
            self._database
            and time.monotonic() - self._database.checkpointed_at > self.limits.checkpoint_seconds
        ):
            self._checkpoint(connection)
        return True

    def _append_episode_entries(self, drafts: Sequence[Entry]) -> None:
        def insert(connection: sqlite3.Connection) -> None:
            with transaction(connection):
                schema.insert(connection, schema.with_positions(connection, drafts))
            self._has_logged = True

        self._follow_moves()
        self.in_turn(insert)

    def _tidy(self, *, last: bool) -> None:
        if not last:
            self._follow_moves()
            if self._has_logged:  # so that a quiet ledger's one file has all of it
                self.in_turn(self._checkpoint)
            elif self._database is not None and reserve.is_due(self.path):
                self.in_turn(self._keep_reserve)
        elif not self._closed:
            self._closed = True
            self._close_idle_readers(keep=0)
            try:
                self._follow_moves()
            finally:
                self._finish()

    def _checkpoint(self, connection: sqlite3.Connection) -> None:
        with suppress(sqlite3.Error):  # the records are stored either way
            self._has_logged = not (self._database and self._database.checkpoint(connection))
        self._keep_reserve(connection)

    def _keep_reserve(self, connection: sqlite3.Connection) -> None:
        if self._keeps_reserve and reserve.is_due(self.path):
            reserve.keep(self.path)
            # On a very small disk, the log must stay short enough to be copied in that room.
            pages = min(reserve.held_bytes(self.path) // _PAGE_BYTES // 2, _LOG_PAGES)
            connection.execute(f"PRAGMA wal_autocheckpoint = {pages or _LOG_PAGES}")

    def _finish(self) -> None:
        """Everything is stored by now. This is tidying, and the next writer can do it too."""
        with suppress(OSError, sqlite3.Error, StorageError), self.turn:
            try:
                self._leave_if_moved()
                if self.path.exists():
                    with self._link.use() as connection:
                        self._checkpoint(connection)
                        connection.execute("PRAGMA busy_timeout = 0")
                        connection.execute("PRAGMA journal_mode = MEMORY")
            finally:
                self._link.close()
                Path(self.turn.lock_file).unlink()  # whoever waits for it locks a new one
        self._link.close()
        self._forget_database()

    def _follow_moves(self) -> None:
        if self._database is not None and not self._database.is_in_place():
            with self.turn if self.path.parent.is_dir() else nullcontext():
                self._leave_if_moved()
        if self._rescued:
            self._append([])

    def _leave_if_moved(self) -> None:
        if self._database is not None and not self._database.is_in_place():
            self._link.close()
            self._forget_database()
            self._bases, self._edition, self._has_logged = Bases(), None, False

    def _before_closing(self, connection: sqlite3.Connection) -> None:
        """Whatever closes the connection, a fork too, this is the last chance to save its log."""
        if self._database is not None and not self._database.is_in_place():
            earlier = schema.earlier_entries(connection)
            self._rescued += afresh(self._database.leave(connection), earlier)

    def _forget_database(self) -> None:
        database, self._database = self._database, None
        if database is not None:
            database.close()

    def _connect(self) -> sqlite3.Connection:
        if self._database is not None and not self._database.is_in_place():
            self._bases = Bases()  # it went while a fork had the connection closed
        while True:
            self._make_file()
            connection = connect(self.path, "mode=rw", _BUSY_SECONDS)
            inode = inode_of(self.path)
            try:
                self._prepare(connection)
                if inode is not None and inode == inode_of(self.path):
                    return connection
            except BaseException as error:
                is_storages = isinstance(error, OSError | sqlite3.Error)
                if not is_storages or (inode is not None and inode == inode_of(self.path)):
                    connection.close()
                    raise
            with closing(connection), suppress(sqlite3.Error):  # it was moved as we opened it
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _prepare(self, connection: sqlite3.Connection) -> None:
        if not schema.is_set_up(connection, self.path):
            connection.execute("PRAGMA journal_mode = MEMORY")
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")  # for `prune`
        if connection.execute("PRAGMA journal_mode").fetchone()[0] != b"wal":
            # A kill during the switch must leave no journal: a reader could not roll it back.
            connection.execute("PRAGMA journal_mode = MEMORY")
            connection.execute("PRAGMA journal_mode = WAL")
        connection.execute(f"PRAGMA synchronous = {'FULL' if self._fsync else 'NORMAL'}")
        schema.set_up(connection, self.path, self.on_progress)
        self._forget_database()
        self._database = OpenDatabase(self.path, connection)
        # The first writer to notice a move saves the log for all, from the last row that it knows
        # to be in the file itself. That must hold for the rows from before it came, too.
        self._checkpoint(connection)
