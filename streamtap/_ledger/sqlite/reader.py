"""Reads a SQLite ledger."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import Damaged, StorageError, warn
from ..format.entries import Entry, parse_entry
from ..index.reader import IndexedReader, Place, Places
from ..index.tables import LOOKUP_KEYS
from .connection import SafeConnection, connect_read_only, failed_with
from .moves import inode_of
from .schema import is_set_up, last_row

_VISITED_ROWS = 16
_LINES = "SELECT seq, CAST(line AS BLOB) FROM entries WHERE seq"


class SqliteReader(IndexedReader):
    """A row is known by its number, which in another file is another row.

    So when the ledger is rotated, a reader goes on in the file that it has open, or else raises.
    """

    _PLACE = "0, seq, 0, 0"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._link = SafeConnection(path, self._connect)
        self._last_row: int | None = None
        self._inode: int | None = None
        self._has_own_log = False
        self._has_keys: bool | None = None
        self._give_back: Callable[[SqliteReader], None] | None = None

    def check(self) -> None:
        self._top()

    def report_skipped(self) -> None:
        """A damaged row keeps its columns, so a read of its own rollout reports it."""

    def close(self) -> None:
        give_back, self._give_back = self._give_back, None
        self._link.close() if give_back is None else give_back(self)

    def look_again(self) -> None:
        self._last_row = self._has_keys = None

    def lend(self, give_back: "Callable[[SqliteReader], None]") -> None:
        """See the ledger as it is now. The next `close` calls `give_back`, and closes nothing."""
        self.look_again()
        self._give_back = give_back
        if inode_of(self.path) != self._inode:
            self._link.close()
            self._inode = None

    def _top(self) -> int:
        if self._last_row is None:
            with self._connection() as connection:
                self._last_row = last_row(connection) if is_set_up(connection, self.path) else 0
        return self._last_row

    def _has_lookup_keys(self) -> bool:
        """A ledger may lack them until it is next written to."""
        if self._has_keys is None:
            query = "SELECT 1 FROM sqlite_master WHERE name = ?"
            self._has_keys = bool(self._query(query, LOOKUP_KEYS))
        return self._has_keys

    def _scan(self) -> Iterator[Entry]:
        return self._entries(self._places("1"))

    def _files_at(self, places: Sequence[Place]) -> dict[int, Any]:
        return {0: self._inode}

    def _visit(self, places: Places) -> Iterator[Entry]:
        """Several rows in one query: each takes a lock, which costs more than a row does."""
        self._top()
        if places.files != {0: self._inode}:
            raise self._replaced()
        for at in range(0, len(places.places), _VISITED_ROWS):
            some = places.places[at : at + _VISITED_ROWS]
            rows = [seq for _, seq, _, _ in some]
            try:
                lines = dict(self._query(f"{_LINES} IN ({','.join('?' * len(rows))})", *rows))
                yield from [parse_entry(lines[seq] or b"") for seq in rows if seq in lines]
            except Damaged:
                yield from self._entries(some)

    def _entries(self, places: Iterable[Place]) -> Iterator[Entry]:
        for _, seq, _, _ in places:
            try:
                found = [parse_entry(line or b"") for _, line in self._query(f"{_LINES} = ?", seq)]
            except Damaged as error:
                warn(f"{self.path}, row {seq}: skipped a damaged line: {error}")
                continue
            yield from found  # or nothing, if it has been pruned

    def _query(self, query: str, *values: object) -> list[Any]:
        try:
            if self._has_own_log:  # the usual case beside a writer, and `prefix` feels the rest
                return self._link.fetch(query, values)
            with self._connection() as connection:
                return connection.execute(query, values).fetchall()
        except sqlite3.DatabaseError as error:
            if failed_with(error, sqlite3.SQLITE_CORRUPT):
                raise Damaged(str(error)) from error  # one page; others may be sound
            raise

    def _connect(self) -> sqlite3.Connection:
        """Also after a fork, which closes every connection."""
        self._inode = self._inode or inode_of(self.path)
        connection = connect_read_only(self.path)
        try:
            if self._inode not in (None, inode := inode_of(self.path)):
                raise self._replaced()
            self._inode, self._has_own_log = inode, _has_log(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        with self._link.use() as connection:
            try:
                yield connection
            finally:
                # SQLite looks for a log by name before each query, until it has one. After a
                # rename it finds that of the next ledger, and takes its pages for this one's.
                is_moved = not self._has_own_log and inode_of(self.path) != self._inode
                if is_moved and _has_log(connection):
                    raise self._replaced()

    def _replaced(self) -> StorageError:
        return StorageError(
            f"{self.path} was replaced while it was being read. "
            "If it was rotated, read it again under its new name."
        )


def _has_log(connection: sqlite3.Connection) -> bool:
    return bool(connection.execute("PRAGMA journal_mode").fetchone()[0] == b"wal")
