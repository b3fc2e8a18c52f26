"""Keeps a little of a disk that is running low, for `prune` to work in.

SQLite needs space to delete. On a full disk its log can neither grow nor be copied into the
database, and nothing could ever be freed.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from ..permissions import closed

ROOM_BYTES = 16 << 20
"""Enough to copy a log into its database, and to log a prune's steps."""
_LOW_BYTES = 1 << 30


def is_due(database: Path) -> bool:
    """Whether `keep` has something to do."""
    with suppress(OSError):
        held, wanted = _held_and_wanted(database)
        return held < wanted / 2 or held > wanted == 0
    return False


def keep(database: Path) -> None:
    """Call it in a writer's turn, so that it takes nothing from a prune."""
    with suppress(OSError):
        held, wanted = _held_and_wanted(database)
        if not wanted:
            release(database)
        elif held < wanted:
            with open(_path(database), "ab", opener=closed) as file:
                file.write(os.urandom(wanted - held))  # a file system may compress zeros away


def release(database: Path) -> None:
    _path(database).unlink(missing_ok=True)


def held_bytes(database: Path) -> int:
    try:
        return _path(database).stat().st_size
    except FileNotFoundError:
        return 0


def free_bytes(database: Path) -> int:
    return shutil.disk_usage(database.parent).free


def _held_and_wanted(database: Path) -> tuple[int, int]:
    held = held_bytes(database)
    room = free_bytes(database) + held
    return held, 0 if room > _LOW_BYTES else max(held, min(ROOM_BYTES, room // 4))


def _path(database: Path) -> Path:
    return Path(f"{database}-reserve")
