"""From a store's entries to records: what reading has in common, whatever the store."""

import sqlite3
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .._core.record import Record
from .._core.values import text_to_bytes
from .errors import Damaged, warn
from .format.codec import RawCall, decode_mark, decode_pieces, decode_raw, decode_record
from .format.entries import Entry
from .format.marks import WITHDRAWN
from .format.prompts import Piece, PromptReader

T = TypeVar("T")

_IDS_IN_MEMORY = 10_000

Located = tuple[str, str, str | None, str | None, bool, int, int, int]
"""An entry's kind, id, rollout and response id, whether it is a numbered note, and its place."""


class Selection(NamedTuple):
    """Where some entries lie, in a form that only the source that made it understands."""

    places: "array[int]"
    """Three numbers for each. The first is a position in `files`."""
    files: tuple[Any, ...] = ()

    @classmethod
    def of(cls, places: Iterable[tuple[int, int, int]], file: Callable[[int], Any]) -> "Selection":
        numbers: dict[int, int] = {}
        packed = array("q")
        for number, start, size in places:
            packed.extend((numbers.setdefault(number, len(numbers)), start, size))
        return cls(packed, tuple(map(file, numbers)))

    def triples(self) -> Iterator[tuple[int, int, int]]:
        numbers = iter(self.places)
        return zip(numbers, numbers, numbers, strict=True)


class Source(ABC):
    """Reads one ledger as it stood at one moment. Not for two threads at once.

    It yields only sound entries, and warns of others. An entry may come twice, as from a file and
    its copy.
    """

    in_order = True
    """Whether a stream's notes always arrive in order."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def check(self, *, indexed: bool) -> None:
        """Raise `StorageError` unless this is a ledger in a format that we know.

        `indexed` says that look-ups will follow, so that the work may as well serve those.
        """

    @abstractmethod
    def scan(self) -> Iterator[Entry]:
        """Every entry, each writer's in order."""

    @abstractmethod
    def report_skipped(self) -> None:
        """Warn of what `scan` is known to skip, for one who reads only a part."""

    @abstractmethod
    def of_rollout(self, rollout: str | None) -> Iterator[Entry]:
        """The entries with this label, or with none, in the order of `scan`."""

    @abstractmethod
    def with_response(self, response_id: str) -> Iterator[Entry]: ...

    @abstractmethod
    def with_lookup_key(self, rollout: str | None, key: str) -> Iterator[Entry]:
        """The rollout's records that have `key` among their `offered_keys`, and perhaps more."""

    @abstractmethod
    def entries_about(self, rollout: str | None) -> Iterator[Entry]: ...

    @abstractmethod
    def streams(self) -> dict[str, int]:
        """Each stream of notes, with its highest number."""

    @abstractmethod
    def stream_entries(self, stream: str, after: int, before: int) -> Iterator[list[Entry]]:
        """A stream's notes between two numbers, in order, some at a time."""

    @abstractmethod
    def find(self, key: str) -> Entry | None:
        """The record that has this key."""

    @abstractmethod
    def locate(self) -> Iterator[Located]:
        """Like `scan`, but it only says what lies where."""

    @abstractmethod
    def select(self, places: Iterable[tuple[int, int, int]]) -> Selection:
        """Pack places that `locate` gave, for any process to `visit`."""

    @abstractmethod
    def visit(self, selection: Selection, rollout: str | None) -> Iterator[Entry]:
        """The selected entries; or if they have moved since, those that the rollout has now."""

    @abstractmethod
    def close(self) -> None: ...

    def read(self, rollout: str | None) -> Iterator[Entry]:
        """The entries behind `streamtap.read`, for which `None` means all."""
        if rollout is not None:
            self.report_skipped()
        yield from self.scan() if rollout is None else self.of_rollout(rollout)

    def records(
        self, entries: Iterable[Entry], prompts: PromptReader | None = None, *, display: bool = True
    ) -> Iterator[Record]:
        """Each call once: its first sound record or, after all of those, its begin mark."""
        prompts = prompts or PromptReader(self.pieces)
        unended: dict[str, Entry] = {}
        with closing(_IdSet()) as ended:
            for entry in entries:
                kind, call = entry.head.kind, entry.head.id
                if kind == "record" and call not in ended:
                    try:
                        record = decode_record(entry, prompts, display=display)
                    except Damaged as error:
                        self._warn_of(entry, error)
                        continue
                    ended.add(call)
                    unended.pop(call, None)
                    yield record
                elif kind == "begin" and call not in ended:
                    unended[call] = entry
                elif kind == WITHDRAWN and _withdraws(entry, unended.get(call)):
                    del unended[call]
        yield from filter(None, (self._decode(entry, decode_mark) for entry in unended.values()))

    def raw_calls(self, entries: Iterable[Entry]) -> Iterator[tuple[Record, RawCall]]:
        """The records whose bytes were kept. Those are written just before the record."""
        latest: dict[str, Entry] = {}

        def records_with_raw() -> Iterator[Entry]:
            for entry in entries:
                if entry.head.kind == "raw":
                    latest.clear()
                    latest[entry.head.id] = entry
                elif entry.head.kind == "record" and entry.head.id in latest:
                    yield entry

        for record in self.records(records_with_raw()):
            if (raw := self._decode(latest[record.id], decode_raw)) is not None:
                yield record, raw

    def pieces(self, key: str) -> Sequence[Piece]:
        """What the record with this key holds for later prompts to borrow."""
        entry = self.find(key)
        try:
            return [] if entry is None else decode_pieces(entry)
        except Damaged:
            return []  # the scan that passes it reports it

    def _decode(self, entry: Entry, decode: Callable[[Entry], T]) -> T | None:
        try:
            return decode(entry)
        except Damaged as error:
            self._warn_of(entry, error)
            return None

    def _warn_of(self, entry: Entry, error: Damaged) -> None:
        warn(f"{self.path}: skipped a damaged entry of call {entry.head.id!r}: {error}")


def _withdraws(entry: Entry, mark: Entry | None) -> bool:
    return mark is not None and mark.head.rollout == entry.head.rollout


def scratch_database(schema: str) -> sqlite3.Connection:
    """A private database that moves to a temporary file when it outgrows 2 MB.

    It holds what a reader must remember of every call, so that memory does not follow the ledger.
    """
    database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
    database.executescript(f"PRAGMA journal_mode = OFF; {schema}; BEGIN")
    return database


class _IdSet:
    """In memory while it is small, as for one rollout, and then on disk."""

    def __init__(self) -> None:
        self._recent: set[str] = set()
        self._database: sqlite3.Connection | None = None

    def __contains__(self, item: str) -> bool:
        if self._database is None or item in self._recent:
            return item in self._recent
        query = "SELECT 1 FROM items WHERE item = ?"
        return self._database.execute(query, [text_to_bytes(item)]).fetchone() is not None

    def add(self, item: str) -> None:
        self._recent.add(item)
        if len(self._recent) >= _IDS_IN_MEMORY:
            schema = "CREATE TABLE items (item PRIMARY KEY) WITHOUT ROWID"
            self._database = self._database or scratch_database(schema)
            rows = [(text_to_bytes(item),) for item in self._recent]
            self._database.executemany("INSERT INTO items VALUES (?)", rows)
            self._recent.clear()

    def close(self) -> None:
        if self._database is not None:
            self._database.close()
