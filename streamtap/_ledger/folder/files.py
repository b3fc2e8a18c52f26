"""Finds a folder's ledger files, and opens them. A file is known by its content, not its name.

Other programs rename, compress and remove these files at any moment. Whoever meets a file that is
no longer as it was listed gets `Moved`, and lists the folder again.
"""

import os
import re
import sqlite3
import stat
import tempfile
import threading
from codecs import BOM_UTF8
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b
from io import FileIO
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from cachetools import LRUCache

from ..._core.forks import fork_safe_lock
from ..._wire.codings import Undecodable
from ..._wire.files import OTHER_COMPRESSION, UNPACK, ZIP, coding_of, container_of, expand
from ..errors import FORMAT_VERSION, Moved, check_version
from ..format.entries import START
from ..sqlite.connection import APPLICATION_ID, application_of

HEADER = b'{"format":"streamtap.ledger","version":%d}\n' % FORMAT_VERSION
ANY_HEADER = re.compile(rb'\{\s*"format":\s*"streamtap\.ledger",\s*"version":\s*(\d{1,9})\b')
OWN_PREFIX = ".streamtap-"
"""Begins the name of a lock, a draft or an index. Those are no part of the ledger."""
TAKEN, COMPACTING = ".pruning-", ".compacting-"
"""In the name of a file that a prune is copying, or is changing in place."""
ENDING_BYTES = 512
_ID_BYTES = 8

_WRITERS_NAME = re.compile(r"ledger-\d{8}T\d{6}\.\d{6}Z-[0-9a-f]{8}\.jsonl")
_FIRST_NAME = re.compile(rb'"file":"([ -!#-~]+)"$')
_SNIFFED_BYTES = 4096
_CHUNK_BYTES = 1 << 20
_SEARCHED_ITEMS = 500
_EXPANDED_FILES, _EXPANDED_BYTES = 64, 4 << 30


class SkippedFile(Exception):
    """A file may hold records, and will not be read. The message says why."""


class Stamp(NamedTuple):
    """Changes whenever a file does."""

    inode: int
    size: int
    modified_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> "Stamp":
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


class LedgerFile(NamedTuple):
    path: str
    stamp: Stamp
    id: bytes
    """A hash of how it begins, which a rename or a copy keeps."""
    first_name: str
    """The name that its writer gave it, if that is known. Files are read in this order."""
    coding: str | None = None


class Listing(NamedTuple):
    files: dict[str, Stamp]
    folders: list[str]
    skipped: list[str]
    """A warning for each item that could not be looked at."""


def list_folder(path: Path) -> Listing:
    """All that is in a folder; or for a file, that file."""
    if not path.is_dir():
        return Listing({str(path): Stamp.of(path.stat())}, [], [])
    for _ in range(5):  # a file that is renamed during a listing can be missing under both names
        before, listing = path.stat().st_mtime_ns, Listing({}, [], [])
        with os.scandir(path) as items:
            for item in items:
                if not item.name.startswith(OWN_PREFIX):
                    _list_item(item, listing)
        if path.stat().st_mtime_ns == before:
            break
    return listing


def _list_item(item: os.DirEntry[str], listing: Listing) -> None:
    try:
        status = item.stat()
    except OSError as error:
        if item.is_symlink() or not isinstance(error, FileNotFoundError):
            listing.skipped.append(skipping(item.path, error))
        return
    if stat.S_ISREG(status.st_mode):
        listing.files[item.path] = Stamp.of(status)
    elif stat.S_ISDIR(status.st_mode):
        listing.folders.append(item.path)


def ledger_files(path: Path) -> tuple[list[LedgerFile], Listing]:
    """The ledger files at `path`, oldest first. Any that will not be read are in `skipped`."""
    while True:
        listing, files = list_folder(path), []
        with suppress(Moved):
            for name, stamp in listing.files.items():
                try:
                    files.append(recognise(name, stamp))
                except (SkippedFile, OSError) as error:
                    listing.skipped.append(skipping(name, error))
            return sorted(filter(None, files), key=reading_order), listing


def reading_order(file: LedgerFile) -> tuple[str, str]:
    return file.first_name, file.path


def skipping(path: str, error: Exception) -> str:
    reason = f"it cannot be read: {error.strerror}" if isinstance(error, OSError) else error
    return f"{path}: skipped, as {reason}"


def recognise(path: str, stamp: Stamp) -> LedgerFile | None:
    """`None` for a file that is plainly no ledger's. Raises for one of a newer format."""
    name = Path(path).name
    if _is_sqlites(path):
        return None
    try:
        with FileIO(path) as file:
            start = raw = read_at(file, 0, _SNIFFED_BYTES)
            if coding := coding_of(raw):
                start = _expanded_start(file, coding)
    except FileNotFoundError:
        raise Moved from None
    _refuse_containers(name, start)
    text = start.removeprefix(BOM_UTF8)
    if header := ANY_HEADER.match(text.lstrip()):
        check_version(int(header[1]), path)
    # The first line can be damaged or cut off, like any other.
    elif not (_WRITERS_NAME.fullmatch(name) or any(map(START.match, text.splitlines()))):
        if start and _WRITERS_NAME.search(name):
            raise SkippedFile("it is named like a ledger file, but does not read as one")
        return None
    id = _hash(_opening(start)) if coding is None else _hash(b"%d %b" % (stamp.size, raw))
    return LedgerFile(path, stamp, id, _first_name(start, name), coding)


def _first_name(start: bytes, name: str) -> str:
    if stored := _FIRST_NAME.search(_opening(start)):
        return stored[1].decode()
    kept = _WRITERS_NAME.search(name)  # it has no entry, or its first has no `file`
    return kept[0] if kept else name


def _opening(start: bytes) -> bytes:
    """The header and the first entry's head, which has a checksum and a random name in it."""
    return start.partition(b',"body":')[0]


def _hash(data: bytes) -> bytes:
    return blake2b(data, digest_size=_ID_BYTES).digest()


def _is_sqlites(path: str) -> bool:
    """Only SQLite may open its files: closing a handle drops this process's locks on the file."""
    if path.endswith(("-wal", "-shm")):
        return True
    if not (path.endswith(".db") or Path(f"{path}-wal").exists()):
        return False
    try:
        application = application_of(Path(path))
    except sqlite3.Error as error:
        raise SkippedFile(f"it cannot be read: {error}") from error
    if application == APPLICATION_ID:
        raise SkippedFile("it is a SQLite ledger, which is read by its own path")
    return application is not None


def _refuse_containers(name: str, start: bytes) -> None:
    if start.startswith(b"SQLite format 3\0") and start[68:72] == APPLICATION_ID.to_bytes(4):
        raise SkippedFile("it is a SQLite ledger, which is read by its own path, uncompressed")
    if (container := container_of(start)) is None:
        return
    # A model's checkpoint is a zip file too, so that signature alone is no cause for a warning.
    if container is ZIP and not (name.endswith(".zip") or b".jsonl" in start):
        return
    if container.remedy == UNPACK or container is OTHER_COMPRESSION:
        raise SkippedFile("it is an archive; unpack it if it holds part of this ledger")


def _expanded_start(file: FileIO, coding: str) -> bytes:
    start = b""
    try:
        for piece in expand(_chunks(file, 0, None, _SNIFFED_BYTES), coding):
            if len(start := start + piece) >= _SNIFFED_BYTES:
                break
    except Undecodable as error:
        if len(start) < len(HEADER):
            raise SkippedFile(str(error)) from error
    return start[:_SNIFFED_BYTES]


def other_ledgers(folders: list[str]) -> Iterator[str]:
    """A warning for each of these subfolders that has a ledger in it."""
    for folder in sorted(folders):
        try:
            if any(map(_is_a_ledgers, islice(_files_under(folder), _SEARCHED_ITEMS))):
                yield f"{folder}: skipped, as a ledger in a subfolder may be another run's"
        except OSError as error:
            yield skipping(folder, error)


def _files_under(top: str) -> Iterator[tuple[str, Stamp]]:
    """The nearest and likeliest first, as a subfolder may also be a million checkpoints."""
    folders = deque([top])
    for _ in range(_SEARCHED_ITEMS):
        if folders:
            listing = list_folder(Path(folders.popleft()))
            folders += listing.folders
            likely = re.compile(r"\.jsonl|\.db$").search
            yield from sorted(listing.files.items(), key=lambda item: not likely(item[0]))[:20]


def _is_a_ledgers(item: tuple[str, Stamp]) -> bool:
    try:
        return recognise(*item) is not None
    except Moved:
        return False
    except Exception:  # it is unreadable, or newer, and so may be one
        return True


class Content:
    """The bytes of a ledger file as it was listed, decompressed if need be."""

    def __init__(self, file: LedgerFile) -> None:
        self._path = file.path
        try:
            self.raw = FileIO(file.path)
        except FileNotFoundError:
            raise Moved from None
        try:
            now = Stamp.of(os.fstat(self.raw.fileno()))
            if now.inode != file.stamp.inode or now.size < file.stamp.size:
                raise Moved
            plain = _Expansion(self.raw, file.stamp.size, None)
            self._plain, self.size, self.trouble = _expand(self.raw, file) if file.coding else plain
        except BaseException:
            self.raw.close()
            raise

    def read(self, start: int, size: int) -> bytes:
        return read_at(self._plain, start, size)

    def lines(self, start: int) -> Iterator[bytes]:
        return lines_of(self._plain, start, self.size)

    def check_not_renamed(self) -> None:
        """After reading it through. A prune renames a file before it moves lines within it."""
        if not Path(self._path).exists() and os.fstat(self.raw.fileno()).st_nlink:
            raise Moved

    def close(self) -> None:
        self.raw.close()


def lines_of(file: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    """Each with its line end, but for a last one that has none."""
    unended: list[bytes] = []
    for chunk in _chunks(file, start, end, _CHUNK_BYTES):
        at = 0
        while after := chunk.find(b"\n", at) + 1:
            yield b"".join([*unended, chunk[at:after]]) if unended else chunk[at:after]
            at, unended = after, []
        if at < len(chunk):
            unended.append(chunk[at:])
    if unended:
        yield b"".join(unended)


def _chunks(file: IO[bytes], start: int, end: int | None, size: int) -> Iterator[bytes]:
    while end is None or start < end:
        if not (chunk := read_at(file, start, size if end is None else min(size, end - start))):
            if end is None:
                return
            raise Moved  # it was cut while we read it
        start += len(chunk)
        yield chunk


_seeking = threading.Lock()


def read_at(file: IO[bytes], start: int, size: int) -> bytes:
    """Safe for a file that threads, or a process and its forked children, share."""
    if hasattr(os, "pread"):
        return os.pread(file.fileno(), size, start)
    with _seeking:
        file.seek(start)
        return file.read(size)


class _Expansion(NamedTuple):
    plain: IO[bytes]
    size: int
    trouble: str | None
    """Why the rest of a compressed file cannot be read."""


class _Scratch(FileIO):
    """A file with no name, which goes with its last user."""

    def __del__(self) -> None:
        self.close()


def _share_of_cache(expansion: _Expansion) -> int:
    """At least that of one of its files, and at most all of it, so that the latest is kept."""
    return min(max(expansion.size, _EXPANDED_BYTES // _EXPANDED_FILES), _EXPANDED_BYTES)


_expansions: LRUCache[tuple[bytes, Stamp], _Expansion] = LRUCache(_EXPANDED_BYTES, _share_of_cache)
_expansions_lock = fork_safe_lock()


def _expand(raw: FileIO, file: LedgerFile) -> _Expansion:
    """Into a temporary file, which is kept: an export comes back to it for each rollout."""
    with _expansions_lock:
        if (found := _expansions.get((file.id, file.stamp))) is not None:
            return found
    with tempfile.TemporaryFile() as plain:
        trouble = None
        try:
            chunks = _chunks(raw, 0, file.stamp.size, _CHUNK_BYTES)
            plain.writelines(expand(chunks, str(file.coding)))
        except Undecodable as error:
            trouble = str(error)
        found = _Expansion(_Scratch(os.dup(plain.fileno())), plain.tell(), trouble)
    with _expansions_lock:
        _expansions[file.id, file.stamp] = found
    return found
