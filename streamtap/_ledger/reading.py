"""The ways to read a ledger."""

import os
import sqlite3
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

from cachetools import LRUCache

from .._core.episodes import EpisodeState
from .._core.errors import UsageError
from .._core.record import Record, with_episode
from .episodes.state import episode_from
from .errors import StorageError, noting_damage, storage_errors
from .folder.files import ledger_files
from .folder.reader import FolderReader
from .index.reader import IndexedReader
from .reader import Reader
from .sink import Sink
from .sink_store import as_store
from .sqlite.connection import APPLICATION_ID, application_of
from .sqlite.reader import SqliteReader

StrPath = str | os.PathLike[str]

_REMEMBERED_EPISODES = 4096


def read(path: StrPath | Sink, rollout: str | None = None) -> Iterator[Record]:
    """Yield each call of a ledger once, lazily; with `rollout`, only the calls with that label.

    Each writer's records come in the order they were stored. After them come the calls that began
    and have no record, as `truncated` records with the finding `record_missing`. Whatever has to
    be skipped gives a `LedgerWarning`. Writers may be at work meanwhile.

    Raises:
        Error: `path` is missing, is not a ledger, or is in a newer format.
    """
    check_label(rollout)
    return Calls(_unasked(path), rollout)


def _unasked(path: StrPath | Sink) -> Reader:
    """A path is checked at once, but the ledger is seen as it is when the first call is read."""
    if isinstance(path, Sink):
        return open_reader(path)
    with _checked(as_path(path)) as reader:
        return type(reader)(reader.path)


class Calls(Iterator[Record]):
    """What `read` returns. Each record carries the state of its episode, if it has one."""

    def __init__(self, reader: Reader, rollout: str | None) -> None:
        self._reader = reader
        self._rollout = rollout
        self._records = _with_episodes(reader, rollout)

    def __next__(self) -> Record:
        return next(self._records)

    def close(self) -> None:
        self._records.close()

    def episodes(self) -> Iterable[EpisodeState]:
        """Every episode that this read covers, also one with no calls."""
        with self._reader as reader:
            ids = reader.episode_ids() if self._rollout is None else [self._rollout]
            states = [_episode(reader, id) for id in ids]
        return [state for state in states if state is not None and not state.pruned]


def _with_episodes(reader: Reader, rollout: str | None) -> Generator[Record, None, None]:
    known: LRUCache[str, EpisodeState | None] = LRUCache(_REMEMBERED_EPISODES)
    with reader:
        for record in reader.read(rollout):
            if (label := record.labels.get("rollout")) is None:
                yield record
                continue
            if label not in known:
                known[label] = _episode(reader, label)
            yield with_episode(record, known[label])


def _episode(reader: Reader, rollout: str) -> EpisodeState | None:
    with noting_damage():  # the read itself warns of each damaged line, once
        if not (entries := reader.episode_entries(rollout)):
            return None
        finished = {id for id, call in reader.calls(rollout).items() if call.finished}
    return episode_from(entries, finished)


def read_raw(
    path: StrPath | Sink, rollout: str | None = None
) -> Iterator[tuple[Record, bytes | None, bytes]]:
    """Like `read`, but yield `(record, request, body)` for each call stored with `keep_raw`."""
    check_label(rollout)
    reader = _unasked(path)
    found = reader.raw_calls(rollout)

    def calls() -> Iterator[tuple[Record, bytes | None, bytes]]:
        with reader:
            for record, raw in found:
                yield record, raw.request, raw.body

    return calls()


def open_reader(path: StrPath | Sink) -> Reader:
    return as_store(path).reader() if isinstance(path, Sink) else _checked(as_path(path))


def _checked(path: Path) -> IndexedReader:
    with storage_errors("read", path):
        if not path.exists():
            raise StorageError(f"there is no ledger at {path}: no such file or directory")
        if not (path.is_dir() or path.is_file()):
            raise StorageError(f"{path} is not a streamtap ledger: it is not a regular file")
        reader = SqliteReader(path) if is_database(path) else FolderReader(path)
        try:
            reader.check()
        except BaseException:
            reader.close()
            raise
    return reader


def is_database(path: Path) -> bool:
    return path.is_file() and application_of(path) is not None


def is_ledger(path: StrPath) -> bool:
    """Whether `path` holds a ledger, of any format version, judging by its content."""
    found = as_path(path)
    try:
        if found.is_file() and (application := application_of(found)) is not None:
            return application == APPLICATION_ID or (found.suffix == ".db" and not application)
        return bool(ledger_files(found)[0])
    except StorageError:
        return True  # of a newer format
    except (OSError, sqlite3.Error):
        return found.suffix == ".db" and found.is_file()  # reading it will say what is wrong


def as_path(path: StrPath) -> Path:
    """Absolute, as the working directory may change while a ledger is in use."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(
            "a ledger is a path, or a Sink with write, read and close methods, "
            f"not {type(path).__name__}"
        )
    name = os.fsdecode(path)
    if not name or "\0" in name:
        raise UsageError(f"{name!r} is not a path for a ledger")
    if "://" in name:
        raise UsageError("a ledger is a local path, not a URL; write a Sink for other storage")
    return Path(os.path.expanduser(name)).absolute()  # noqa: PTH111 (Path's raises for `~nobody`)


def check_label(rollout: object) -> None:
    if rollout is not None and not isinstance(rollout, str):
        raise UsageError(f"rollout labels are strings, but got {rollout!r}; use str()")
