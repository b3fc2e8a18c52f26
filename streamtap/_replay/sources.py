"""What can be replayed: files, folders, standard input, bytes and open files."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO, NamedTuple

from .._core.errors import UsageError
from .notices import LogError

Source = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]


class Log(NamedTuple):
    name: str
    content: Path | IO[bytes]
    size: int | None = None
    """Known only for a regular file, which any worker can open."""
    in_folder: bool = False

    def open(self) -> AbstractContextManager[IO[bytes]]:
        """A file that the caller opened is the caller's to close."""
        if not isinstance(self.content, Path):
            return nullcontext(self.content)
        try:
            return self.content.open("rb")
        except OSError as error:
            raise LogError(f"cannot read {self.name}: {error.strerror}") from error


def logs_in(source: Source) -> list[Log]:
    if isinstance(source, bytes | bytearray | memoryview):
        return [Log("<bytes>", io.BytesIO(source))]
    if source == "-":
        return [Log("<stdin>", sys.stdin.buffer)]
    if isinstance(source, str | os.PathLike):
        return _logs_at(os.fsdecode(source))
    if isinstance(source, io.TextIOBase):
        raise UsageError('replay needs a binary file: open it with "rb"')
    if not callable(getattr(source, "read", None)):
        raise UsageError(
            f"replay takes a path, bytes or a binary file, not {type(source).__name__}"
        )
    name = getattr(source, "name", None)
    return [Log(name if name and isinstance(name, str) else "<file>", source)]


def _logs_at(name: str) -> list[Log]:
    if not name or "\n" in name or "\0" in name:
        raise UsageError(f"{name[:40]!r} is not a path; pass a log's content as bytes")
    try:
        if not Path(name).is_dir():
            return [_log(name, in_folder=False)]
        if logs := [_log(file, in_folder=True) for file in _files_under(name)]:
            return logs
    except OSError as error:
        raise LogError(f"cannot read {error.filename or name}: {error.strerror}") from error
    raise LogError(f"{name}: there is no stream here: the folder has no files")


def _log(name: str, *, in_folder: bool) -> Log:
    path = Path(name).absolute()
    size = path.stat().st_size
    # /dev/stdin and its like name another file in another process.
    shared = path.is_file() and not path.is_relative_to("/dev") and not path.is_relative_to("/proc")
    return Log(name, path, size if shared else None, in_folder)


def _files_under(folder: str) -> Iterator[str]:
    """By name, without hidden files, and without following links to folders."""
    with os.scandir(folder) as found:
        entries = sorted((e for e in found if not e.name.startswith(".")), key=lambda e: e.name)
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from _files_under(entry.path)
        elif entry.is_file():
            yield entry.path
