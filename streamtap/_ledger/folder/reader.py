"""Reads a folder of JSON Lines files, or one such file."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path

from ..errors import Damaged, StorageError, warn
from ..format.entries import Entry, parse_entry
from ..format.episode_entries import EPISODE
from ..format.lookup_keys import NOTES_PER_TAG, tag
from ..source import Located, Selection, Source
from .catalog import FolderView, catalog_of
from .files import (
    INDEX_FOLDER,
    Content,
    LedgerFile,
    Listing,
    Moved,
    ledger_files,
    other_ledgers,
    reading_order,
    recognise,
    skipping,
)
from .index import PLACE, IndexSegment, Stale, Tail
from .lines import LineReader, warn_of_torn_tail

_ATTEMPTS = 50
_OPEN_FILES = 64
_REMEMBERED_KEYS = 50_000

Place = tuple[LedgerFile, int, int]
"""An entry's file, offset and size."""


class FolderReader(Source):
    """It sees the folder as it was when first asked, and looks again only if a file has moved."""

    in_order = False

    def __init__(self, path: Path, on_progress: Callable[[], None] = lambda: None) -> None:
        super().__init__(path)
        self._on_progress = on_progress
        self._snapshot: FolderView | None = None
        self._tables: list[Tail | IndexSegment] = []
        self._contents: dict[LedgerFile, Content] = {}
        self._forbidden: set[LedgerFile] = set()
        self._by_key: dict[str, Place] = {}
        self._located: dict[LedgerFile, int] = {}
        self._files: list[LedgerFile] = []

    def check(self, *, indexed: bool) -> None:
        files, listing = self._listed() if indexed else ledger_files(self.path)
        if files or (self.path / INDEX_FOLDER).is_dir():
            return
        reasons = "".join(f"\n{line}" for line in _skipped(listing))
        if not self.path.is_dir():
            advice = reasons or " If it is a saved stream, use `replay`."
            raise StorageError(f"{self.path} is not a streamtap ledger.{advice}")
        if listing.files or listing.folders or reasons:
            raise StorageError(
                f"{self.path} is not a streamtap ledger: it has no ledger files{reasons}"
            )

    def scan(self) -> Iterator[Entry]:
        for place, entry in self._walk(self._listed, self._look_again):
            self._remember(entry, place)
            yield entry

    def report_skipped(self) -> None:
        snapshot = self._view()
        for warning in _skipped(snapshot.listing):
            warn(warning)
        for file, span, torn in snapshot.files.values():
            for flaw in span.flaws:
                flaw.warn(file.path)
            if torn:
                warn_of_torn_tail(file, span.lines)

    def of_rollout(self, rollout: str | None) -> Iterator[Entry]:
        found = self.scan() if rollout is None else self._tagged(tag("rollout", rollout), sort=True)
        return (entry for entry in found if entry.head.rollout == rollout)

    def with_response(self, response_id: str) -> Iterator[Entry]:
        found = self._tagged(tag("response", response_id))
        return (entry for entry in found if entry.head.response_id == response_id)

    def with_lookup_key(self, rollout: str | None, key: str) -> Iterator[Entry]:
        found = self._tagged(tag("clue", rollout, key))
        return (entry for entry in found if entry.head.rollout == rollout)

    def entries_about(self, rollout: str | None) -> Iterator[Entry]:
        found = self._tagged(tag("notes", rollout), sort=True)
        return (entry for entry in found if entry.head.rollout == rollout)

    def streams(self) -> dict[str, int]:
        return {stream: high for stream, (_, high) in self._view().streams.items()}

    def stream_entries(self, stream: str, after: int, before: int) -> Iterator[list[Entry]]:
        low, high = self._view().streams.get(stream, (1, 0))
        first, last = max(after + 1, low), min(before - 1, high)
        if first > last:
            return
        for block in range(first // NOTES_PER_TAG, last // NOTES_PER_TAG + 1):
            found = [
                entry
                for entry in self._tagged(tag("stream", stream, block))
                if entry.head.stream == stream and first <= (entry.head.number or 0) <= last
            ]
            yield sorted(found, key=lambda entry: entry.head.number or 0)

    def find(self, key: str) -> Entry | None:
        try:
            if (place := self._by_key.get(key)) and (entry := self._entry_at(place)):
                return entry
        except Moved:
            pass
        return next((e for e in self._tagged(tag("key", key)) if e.head.key == key), None)

    def locate(self) -> Iterator[Located]:
        # The index is of no use here, and making one for a ledger that has none would be slow.
        for (file, start, size), (head, _, _) in self._walk(lambda: ledger_files(self.path)):
            if (number := self._located.get(file)) is None:
                number = self._located[file] = len(self._files)
                self._files.append(file)
            numbered = head.kind == EPISODE and bool(head.number)
            yield head.kind, head.id, head.rollout, head.response_id, numbered, number, start, size

    def select(self, places: Iterable[tuple[int, int, int]]) -> Selection:
        return Selection.of(places, self._files.__getitem__)

    def visit(self, selection: Selection, rollout: str | None) -> Iterator[Entry]:
        try:
            for number, start, size in selection.triples():
                if entry := self._entry_at(place := (selection.files[number], start, size)):
                    self._remember(entry, place)
                    yield entry
        except Moved:
            self._look_again()
            yield from self.of_rollout(rollout)

    def close(self) -> None:
        while self._contents:
            self._contents.popitem()[1].close()

    def _view(self) -> FolderView:
        if self._snapshot is None:
            self._snapshot = catalog_of(self.path).snapshot(self._on_progress)
            self._tables = self._snapshot.tables
        return self._snapshot

    def _listed(self) -> tuple[list[LedgerFile], Listing]:
        return self._view().in_order(), self._view().listing

    def _look_again(self) -> None:
        self.close()
        self._snapshot = None

    def _walk(
        self,
        list_files: Callable[[], tuple[list[LedgerFile], Listing]],
        on_move: Callable[[], None] = lambda: None,
    ) -> Iterator[tuple[Place, Entry]]:
        """Every entry, up to the listed sizes: a reader that is slower than the writers ends too.

        If files move meanwhile, what is new in the next listing follows. That may repeat entries.
        """
        readers: dict[tuple[str, int], LineReader] = {}
        for attempt in range(_ATTEMPTS):
            files, listing = list_files()
            snapshot, moved = self._snapshot, False
            for warning in _skipped(listing) if attempt == 0 else ():
                warn(warning)
            for file in files:
                key = file.first_name, file.stamp.inode
                try:
                    yield from _read_on(file, readers.setdefault(key, LineReader()))
                except Moved:
                    moved = True
                    del readers[key]
            if moved:
                on_move()
            elif self._snapshot is snapshot:  # else a look-up has seen further than we have read
                return
        raise StorageError(f"{self.path} keeps changing while it is being read")

    def _tagged(self, wanted: bytes, *, sort: bool = False) -> Iterator[Entry]:
        """The entries with this tag. If files move meanwhile, some may come twice."""
        for _ in range(_ATTEMPTS):
            try:
                places: Iterable[Place] = self._places(wanted)
                if sort:
                    places = sorted(places, key=lambda place: (reading_order(place[0]), place[1]))
                for place in places:
                    if entry := self._entry_at(place):
                        self._remember(entry, place)
                        yield entry
                return
            except Stale as error:
                catalog_of(self.path).distrust(error.args[0])
                later = catalog_of(self.path).snapshot(self._on_progress)
                self._tables = later.tables
                if not self._view().files.keys() <= later.files.keys():
                    self._look_again()
            except Moved:
                self._look_again()
        raise StorageError(f"{self.path} keeps changing while it is being read")

    def _places(self, wanted: bytes) -> Iterator[Place]:
        files, seen = self._view().files, set()
        for table in self._tables:
            for packed in table.places(wanted):
                id, start, size = PLACE.unpack(packed)
                if (known := files.get(id)) and start < known.span.end and packed not in seen:
                    seen.add(packed)
                    yield known.file, start, size

    def _entry_at(self, place: Place) -> Entry | None:
        file, start, size = place
        if (content := self._contents.get(file)) is None:
            if len(self._contents) >= _OPEN_FILES:
                self._contents.pop(next(iter(self._contents))).close()
            try:
                content = self._contents[file] = Content(file)
            except PermissionError as error:  # whoever indexed it could read it
                if file not in self._forbidden:
                    self._forbidden.add(file)
                    warn(skipping(file.path, error))
                return None
        line = content.read(start, size)
        try:
            return parse_entry(line, int.from_bytes(file.id))
        except Damaged as error:
            now = recognise(file.path, file.stamp)
            if len(line) < size or now is None or now.first_name != file.first_name:
                raise Moved from None
            warn(f"{file.path}, byte {start}: skipped a damaged line: {error}")
            return None

    def _remember(self, entry: Entry, place: Place) -> None:
        """A prompt borrows from entries just before it, which are then found without the index."""
        if entry.head.key is not None:
            if len(self._by_key) >= _REMEMBERED_KEYS:
                self._by_key.clear()
            self._by_key[entry.head.key] = place


def _read_on(file: LedgerFile, reader: LineReader) -> Iterator[tuple[Place, Entry]]:
    try:
        with closing(Content(file)) as content:
            if reader.offset and reader.offset >= content.size:
                return
            for start, entry in reader.entries(file, content, lambda flaw: flaw.warn(file.path)):
                yield (file, start, len(entry.line)), entry
            if reader.is_torn(file, content):
                warn_of_torn_tail(file, reader.lines)
    except PermissionError as error:
        warn(skipping(file.path, error))


def _skipped(listing: Listing) -> list[str]:
    return [*sorted(listing.skipped), *other_ledgers(listing.folders)]
