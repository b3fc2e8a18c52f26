"""From a store's entries to its calls. An entry may come twice, as from a file and its copy."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TypeVar

from .._core.record import Record
from .errors import Damaged, warn
from .format.codec import EarlierEntries, RawCall, decode_mark, decode_raw, decode_record
from .format.entries import Entry
from .format.episode_entries import EPISODE, EpisodeEntry, episode_entries_in
from .format.marks import WITHDRAWN
from .scratch import IdSet

T = TypeVar("T")


class Decoder:
    def __init__(self, path: Path, with_key: Callable[[str], Entry | None]) -> None:
        """`with_key` finds the record from which another borrows."""
        self._path = path
        self._with_key = with_key
        self._last: tuple[object, Record] | None = None

    def records(
        self,
        entries: Iterable[Entry],
        earlier: EarlierEntries | None = None,
        *,
        display: bool = True,
    ) -> Iterator[Record]:
        """Each call once: its first sound record or, after all of those, its begin mark."""
        earlier = earlier or EarlierEntries(self._with_key)
        unended: dict[str, Entry] = {}
        with closing(IdSet()) as ended:
            for entry in entries:
                kind, call = entry.head.kind, entry.head.id
                if kind == "record" and call not in ended:
                    try:
                        record = self._record(entry, earlier, display)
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

    def _record(self, entry: Entry, earlier: EarlierEntries, display: bool) -> Record:
        """The last one is kept: the search for a parent finds one record under several keys."""
        wanted, last = (
            (entry.head.id, entry.head.key, display, earlier.messages is None),
            self._last,
        )
        if last is None or last[0] != wanted:
            last = self._last = wanted, decode_record(entry, earlier, display=display)
        return last[1]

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

    def rollout(
        self, entries: Iterable[Entry], *, display: bool
    ) -> tuple[list[Record], list[EpisodeEntry]]:
        """One rollout's calls, and the entries about its episode."""
        about: list[Entry] = []

        def calls() -> Iterator[Entry]:
            for entry in entries:
                if entry.head.kind == EPISODE:
                    about.append(entry)
                else:
                    yield entry

        records = list(self.records(calls(), display=display))
        return records, list(episode_entries_in(about))

    def _decode(self, entry: Entry, decode: Callable[[Entry], T]) -> T | None:
        try:
            return decode(entry)
        except Damaged as error:
            self._warn_of(entry, error)
            return None

    def _warn_of(self, entry: Entry, error: Damaged) -> None:
        warn(f"{self._path}: skipped a damaged entry of call {entry.head.id!r}: {error}")


def _withdraws(entry: Entry, mark: Entry | None) -> bool:
    return mark is not None and mark.head.rollout == entry.head.rollout
