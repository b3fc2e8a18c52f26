"""The tables of a SQLite ledger, and the statements that keep them in step.

`entries` is the ledger, and `counters` holds what must outlive a `prune`. All else is the index,
which the next writer makes if it is missing.
"""

import sqlite3
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import FORMAT_VERSION, StorageError, check_version
from ..format.codec import EarlierEntries
from ..format.entries import Entry, salvage
from ..format.episode_entries import new_stream, positioned
from ..format.lookup_keys import lookup_keys_of
from ..index import tables
from .connection import APPLICATION_ID, transaction

_IDENTITY = """
    SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
    FROM pragma_application_id, pragma_user_version
"""
_LEDGER = (
    f"CREATE TABLE entries ({tables.HEAD_COLUMNS}, line TEXT NOT NULL)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_BESIDE = {
    **tables.INDEXES,
    "counters": "TABLE {} (name TEXT PRIMARY KEY, value INTEGER) WITHOUT ROWID",
}
_STREAM = "stream:"
"""Begins the name of the counter that holds the last number of the ledger's stream."""


def is_set_up(connection: sqlite3.Connection, path: Path) -> bool:
    """True for a ledger, false for an empty database; anything else raises."""
    application, version, count = connection.execute(_IDENTITY).fetchone()
    if application == APPLICATION_ID:
        check_version(version, path)
        return True
    if application or count:
        raise StorageError(f"{path} is not a streamtap ledger: it is another SQLite database")
    return False


def set_up(connection: sqlite3.Connection, path: Path, on_progress: Callable[[], None]) -> None:
    """Make whatever the database lacks."""
    names = {name.decode() for (name,) in connection.execute("SELECT name FROM sqlite_master")}
    if names >= _BESIDE.keys():
        return
    with transaction(connection):
        for statement in () if is_set_up(connection, path) else _LEDGER:
            connection.execute(statement)
        for name, statement in _BESIDE.items():
            connection.execute("CREATE " + statement.format(f"IF NOT EXISTS {name}"))
        if tables.LOOKUP_KEYS not in names:
            _backfill(connection, on_progress)
        for name in names - {tables.LOOKUP_KEYS}:
            if name.startswith(("clues_v", "lookup_keys_v")):  # no one keeps these up to date
                connection.execute(f'DROP TABLE "{name}"')


def _backfill(connection: sqlite3.Connection, on_progress: Callable[[], None]) -> None:
    """Give the records that are there already their lookup keys."""
    for seq in range(1, last_row(connection) + 1):
        try:
            records = entries_where(connection, "seq = ? AND kind = 'record'", seq)
        except sqlite3.DatabaseError:
            continue  # a damaged page among old rows is no reason to lose new ones
        _add_lookup_keys(connection, [(seq, entry) for entry in records])
        on_progress()


def last_row(connection: sqlite3.Connection) -> int:
    return int(connection.execute("SELECT ifnull(max(seq), 0) FROM entries").fetchone()[0])


def counter(connection: sqlite3.Connection, name: str) -> int:
    found = connection.execute("SELECT value FROM counters WHERE name = ?", [name]).fetchone()
    return int(found[0]) if found else 0


def set_counter(connection: sqlite3.Connection, name: str, value: int) -> None:
    connection.execute("INSERT OR REPLACE INTO counters VALUES (?, ?)", [name, value])


def edition(connection: sqlite3.Connection) -> tuple[int, int]:
    """Changes when rows may have gone: with a `prune`, and when SQLite restores a backup."""
    restores = connection.execute("PRAGMA schema_version").fetchone()[0]
    return counter(connection, "removals"), int(restores)


def insert(connection: sqlite3.Connection, entries: Sequence[Entry]) -> None:
    """Inside a transaction."""
    put(connection, list(enumerate(entries, last_row(connection) + 1)))


def put(connection: sqlite3.Connection, numbered: Sequence[tuple[int, Entry]]) -> None:
    rows = [(*tables.head_values(seq, entry), entry.line) for seq, entry in numbered]
    statement = f"INSERT OR REPLACE INTO entries VALUES ({tables.HEAD_VALUES}, CAST(? AS TEXT))"
    connection.executemany(statement, rows)
    _add_lookup_keys(connection, numbered)


def delete(connection: sqlite3.Connection, rows: Iterable[int]) -> None:
    for seq in rows:
        records = entries_where(connection, "seq = ? AND kind = 'record'", seq)
        keys = [(hashed, seq) for entry in records for hashed in lookup_keys_of(entry)]
        connection.executemany(tables.DROP_LOOKUP_KEY, keys)
        connection.execute("DELETE FROM entries WHERE seq = ?", [seq])


def _add_lookup_keys(connection: sqlite3.Connection, numbered: Sequence[tuple[int, Entry]]) -> None:
    keys = [(hashed, seq) for seq, entry in numbered for hashed in lookup_keys_of(entry)]
    connection.executemany(tables.ADD_LOOKUP_KEY, keys)


def entries_where(connection: sqlite3.Connection, condition: str, value: object) -> list[Entry]:
    """The sound ones, in order."""
    query = f"SELECT CAST(line AS BLOB) FROM entries WHERE {condition} ORDER BY seq"
    lines = connection.execute(query, [value])
    return [entry for (line,) in lines for _, entry in salvage(line or b"")]


def earlier_entries(connection: sqlite3.Connection) -> EarlierEntries:
    """Through a writer's own connection."""

    def with_key(key: str) -> Entry | None:
        with suppress(sqlite3.DatabaseError):
            return next(iter(entries_where(connection, "key = ?", key)), None)
        return None

    return EarlierEntries(with_key)


def with_positions(connection: sqlite3.Connection, drafts: Sequence[Entry]) -> list[Entry]:
    """Give episode entries their positions, inside the transaction that adds them.

    A stream that has no counter is not continued. A cursor into one may not say which entry it
    stands at, and so could not tell if a restore led to its numbers being given out again.
    """
    query = "SELECT name, value FROM counters WHERE name LIKE ?"
    if found := connection.execute(query, [f"{_STREAM}%"]).fetchone():
        stream, last = found[0].decode().removeprefix(_STREAM), found[1]
    else:
        rows = connection.execute(tables.LAST_POSITIONS, [last_row(connection)])
        stream, last = new_stream(tables.last_numbers(rows)), 0
    entries, last = positioned(drafts, stream, last)
    set_counter(connection, _STREAM + stream, last)
    return entries
