"""Reads a SQLite ledger, a row at a time, so that a slow reader never holds up a writer."""

import sqlite3
from array import array
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from .._core.values import text_to_bytes
from .entries import Entry, Match, parse_entry
from .errors import Damaged, StorageError, check_version, warn
from .source import Selection, Source
from .sqlite_link import Link, connect, failed_with

APPLICATION_ID = int.from_bytes(b"STap")
_WAIT_SECONDS = 30.0
_IDENTITY = """
    SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
    FROM pragma_application_id, pragma_user_version
"""


def is_set_up(connection: sqlite3.Connection, path: Path) -> bool:
    """True for a ledger, false for an empty database; anything else raises."""
    application, version, tables = connection.execute(_IDENTITY).fetchone()
    if application == APPLICATION_ID:
        check_version(version, path)
        return True
    if application or tables:
        raise StorageError(f"{path} is not a streamtap ledger: it is another SQLite database")
    return False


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
        if not cannot_make_log or Path(f"{path}-wal").exists():
            raise
        return connect(path, "immutable=1", timeout)  # read-only media, and all is in one file
    return connection


def column(text: str | None) -> bytes | None:
    """A value for `CAST(? AS TEXT)`, as the sqlite3 module refuses lone surrogates."""
    return None if text is None else text_to_bytes(text)


class SqliteSource(Source):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._link = Link(path, lambda: connect_read_only(path))

    def check(self) -> None:
        self._has_entries()

    def scan(self, match: Match | None) -> Iterator[Entry]:
        if not self._has_entries():
            return
        rows: Iterable[int]
        if match is None:
            rows = range(1, (self._query("SELECT max(seq) FROM entries")[0][0] or 0) + 1)
        else:
            rows = self._rows(f"{match[0]} IS CAST(? AS TEXT)", column(match[1]))
        # The checksum covers the line and not the columns, so the line has the last word.
        yield from (entry for entry in self._entries(rows) if entry.head.matches(match))

    def find(self, key: str) -> Entry | None:
        try:
            found = self._query("SELECT CAST(line AS BLOB) FROM entries WHERE key = ?", key)
            return parse_entry(found[0][0] or b"") if found else None
        except Damaged:
            return None

    def by_rollout(self) -> Iterator[tuple[str | None, int, Selection]]:
        if not self._has_entries():
            return
        query = """
            SELECT CAST(rollout AS BLOB), count(DISTINCT id) FROM entries
            GROUP BY rollout ORDER BY rollout IS NOT NULL, min(seq)
        """
        for label, calls in self._query(query):
            rows = self._rows("rollout IS CAST(? AS TEXT) AND kind != 'raw'", label)
            yield _label(label), calls, Selection(rows)

    def visit(self, selection: Selection) -> Iterator[Entry]:
        return self._entries(selection.places)

    def close(self) -> None:
        self._link.close()

    def _has_entries(self) -> bool:
        with self._link.use() as connection:
            return is_set_up(connection, self.path)

    def _rows(self, condition: str, value: bytes | None) -> "array[int]":
        with self._link.use() as connection:
            query = f"SELECT seq FROM entries WHERE {condition} ORDER BY seq"
            return array("q", (seq for (seq,) in connection.execute(query, [value])))

    def _entries(self, rows: Iterable[int]) -> Iterator[Entry]:
        for seq in rows:
            try:
                found = self._query("SELECT CAST(line AS BLOB) FROM entries WHERE seq = ?", seq)
                entries = [parse_entry(line or b"") for (line,) in found]
            except Damaged as error:
                warn(f"{self.path}, row {seq}: skipped a damaged line: {error}")
            else:
                yield from entries

    def _query(self, query: str, *values: object) -> list[Any]:
        try:
            with self._link.use() as connection:
                return connection.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            if values and failed_with(error, sqlite3.SQLITE_CORRUPT):
                raise Damaged(str(error)) from error  # one row's page; others may be sound
            raise


def _label(stored: bytes | None) -> str | None:
    try:
        return None if stored is None else stored.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:
        return repr(stored)
