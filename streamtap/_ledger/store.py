"""The one interface by which a ledger is written, and what the two stores at a path share."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .._core.record import Record
from .errors import Damaged, StorageError, storage_errors
from .format.bases import Bases
from .format.codec import (
    EarlierEntries,
    RawCall,
    decode_record,
    encode_mark,
    encode_raw,
    encode_record,
)
from .format.entries import Entry, Head, make_entry
from .format.lookup_keys import lookup_keys_for
from .format.marks import WITHDRAWN
from .reader import Reader

Encode = Callable[[Bases], list[Entry]]
"""Gives entries that belong together. A store calls it once it knows which file they go to, as a
prompt may borrow only from its own file, and again with new `Bases` if that file is taken away."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The bounds and times by which a store and its writer work."""

    stall_seconds: float = 10.0
    """Storage has stalled when it has had work for this long, and got nothing done."""
    queue_bytes: int = 128 << 20
    """How much may wait for storage that has stalled."""
    rest_seconds: float = 0.1
    """How long the queue is empty before the store may tidy up."""
    file_bytes: int = 256 << 20
    """The size at which a folder's writer starts a new file."""
    recent_bytes: int = 8 << 20
    """How much of its file a folder's writer can store again after a truncation."""
    checkpoint_seconds: float = 2.0
    """How often a busy SQLite ledger's log is copied into its file."""
    clock: Callable[[], float] = time.monotonic


class Store(ABC):
    """Where a ledger's entries are kept. An instance belongs to one process.

    The writer's thread calls the methods that write, one at a time. Any thread may get a `reader`.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.holds_episodes = True
        self.on_progress: Callable[[], None] = lambda: None
        """Called at each step of a write, to show that a long one has not stalled."""
        self.on_loss: Callable[[int, StorageError], None] = lambda count, reason: None
        """Called when records that were stored turn out to have been destroyed."""

    @abstractmethod
    def write(
        self,
        marks: Sequence[Record],
        records: Sequence[Record],
        raws: Mapping[str, RawCall] | None = None,
    ) -> None:
        """As `Sink.write`."""

    @abstractmethod
    def write_episode_entries(self, drafts: Sequence[Entry]) -> None: ...

    @abstractmethod
    def reader(self) -> Reader: ...

    @abstractmethod
    def close(self) -> None: ...

    def rest(self) -> None:  # noqa: B027
        """Do what can wait for a quiet moment."""

    def is_gone(self) -> bool:
        """Whether it was taken away, as by a rotation. It is back with the next write."""
        return False

    def for_child(self) -> "Store":
        """The store that a forked process uses in place of this one."""
        return self

    def read(self, rollout: str | None = None) -> Iterator[Record]:
        """With this a store is a `Sink` too, and the same suite checks it."""
        with self.reader() as reader:
            yield from reader.read(rollout)


class PathStore(Store):
    """Turns records into entries, for a store that keeps those in files."""

    def __init__(self, path: Path, limits: Limits, *, fsync: bool = False) -> None:
        super().__init__(limits)
        self.path = path
        self._fsync = fsync
        self._mode: int | None = None
        """That of the folder or file at `path`, for its successor if it is taken away."""
        self._bases = Bases()
        self._marked: dict[str, str | None] = {}
        """The `rollout` label of each begin mark whose record has not come."""
        self._rescued: list[Encode] = []
        """What was stored in a file that has been taken away, and has to be stored again."""

    @abstractmethod
    def create(self) -> None:
        """Make the ledger, or say why this path can never be one. A full disk is no such reason."""

    @abstractmethod
    def _append(self, items: Sequence[Encode]) -> None:
        """Store what was rescued, and then `items`, in a file that is at the ledger's path."""

    @abstractmethod
    def _append_episode_entries(self, drafts: Sequence[Entry]) -> None: ...

    @abstractmethod
    def _tidy(self, *, last: bool) -> None:
        """Notice a file that was taken away, and do what can wait for a quiet moment or the end."""

    def write(
        self,
        marks: Sequence[Record],
        records: Sequence[Record],
        raws: Mapping[str, RawCall] | None = None,
    ) -> None:
        items: list[Encode] = [partial(_mark_entries, mark) for mark in marks]
        items += (partial(_call_entries, r, raws.get(r.id) if raws else None) for r in records)
        items += map(as_it_is, self._withdrawals(marks, records))
        self._do("write to", partial(self._append, items))

    def write_episode_entries(self, drafts: Sequence[Entry]) -> None:
        self._do("write to", partial(self._append_episode_entries, drafts))

    def rest(self) -> None:
        self._do("write to", partial(self._tidy, last=False))

    def close(self) -> None:
        self._do("close", partial(self._tidy, last=True))

    def is_gone(self) -> bool:
        return not self.path.exists()

    def __repr__(self) -> str:
        return repr(str(self.path))

    def _do(self, action: str, step: Callable[[], None]) -> None:
        try:
            with storage_errors(action, self.path):
                step()
        except BaseException:
            self._bases = Bases()  # no later prompt may borrow from a write that was lost
            raise

    def _encode(self, item: Encode) -> list[Entry]:
        entries = item(self._bases)
        self.on_progress()
        return entries

    def _withdrawals(self, marks: Sequence[Record], records: Sequence[Record]) -> list[Entry]:
        """For each call that has changed its rollout, so that the first does not show a hole."""
        left: dict[str, set[str | None]] = {}
        for call in (*marks, *records):
            rollout = call.labels.get("rollout")
            if (before := self._marked.get(call.id, rollout)) != rollout:
                left[call.id] = {*left.get(call.id, ()), before} - {rollout}
            self._marked[call.id] = rollout
        for record in records:
            self._marked.pop(record.id, None)
        return [make_entry(Head(WITHDRAWN, id, old), None) for id in left for old in left[id]]


def as_it_is(entry: Entry) -> Encode:
    return lambda _: [entry]


def afresh(entries: Iterable[Entry], earlier: EarlierEntries) -> Iterator[Encode]:
    """Stored entries, to be stored again where what they borrow may not be."""
    for entry in entries:
        try:
            is_record = entry.head.kind == "record"
            record = decode_record(entry, earlier) if is_record else None
        except Damaged:
            record = None
        yield as_it_is(entry) if record is None else partial(_call_entries, record, None)


def independent(entry: Entry, earlier: EarlierEntries, bases: Bases) -> Entry:
    """The same entry, borrowing only from those that `bases` has seen."""
    (encode,) = afresh([entry], earlier)
    return encode(bases)[-1]


def _mark_entries(mark: Record, bases: Bases) -> list[Entry]:
    return [encode_mark(mark)]


def _call_entries(record: Record, raw: RawCall | None, bases: Bases) -> list[Entry]:
    entry = encode_record(record, bases).with_head(clues=lookup_keys_for(record))
    return [entry] if raw is None else [encode_raw(record, raw), entry]
