"""What the two built-in sinks have in common: encoding, and look-ups for a live `Ledger`."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from .._core.record import Record
from .bases import Bases
from .codec import RawCall, encode_mark, encode_raw, encode_record
from .entries import Entry, Match
from .errors import storage_errors
from .source import Source


class Store(ABC):
    """A `Sink` that keeps entries at a path. An instance belongs to one process."""

    def __init__(self, path: Path, *, fsync: bool = False) -> None:
        self.path = path
        self._fsync = fsync
        self.on_progress: Callable[[], None] = lambda: None
        self._bases = Bases()
        self._lookups: Source | None = None
        self._lookup_lock = threading.Lock()

    @abstractmethod
    def create(self) -> None:
        """Make the ledger, or say why this path can never be one. A full disk is no such reason."""

    @abstractmethod
    def _source(self) -> Source: ...

    @abstractmethod
    def _is_in_place(self) -> bool:
        """Whether what has been written so far is still at the path."""

    @abstractmethod
    def _append(self, entries: Sequence[Entry]) -> None: ...

    @abstractmethod
    def _release(self) -> None:
        """Let go of the file. The next `_append` opens one."""

    def write(
        self,
        marks: Sequence[Record],
        records: Sequence[Record],
        raws: Mapping[str, RawCall] | None = None,
    ) -> None:
        try:
            with storage_errors("write to", self.path):
                if not self._is_in_place():
                    self._release()
                    self._bases = Bases()
                self._append(list(self._encode(marks, records, raws or {})))
        except BaseException:
            self._bases = Bases()  # no later prompt may borrow from a write that was lost
            raise

    def write_notes(self, drafts: Sequence[Entry]) -> None:
        with storage_errors("write to", self.path):
            if not self._is_in_place():
                self._release()
                self._bases = Bases()
            self._append(self._numbered(drafts))

    def _numbered(self, drafts: Sequence[Entry]) -> Sequence[Entry]:
        return drafts

    def rest(self) -> None:  # noqa: B027
        """Tidy up, as nothing has come for a moment."""

    def read(self, rollout: str | None = None) -> Iterator[Record]:
        with storage_errors("read", self.path), closing(self._source()) as source:
            yield from source.records(source.scan(by_label(rollout)))

    def look_up(self, match: Match) -> list[Record]:
        """The finished records that match. One source serves every look-up, and only catches up."""
        with self._lookup_lock, storage_errors("read", self.path):
            source = self._lookups = self._lookups or self._source()
            return list(source.records(e for e in source.scan(match) if e.head.kind == "record"))

    def close(self) -> None:
        with storage_errors("close", self.path):
            with self._lookup_lock:
                if self._lookups is not None:
                    self._lookups.close()
                    self._lookups = None
            self._release()

    def for_child(self) -> "Store":
        """The store that a forked process uses in place of this one."""
        return type(self)(self.path, fsync=self._fsync)

    def _encode(
        self, marks: Sequence[Record], records: Sequence[Record], raws: Mapping[str, RawCall]
    ) -> Iterator[Entry]:
        yield from map(encode_mark, marks)
        for record in records:
            if record.id in raws:
                yield encode_raw(record, raws[record.id])
            yield encode_record(record, self._bases)


def by_label(rollout: str | None) -> Match | None:
    return None if rollout is None else ("rollout", rollout)
