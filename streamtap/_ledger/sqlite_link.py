"""A SQLite connection that is safe in a program that forks.

A child inherits SQLite's notes of which locks the process holds, but not the locks. Even a fresh
connection there trusts those notes, and its commits vanish when the parent closes. So every
connection is closed before a fork, and opens again when it is next used.
"""

import os
import sqlite3
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import StorageError

_FORK_WAIT_SECONDS = 5.0

_links: "weakref.WeakSet[Link]" = weakref.WeakSet()
_links_lock = threading.RLock()
_paused: list["Link"] = []
_stalled: list["Link"] = []
_inherited: set[Path] = set()


class Link:
    def __init__(self, path: Path, connect: Callable[[], sqlite3.Connection]) -> None:
        self._path = path
        self._connect = connect
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.RLock()
        with _links_lock:
            _links.add(self)

    @contextmanager
    def use(self) -> Iterator[sqlite3.Connection]:
        """The connection, for a short while: a fork waits for this block to end."""
        with self._lock:
            if self._connection is None:
                if self._path in _inherited:
                    raise StorageError(f"{self._path} was stalled when this process was forked")
                self._connection = self._connect()
            yield self._connection

    def close(self) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
            if connection is not None:
                connection.close()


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


def failed_with(error: sqlite3.Error, *codes: int) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in codes


def _before_fork() -> None:
    _links_lock.acquire()
    for link in list(_links):
        if link._lock.acquire(timeout=_FORK_WAIT_SECONDS):
            _paused.append(link)
            with suppress(sqlite3.Error):
                link.close()
        else:
            _stalled.append(link)


def _after_fork() -> None:
    _stalled.clear()
    while _paused:
        _paused.pop()._lock.release()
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
