"""Writes a SQLite ledger, which many processes on one host can share.

While it is being written the database is in WAL mode, so that readers and writers never wait for
each other. The last writer to close turns that off, and leaves one plain file that can be read
from anywhere without making any other.
"""

import os
import sqlite3
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from io import FileIO
from pathlib import Path

from .entries import Entry
from .errors import FORMAT_VERSION, StorageError, storage_errors
from .jsonl_store import DISK_FULL
from .notes import NOTE, new_stream, positioned
from .sqlite_link import Link, connect, failed_with
from .sqlite_source import APPLICATION_ID, SqliteSource, column, connect_read_only, is_set_up
from .store import Store

_BUSY_SECONDS = 0.2
_PASSING = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_PROTOCOL)
_SCHEMA = (
    """CREATE TABLE entries (
        seq INTEGER PRIMARY KEY, kind TEXT, id TEXT, rollout TEXT, response_id TEXT, key TEXT,
        line TEXT NOT NULL
    )""",
    "CREATE INDEX by_rollout ON entries (rollout)",
    "CREATE INDEX by_response_id ON entries (response_id) WHERE response_id IS NOT NULL",
    "CREATE INDEX by_key ON entries (key) WHERE key IS NOT NULL",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_INSERT = f"INSERT INTO entries VALUES (NULL{', CAST(? AS TEXT)' * 6})"


class SqliteStore(Store):
    def __init__(self, path: Path, *, fsync: bool = False) -> None:
        super().__init__(path, fsync=fsync)
        self._link = Link(path, self._connect)
        self._turn = _Turn(Path(f"{path}-lock"))
        self._inode: int | None = None
        self._closed = False

    def create(self) -> None:
        with storage_errors("create", self.path):
            if self.path.is_dir():
                raise StorageError(f"cannot create the ledger {self.path}: it is a directory")
            try:
                self.path.parent.mkdir(parents=True, exist_ok=True)
                self._check_existing()
            except OSError as error:
                if error.errno not in DISK_FULL:
                    raise
            except sqlite3.Error as error:
                if not failed_with(error, *_PASSING):
                    raise

    def close(self) -> None:
        super().close()
        if self._closed or not self.path.exists():
            return
        self._closed = True
        # Everything is stored by now. What follows is tidying, and the next writer can do it too.
        with suppress(OSError, sqlite3.Error, StorageError), self._turn.take(last=True):
            try:
                with self._link.use() as connection:
                    connection.execute("PRAGMA busy_timeout = 0")
                    connection.execute("PRAGMA journal_mode = MEMORY")
            finally:
                self._link.close()

    def for_child(self) -> Store:
        self._turn.disown()
        return super().for_child()

    def _check_existing(self) -> None:
        for path in (self.path.parent, self.path):
            if path.exists() and not os.access(path, os.W_OK):
                raise StorageError(f"cannot create the ledger {self.path}: {path} is read-only")
        with (
            closing(Link(self.path, lambda: connect(self.path, "mode=rwc", 0))) as link,
            link.use(),
        ):
            pass  # an empty file is an empty ledger
        reader = Link(self.path, lambda: connect_read_only(self.path, _BUSY_SECONDS))
        with closing(reader), reader.use() as connection:
            is_set_up(connection, self.path)

    def _source(self) -> SqliteSource:
        return SqliteSource(self.path)

    def _is_in_place(self) -> bool:
        return self._inode is None or (
            self.path.exists() and self.path.stat().st_ino == self._inode
        )

    def _append(self, entries: Sequence[Entry]) -> None:
        if self._inode is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        while True:  # a lock that another program holds is a stall, and not yet a loss
            try:
                with self._turn.take(), self._link.use() as connection, _transaction(connection):
                    connection.executemany(_INSERT, _rows(connection, entries))
                return
            except sqlite3.Error as error:
                if not failed_with(error, sqlite3.SQLITE_BUSY):
                    self._link.close()
                    raise
                time.sleep(0.01)

    def _release(self) -> None:
        self._inode = None
        self._link.close()

    def _connect(self) -> sqlite3.Connection:
        connection = connect(self.path, "mode=rwc", _BUSY_SECONDS)
        try:
            ready = is_set_up(connection, self.path)
            if connection.execute("PRAGMA journal_mode").fetchone()[0] != b"wal":
                # A kill during the switch must leave no journal: a reader could not roll it back.
                connection.execute("PRAGMA journal_mode = MEMORY")
                connection.execute("PRAGMA journal_mode = WAL")
            connection.execute(f"PRAGMA synchronous = {'FULL' if self._fsync else 'NORMAL'}")
            if not ready:
                self._set_up(connection)
            self._inode = self.path.stat().st_ino
        except BaseException:
            connection.close()
            raise
        return connection

    def _set_up(self, connection: sqlite3.Connection) -> None:
        with _transaction(connection):
            if not is_set_up(connection, self.path):
                for statement in _SCHEMA:
                    connection.execute(statement)


def _rows(connection: sqlite3.Connection, entries: Sequence[Entry]) -> list[tuple[object, ...]]:
    if entries and entries[0].head.kind == NOTE:
        query = "SELECT max(key) FROM entries WHERE key > 'note:' AND key < 'note;'"
        (last,) = connection.execute(query).fetchone()
        _, stream, number = last.decode().split(":") if last else ("", new_stream(()), 0)
        entries = [
            e.with_head(key=f"note:{stream}:{e.head.number:016d}")
            for e in positioned(entries, stream, int(number))[0]
        ]
    return [
        (*map(column, (h.kind, h.id, h.rollout, h.response_id, h.key)), line)
        for h, line, _ in entries
    ]


@contextmanager
def _transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


class _Turn:
    """A lock across processes, around each write and the checkpoint that may follow it.

    Before 3.51.3, SQLite can corrupt a WAL database when those two race. Waiting here is also
    quicker than SQLite's own waiting, which sleeps and retries.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: FileIO | None = None

    @contextmanager
    def take(self, *, last: bool = False) -> Iterator[None]:
        if sys.platform == "win32":
            yield
            return
        import fcntl

        while True:
            with FileIO(self._path, "a") as self._file:
                fcntl.flock(self._file, fcntl.LOCK_EX)
                if os.fstat(self._file.fileno()).st_nlink == 0:
                    continue  # its last holder removed it, and others now lock a new one
                try:
                    yield
                finally:
                    if last:
                        self._path.unlink(missing_ok=True)
                return

    def disown(self) -> None:
        """In a forked child, whose copy of the handle would keep the parent's lock alive."""
        if self._file is not None:
            self._file.close()
