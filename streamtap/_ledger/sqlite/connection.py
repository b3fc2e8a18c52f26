"""A SQLite connection that is safe in a program that forks.

A child inherits SQLite's notes of which locks the process holds, but not the locks. Even a fresh
connection there trusts those notes, and its commits vanish when the parent closes. So every
connection is closed before a fork, and opens again when it is next used.
"""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import StorageError, is_disk_full

APPLICATION_ID = int.from_bytes(b"STap")
_WAIT_SECONDS = 30.0
_FORK_WAIT_SECONDS = 5.0

_links: "weakref.WeakSet[SafeConnection]" = weakref.WeakSet()
_links_lock = threading.RLock()
_paused: list["SafeConnection"] = []
_stalled: list["SafeConnection"] = []
_inherited: set[Path] = set()


class SafeConnection:
    def __init__(
        self,
        path: Path,
        connect: Callable[[], sqlite3.Connection],
        before_closing: Callable[[sqlite3.Connection], None] = lambda _: None,
    ) -> None:
        self._before_closing = before_closing
        self._path = path
        self._connect = connect
        self._connection: sqlite3.Connection | None = None
        self.lock = threading.RLock()
        with _links_lock:
            _links.add(self)

    @contextmanager
    def use(self) -> Iterator[sqlite3.Connection]:
        """The connection, for a short while: a fork waits for this block to end."""
        with self.lock:
            yield self._connection or self._open()

    def fetch(self, query: str, values: Sequence[object]) -> list[Any]:
        with self.lock:
            return (self._connection or self._open()).execute(query, values).fetchall()

    def close(self) -> None:
        with self.lock:
            connection, self._connection = self._connection, None
            if connection is not None:
                with closing(connection):
                    self._before_closing(connection)

    def _open(self) -> sqlite3.Connection:
        if self._path in _inherited:
            raise StorageError(f"{self._path} was stalled when this process was forked")
        self._connection = self._connect()
        return self._connection


def connect(path: Path, options: str, timeout: float) -> sqlite3.Connection:
    connection = sqlite3.connect(
        f"{path.as_uri()}?{options}",
        uri=True,
        timeout=timeout,
        isolation_level=None,
        check_same_thread=False,
    )
    connection.text_factory = bytes  # damage must not turn into a decoding error
    return connection


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


def application_of(path: Path) -> int | None:
    """The application id of a SQLite file; `None` for any other file.

    SQLite is asked, because closing a handle of our own would drop the locks that it holds on the
    file for a writer in this process.
    """
    try:
        with closing(connect_read_only(path)) as connection:
            application: int = connection.execute("PRAGMA application_id").fetchone()[0]
            return application
    except sqlite3.DatabaseError as error:
        if failed_with(error, sqlite3.SQLITE_NOTADB):
            return None
        raise


def connect_read_only(path: Path, timeout: float = _WAIT_SECONDS) -> sqlite3.Connection:
    connection = connect(path, "mode=ro", timeout)
    try:
        connection.execute("PRAGMA application_id")
    except sqlite3.Error as error:
        connection.close()
        cannot_make_log = failed_with(error, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)
        log = Path(f"{path}-wal")
        if not (cannot_make_log or is_disk_full(error)) or (log.exists() and log.stat().st_size):
            raise
        return connect(path, "immutable=1", timeout)  # read-only or full, and all is in one file
    return connection


def failed_with(error: sqlite3.Error, *codes: int) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in codes


def _before_fork() -> None:
    _links_lock.acquire()
    for link in list(_links):
        if link.lock.acquire(timeout=_FORK_WAIT_SECONDS):
            _paused.append(link)
            with suppress(sqlite3.Error, OSError):
                link.close()
        else:
            _stalled.append(link)


def _after_fork() -> None:
    _stalled.clear()
    while _paused:
        _paused.pop().lock.release()
    _links_lock.release()


def _after_fork_in_child() -> None:
    for link in _stalled:
        _inherited.add(link._path)
        _links.discard(link)
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
