"""Where a host keeps the index of each folder that it reads: a SQLite file, which is only a cache.

It lies in the temporary folder, and not in the ledger or under the user's home. Those are often on
a network file system, on which hosts cannot share a SQLite file.

    /tmp/streamtap-1000/          closed to other users
        3f9a...c1/                one for each ledger's path
            ledger -> /data/runs  the cache goes when this leads nowhere
            index.db
"""

import os
import shutil
import sqlite3
import tempfile
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

from ..format.lookup_keys import VERSION
from ..index.tables import HEAD_COLUMNS, INDEXES
from ..sqlite.connection import connect, transaction
from ..sqlite.moves import has_orphans

_LAYOUT = 1
"""Raise it with any change to the tables, or to what `files.state` holds."""
_TABLES = {
    "entries": f"TABLE {{}} ({HEAD_COLUMNS}, file, start, size, crc, lookup_keys)",
    "by_file": "INDEX {} ON entries (file)",
    "files": "TABLE {} (number INTEGER PRIMARY KEY AUTOINCREMENT, state)",
    **INDEXES,
    "edition": "TABLE {} AS SELECT randomblob(8) AS value",
}
_BUSY_SECONDS = 0.5


def cache_of(ledger: Path) -> Path:
    name = blake2b(os.fsencode(f"{_LAYOUT} {VERSION} {ledger}"), digest_size=16).hexdigest()
    return Path(tempfile.gettempdir(), f"streamtap-{_user()}", name, "index.db")


def open_cache(cache: Path, ledger: Path) -> sqlite3.Connection:
    """Make it if need be. Raises `OSError` or `sqlite3.Error` where none can be kept."""
    _claim(cache.parent.parent)
    _discard_unused(cache.parent.parent)
    if has_orphans(cache):  # a cleaner of temporary files took the database and left its log
        discard(cache)
    cache.parent.mkdir(0o700, exist_ok=True)
    with suppress(FileExistsError):
        (cache.parent / "ledger").symlink_to(ledger)
    connection = connect(cache, "mode=rwc", _BUSY_SECONDS)
    try:
        if not _is_set_up(connection):
            cache.chmod(0o600)
            connection.execute("PRAGMA synchronous = OFF")  # there is nothing in it to lose yet
            connection.execute("PRAGMA journal_mode = WAL")
            _set_up(connection)
        connection.execute("PRAGMA synchronous = NORMAL")
    except BaseException:
        connection.close()
        raise
    return connection


def open_in_memory() -> sqlite3.Connection:
    """The same tables, for this process alone."""
    connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    connection.text_factory = bytes
    _set_up(connection)
    return connection


def discard(cache: Path) -> None:
    """In one step, so that no one finds a new database beside an old log."""
    with suppress(OSError):
        gone = cache.parent.rename(cache.parent.with_name(f"gone-{os.urandom(8).hex()}"))
        shutil.rmtree(gone)


def _is_set_up(connection: sqlite3.Connection) -> bool:
    return bool(connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0])


def _set_up(connection: sqlite3.Connection) -> None:
    with transaction(connection):
        for name, statement in _TABLES.items():
            connection.execute("CREATE " + statement.format(f"IF NOT EXISTS {name}"))


def _claim(home: Path) -> None:
    """Anyone can make a folder of this name first, and could then read or forge what is in it."""
    home.mkdir(0o700, exist_ok=True)
    status = home.lstat()
    if status.st_uid != _user() or (os.name == "posix" and status.st_mode & 0o077):
        raise PermissionError(f"{home} is open to another user")


def _discard_unused(home: Path) -> None:
    for name in os.listdir(home):  # noqa: PTH208 (paths would triple the time)
        link = f"{home}/{name}/ledger"
        try:
            os.stat(link)  # noqa: PTH116
        except (FileNotFoundError, NotADirectoryError):
            if os.path.lexists(link) or name.startswith("gone-"):  # else it is just being made
                discard(home / name / "index.db")
        except OSError:
            continue  # its file system may come back


def _user() -> int:
    return os.geteuid() if hasattr(os, "geteuid") else 0
