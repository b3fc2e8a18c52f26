"""Answers questions about one rollout, or about what is new, whatever holds the ledger."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple, Self

from .._core.record import Record
from .entries import parse_entry
from .errors import Damaged, storage_errors, warn
from .marks import is_mark
from .notes import Note, notes_in
from .sink import EpisodeSink, Sink
from .source import Source

_END = 1 << 50


class Filed(NamedTuple):
    """What a ledger holds of one call."""

    finished: bool
    """Whether its record is stored, and not only its begin mark."""
    file: int = 0
    """As `Note.file`."""


class Reader(ABC):
    """Cheap to open. It may not see what is written after that. Not for two threads at once."""

    in_order = True
    """Whether a stream's notes always arrive in order. A folder's files need not."""

    @abstractmethod
    def streams(self) -> dict[str, int]:
        """Each stream of notes, with its highest number."""

    @abstractmethod
    def notes_of(self, stream: str, after: int, before: int | None = None) -> Iterator[Note]:
        """The notes of one stream between two numbers, lazily and in order."""

    @abstractmethod
    def notes(self, rollout: str | None) -> list[Note]:
        """The notes about one rollout; for `None`, those about the ledger itself."""

    @abstractmethod
    def records(self, rollout: str | None) -> Iterator[Record]:
        """The calls with this label, without their episode; for `None`, those with no label."""

    @abstractmethod
    def calls(self, rollout: str) -> dict[str, Filed]:
        """The rollout's calls by id, without decoding any."""

    @abstractmethod
    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class SourceReader(Reader):
    def __init__(self, source: Source) -> None:
        self._source = source
        self.in_order = source.in_order

    def streams(self) -> dict[str, int]:
        with storage_errors("read", self._source.path):
            return self._source.streams()

    def notes_of(self, stream: str, after: int, before: int | None = None) -> Iterator[Note]:
        with storage_errors("read", self._source.path):
            yield from self._source.notes_of(stream, after, _END if before is None else before)

    def notes(self, rollout: str | None) -> list[Note]:
        with storage_errors("read", self._source.path):
            return list(notes_in(self._source.scan(("rollout", rollout))))

    def records(self, rollout: str | None) -> Iterator[Record]:
        with storage_errors("read", self._source.path):
            yield from self._source.records(self._source.scan(("rollout", rollout)))

    def calls(self, rollout: str) -> dict[str, Filed]:
        calls: dict[str, Filed] = {}
        with storage_errors("read", self._source.path):
            for head, _, file in self._source.scan(("rollout", rollout)):
                if head.kind == "record" or (head.kind == "begin" and head.id not in calls):
                    calls[head.id] = Filed(head.kind == "record", file)
        return calls

    def close(self) -> None:
        self._source.close()


class SinkReader(Reader):
    """A user's sink has no index, so all its notes are read, once."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def streams(self) -> dict[str, int]:
        return {note.stream: note.number for note in self._notes if note.number}

    def notes_of(self, stream: str, after: int, before: int | None = None) -> Iterator[Note]:
        end = _END if before is None else before
        return (note for note in self._notes if note.stream == stream and after < note.number < end)

    def notes(self, rollout: str | None) -> list[Note]:
        return self._notes_by_rollout.get(rollout, [])

    def records(self, rollout: str | None) -> Iterator[Record]:
        return (r for r in self._sink.read(rollout) if r.labels.get("rollout") == rollout)

    def calls(self, rollout: str) -> dict[str, Filed]:
        return {record.id: Filed(not is_mark(record)) for record in self._sink.read(rollout)}

    def close(self) -> None:
        """The sink stays open: it is its owner's to close."""

    @cached_property
    def _notes(self) -> list[Note]:
        """Numbered by their order in the sink. The first one's random id names the stream."""
        notes: dict[str, Note] = {}
        lines = self._sink.read_episodes() if isinstance(self._sink, EpisodeSink) else ()
        last = 0
        for at, line in enumerate(lines, 1):
            try:
                head = (entry := parse_entry(line.encode())).head
            except Damaged as error:
                last += 1
                warn(f"{self._sink!r}, episode entry {at}: skipped a damaged line: {error}")
                continue
            if head.id not in notes:
                last += (numbered := head.number is None)
                position = next(iter(notes), head.id), last if numbered else 0
                notes[head.id] = Note(*position, head.rollout, entry.body(), head.id)
        return list(notes.values())

    @cached_property
    def _notes_by_rollout(self) -> dict[str | None, list[Note]]:
        found: dict[str | None, list[Note]] = {}
        for note in self._notes:
            found.setdefault(note.rollout, []).append(note)
        return found
