"""Reads a folder of JSON Lines files, or one such file."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from ..errors import Damaged, Moved, StorageError, storage_errors, warn
from ..format.entries import Entry, Head, parse_entry
from ..format.episode_entries import EPISODE
from ..index.reader import ATTEMPTS, IndexedReader, Place, Places
from ..index.tables import column, text_of
from .files import Content, LedgerFile, Listing, other_ledgers, skipping
from .index import FolderView, index_of
from .lines import LineReader, warn_of_torn_tail

_OPEN_FILES = 64
_REMEMBERED_KEYS = 50_000


class FolderReader(IndexedReader):
    """It sees the folder as it was when first asked, and looks again only if a file has moved."""

    in_order = False
    _PLACE = "file, start, size, crc"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._seen: FolderView | None = None
        self._contents: dict[LedgerFile, Content] = {}
        self._forbidden: set[LedgerFile] = set()
        self._doubted: LedgerFile | None = None
        self._by_key: dict[str, tuple[LedgerFile, Place]] = {}

    def check(self) -> None:
        view = self._view()
        if view.files:
            return
        reasons = "".join(f"\n{line}" for line in _skipped(view.listing))
        if not self.path.is_dir():
            advice = reasons or " If it is a saved stream, use `replay`."
            raise StorageError(f"{self.path} is not a streamtap ledger.{advice}")
        if view.listing.files or view.listing.folders or reasons:
            raise StorageError(
                f"{self.path} is not a streamtap ledger: it has no ledger files{reasons}"
            )

    def streams(self) -> dict[str, int]:
        if self._view().streams is None:
            found = super().streams()
            self._view().streams = found
        return dict(self._view().streams or {})

    def report_skipped(self) -> None:
        with storage_errors("read", self.path):
            view = self._view()
            for warning in _skipped(view.listing):
                warn(warning)
            for known in view.files.values():
                for flaw in known.flaws:
                    flaw.warn(known.file.path)
                if known.torn:
                    warn_of_torn_tail(known.file, known.lines)

    def files(self) -> list[LedgerFile]:
        """In reading order."""
        view = self._view()
        return [view.files[number].file for number in view.ranks]

    def heads(self, rollouts: Collection[str | None]) -> list[tuple[LedgerFile, Head]]:
        """Which file has each entry of these rollouts, from the index alone.

        `None` stands for the entries about the ledger itself.
        """

        def ask() -> Iterator[tuple[LedgerFile, Head]]:
            files = self._view().files
            for label in rollouts:
                condition = "rollout IS CAST(? AS TEXT)"
                condition += f" AND kind = '{EPISODE}'" if label is None else ""
                for _, kind, id, file, *_ in self._rows("kind, id", condition, column(label)):
                    yield files[file].file, Head(text_of(kind) or "", text_of(id) or "", label)

        return list(self._steadily(ask, whole=True))

    def close(self) -> None:
        while self._contents:
            self._contents.popitem()[1].close()

    def _view(self) -> FolderView:
        if self._seen is None:
            with storage_errors("read", self.path):
                self._seen = index_of(self.path).look()
        return self._seen

    def look_again(self) -> None:
        self.close()
        self._seen = None
        if (doubted := self._doubted) is not None:
            # If it has not moved, a line of it was damaged after it had been indexed.
            index_of(self.path).doubt(doubted)
            self._doubted = None
            for known in self._view().files.values():
                for flaw in known.flaws if known.file.path == doubted.path else ():
                    flaw.warn(doubted.path)

    def _top(self) -> int:
        return self._view().top

    def _query(self, query: str, *values: object) -> list[Any]:
        return index_of(self.path).query(self._view(), query, values)

    def _order(self, place: Place) -> tuple[Any, ...]:
        return self._view().ranks[place[0]], place[1]

    def _unlabelled(self) -> Iterator[Place]:
        view = self._view()
        if view.top and self._query("SELECT 1 FROM entries WHERE rollout IS NULL LIMIT 1"):
            for number in view.ranks:
                yield from self._places("+rollout IS NULL AND file = ?", number)
                if self._seen is not view:  # a look-up in between has met a move
                    raise Moved

    def _files_at(self, places: Sequence[Place]) -> dict[int, Any]:
        files = self._view().files
        return {number: files[number].file for number, *_ in places}

    def _entries(self, places: Iterable[Place]) -> Iterator[Entry]:
        view = self._view()
        for place in places:
            if entry := self._entry_at(view.files[place[0]].file, place):
                yield entry
            if self._seen is not view:  # the rest of these places may be of another edition
                raise Moved

    def _visit(self, places: Places) -> Iterator[Entry]:
        return filter(None, (self._entry_at(places.files[at[0]], at) for at in places.places))

    def _with_key(self, key: str) -> Entry | None:
        try:
            if (known := self._by_key.get(key)) and (entry := self._entry_at(*known)):
                return entry
        except Moved:
            self._doubted = None
        return super()._with_key(key)

    def _scan(self) -> Iterator[Entry]:
        """Up to the listed sizes, so that a reader that is slower than the writers ends too.

        If files move meanwhile, what is new in the next listing follows. That may repeat entries.
        """
        readers: dict[tuple[str, int], LineReader] = {}
        for attempt in range(ATTEMPTS):
            view, moved = self._view(), False
            for warning in _skipped(view.listing) if attempt == 0 else ():
                warn(warning)
            for file in self.files():
                key = file.first_name, file.stamp.inode
                try:
                    for start, entry in _read_on(file, readers.setdefault(key, LineReader())):
                        self._remember(entry, file, (0, start, len(entry.line), entry.crc))
                        yield entry
                except Moved:
                    moved = True
                    del readers[key]
            if moved:
                self.look_again()
            elif self._seen is view:  # else a look-up has seen further than we have read
                return
        raise StorageError(f"{self.path} keeps changing while it is being read")

    def _entry_at(self, file: LedgerFile, place: Place) -> Entry | None:
        """Raises `Moved` if that entry is not there."""
        _, start, size, crc = place
        if (content := self._open(file)) is None:
            return None
        try:
            entry = parse_entry(content.read(start, size), int.from_bytes(file.id))
        except Damaged:
            entry = None
        if entry is None or entry.crc != crc:
            self._doubted = file
            raise Moved
        self._remember(entry, file, place)
        return entry

    def _open(self, file: LedgerFile) -> Content | None:
        if file not in self._contents and file not in self._forbidden:
            if len(self._contents) >= _OPEN_FILES:
                self._contents.pop(next(iter(self._contents))).close()
            try:
                self._contents[file] = Content(file)
            except PermissionError as error:  # it could be read when it was indexed
                self._forbidden.add(file)
                warn(skipping(file.path, error))
        return self._contents.get(file)

    def _remember(self, entry: Entry, file: LedgerFile, place: Place) -> None:
        """A prompt borrows from entries just before it, which are then found without the index."""
        if entry.head.key is not None:
            if len(self._by_key) >= _REMEMBERED_KEYS:
                self._by_key.clear()
            self._by_key[entry.head.key] = file, place


def _read_on(file: LedgerFile, reader: LineReader) -> Iterator[tuple[int, Entry]]:
    try:
        with closing(Content(file)) as content:
            if reader.offset and reader.offset >= content.size:
                return
            yield from reader.entries(file, content, lambda flaw: flaw.warn(file.path))
            content.check_not_renamed()
            if reader.is_torn(file, content):
                warn_of_torn_tail(file, reader.lines)
    except PermissionError as error:
        warn(skipping(file.path, error))


def _skipped(listing: Listing) -> list[str]:
    return [*sorted(listing.skipped), *other_ledgers(listing.folders)]
