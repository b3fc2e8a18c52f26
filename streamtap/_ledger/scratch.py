"""Room on disk for what a reader must remember of every call, so that its memory stays flat."""

import sqlite3

from .._core.values import text_to_bytes

_IDS_IN_MEMORY = 10_000


def scratch_database(schema: str) -> sqlite3.Connection:
    """A private database that moves to a temporary file with no name when it outgrows 2 MB."""
    database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
    database.executescript(f"PRAGMA journal_mode = OFF; {schema}; BEGIN")
    return database


class IdSet:
    """In memory while it is small, as for one rollout, and then on disk."""

    def __init__(self) -> None:
        self._recent: set[str] = set()
        self._database: sqlite3.Connection | None = None

    def __contains__(self, item: str) -> bool:
        if self._database is None or item in self._recent:
            return item in self._recent
        query = "SELECT 1 FROM items WHERE item = ?"
        return self._database.execute(query, [text_to_bytes(item)]).fetchone() is not None

    def add(self, item: str) -> None:
        self._recent.add(item)
        if len(self._recent) >= _IDS_IN_MEMORY:
            schema = "CREATE TABLE items (item PRIMARY KEY) WITHOUT ROWID"
            self._database = self._database or scratch_database(schema)
            rows = [(text_to_bytes(item),) for item in self._recent]
            self._database.executemany("INSERT INTO items VALUES (?)", rows)
            self._recent.clear()

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
