"""Takes entries out of a SQLite ledger, in turns with its writers."""

import sqlite3
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

from ..errors import is_disk_full
from ..format.bases import Bases
from ..format.entries import Entry
from ..format.episode_entries import EPISODE
from ..index.tables import column, text_of
from ..store import Limits, independent
from . import reserve, schema
from .connection import SafeConnection, connect, failed_with, transaction
from .store import SqliteStore

T = TypeVar("T")

_ROLLOUTS_IN_A_TURN, _PAGES_IN_A_TURN = 128, 4096
_TIGHT_ROLLOUTS, _TIGHT_PAGES = 8, 64
"""The same on a disk with little room, as each turn's changes must fit in the log."""
_VACUUMED_BYTES = 256 << 20  # a VACUUM copies all that is kept, and writers wait for it


@contextmanager
def database_pruner(path: Path) -> Iterator["SqlitePruner"]:
    is_tight = reserve.free_bytes(path) < reserve.ROOM_BYTES
    store = SqliteStore(path, Limits(), fsync=True, keeps_reserve=False)
    # On a full disk the writers wait, or they would use up the reserve before we could.
    with closing(store), store.turn if is_tight else nullcontext():
        if is_tight:
            reserve.release(path)
        try:
            yield SqlitePruner(store, is_tight=is_tight)
        finally:
            if is_tight:
                reserve.keep(path)


class SqlitePruner:
    def __init__(self, store: SqliteStore, *, is_tight: bool) -> None:
        self._store = store
        self._path = store.path
        self._is_tight = is_tight

    def size(self) -> int:
        files = self._path, Path(f"{self._path}-wal")
        return sum(file.stat().st_size for file in files if file.exists())

    def add(self, entries: Sequence[Entry], *, for_good: bool) -> None:
        def insert(connection: sqlite3.Connection) -> None:
            with transaction(connection):
                schema.insert(connection, entries)

        if entries:
            self._take_turn(insert)

    def remove(self, doomed: Mapping[str | None, Container[str]]) -> None:
        rollouts = iter(doomed.items())
        count = _TIGHT_ROLLOUTS if self._is_tight else _ROLLOUTS_IN_A_TURN
        while batch := dict(islice(rollouts, count)):
            self._take_turn(partial(_delete, batch))
            if self._is_tight:
                self._give_pages_back(_TIGHT_PAGES)
        self._give_pages_back(_PAGES_IN_A_TURN)

    def _give_pages_back(self, count: int) -> None:
        while self._take_turn(partial(_free_pages, count)):
            pass

    def _take_turn(self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return self._store.in_turn(work)
        except sqlite3.Error as error:
            if not is_disk_full(error):
                raise
            try:
                return self._without_a_log(work)
            except sqlite3.Error as other:
                raise error if failed_with(other, sqlite3.SQLITE_BUSY) else other from None

    def _without_a_log(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """The last resort: it needs no space, but a kill during its commit damages the ledger."""
        link = SafeConnection(self._path, lambda: connect(self._path, "mode=rw", 1.0))
        with self._store.turn, closing(link), link.use() as connection:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            connection.execute("PRAGMA journal_mode = MEMORY")
            return work(connection)


def _delete(doomed: Mapping[str | None, Container[str]], connection: sqlite3.Connection) -> None:
    """Whole rollouts in one transaction, which also sees the calls that have come since."""
    connection.execute("PRAGMA secure_delete = FAST")  # freed pages are cut off, and not logged
    with transaction(connection):
        for rollout, ids in doomed.items():
            query = "SELECT seq, kind, id FROM entries WHERE rollout IS CAST(? AS TEXT)"
            query += f" AND kind = '{EPISODE}'" if rollout is None else ""
            rows = connection.execute(query, [column(rollout)]).fetchall()
            gone = {seq for seq, _, id in rows if (text_of(id) or "") in ids}
            records = {seq for seq, kind, _ in rows if kind == b"record"}
            if gone & records:
                _store_again(connection, sorted(records - gone))
            schema.delete(connection, gone)
        schema.set_counter(connection, "removals", schema.counter(connection, "removals") + 1)


def _store_again(connection: sqlite3.Connection, rows: Sequence[int]) -> None:
    """So that these records borrow only from each other."""
    earlier, bases = schema.earlier_entries(connection), Bases()
    kept = [
        (seq, independent(entry, earlier, bases))
        for seq in rows
        for entry in schema.entries_where(connection, "seq = ?", seq)
    ]
    schema.put(connection, kept)


def _free_pages(count: int, connection: sqlite3.Connection) -> bool:
    """Give some free pages back to the file system. True while there are more."""
    pages, free, size, is_incremental = (
        connection.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size", "auto_vacuum")
    )
    if free and is_incremental:
        connection.executescript(f"PRAGMA incremental_vacuum({count})")
    elif free and (pages - free) * size <= _VACUUMED_BYTES:
        connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        with suppress(sqlite3.OperationalError):  # with no room for it, new rows use the pages
            connection.execute("VACUUM")
    with suppress(sqlite3.OperationalError):  # there may be room for it after the next turn
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    return bool(is_incremental and free > count)
