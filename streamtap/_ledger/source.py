"""From a store's entries to records: what reading has in common, whatever the store."""

import sqlite3
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, TypeVar

from .._core.record import Record
from .._core.values import text_to_bytes
from .codec import RawCall, decode_mark, decode_pieces, decode_raw, decode_record
from .entries import Entry, Match
from .errors import Damaged, warn
from .notes import Note, notes_in
from .prompts import Piece, PromptReader

T = TypeVar("T")


class Selection(NamedTuple):
    """Where some entries lie, in a form that only the source that made it understands."""

    places: "array[int]"
    files: tuple[str, ...] = ()


class Source(ABC):
    """Reads one ledger, and never changes it. Not for two threads at once."""

    in_order = True

    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def check(self) -> None:
        """Raise `StorageError` unless this is a ledger in a format that we know."""

    @abstractmethod
    def scan(self, match: Match | None) -> Iterator[Entry]:
        """The sound entries there are now, each writer's in order. Warns of the others."""

    @abstractmethod
    def find(self, key: str) -> Entry | None:
        """The entry with this key, which comes before the one last yielded, if it is sound."""

    @abstractmethod
    def by_rollout(self) -> Iterator[tuple[str | None, int, Selection]]:
        """Each label, `None` first and then by first use, with its number of calls and entries."""

    @abstractmethod
    def visit(self, selection: Selection) -> Iterator[Entry]:
        """Like `scan`, for the entries that `by_rollout` selected."""

    @abstractmethod
    def close(self) -> None: ...

    def streams(self) -> dict[str, int]:
        notes = sorted(notes_in(self.scan(None)), key=lambda note: note.number)
        return {note.stream: note.number for note in notes if note.number}

    def notes_of(self, stream: str, after: int, before: int) -> Iterator[Note]:
        notes = sorted(notes_in(self.scan(None)), key=lambda note: note.number)
        return (note for note in notes if note.stream == stream and after < note.number < before)

    def records(self, entries: Iterable[Entry]) -> Iterator[Record]:
        """Each call once: its first sound record or, after all of those, its begin mark."""
        prompts = PromptReader(self._pieces)
        unended: dict[str, Entry] = {}
        with closing(_DiskSet()) as ended:
            for entry in entries:
                kind, call = entry.head.kind, entry.head.id
                if kind == "begin" and call not in ended:
                    unended.setdefault(call, entry)
                elif kind == "record" and call not in ended:
                    record = self._decode(entry, lambda entry: decode_record(entry, prompts))
                    if record is not None:
                        ended.add(call)
                        unended.pop(call, None)
                        yield record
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

    def _decode(self, entry: Entry, decode: Callable[[Entry], T]) -> T | None:
        try:
            return decode(entry)
        except Damaged as error:
            warn(f"{self.path}: skipped a damaged entry of call {entry.head.id!r}: {error}")
            return None

    def _pieces(self, key: str) -> list[Piece]:
        entry = self.find(key)
        try:
            return [] if entry is None else decode_pieces(entry)
        except Damaged:
            return []  # the scan that passes it reports it


def scratch_database(schema: str) -> sqlite3.Connection:
    """A private database that moves to a temporary file when it outgrows 2 MB.

    It holds what a reader must remember of every call, so that memory does not follow the ledger.
    """
    database = sqlite3.connect("", isolation_level=None, check_same_thread=False)
    database.executescript(f"PRAGMA journal_mode = OFF; {schema}; BEGIN")
    return database


class _DiskSet:
    def __init__(self) -> None:
        self._database = scratch_database("CREATE TABLE items (item PRIMARY KEY) WITHOUT ROWID")

    def __contains__(self, item: str) -> bool:
        query = "SELECT 1 FROM items WHERE item = ?"
        return self._database.execute(query, [text_to_bytes(item)]).fetchone() is not None

    def add(self, item: str) -> None:
        self._database.execute("INSERT INTO items VALUES (?)", [text_to_bytes(item)])

    def close(self) -> None:
        self._database.close()
