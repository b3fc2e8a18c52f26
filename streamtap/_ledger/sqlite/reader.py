"""Reads a SQLite ledger, a few rows at a time, so that a slow reader never holds up a writer."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..._core.values import text_from_bytes
from ..errors import Damaged, StorageError, warn
from ..format.entries import Entry, parse_entry
from ..format.episode_entries import EPISODE
from ..format.lookup_keys import lookup_keys_of, tag
from ..source import Located, Selection, Source
from .connection import SafeConnection, connect_read_only, failed_with
from .moves import inode_of
from .schema import LOOKUP_KEYS, column, indexed_to, is_set_up, last_numbers, position_key

_PAGE_ROWS = 256
_VISITED_ROWS = 16


class SqliteReader(Source):
    """It sees the rows that there were when it was first asked.

    A row is known by its number, which in another file is another row. So when the ledger is
    rotated, a source goes on in the file that it has open, or else raises.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._link = SafeConnection(path, self._connect)
        self._last_row: int | None = None
        self._inode: int | None = None
        self._has_own_log = False

    def check(self, *, indexed: bool) -> None:
        self._top()

    def scan(self) -> Iterator[Entry]:
        return self._where("1")

    def rows(self) -> Iterator[tuple[int, Entry]]:
        """As `scan`, with each entry's `seq`."""
        numbers = (seq for (seq,) in self._pages("seq", "1", (), 0))
        return ((seq, entry) for seq in numbers for entry in self._entries([seq]))

    def report_skipped(self) -> None:
        """A damaged row keeps its columns, so a read of its own rollout reports it."""

    def of_rollout(self, rollout: str | None) -> Iterator[Entry]:
        # The checksum covers the line and not the columns, so the line has the last word.
        found = self._where("rollout IS CAST(? AS TEXT)", column(rollout))
        return (entry for entry in found if entry.head.rollout == rollout)

    def with_response(self, response_id: str) -> Iterator[Entry]:
        found = self._where("response_id = CAST(? AS TEXT)", column(response_id))
        return (entry for entry in found if entry.head.response_id == response_id)

    def with_lookup_key(self, rollout: str | None, key: str) -> Iterator[Entry]:
        if not (top := self._top()):
            return
        with self._connection() as connection:
            indexed = min(indexed_to(connection), top)
        wanted, after = tag("clue", rollout, key), 0
        query = f"SELECT seq FROM {LOOKUP_KEYS} WHERE tag = ? AND seq > ? AND seq <= ? ORDER BY seq"
        while indexed and (rows := self._query(f"{query} LIMIT 16", wanted, after, indexed)):
            after = rows[-1][0]
            yield from (e for e in self._entries(s for (s,) in rows) if e.head.rollout == rollout)
        if indexed < top:  # an earlier release wrote these rows
            condition = "rollout IS CAST(? AS TEXT) AND kind = 'record'"
            rest = self._where(condition, column(rollout), after=indexed)
            yield from (entry for entry in rest if wanted in lookup_keys_of(entry))

    def entries_about(self, rollout: str | None) -> Iterator[Entry]:
        found = self._where(f"rollout IS CAST(? AS TEXT) AND kind = '{EPISODE}'", column(rollout))
        return (entry for entry in found if entry.head.rollout == rollout)

    def streams(self) -> dict[str, int]:
        if not (top := self._top()):
            return {}
        with self._connection() as connection:
            return {stream: last for stream, last in last_numbers(connection, top).items() if last}

    def stream_entries(self, stream: str, after: int, before: int) -> Iterator[list[Entry]]:
        query = "SELECT max(seq), key FROM entries WHERE key > ? AND key < ? AND +seq <= ?"
        query += " GROUP BY key ORDER BY key LIMIT 64"
        low, high = position_key(stream, max(after, 0)), position_key(stream, max(before, 0))
        while self._top() and (rows := self._query(query, low, high, self._top())):
            low = rows[-1][1].decode()
            yield list(self._entries(seq for seq, _ in rows))

    def find(self, key: str) -> Entry | None:
        try:
            return self._entry("key", key)
        except Damaged:
            return None

    def locate(self) -> Iterator[Located]:
        columns = "seq, kind, id, rollout, response_id, key"
        for seq, kind, id, rollout, response, key in self._pages(columns, "1", (), 0):
            numbered = key is not None and key.startswith(b"note:") and key[-16:] != b"0" * 16
            names = _text(kind) or "", _text(id) or "", _text(rollout), _text(response)
            yield *names, numbered, 0, seq, 0

    def select(self, places: Iterable[tuple[int, int, int]]) -> Selection:
        return Selection.of(places, lambda _: self._inode)

    def visit(self, selection: Selection, rollout: str | None) -> Iterator[Entry]:
        self._top()
        if selection.files not in ((), (self._inode,)):
            raise self._replaced()
        rows = selection.places[1::3]
        for at in range(0, len(rows), _VISITED_ROWS):
            found = self._together(rows[at : at + _VISITED_ROWS])
            # After a `prune`, the number of a row that was removed can be given to a new one.
            yield from (entry for entry in found if entry.head.rollout == rollout)

    def close(self) -> None:
        self._link.close()

    def renew(self) -> None:
        """See the ledger as it is now, on the same connection if it is still the same file."""
        self._last_row = None
        if inode_of(self.path) != self._inode:
            self._link.close()
            self._inode = None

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

    def _top(self) -> int:
        """The number of the last row that this source sees."""
        if self._last_row is None:
            with self._connection() as connection:
                query = "SELECT ifnull(max(seq), 0) FROM entries"
                ready = is_set_up(connection, self.path)
                self._last_row = connection.execute(query).fetchone()[0] if ready else 0
        return self._last_row

    def _where(self, condition: str, *values: object, after: int = 0) -> Iterator[Entry]:
        return self._entries(seq for (seq,) in self._pages("seq", condition, values, after))

    def _pages(
        self, columns: str, condition: str, values: tuple[object, ...], after: int
    ) -> Iterator[Any]:
        query = f"SELECT {columns} FROM entries WHERE {condition} AND seq > ? AND seq <= ?"
        query, top, size = f"{query} ORDER BY seq LIMIT ?", self._top(), _PAGE_ROWS
        while after < top:
            try:
                rows = self._query(query, *values, after, top, size)
            except Damaged as error:
                if size == 1:  # go past the damaged page one row at a time
                    after += 1
                    warn(f"{self.path}, row {after}: skipped a damaged line: {error}")
                size = 1
                continue
            yield from rows
            after, size = rows[-1][0] if len(rows) == size else top, min(2 * size, _PAGE_ROWS)

    def _together(self, rows: Sequence[int]) -> Iterable[Entry]:
        """As `_entries`, with one query: each takes a lock, which costs more than a row does."""
        marks = ",".join("?" * len(rows))
        query = f"SELECT seq, CAST(line AS BLOB) FROM entries WHERE seq IN ({marks})"
        try:
            lines = dict(self._query(query, *rows))
            return [parse_entry(lines[seq] or b"") for seq in rows if seq in lines]
        except Damaged:
            return self._entries(rows)

    def _entries(self, rows: Iterable[int]) -> Iterator[Entry]:
        for seq in rows:
            try:
                entry = self._entry("seq", seq)
            except Damaged as error:
                warn(f"{self.path}, row {seq}: skipped a damaged line: {error}")
                continue
            if entry is not None:  # else it has been pruned
                yield entry

    def _entry(self, name: str, value: object) -> Entry | None:
        found = self._query(f"SELECT CAST(line AS BLOB) FROM entries WHERE {name} = ?", value)
        return parse_entry(found[0][0] or b"") if found else None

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


def _has_log(connection: sqlite3.Connection) -> bool:
    return bool(connection.execute("PRAGMA journal_mode").fetchone()[0] == b"wal")


def _text(stored: object) -> str | None:
    try:
        return text_from_bytes(stored) if isinstance(stored, bytes) else None
    except UnicodeDecodeError:
        return repr(stored)
