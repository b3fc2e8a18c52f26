"""How long an episode has been silent, with no clock that the hosts share.

The times in an episode's entries are no use: a writer whose clock is an hour behind would have its
live episodes abandoned. Two things do show a silence. The follower has seen the same entries for
so long, by its own clock. Or none of the ledger's files has changed for so long, by the storage's.
"""

import os
import socket
import tempfile
import time
import zlib
from pathlib import Path

from .cursor import Cursor, Silence


def silent_seconds(cursor: Cursor, episode: str, entries: int, ledger: Path | None) -> float:
    """At least how long a waiting episode has had only these entries. The cursor keeps count."""
    clock = f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"
    if cursor.clock != clock:
        cursor.clock, cursor.waiting = clock, dict.fromkeys(cursor.waiting)
    now, silence = time.time(), cursor.waiting[episode]
    if silence is None or silence.entries != entries or silence.since > now:
        unchanged = 0.0 if ledger is None else _unchanged_seconds(ledger)
        silence = cursor.waiting[episode] = Silence(entries, now - unchanged)
    return now - silence.since


def _unchanged_seconds(ledger: Path) -> float:
    try:
        with tempfile.TemporaryFile(dir=ledger if ledger.is_dir() else ledger.parent) as new:
            storages_time = os.fstat(new.fileno()).st_mtime
        return max(storages_time - _last_change(ledger), 0.0)
    except (OSError, ValueError):
        return 0.0


def _last_change(ledger: Path) -> float:
    """Readers make hidden files and empty logs, which say nothing of the writers."""
    if ledger.is_dir():
        found = [file.stat() for file in ledger.iterdir() if not file.name.startswith(".")]
        # A file from another host can keep that host's `mtime`. Its `ctime` is when it arrived.
        return max(max(stat.st_mtime, stat.st_ctime) for stat in found)
    log = Path(f"{ledger}-wal")  # each commit goes here, and to the database only later
    return (log if log.exists() and log.stat().st_size else ledger).stat().st_mtime
