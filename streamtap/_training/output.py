"""Where an export goes: a file that appears whole or not at all, or a stream."""

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

from .._core.errors import Error, UsageError
from .._ledger import is_ledger

Output = str | os.PathLike[str] | IO[bytes] | IO[str]

_SQLITE_COMPANIONS = ("-wal", "-shm", "-journal")


class OutputError(Error):
    """The output file could not be written."""


@contextmanager
def open_output(output: Output, ledger: Path | None, *, binary: bool) -> Iterator[BinaryIO]:
    """`output` for writing bytes. Unless `binary`, they are UTF-8, and a text stream will do.

    It is kept out of `ledger`, where it could be taken for a part of it.
    """
    if isinstance(output, str | os.PathLike):
        with _open_path(Path(output), ledger) as file:
            yield file
    else:
        stream = _as_binary(output, binary)
        if ledger is not None:
            _keep_off_ledger(stream, ledger)
        yield stream
        stream.flush()


@contextmanager
def _open_path(given: Path, ledger: Path | None) -> Iterator[BinaryIO]:
    try:
        if given.is_dir():
            raise UsageError(f"The output {given} is a folder: name a file")
        if given.exists() and not given.is_file():  # a pipe or device is written, never replaced
            with given.open("wb") as file:
                yield file
            return
        path = Path(os.path.realpath(given))  # replace a link's target, and keep the link
        if (ledger and _belongs_to(path, ledger)) or (path.exists() and is_ledger(path)):
            raise UsageError(f"The output {given} is a ledger or lies in one: name another place")
        with _replacing(path) as file:
            yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OutputError(f"Cannot write {given}: {error.strerror or error}") from error


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    draft = path.with_name(f".streamtap-{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _belongs_to(path: Path, ledger: Path) -> bool:
    companions = [Path(f"{ledger}{suffix}") for suffix in _SQLITE_COMPANIONS]
    return path in (ledger, *companions) or (path.parent == ledger and path.suffix == ".jsonl")


def _keep_off_ledger(stream: BinaryIO, ledger: Path) -> None:
    """Refuse `>> runs.db`, and `> runs/samples.jsonl`."""
    try:
        opened = os.fstat(stream.fileno())
        files = list(ledger.iterdir()) if ledger.is_dir() else [ledger]
        same = any(os.path.samestat(opened, file.stat()) for file in files)
    except (OSError, AttributeError):
        return  # not a file at all
    if same:
        raise UsageError(f"The output is a file of the ledger {ledger}: name another place")


def _as_binary(stream: Any, binary: bool) -> BinaryIO:
    if not callable(getattr(stream, "write", None)):
        raise UsageError(f"output must be a path or an open file, not {type(stream).__name__}")
    if not isinstance(stream, io.TextIOBase):
        return cast(BinaryIO, stream)
    if binary and stream.isatty():
        raise UsageError("Parquet cannot be shown in a terminal: name an output file")
    if buffer := getattr(stream, "buffer", None):
        stream.flush()
        return cast(BinaryIO, buffer)
    if binary:
        raise UsageError("Parquet needs a path or a binary file, not a text stream")
    return cast(BinaryIO, _TextOutput(stream))


class _TextOutput:
    """For a stream with no bytes beneath it, such as a notebook's. It is given whole lines."""

    def __init__(self, stream: io.TextIOBase) -> None:
        self._stream = stream
        self.flush = stream.flush

    def write(self, lines: bytes) -> int:
        return self._stream.write(lines.decode())
