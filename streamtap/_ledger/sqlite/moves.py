"""Saves what is in the write-ahead log when someone moves a SQLite ledger that is open.

The latest commits lie in `runs.db-wal`, which SQLite finds by name. Rename `runs.db` alone, and
they are in neither file; make a new `runs.db`, and SQLite deletes the log or applies it to the
wrong database. But the open connection still holds both files, and can bring them together.
"""

import os
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from ..errors import log
from ..format.entries import Entry
from .connection import connect
from .schema import entries_where, last_row

_READERS_SECONDS = 5.0


class OpenDatabase:
    """Which files a writer's connection has open, whatever their names have become."""

    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        self._path = path
        self._inode = path.stat().st_ino
        self._beside = {suffix: inode_of(f"{path}{suffix}") for suffix in ("-wal", "-shm")}
        # Closing any other kind of handle would drop SQLite's locks on the file.
        self._handle = os.open(path, os.O_PATH) if hasattr(os, "O_PATH") else None
        self._safe_row = last_row(connection)
        """The rows up to this one are in the database file itself, or are another writer's care."""
        self.checkpointed_at = time.monotonic()

    def is_in_place(self) -> bool:
        try:
            status = self._path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return False
        return status.st_ino == self._inode and status.st_size > 0

    def checkpoint(self, connection: sqlite3.Connection, mode: str = "PASSIVE") -> bool:
        """Copy the log into the database file. False if a reader kept that from finishing."""
        last = last_row(connection)
        busy, logged, copied = connection.execute(f"PRAGMA wal_checkpoint({mode})").fetchone()
        self.checkpointed_at = time.monotonic()
        if done := not busy and logged == copied:
            self._safe_row = last
        return done

    def leave(self, connection: sqlite3.Connection) -> list[Entry]:
        """Once it is out of place: finish it, and return the entries that must be stored again."""
        if inode_of(self._path) == self._inode:
            self._path.unlink()  # it was truncated, and on closing SQLite would write into it
        wal, is_saved, missing = f"{self._path}-wal", False, []
        # A writer that has started since will have set our log aside.
        logs = [wal, *map(str, self._path.parent.glob("*-wal.orphan-*"))]
        try:
            if self._handle is None or os.fstat(self._handle).st_nlink:
                deadline = time.monotonic() + _READERS_SECONDS
                while not is_saved and time.monotonic() < deadline:
                    is_saved = self.checkpoint(connection, "TRUNCATE")
            elif self._beside["-wal"] in map(inode_of, logs):
                # It was replaced, compressed, or moved to another disk, and its log was forgotten.
                after = self._last_row_of_copy(connection)
                missing, is_saved = list(entries_where(connection, "seq > ?", after)), True
        except sqlite3.Error as error:
            log.error("%s was taken away, and its log cannot be read: %s", self._path, error)
        if is_saved:
            for found in logs:
                self._unlink_if_ours(found, "-wal")
        elif inode_of(wal) == self._beside["-wal"]:
            _set_aside(Path(wal))
        self._unlink_if_ours(f"{self._path}-shm", "-shm")
        return missing

    def close(self) -> None:
        handle, self._handle = self._handle, None
        if handle is not None:
            os.close(handle)

    def _last_row_of_copy(self, connection: sqlite3.Connection) -> int:
        """How far the file that is now at the path, or else any copy, has our rows."""
        query = "SELECT line FROM entries WHERE seq = ?"
        with suppress(sqlite3.Error), closing(connect(self._path, "mode=ro&immutable=1", 0)) as new:
            last = last_row(new)
            if (
                new.execute(query, [last]).fetchone()
                == connection.execute(query, [last]).fetchone()
            ):
                return last
        return self._safe_row

    def _unlink_if_ours(self, path: str, suffix: str) -> None:
        if (inode := inode_of(path)) is not None and inode == self._beside[suffix]:
            Path(path).unlink(missing_ok=True)


def has_orphans(path: Path) -> bool:
    """Whether a log lies at `path` without its database."""
    # In this order: a database that another process is just making has content before it has a log.
    has_log = any(Path(f"{path}{suffix}").exists() for suffix in ("-wal", "-shm"))
    return has_log and not (path.exists() and path.stat().st_size)


def clear_orphans(path: Path) -> None:
    """Make way for a new database. The log's own writer, if it lives, still has the log open."""
    if has_orphans(path):
        Path(f"{path}-shm").unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            _set_aside(Path(f"{path}-wal"))


def _set_aside(wal: Path) -> None:
    if not wal.stat().st_size:
        wal.unlink()
        return
    aside = wal.rename(f"{wal}.orphan-{os.urandom(4).hex()}")
    log.warning(
        "%s may hold the last records of a SQLite ledger that was moved while it was open. "
        "If it stays, give it that ledger's new name with -wal at the end.",
        aside,
    )


def inode_of(path: str | Path) -> int | None:
    try:
        return Path(path).stat().st_ino
    except (FileNotFoundError, NotADirectoryError):
        return None
