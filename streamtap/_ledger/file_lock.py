"""A lock across processes, which the system releases if its holder is killed."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import FileIO
from pathlib import Path


class FileLock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: FileIO | None = None

    @contextmanager
    def take(self, *, last: bool = False) -> Iterator[None]:
        """With `last`, the lock's file is removed afterwards."""
        if sys.platform == "win32":
            yield
            return
        import fcntl

        while True:
            with FileIO(self._path, "a") as self._file:
                fcntl.flock(self._file, fcntl.LOCK_EX)
                if os.fstat(self._file.fileno()).st_nlink == 0:
                    continue  # its last holder removed it, and others now lock a new one
                try:
                    yield
                finally:
                    if last:
                        self._path.unlink(missing_ok=True)
                return

    def disown(self) -> None:
        """In a forked child, whose copy of the handle would keep the parent's lock alive."""
        if self._file is not None:
            self._file.close()
