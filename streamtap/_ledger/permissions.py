"""Who may read what streamtap creates. Prompt ids spell out every request.

A folder or `.db` that streamtap makes is its owner's alone. One that the user made keeps its mode,
and so does the one that is made in its place after it is taken away.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

_GROUP_AND_OTHERS = 0o077


def make_folder(folder: Path, mode: int | None) -> int:
    """Make it unless it is there, with `mode` or else closed to others. Returns its mode."""
    with suppress(FileExistsError):
        folder.mkdir(0o700, parents=True)
        if mode is not None:
            folder.chmod(mode)  # as the umask would cut a mode that was given to `mkdir`
    return stat.S_IMODE(folder.stat().st_mode)


def make_database(path: Path, mode: int | None) -> int:
    """As `make_folder`, for an empty file. SQLite gives its `-wal` and `-shm` the same mode."""
    with suppress(FileExistsError):
        os.close(os.open(os.path.realpath(path), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        if mode is not None:
            path.chmod(mode)
    return stat.S_IMODE(path.stat().st_mode)


def as_its_folder(path: str, flags: int) -> int:
    """An `opener` for a folder's files. Those of a closed folder are closed too."""
    folder = Path(path).parent.stat()
    if folder.st_mode & _GROUP_AND_OTHERS:
        return os.open(path, flags, 0o666)
    descriptor = os.open(path, flags, 0o600)
    if hasattr(os, "geteuid") and os.geteuid() != folder.st_uid:
        with suppress(OSError):  # or a file of root's would lock the folder's owner out
            os.fchown(descriptor, folder.st_uid, folder.st_gid)
    return descriptor


def closed(path: str, flags: int) -> int:
    """An `opener` for a file that only its owner may read."""
    return os.open(path, flags, 0o600)
