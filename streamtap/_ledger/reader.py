"""Answers questions about one rollout, or about what is new, whatever holds the ledger."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from itertools import islice
from typing import NamedTuple, Self

from .._core.record import Record
from .._rollouts.prefix import offered_keys
from .errors import Damaged, storage_errors, warn
from .format.entries import parse_entry
from .format.episode_entries import EpisodeEntry, episode_entries_in
from .format.marks import WITHDRAWN, is_mark
from .format.prompts import Piece, PromptReader
from .sink import EpisodeSink, Sink
from .source import Source

_END = 1 << 50
_CACHED_BYTES = 128 << 20
_PIECE_OVERHEAD = 600


class Filed(NamedTuple):
    """What a ledger holds of one call."""

    finished: bool
    """Whether its record is stored, and not only its begin mark."""
    file: int = 0
    """As `EpisodeEntry.file`."""


class Reader(ABC):
    """Cheap to open. It may not see what is written after that. Not for two threads at once."""

    in_order = True
    """Whether a stream's notes always arrive in order. A folder's files need not."""

    @abstractmethod
    def streams(self) -> dict[str, int]:
        """Each stream of notes, with its highest number."""

    @abstractmethod
    def stream_entries(
        self, stream: str, after: int, before: int | None = None
    ) -> Iterator[EpisodeEntry]:
        """The notes of one stream between two numbers, lazily and in order."""

    @abstractmethod
    def episode_entries(self, rollout: str | None) -> list[EpisodeEntry]:
        """The notes about one rollout; for `None`, those about the ledger itself."""

    @abstractmethod
    def records(self, rollout: str | None) -> Iterator[Record]:
        """The calls with this label, without their episode; for `None`, those with no label."""

    @abstractmethod
    def calls(self, rollout: str) -> dict[str, Filed]:
        """The rollout's calls by id, without decoding any."""

    @abstractmethod
    def read(self, rollout: str | None) -> Iterator[Record]:
        """As `streamtap.read`, for which `None` means all, but without episodes."""

    @abstractmethod
    def offering(self, rollout: str | None, key: str, *, display: bool = False) -> Iterator[Record]:
        """The rollout's finished records that have `key` among their `offered_keys`, lazily."""

    @abstractmethod
    def rollouts_with_response(self, response_id: str) -> set[str | None]:
        """The labels under which a record has this response id. Of very many, only some."""

    @abstractmethod
    def other_recordings(self, response_id: str, rollout: str | None, limit: int) -> list[Record]:
        """Up to `limit` records with this response id and another label than `rollout`."""

    @abstractmethod
    def report_skipped(self) -> None:
        """Warn of the files and lines that are known to be unreadable."""

    @abstractmethod
    def close(self) -> None: ...

    def episode_ids(self) -> list[str]:
        notes = (note for stream in self.streams() for note in self.stream_entries(stream, 0))
        return list(dict.fromkeys(note.rollout for note in notes if note.rollout is not None))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class SourceReader(Reader):
    def __init__(self, source: Source, release: Callable[[], None] | None = None) -> None:
        self._source = source
        self._release = release
        self._prompts = PromptReader(partial(_recent_pieces.get, source.pieces))
        self.in_order = source.in_order

    def streams(self) -> dict[str, int]:
        with self._reading():
            return self._source.streams()

    def stream_entries(
        self, stream: str, after: int, before: int | None = None
    ) -> Iterator[EpisodeEntry]:
        with self._reading():
            for entries in self._source.stream_entries(
                stream, after, _END if before is None else before
            ):
                yield from episode_entries_in(entries)

    def episode_entries(self, rollout: str | None) -> list[EpisodeEntry]:
        with self._reading():
            return list(episode_entries_in(self._source.entries_about(rollout)))

    def records(self, rollout: str | None) -> Iterator[Record]:
        with self._reading():
            yield from self._source.records(self._source.of_rollout(rollout))

    def calls(self, rollout: str) -> dict[str, Filed]:
        calls: dict[str, Filed] = {}
        with self._reading():
            for head, _, file in self._source.of_rollout(rollout):
                if head.kind == "record" or (head.kind == "begin" and head.id not in calls):
                    calls[head.id] = Filed(head.kind == "record", file)
                elif head.kind == WITHDRAWN and head.id in calls and not calls[head.id].finished:
                    del calls[head.id]
        return calls

    def read(self, rollout: str | None) -> Iterator[Record]:
        with self._reading():
            yield from self._source.records(self._source.read(rollout))

    def offering(self, rollout: str | None, key: str, *, display: bool = False) -> Iterator[Record]:
        with self._reading():
            entries = self._source.with_lookup_key(rollout, key)
            yield from self._source.records(entries, self._prompts, display=display)

    def rollouts_with_response(self, response_id: str) -> set[str | None]:
        with self._reading():
            return {e.head.rollout for e in islice(self._source.with_response(response_id), 16)}

    def other_recordings(self, response_id: str, rollout: str | None, limit: int) -> list[Record]:
        with self._reading():
            others = (
                e for e in self._source.with_response(response_id) if e.head.rollout != rollout
            )
            return list(islice(self._source.records(others), limit))

    def report_skipped(self) -> None:
        with self._reading():
            self._source.report_skipped()

    def close(self) -> None:
        (self._release or self._source.close)()

    def _reading(self) -> AbstractContextManager[None]:
        return storage_errors("read", self._source.path)


class _RecentPieces:
    """What earlier turns hold of a prompt. Each request of a rollout needs the same ones again.

    An entry's key is random, so one cache serves all ledgers. It is safe for any thread, as each
    step is one operation on a dict; when it is full, the half that was not used goes at once.
    """

    def __init__(self) -> None:
        self._new: dict[str, Sequence[Piece]] = {}
        self._old: dict[str, Sequence[Piece]] = {}
        self._new_bytes = 0

    def get(self, load: Callable[[str], Sequence[Piece]], key: str) -> Sequence[Piece]:
        if known := self._new.get(key):
            return known
        if pieces := self._old.get(key) or load(key):
            if self._new_bytes > _CACHED_BYTES // 2:
                self._old, self._new, self._new_bytes = self._new, {}, 0
            self._new[key] = pieces
            self._new_bytes += sum(len(piece.own) + _PIECE_OVERHEAD for piece in pieces)
        return pieces


_recent_pieces = _RecentPieces()


class SinkReader(Reader):
    """A user's sink has no index, so all its notes are read, once."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._last_read: dict[str | None, dict[str, Filed]] | None = None
        self._offers: dict[str | None, list[tuple[Record, tuple[str, ...]]]] = {}

    def streams(self) -> dict[str, int]:
        return {note.stream: note.number for note in self._notes if note.number}

    def stream_entries(
        self, stream: str, after: int, before: int | None = None
    ) -> Iterator[EpisodeEntry]:
        end = _END if before is None else before
        return (note for note in self._notes if note.stream == stream and after < note.number < end)

    def episode_entries(self, rollout: str | None) -> list[EpisodeEntry]:
        return self._notes_by_rollout.get(rollout, [])

    def records(self, rollout: str | None) -> Iterator[Record]:
        return (r for r in self._sink.read(rollout) if r.labels.get("rollout") == rollout)

    def calls(self, rollout: str) -> dict[str, Filed]:
        if self._last_read is not None:
            return self._last_read.get(rollout, {})
        return {record.id: Filed(not is_mark(record)) for record in self._sink.read(rollout)}

    def read(self, rollout: str | None) -> Iterator[Record]:
        if not isinstance(self._sink, EpisodeSink):
            return iter(self._sink.read(rollout))
        # A sink has no snapshots. Were its notes read first, an episode that began meanwhile would
        # pass for a plain label. So they are read last, and judged by the calls that were read.
        records, self._last_read = list(self._sink.read(rollout)), {}
        for record in records:
            calls = self._last_read.setdefault(record.labels.get("rollout"), {})
            calls[record.id] = Filed(not is_mark(record))
        return iter(records)

    def offering(self, rollout: str | None, key: str, *, display: bool = False) -> Iterator[Record]:
        if rollout not in self._offers:
            finished = (record for record in self.records(rollout) if not is_mark(record))
            self._offers[rollout] = [(record, offered_keys(record)) for record in finished]
        return (record for record, keys in self._offers[rollout] if key in keys)

    def rollouts_with_response(self, response_id: str) -> set[str | None]:
        return {record.labels.get("rollout") for record in self._by_response.get(response_id, ())}

    def other_recordings(self, response_id: str, rollout: str | None, limit: int) -> list[Record]:
        alike = self._by_response.get(response_id, ())
        return list(islice((r for r in alike if r.labels.get("rollout") != rollout), limit))

    def report_skipped(self) -> None:
        """A sink says nothing of what it cannot read."""

    def close(self) -> None:
        """The sink stays open: it is its owner's to close."""

    @cached_property
    def _by_response(self) -> dict[str | None, list[Record]]:
        found: dict[str | None, list[Record]] = {}
        for record in self._sink.read(None):
            found.setdefault(record.response_id, []).append(record)
        return found

    @cached_property
    def _notes(self) -> list[EpisodeEntry]:
        """Numbered by their order in the sink. The first one's random id names the stream."""
        notes: dict[str, EpisodeEntry] = {}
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
                notes[head.id] = EpisodeEntry(*position, head.rollout, entry.body(), head.id)
        return list(notes.values())

    @cached_property
    def _notes_by_rollout(self) -> dict[str | None, list[EpisodeEntry]]:
        found: dict[str | None, list[EpisodeEntry]] = {}
        for note in self._notes:
            found.setdefault(note.rollout, []).append(note)
        return found
