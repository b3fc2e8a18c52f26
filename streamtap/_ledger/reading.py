"""The ways to read a ledger."""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from .._core.episodes import EpisodeState, with_episode
from .._core.errors import UsageError
from .._core.record import Record
from .episode_state import episode_from
from .errors import StorageError, noting_damage, storage_errors
from .jsonl_source import JsonlSource, candidates, version_of
from .reader import Reader, SinkReader, SourceReader
from .sink import Sink
from .source import Selection, Source
from .sqlite_source import APPLICATION_ID, SqliteSource, application_of
from .store import Store, by_label

StrPath = str | os.PathLike[str]


def read(path: StrPath | Sink, rollout: str | None = None) -> Iterator[Record]:
    """Yield each call of a ledger once, lazily; with `rollout`, only the calls with that label.

    Each writer's records come in the order they were stored. After them come the calls that began
    and have no record, as `truncated` records with the finding `record_missing`. A torn tail or a
    damaged line is skipped with a warning. Writers may be at work meanwhile.

    Raises:
        Error: `path` is missing, is not a ledger, or is in a newer format.
    """
    check_label(rollout)
    if isinstance(path, Sink):
        return Calls(path, rollout, iter(path.read(rollout)))
    kind, found = _identify(path)

    def records() -> Iterator[Record]:
        with storage_errors("read", found), closing(kind(found)) as source:
            yield from source.records(source.scan(by_label(rollout)))

    return Calls(found, rollout, records())


def read_raw(
    path: StrPath, rollout: str | None = None
) -> Iterator[tuple[Record, bytes | None, bytes]]:
    """Like `read`, but yield `(record, request, body)` for each call stored with `keep_raw`."""
    check_label(rollout)
    kind, found = _identify(path)

    def calls() -> Iterator[tuple[Record, bytes | None, bytes]]:
        with storage_errors("read", found), closing(kind(found)) as source:
            for record, raw in source.raw_calls(source.scan(by_label(rollout))):
                yield record, raw.request, raw.body

    return calls()


class Shelf(NamedTuple):
    """The calls that had one `rollout` label when the index was made. Small and picklable."""

    rollout: str | None
    calls: int
    kind: type[Source]
    path: Path
    selection: Selection
    shared: tuple[str, ...] = ()

    def records(self) -> Iterator[Record]:
        """What `read` gives for these calls, lazily, without reading any others."""
        with storage_errors("read", self.path), closing(self.kind(self.path)) as source:
            yield from source.records(source.visit(self.selection))


def index(path: StrPath) -> Iterator[Shelf]:
    """A shelf for any unlabelled calls, then one for each `rollout` label in order of first use."""
    kind, found = _identify(path)
    with storage_errors("read", found), closing(kind(found)) as source:
        for label, calls, at in source.by_rollout():
            yield Shelf(label, calls, kind, found, at)


def read_shelves(
    shelves: Iterable[Shelf], *, display: bool = True
) -> Iterator[tuple[list[Record], EpisodeState | None]]:
    for shelf in shelves:
        with open_reader(shelf.path) as reader:
            episode = shelf.rollout and _episode(reader, shelf.rollout)
            yield [with_episode(r, episode or None) for r in shelf.records()], episode or None


def _episode(reader: Reader, rollout: str) -> EpisodeState | None:
    notes = reader.notes(rollout)
    finished = {id for id, call in reader.calls(rollout).items() if call.finished} if notes else ()
    return episode_from(notes, finished)


class Calls(Iterator[Record]):
    """What `read` returns."""

    def __init__(self, path: StrPath | Sink, rollout: str | None, records: Iterator[Record]):
        self._path, self._rollout, self._records = path, rollout, records
        self._episodes: dict[str | None, EpisodeState] | None = None

    def __next__(self) -> Record:
        self.episodes()
        record = next(self._records)
        return with_episode(record, (self._episodes or {}).get(record.labels.get("rollout")))

    def episodes(self) -> Iterable[EpisodeState]:
        if self._episodes is None:
            with noting_damage(), open_reader(self._path) as reader:
                ids = {n.rollout for s in reader.streams() for n in reader.notes_of(s, 0)}
                states = [_episode(reader, id) for id in ids if id and self._rollout in (None, id)]
            self._episodes = {state.id: state for state in states if state}
        return self._episodes.values()


def open_reader(path: StrPath | Sink) -> Reader:
    if isinstance(path, Store):
        return SourceReader(path._source())
    if isinstance(path, Sink):
        return SinkReader(path)
    kind, found = _identify(path)
    return SourceReader(kind(found))


def is_ledger(path: StrPath) -> bool:
    """Whether `path` holds a ledger, of any format version, judging by its content."""
    found = as_path(path)
    try:
        if found.is_file() and (application := application_of(found)) is not None:
            return application == APPLICATION_ID or (found.suffix == ".db" and not application)
        return any(file.is_file() and version_of(file) is not None for file in candidates(found))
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


def _identify(path: StrPath) -> tuple[type[Source], Path]:
    found = as_path(path)
    with storage_errors("read", found):
        if not found.exists():
            raise StorageError(f"there is no ledger at {found}: no such file or directory")
        if not (found.is_dir() or found.is_file()):
            raise StorageError(f"{found} is not a streamtap ledger: it is not a regular file")
        is_sqlite = found.is_file() and application_of(found) is not None
        kind = SqliteSource if is_sqlite else JsonlSource
        with closing(kind(found)) as source:
            source.check()
    return kind, found
