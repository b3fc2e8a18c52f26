"""The tables of a SQLite ledger, and the statements that keep them in step.

`entries` is the ledger. The table of clues is a cache, which an earlier release does not fill as it
adds entries, so it records how far it is complete. `counters` holds what must outlive a `prune`.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ..._core.values import text_to_bytes
from ..errors import FORMAT_VERSION, Damaged, StorageError, check_version
from ..format import lookup_keys as tags
from ..format.codec import decode_pieces
from ..format.entries import Entry, salvage
from ..format.episode_entries import EPISODE, new_stream, positioned
from ..format.prompts import Piece
from .connection import APPLICATION_ID

LOOKUP_KEYS = f"clues_v{tags.VERSION}"
_COMPLETE_TO = b""
"""The tag of the one row of clues whose `seq` says how far the others are complete."""

_IDENTITY = """
    SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
    FROM pragma_application_id, pragma_user_version
"""
_LEDGER = (
    """CREATE TABLE entries (
        seq INTEGER PRIMARY KEY, kind TEXT, id TEXT, rollout TEXT, response_id TEXT, key TEXT,
        line TEXT NOT NULL
    )""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)
_AIDS = {
    "by_rollout": "INDEX {} ON entries (rollout)",
    "by_response_id": "INDEX {} ON entries (response_id) WHERE response_id IS NOT NULL",
    "by_key": "INDEX {} ON entries (key) WHERE key IS NOT NULL",
    "notes_by_rollout": f"INDEX {{}} ON entries (rollout, kind) WHERE kind = '{EPISODE}'",
    LOOKUP_KEYS: "TABLE {} (tag BLOB, seq INTEGER, PRIMARY KEY (tag, seq)) WITHOUT ROWID",
    "counters": "TABLE {} (name TEXT PRIMARY KEY, value INTEGER) WITHOUT ROWID",
}
_CAUGHT_UP_ROWS = 512


def is_set_up(connection: sqlite3.Connection, path: Path) -> bool:
    """True for a ledger, false for an empty database; anything else raises."""
    application, version, tables = connection.execute(_IDENTITY).fetchone()
    if application == APPLICATION_ID:
        check_version(version, path)
        return True
    if application or tables:
        raise StorageError(f"{path} is not a streamtap ledger: it is another SQLite database")
    return False


def set_up(connection: sqlite3.Connection, path: Path) -> None:
    """Make whatever an empty database, or a ledger of an earlier release, lacks."""
    names = {name.decode() for (name,) in connection.execute("SELECT name FROM sqlite_master")}
    if names >= _AIDS.keys():
        return
    with transaction(connection):
        for statement in () if is_set_up(connection, path) else _LEDGER:
            connection.execute(statement)
        for name, statement in _AIDS.items():
            connection.execute("CREATE " + statement.format(f"IF NOT EXISTS {name}"))


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE")
    with connection:
        yield


def column(text: str | None) -> bytes | None:
    """A value for `CAST(? AS TEXT)`, as the sqlite3 module refuses lone surrogates."""
    return None if text is None else text_to_bytes(text)


def last_row(connection: sqlite3.Connection) -> int:
    return int(connection.execute("SELECT ifnull(max(seq), 0) FROM entries").fetchone()[0])


def counter(connection: sqlite3.Connection, name: str) -> int:
    found = connection.execute("SELECT value FROM counters WHERE name = ?", [name]).fetchone()
    return int(found[0]) if found else 0


def edition(connection: sqlite3.Connection) -> tuple[int, int]:
    """Changes when rows may have gone: with a `prune`, and when SQLite restores a backup."""
    restores = connection.execute("PRAGMA schema_version").fetchone()[0]
    return counter(connection, "removals"), int(restores)


def set_counter(connection: sqlite3.Connection, name: str, value: int) -> None:
    connection.execute("INSERT OR REPLACE INTO counters VALUES (?, ?)", [name, value])


def insert(connection: sqlite3.Connection, entries: Sequence[Entry]) -> None:
    """Add entries and their clues, inside a transaction."""
    last = last_row(connection)
    numbered = list(enumerate(entries, last + 1))
    put(connection, numbered)
    if (indexed := indexed_to(connection)) < last:
        indexed = _catch_up(connection, indexed, last)
    mark_indexed(connection, indexed if indexed < last else last + len(entries))


def put(connection: sqlite3.Connection, numbered: Sequence[tuple[int, Entry]]) -> None:
    rows = [
        (seq, *map(column, (h.kind, h.id, h.rollout, h.response_id, h.key)), line)
        for seq, (h, line, _) in numbered
    ]
    statement = f"INSERT OR REPLACE INTO entries VALUES (?{', CAST(? AS TEXT)' * 6})"
    connection.executemany(statement, rows)
    _add_lookup_keys(connection, numbered)


def delete(connection: sqlite3.Connection, rows: Iterable[int]) -> None:
    for seq in rows:
        records = entries_where(connection, "seq = ? AND kind = 'record'", seq)
        clues = [(tag, seq) for entry in records for tag in tags.lookup_keys_of(entry)]
        connection.executemany(f"DELETE FROM {LOOKUP_KEYS} WHERE tag = ? AND seq = ?", clues)
        connection.execute("DELETE FROM entries WHERE seq = ?", [seq])
    # SQLite gives the numbers of the last rows out again.
    mark_indexed(connection, min(indexed_to(connection), last_row(connection)))


def entries_where(connection: sqlite3.Connection, condition: str, value: object) -> list[Entry]:
    """The sound ones, in order."""
    query = f"SELECT CAST(line AS BLOB) FROM entries WHERE {condition} ORDER BY seq"
    lines = connection.execute(query, [value])
    return [entry for (line,) in lines for _, entry in salvage(line or b"")]


def pieces(connection: sqlite3.Connection, key: str) -> Sequence[Piece]:
    """As `Source.pieces`, through a writer's own connection."""
    with suppress(Damaged, sqlite3.DatabaseError):
        for entry in entries_where(connection, "key = ?", key):
            return decode_pieces(entry)
    return []


def indexed_to(connection: sqlite3.Connection) -> int:
    """The row up to which every record has its clues."""
    try:
        query = f"SELECT ifnull(max(seq), 0) FROM {LOOKUP_KEYS} WHERE tag = ?"
        return int(connection.execute(query, [_COMPLETE_TO]).fetchone()[0])
    except sqlite3.OperationalError as error:
        if "no such table" not in str(error):
            raise
        return 0


def mark_indexed(connection: sqlite3.Connection, seq: int) -> None:
    update = f"UPDATE {LOOKUP_KEYS} SET seq = ? WHERE tag = ?"
    if not connection.execute(update, [seq, _COMPLETE_TO]).rowcount:
        connection.execute(f"INSERT INTO {LOOKUP_KEYS} VALUES (?, ?)", [_COMPLETE_TO, seq])


def _catch_up(connection: sqlite3.Connection, indexed: int, last: int) -> int:
    """Index some rows of an earlier release. Each write does a few, so that none waits long."""
    query = "SELECT seq, CAST(line AS BLOB) FROM entries WHERE seq > ? AND seq <= ? LIMIT ?"
    try:
        for seq, line in connection.execute(query, [indexed, last, _CAUGHT_UP_ROWS]):
            _add_lookup_keys(connection, [(seq, entry) for _, entry in salvage(line or b"")])
            indexed = seq
    except sqlite3.DatabaseError:
        pass  # a damaged page among old rows is no reason to lose new ones
    return indexed


def _add_lookup_keys(connection: sqlite3.Connection, numbered: Sequence[tuple[int, Entry]]) -> None:
    rows = [
        (t, seq) for seq, e in numbered if e.head.kind == "record" for t in tags.lookup_keys_of(e)
    ]
    connection.executemany(f"INSERT OR IGNORE INTO {LOOKUP_KEYS} VALUES (?, ?)", rows)


def position_key(stream: str, number: int) -> str:
    """A note's `key`, by whose index a stream is read in order. A record's key is hexadecimal."""
    return f"note:{stream}:{number:016d}"


def last_numbers(connection: sqlite3.Connection, top: int) -> dict[str, int]:
    """Each stream's highest number, among the rows up to `top`."""
    query = "SELECT key FROM entries WHERE key > 'note:' AND key < ? AND +seq <= ?"
    found, bound = {}, "note;"
    while row := connection.execute(f"{query} ORDER BY key DESC LIMIT 1", [bound, top]).fetchone():
        _, stream, number = row[0].decode().split(":")
        found[stream], bound = int(number), f"note:{stream}:"
    return found


def with_positions(connection: sqlite3.Connection, drafts: Sequence[Entry]) -> list[Entry]:
    """Give notes their positions, inside the transaction that adds them."""
    streams = last_numbers(connection, last_row(connection))
    stream = min(streams, default=None) or new_stream(())
    last = max(streams.get(stream, 0), counter(connection, "last_note"))
    entries, last = positioned(drafts, stream, last)
    set_counter(connection, "last_note", last)
    return [entry.with_head(key=position_key(stream, entry.head.number or 0)) for entry in entries]
