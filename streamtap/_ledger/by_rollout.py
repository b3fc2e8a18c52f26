"""Sorts a ledger's entries by rollout, so that an export can read one rollout at a time."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from .._core.episodes import EpisodeState, with_episode
from .._core.record import Record
from .._core.sharing import SharedPrompts
from .._core.values import text_from_bytes, text_to_bytes
from .episodes.state import episode_from
from .errors import storage_errors
from .format.entries import Entry
from .format.episode_entries import EPISODE, episode_entries_in
from .format.marks import is_mark
from .reader import SinkReader
from .reading import StrPath, open_source
from .sink import Sink
from .source import Located, Selection, Source, scratch_database
from .store import Store

_SCHEMA = "CREATE TABLE entries (rollout, id, response_id, opens, file, start, size)"
_BY_ROLLOUT = """
    WITH shelves AS (
        SELECT rollout, min(rowid) AS first, count(DISTINCT id) AS calls FROM entries
        GROUP BY rollout HAVING count(id) OR (max(opens) AND rollout IS NOT NULL)
    )
    SELECT shelves.rollout, calls, file, start, size
    FROM shelves JOIN entries ON entries.rollout IS shelves.rollout
    ORDER BY shelves.rollout IS NOT NULL, first, entries.rowid
"""
_SHARED = """
    SELECT DISTINCT rollout, response_id FROM entries WHERE response_id IN (
        SELECT response_id FROM entries WHERE response_id IS NOT NULL
        GROUP BY response_id HAVING count(DISTINCT ifnull(rollout, 0)) > 1
    )
"""

Loaded = tuple[list[Record], EpisodeState | None]


class _Stored(NamedTuple):
    kind: type[Source]
    path: Path
    selection: Selection


class _Held(NamedTuple):
    """A user's sink cannot be read by place, nor passed to another process."""

    records: list[Record]
    episode: EpisodeState | None


class RolloutEntries(NamedTuple):
    """What had one `rollout` label when the index was made. Picklable, and small for a path."""

    rollout: str | None
    calls: int
    shared: tuple[str, ...]
    """The response ids of its records that also occur under another label."""
    content: _Stored | _Held

    def records(self) -> Iterator[Record]:
        """What `read` gives for these calls, without reading any others. Lazy if unlabelled."""
        if self.rollout is not None or isinstance(self.content, _Held):
            ((records, _),) = load_rollouts([self])
            yield from records
            return
        kind, path, selection = self.content
        with storage_errors("read", path), closing(kind(path)) as source:
            yield from source.records(source.visit(selection, None))


def index(path: StrPath | Sink) -> Iterator[RolloutEntries]:
    """A shelf for any unlabelled calls, then one for each `rollout` label in order of first use."""
    if isinstance(path, Sink) and not isinstance(path, Store):
        yield from _index_sink(path)
        return
    source = open_source(path.path if isinstance(path, Store) else path, indexed=False)
    with (
        storage_errors("read", source.path),
        closing(source),
        closing(scratch_database(_SCHEMA)) as database,
    ):
        rows = _rows(source.locate())
        while some := list(islice(rows, 1000)):
            database.executemany("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?)", some)
        yield from _shelves(database, source)


def load_rollouts(shelves: Iterable[RolloutEntries], *, display: bool = True) -> Iterator[Loaded]:
    """Each shelf's records and its episode. Without `display`, see `decode_record`."""
    with ExitStack() as stack:
        sources: dict[Path, Source] = {}
        for shelf in shelves:
            if isinstance(shelf.content, _Held):
                records, episode = shelf.content
            else:
                kind, path, selection = shelf.content
                if path not in sources:
                    sources[path] = stack.enter_context(closing(kind(path)))
                with storage_errors("read", path):
                    entries = sources[path].visit(selection, shelf.rollout)
                    records, episode = _load(sources[path], entries, display)
                    if len(records) < shelf.calls:  # one is damaged, and its begin mark stands in
                        entries = sources[path].of_rollout(shelf.rollout)
                        records, episode = _load(sources[path], entries, display)
            yield [with_episode(r, episode) for r in records] if episode else records, episode


def _load(source: Source, entries: Iterable[Entry], display: bool) -> Loaded:
    notes: list[Entry] = []

    def calls() -> Iterator[Entry]:
        for entry in entries:
            if entry.head.kind == EPISODE:
                notes.append(entry)
            else:
                yield entry

    records = list(source.records(calls(), display=display))
    return records, episode_from(
        list(episode_entries_in(notes)), _finished(records)
    ) if notes else None


def _finished(records: list[Record]) -> set[str]:
    return {record.id for record in records if not is_mark(record)}


def _rows(entries: Iterable[Located]) -> Iterator[tuple[object, ...]]:
    """One for each record and note. A begin mark gets one only if no record follows it."""
    marks: dict[str, tuple[object, ...]] = {}
    for kind, id, rollout, response_id, opens, file, start, size in entries:
        label = None if rollout is None else text_to_bytes(rollout)
        if kind == "record":
            response = None if response_id is None else text_to_bytes(response_id)
            yield label, text_to_bytes(id), response, False, file, start, size
            if (mark := marks.pop(id, None)) is not None and mark[0] is label is None:
                yield mark  # unlabelled calls are read in one pass, and the record may be damaged
        elif kind == "begin":
            marks[id] = label, text_to_bytes(id), None, False, file, start, size
        elif kind == EPISODE:
            yield label, None, None, opens, file, start, size
    yield from marks.values()


def _shelves(database: sqlite3.Connection, source: Source) -> Iterator[RolloutEntries]:
    database.execute("CREATE INDEX by_rollout ON entries (rollout)")
    shared: dict[bytes | None, list[str]] = defaultdict(list)
    for label, response_id in database.execute(_SHARED):
        shared[label].append(text_from_bytes(response_id))
    for (label, calls), rows in groupby(database.execute(_BY_ROLLOUT), itemgetter(0, 1)):
        stored = _Stored(type(source), source.path, source.select(row[2:] for row in rows))
        rollout = None if label is None else text_from_bytes(label)
        yield RolloutEntries(rollout, calls, tuple(shared.get(label, ())), stored)


def _index_sink(sink: Sink) -> Iterator[RolloutEntries]:
    reader = SinkReader(sink)
    by_label: dict[str | None, list[Record]] = {None: []}
    labels_of: dict[str | None, set[str | None]] = defaultdict(set)
    for record in map(SharedPrompts().share_those_of, reader.read(None)):
        by_label.setdefault(label := record.labels.get("rollout"), []).append(record)
        labels_of[record.response_id].add(label)
    for label in dict.fromkeys([*by_label, *reader.episode_ids()]):
        records = by_label.get(label, [])
        responses = dict.fromkeys(filter(None, (record.response_id for record in records)))
        shared = tuple(id for id in responses if len(labels_of[id]) > 1)
        if records or label is not None:
            episode = episode_from(reader.episode_entries(label), _finished(records))
            yield RolloutEntries(label, len(records), shared, _Held(records, episode))
