"""The tables by which entries are found, in a SQLite ledger and in a folder's cache alike.

`entries` has a row for each entry, with the fields of its head as columns. After those, a SQLite
ledger keeps the line itself, and a folder's cache the place where the line lies.
"""

from collections.abc import Iterable
from typing import Any

from ..._core.values import text_from_bytes, text_to_bytes
from ..format.entries import Entry, Head
from ..format.episode_entries import EPISODE
from ..format.lookup_keys import VERSION

HEAD_COLUMNS = (
    "seq INTEGER PRIMARY KEY, kind TEXT, id TEXT, rollout TEXT, response_id TEXT, key TEXT"
)
HEAD_VALUES = "?" + ", CAST(? AS TEXT)" * 5

LOOKUP_KEYS = f"lookup_keys_v{VERSION}"
ADD_LOOKUP_KEY = f"INSERT OR IGNORE INTO {LOOKUP_KEYS} VALUES (?, ?)"
DROP_LOOKUP_KEY = f"DELETE FROM {LOOKUP_KEYS} WHERE hash = ? AND seq = ?"

INDEXES = {
    "by_rollout": "INDEX {} ON entries (rollout)",
    "by_response_id": "INDEX {} ON entries (response_id) WHERE response_id IS NOT NULL",
    "by_key": "INDEX {} ON entries (key) WHERE key IS NOT NULL",
    "notes_by_rollout": f"INDEX {{}} ON entries (rollout, kind) WHERE kind = '{EPISODE}'",
    LOOKUP_KEYS: "TABLE {} (hash BLOB, seq INTEGER, PRIMARY KEY (hash, seq)) WITHOUT ROWID",
}
"""By name, what follows `CREATE`."""

_DIGITS = 16
_LAST_BEFORE = (
    "SELECT key FROM entries WHERE key > 'note:' AND key < {} AND +seq <= ?1 "
    "ORDER BY key DESC LIMIT 1"
)
LAST_POSITIONS = f"""
    WITH RECURSIVE last (found) AS (
        SELECT ({_LAST_BEFORE.format("'note;'")})
        UNION ALL
        SELECT ({_LAST_BEFORE.format(f"substr(found, 1, length(found) - {_DIGITS})")})
        FROM last WHERE found IS NOT NULL
    )
    SELECT found FROM last WHERE found IS NOT NULL
"""
"""Each stream's last `position_key` up to a row. It hops from stream to stream in the index."""


def column(text: str | None) -> bytes | None:
    """A value for `CAST(? AS TEXT)`, as the sqlite3 module refuses lone surrogates."""
    return None if text is None else text_to_bytes(text)


def text_of(stored: object) -> str | None:
    """The inverse of `column`. A damaged value gives a text that no entry has."""
    try:
        return text_from_bytes(stored) if isinstance(stored, bytes) else None
    except UnicodeDecodeError:
        return repr(stored)


def head_values(seq: int, entry: Entry) -> tuple[object, ...]:
    """For `HEAD_VALUES`."""
    head = entry.head
    return seq, *map(column, (head.kind, head.id, head.rollout, head.response_id, _key_of(head)))


def position_key(stream: str, number: int) -> str:
    """The `key` of a numbered entry, which sorts a stream. A record's key is hexadecimal."""
    return f"note:{stream}:{number:0{_DIGITS}d}"


def is_numbered(key: bytes | None) -> bool:
    return key is not None and key.startswith(b"note:") and not key.endswith(b"0" * _DIGITS)


def last_numbers(rows: Iterable[Any]) -> dict[str, int]:
    """Each stream's highest number, from the rows of `LAST_POSITIONS`."""
    positions = (key.decode().removeprefix("note:").rpartition(":") for (key,) in rows)
    return {stream: int(number) for stream, _, number in positions}


def _key_of(head: Head) -> str | None:
    if head.kind == EPISODE and head.number:
        return position_key(head.stream or "", head.number)
    return head.key
