"""Answers a `Reader`'s questions from the index. Each store adds how its lines are fetched.

A reader sees the rows up to the last that there was when it was first asked. It asks for a few at a
time and holds no transaction, so a slow reader never holds up a writer.

The checksum covers a line and not its columns, so the index only says where to look, and the line
has the last word.
"""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..._core.record import Record
from ..decoding import Decoder
from ..errors import Damaged, Moved, StorageError, storage_errors, warn
from ..format.codec import EarlierEntries, RawCall
from ..format.entries import Entry
from ..format.episode_entries import (
    EPISODE,
    RETIRED,
    EpisodeEntry,
    episode_entries_in,
    retired_key,
)
from ..format.lookup_keys import hash_of, lookup_keys_of
from ..format.marks import WITHDRAWN
from ..reader import Filed, Reader, RolloutEntries
from . import tables
from .tables import LOOKUP_KEYS, column, position_key, text_of

T = TypeVar("T")

Place = tuple[int, int, int, int]
"""The number of an entry's file, and its offset, size and checksum. In a `.db`: 0, `seq`, 0, 0."""

ATTEMPTS = 50
_PAGE_ROWS = 256
_FEW_ROWS = 16
_END = 1 << 50
_LABELLED = "rollout IS CAST(? AS TEXT)"
_SHARED_RESPONSE = """(
    SELECT other.response_id FROM entries AS other
    WHERE other.response_id = entries.response_id AND other.rollout IS NOT entries.rollout
)"""


class Places(NamedTuple):
    """Where one rollout's entries lie. With it, a worker on any host needs no index."""

    reader: "type[IndexedReader]"
    path: Path
    files: dict[int, Any]
    places: list[Place]


class IndexedReader(Reader):
    _PLACE: str
    """The columns of a `Place`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Weakly, or a look-up's long prompts would stay in a cycle until a full collection.
        reader = weakref.proxy(self)
        self._find_by_key: Callable[[str], Entry | None] = lambda key: reader._with_key(key)
        self._decoder = Decoder(path, self._find_by_key)

    # What each store adds

    @abstractmethod
    def check(self) -> None:
        """Raise `StorageError` unless this is a ledger in a format that we know."""

    @abstractmethod
    def _top(self) -> int:
        """The last row that this reader sees."""

    @abstractmethod
    def _query(self, query: str, *values: object) -> list[Any]: ...

    @abstractmethod
    def _entries(self, places: Iterable[Place]) -> Iterator[Entry]:
        """The sound entries at these places, lazily. It warns of others."""

    @abstractmethod
    def _scan(self) -> Iterator[Entry]:
        """Every entry, each writer's in order."""

    @abstractmethod
    def _files_at(self, places: Sequence[Place]) -> dict[int, Any]:
        """What another process needs to know of the files that these places are in."""

    @abstractmethod
    def _visit(self, places: Places) -> Iterator[Entry]:
        """The entries at places that another reader found. Raises `Moved` if they are elsewhere."""

    def _order(self, place: Place) -> tuple[Any, ...]:
        """Sorts places as `_scan` would meet them."""
        return place

    def _has_lookup_keys(self) -> bool:
        return True

    def _unlabelled(self) -> Iterable[Place]:
        """In the order of `_scan`, and lazily, as they may be the whole ledger."""
        return self._places("rollout IS NULL")

    # Episode entries

    def streams(self) -> dict[str, int]:
        def last_positions() -> list[Any]:
            return self._query(tables.LAST_POSITIONS, top) if (top := self._top()) else []

        found = tables.last_numbers(self._steadily(last_positions))
        return {stream: last for stream, last in found.items() if last}

    def stream_entries(
        self, stream: str, after: int, before: int | None = None
    ) -> Iterator[EpisodeEntry]:
        # A file and its copy have the same keys, and one of the two is enough.
        query = f"""
            SELECT max(seq), key, {self._PLACE} FROM entries
            WHERE key > ? AND key < ? AND +seq <= ? GROUP BY key ORDER BY key LIMIT ?
        """
        low = position_key(stream, max(after, 0))
        high = position_key(stream, _END if before is None else max(before, 0))

        def unread() -> Iterator[Entry]:
            nonlocal low
            while self._top() and (rows := self._query(query, low, high, self._top(), 64)):
                for row in rows:
                    found = list(self._entries([row[2:]]))
                    low = row[1].decode()
                    yield from found

        for entry in self._steadily(unread):
            yield from episode_entries_in([entry])

    def episode_entries(self, rollout: str | None) -> list[EpisodeEntry]:
        found = self._sorted(f"{_LABELLED} AND kind = '{EPISODE}'", column(rollout))
        return list(episode_entries_in(_labelled(found, rollout)))

    def retired_streams(self, stream: str | None = None) -> list[EpisodeEntry]:
        if stream is None:
            found = self._sorted("key > ? AND key < ?", retired_key(""), retired_key("~"))
        else:
            found = self._sorted("key = ?", retired_key(stream))
        return list(episode_entries_in(found, kind=RETIRED))

    # Calls

    def records(self, rollout: str | None) -> Iterator[Record]:
        return self._records(self._of_rollout(rollout))

    def calls(self, rollout: str) -> dict[str, Filed]:
        calls: dict[str, Filed] = {}
        found = self._sorted(f"{_LABELLED} AND kind != '{EPISODE}'", column(rollout))
        for head, _, file in _labelled(found, rollout):
            if head.kind == "record" or (head.kind == "begin" and head.id not in calls):
                calls[head.id] = Filed(head.kind == "record", file)
            elif head.kind == WITHDRAWN and head.id in calls and not calls[head.id].finished:
                del calls[head.id]
        return calls

    def read(self, rollout: str | None) -> Iterator[Record]:
        return self._records(self._read(rollout))

    def raw_calls(self, rollout: str | None) -> Iterator[tuple[Record, RawCall]]:
        with storage_errors("read", self.path):
            yield from self._decoder.raw_calls(self._read(rollout))

    def offering(self, rollout: str | None, key: str, *, display: bool = False) -> Iterator[Record]:
        wanted = hash_of(rollout, key)

        def candidates() -> Iterator[Entry]:
            if not self._has_lookup_keys():
                records = self._places(f"{_LABELLED} AND kind = 'record'", column(rollout))
                return (it for it in self._entries(records) if wanted in lookup_keys_of(it))
            table = f"{LOOKUP_KEYS} JOIN entries USING (seq)"
            return self._entries(self._places("hash = ?", wanted, table=table, page=_FEW_ROWS))

        found = _labelled(self._steadily(candidates), rollout)
        return self._records(found, self._for_prefix, display=display)

    def rollouts_with_response(self, response_id: str) -> set[str | None]:
        return {entry.head.rollout for entry in islice(self._with_response(response_id), 16)}

    def other_recordings(self, response_id: str, rollout: str | None, limit: int) -> list[Record]:
        others = self._with_response(response_id, f"NOT {_LABELLED}", column(rollout))
        return list(islice(self._records(others), limit))

    def earlier_entries(self) -> EarlierEntries:
        """For one who stores entries of this ledger again."""
        return EarlierEntries(self._with_key)

    # The whole ledger, a rollout at a time

    def by_rollout(self) -> Iterator[RolloutEntries]:
        for label in list(self._steadily(self._labels_by_first_use, whole=True)):
            yield from self._steadily(partial(self._locate, label), whole=True)

    def load(
        self, stored: RolloutEntries, *, display: bool
    ) -> tuple[list[Record], list[EpisodeEntry]]:
        """The records and episode entries of a rollout that `by_rollout` gave, in any process."""
        with storage_errors("read", self.path):
            try:
                visited = _labelled(self._visit(stored.content), stored.rollout)
                records, entries = self._decoder.rollout(visited, display=display)
                if len(records) >= stored.calls:
                    return records, entries
                # One is damaged, so its begin mark has to stand in.
            except Moved:
                self.look_again()
            return self._decoder.rollout(self._of_rollout(stored.rollout), display=display)

    def _labels_by_first_use(self) -> list[str]:
        """Those with a call or an open episode. What is left of a pruned one does not count."""
        first: dict[bytes, tuple[Any, ...]] = {}
        for _, label, kind, key, *place in self._rows("rollout, kind, key", "+rollout IS NOT NULL"):
            if kind in (b"record", b"begin") or tables.is_numbered(key):
                order = self._order(tuple(place))
                first[label] = min(order, first.get(label, order))
        return [text_of(label) or "" for label in sorted(first, key=first.__getitem__)]

    def _locate(self, label: str) -> Iterator[RolloutEntries]:
        rows = list(self._rows(f"kind, id, key, {_SHARED_RESPONSE}", _LABELLED, column(label)))
        recorded = {id for _, kind, id, *_ in rows if kind == b"record"}
        unended: set[bytes] = set()
        shared: dict[str, None] = {}
        places: list[Place] = []
        for row in sorted(rows, key=lambda row: self._order(row[5:])):
            _, kind, id, _, response = row[:5]
            if kind == b"raw" or (kind == b"begin" and id in recorded):
                continue
            places.append(row[5:])
            if kind == b"begin":
                unended.add(id)
            elif kind == WITHDRAWN.encode():
                unended.discard(id)
            if response is not None:
                shared[text_of(response) or ""] = None
        if recorded or unended or any(tables.is_numbered(row[3]) for row in rows):
            content = Places(type(self), self.path, self._files_at(places), places)
            yield RolloutEntries(label, len(recorded) + len(unended), tuple(shared), content)

    # From questions to entries

    @cached_property
    def _for_prefix(self) -> EarlierEntries:
        return EarlierEntries(self._find_by_key, for_prefix=True)

    def _records(
        self,
        entries: Iterable[Entry],
        earlier: EarlierEntries | None = None,
        *,
        display: bool = True,
    ) -> Iterator[Record]:
        with storage_errors("read", self.path):
            yield from self._decoder.records(entries, earlier, display=display)

    def _read(self, rollout: str | None) -> Iterator[Entry]:
        if rollout is not None:
            self.report_skipped()
        yield from self._scan() if rollout is None else self._of_rollout(rollout)

    def _of_rollout(self, rollout: str | None) -> Iterator[Entry]:
        if rollout is None:
            return _labelled(self._steadily(lambda: self._entries(self._unlabelled())), None)
        return _labelled(self._sorted(_LABELLED, column(rollout)), rollout)

    def _with_key(self, key: str) -> Entry | None:
        found = self._steadily(lambda: self._entries(self._places("key = ?", key)))
        return next((entry for entry in found if entry.head.key == key), None)

    def _with_response(self, response_id: str, more: str = "1", *values: object) -> Iterator[Entry]:
        condition = f"response_id = CAST(? AS TEXT) AND {more}"
        found = self._steadily(
            lambda: self._entries(
                self._places(condition, column(response_id), *values, page=_FEW_ROWS)
            )
        )
        return (entry for entry in found if entry.head.response_id == response_id)

    def _sorted(self, condition: str, *values: object) -> Iterator[Entry]:
        return self._steadily(
            lambda: self._entries(sorted(self._places(condition, *values), key=self._order))
        )

    def _steadily(self, ask: Callable[[], Iterable[T]], *, whole: bool = False) -> Iterator[T]:
        """Ask again if files move meanwhile. Answers may then repeat, unless taken `whole`."""
        with storage_errors("read", self.path):
            for _ in range(ATTEMPTS):
                try:
                    yield from list(ask()) if whole else ask()
                    return
                except Moved:
                    self.look_again()
        raise StorageError(f"{self.path} keeps changing while it is being read")

    def _places(
        self, condition: str, *values: object, table: str = "entries", page: int = _PAGE_ROWS
    ) -> Iterator[Place]:
        rows = self._rows("NULL", condition, *values, table=table, page=page)
        return (row[2:] for row in rows)

    def _rows(
        self,
        columns: str,
        condition: str,
        *values: object,
        table: str = "entries",
        page: int = _PAGE_ROWS,
    ) -> Iterator[Any]:
        """Each has its `seq`, then `columns`, and then its place."""
        after, top, size = 0, self._top(), page
        while after < top:
            query = f"""
                SELECT seq, {columns}, {self._PLACE} FROM {table}
                WHERE {condition} AND seq > ? AND seq <= ? ORDER BY seq LIMIT ?
            """
            try:
                rows = self._query(query, *values, after, top, size)
            except Damaged as error:
                if size == 1 and table == "entries":
                    table = "entries NOT INDEXED"  # the damaged page may be only an index's
                elif size == 1:  # go past it one row at a time
                    after += 1
                    warn(f"{self.path}, row {after}: skipped a damaged line: {error}")
                size = 1
                continue
            yield from rows
            after, size = rows[-1][0] if len(rows) == size else top, min(2 * size, page)


def _labelled(entries: Iterable[Entry], rollout: str | None) -> Iterator[Entry]:
    return (entry for entry in entries if entry.head.rollout == rollout)
