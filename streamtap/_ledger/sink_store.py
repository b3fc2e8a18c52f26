"""Adapts a user's `Sink` to `Store` and `Reader`, so that nothing else need tell it apart."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import cast

from .._core.errors import UsageError
from .._core.record import Record
from .._core.sharing import SharedPrompts
from .._rollouts.prefix import offered_keys
from .errors import Damaged, warn
from .format.codec import RawCall
from .format.entries import Entry, parse_entry
from .format.episode_entries import EpisodeEntry
from .format.marks import is_mark
from .reader import Filed, Reader, RolloutEntries
from .sink import EpisodeSink, Sink
from .store import Limits, Store


def as_store(sink: Sink) -> Store:
    return sink if isinstance(sink, Store) else SinkStore(sink, Limits())


class SinkStore(Store):
    def __init__(self, sink: Sink, limits: Limits) -> None:
        super().__init__(limits)
        self.holds_episodes = isinstance(sink, EpisodeSink)
        self._sink = sink

    def write(
        self,
        marks: Sequence[Record],
        records: Sequence[Record],
        raws: Mapping[str, RawCall] | None = None,
    ) -> None:
        self._sink.write(marks, records)

    def write_episode_entries(self, drafts: Sequence[Entry]) -> None:
        cast(EpisodeSink, self._sink).write_episodes([draft.line.decode() for draft in drafts])

    def reader(self) -> Reader:
        return SinkReader(self._sink)

    def close(self) -> None:
        self._sink.close()

    def __repr__(self) -> str:
        return type(self._sink).__name__


class NoSink:
    """A ledger with nothing in it."""

    def write(self, marks: Sequence[Record], records: Sequence[Record], /) -> None:
        raise UsageError("this sink can only be read")

    def read(self, rollout: str | None = None, /) -> list[Record]:
        return []

    def close(self) -> None:
        pass


class SinkReader(Reader):
    """A sink has no index, so all its episode entries are read, once."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._last_read: dict[str | None, dict[str, Filed]] | None = None
        self._offers: dict[str | None, list[tuple[Record, tuple[str, ...]]]] = {}

    def streams(self) -> dict[str, int]:
        return {entry.stream: entry.number for entry in self._entries if entry.number}

    def stream_entries(
        self, stream: str, after: int, before: int | None = None
    ) -> Iterator[EpisodeEntry]:
        later = (it for it in self._entries if it.stream == stream and it.number > after)
        return (entry for entry in later if before is None or entry.number < before)

    def episode_entries(self, rollout: str | None) -> list[EpisodeEntry]:
        return self._entries_by_rollout.get(rollout, [])

    def retired_streams(self, stream: str | None = None) -> list[EpisodeEntry]:
        return []  # a sink is never pruned

    def raw_calls(self, rollout: str | None) -> Iterator[tuple[Record, RawCall]]:
        raise UsageError("a Sink holds no raw calls: keep_raw applies to a ledger at a path")

    def by_rollout(self) -> Iterator[RolloutEntries]:
        by_label: dict[str | None, list[Record]] = defaultdict(list)
        labels_of: dict[str | None, set[str | None]] = defaultdict(set)
        for record in map(SharedPrompts().share_those_of, self.read(None)):
            by_label[label := record.labels.get("rollout")].append(record)
            labels_of[record.response_id].add(label)
        for label in dict.fromkeys([*by_label, *self.episode_ids()]):
            if label is not None:
                records = by_label.get(label, [])
                responses = dict.fromkeys(filter(None, (it.response_id for it in records)))
                shared = tuple(id for id in responses if len(labels_of[id]) > 1)
                content = records, self.episode_entries(label)
                yield RolloutEntries(label, len(records), shared, content)

    def records(self, rollout: str | None) -> Iterator[Record]:
        return (r for r in self._sink.read(rollout) if r.labels.get("rollout") == rollout)

    def calls(self, rollout: str) -> dict[str, Filed]:
        if self._last_read is not None:
            return self._last_read.get(rollout, {})
        return {record.id: Filed(not is_mark(record)) for record in self._sink.read(rollout)}

    def read(self, rollout: str | None) -> Iterator[Record]:
        if not isinstance(self._sink, EpisodeSink):
            return iter(self._sink.read(rollout))
        # A sink has no snapshots. Were its entries read first, an episode that began meanwhile
        # would pass for a plain label. So they are read last, and judged by the calls read.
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
    def _entries(self) -> list[EpisodeEntry]:
        """Numbered by their order in the sink. The first one's random id names the stream."""
        entries: dict[str, EpisodeEntry] = {}
        lines = self._sink.read_episodes() if isinstance(self._sink, EpisodeSink) else ()
        last = 0
        for at, line in enumerate(lines, 1):
            try:
                head = (entry := parse_entry(line.encode())).head
            except Damaged as error:
                last += 1
                warn(f"{self._sink!r}, episode entry {at}: skipped a damaged line: {error}")
                continue
            if head.id not in entries:
                last += (numbered := head.number is None)
                position = next(iter(entries), head.id), last if numbered else 0
                entries[head.id] = EpisodeEntry(*position, head.rollout, entry.body(), head.id)
        return list(entries.values())

    @cached_property
    def _entries_by_rollout(self) -> dict[str | None, list[EpisodeEntry]]:
        found: dict[str | None, list[EpisodeEntry]] = {}
        for entry in self._entries:
            found.setdefault(entry.rollout, []).append(entry)
        return found
