"""How a ledger reports trouble: errors when it cannot go on, warnings when it can."""

import errno
import logging
import sqlite3
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from .._core.errors import Error
from .._core.findings import FindingKind

FORMAT_VERSION = 1

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

log = logging.getLogger("streamtap")

PROMPT_LOST = FindingKind(
    "prompt_lost", "Restore the ledger's damaged lines, or leave this call out of training."
)


class StorageError(Error):
    """A ledger cannot be opened, read or written."""


class PartlyStored(StorageError):
    """A write failed after the records with the ids in `stored` had landed."""

    def __init__(self, message: str, stored: frozenset[str] = frozenset()) -> None:
        super().__init__(message)
        self.stored = stored


class Damaged(Exception):
    """A stored entry cannot be trusted. The message completes "damaged: ..."."""


class Moved(Exception):
    """A file was renamed, replaced, cut or removed after it was listed. Look again."""


class LedgerWarning(UserWarning):
    """Part of a ledger was skipped, such as a damaged line or a file that cannot be read.

    To make that an error: `warnings.simplefilter("error", streamtap.LedgerWarning)`.
    """


_damage: ContextVar[list[str] | None] = ContextVar("streamtap.damage", default=None)


def warn(message: str) -> None:
    if (noted := _damage.get()) is None:
        warnings.warn(message, LedgerWarning, stacklevel=2)
    else:
        noted.append(message)


@contextmanager
def noting_damage() -> Iterator[list[str]]:
    """Collect the warnings of the reads in this block, which a worker could not show anyone."""
    noted: list[str] = []
    token = _damage.set(noted)
    try:
        yield noted
    finally:
        _damage.reset(token)


def is_disk_full(error: BaseException) -> bool:
    """SQLite reports some writes that found no room as I/O errors."""
    if isinstance(error, OSError):
        return error.errno in _DISK_FULL
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)


def describe(error: BaseException | None) -> str:
    return str(error) if isinstance(error, StorageError) else repr(error)


@contextmanager
def storage_errors(action: str, path: Path) -> Iterator[None]:
    """The one place where the file system's and SQLite's exceptions become ours."""
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        reason = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise StorageError(f"cannot {action} the ledger {path}: {reason}") from error


def check_version(version: int, where: object) -> None:
    if version > FORMAT_VERSION:
        raise StorageError(
            f"{where} is in ledger format version {version}, which is newer than the version "
            f"{FORMAT_VERSION} that this streamtap knows. Upgrade streamtap."
        )
