"""Takes entries out of a ledger, beside its writers and readers. `prune` decides which.

A kill at any point leaves every other entry readable, and an episode's notes outlive its calls.
"""

import gzip
import os
import shutil
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from .._core.errors import UsageError
from .errors import noting_damage, storage_errors
from .file_lock import FileLock
from .folder.catalog import catalog_of
from .folder.files import (
    ANY_HEADER,
    HEADER,
    INDEX_FOLDER,
    Content,
    LedgerFile,
    Moved,
    Stamp,
    ledger_files,
    list_folder,
)
from .folder.output import sync_folder
from .folder.reader import FolderReader
from .format.bases import Bases
from .format.entries import Entry, Head, salvage
from .format.episode_entries import EPISODE
from .format.prompts import PromptReader
from .reading import StrPath, open_source
from .sink import Sink
from .sqlite import schema
from .sqlite.reader import SqliteReader
from .sqlite.store import SqliteStore
from .store import afresh

Doomed = Callable[[Head], bool]

_TAKEN = ".pruning"
_COPIES = 3
_ROWS_IN_A_TURN = 1000
_PAGES_IN_A_TURN = 4096
_VACUUMED_BYTES = 256 << 20  # a VACUUM copies all that is kept, and writers wait for it

_held: set[tuple[int, int, Path]] = set()


@contextmanager
def pruning(path: StrPath | Sink) -> Iterator[Path]:
    """Keep any other `prune` out of the ledger. One thread may nest these."""
    if isinstance(path, Sink):
        raise UsageError("only a ledger at a path can be pruned, not a Sink")
    with closing(open_source(path, indexed=False)) as source:
        found = source.path
    if isinstance(source, FolderReader) and not found.is_dir():
        raise UsageError(f"{found} is one file of a ledger; prune its folder")
    if (holder := (os.getpid(), threading.get_ident(), found)) in _held:
        yield found
        return
    lock = FileLock(found / ".streamtap-prune" if found.is_dir() else Path(f"{found}-prune"))
    with storage_errors("prune", found), lock.take(last=True):
        _held.add(holder)
        try:
            yield found
        finally:
            _held.discard(holder)


def remove(path: StrPath | Sink, doomed: Doomed) -> int:
    """Remove the entries that are `doomed`, and return how many bytes that freed.

    A kept call whose rollout loses a record is stored again, so that it borrows nothing from it.
    """
    with pruning(path) as found, noting_damage():
        before = _size(found)
        (_remove_from_folder if found.is_dir() else _remove_from_database)(found, doomed)
        return max(before - _size(found), 0)


def _size(path: Path) -> int:
    if path.is_dir():
        return sum(stamp.size for stamp in list_folder(path).files.values())
    return sum(file.stat().st_size for file in (path, Path(f"{path}-wal")) if file.exists())


def _remove_from_folder(folder: Path, doomed: Doomed) -> None:
    (folder / INDEX_FOLDER).mkdir(exist_ok=True)
    for now in (lambda head: head.kind != EPISODE and doomed(head), doomed):
        done: set[LedgerFile] = set()
        while files := [file for file in ledger_files(folder)[0] if file not in done]:
            try:
                for file in files:
                    _rewrite_without(folder, file, now)
                    done.add(file)
                break
            except Moved:
                continue
    catalog_of(folder).forget_removed_files()


def _rewrite_without(folder: Path, file: LedgerFile, doomed: Doomed) -> None:
    with closing(Content(file)) as content:
        # What cannot be read of a compressed file may yet be repaired, so such a file stays.
        if content.trouble is not None or not _doomed_heads(content, doomed):
            return
    name = file.path.partition(_TAKEN)[0]
    try:
        # From here on its writer, if it has one, stores nothing in it that is not stored elsewhere.
        taken = Path(file.path).rename(f"{name}{_TAKEN}-{os.urandom(4).hex()}")
    except FileNotFoundError:
        raise Moved from None
    part = folder / INDEX_FOLDER / "pruned.part"
    for _ in range(_COPIES):
        file = file._replace(path=str(taken), stamp=Stamp.of(taken.stat()))
        has_content = _copy_without(file, doomed, part)
        with taken.open("rb") as again:  # opening it makes NFS ask the server
            if os.fstat(again.fileno()).st_size == file.stamp.size:
                break
    else:
        part.unlink()
        return  # a writer on another host has not seen the rename yet; the next prune takes it
    if has_content:
        shutil.copymode(taken, part)
        with suppress(OSError, AttributeError):  # or a prune by root could lock its readers out
            os.chown(part, taken.stat().st_uid, taken.stat().st_gid)
        name += ".gz" if file.coding not in (None, "gzip") else ""
        part.rename(f"{name}.{os.urandom(4).hex()}" if Path(name).exists() else name)
        sync_folder(folder)
    part.unlink(missing_ok=True)
    taken.unlink()


def _copy_without(file: LedgerFile, doomed: Doomed, copy: Path) -> bool:
    """Returns whether anything is left."""
    has_content = False
    with (
        closing(Content(file)) as content,
        closing(FolderReader(Path(file.path).parent)) as source,
        copy.open("wb") as raw,
    ):
        with gzip.open(raw, "wb", 1) if file.coding else nullcontext(raw) as out:
            out.write(HEADER)
            for line in _kept_lines(file, content, doomed, PromptReader(source.pieces)):
                out.write(line)
                has_content = True
        raw.flush()
        os.fsync(raw.fileno())
    return has_content


def _doomed_heads(content: Content, doomed: Doomed) -> set[tuple[str, str | None]]:
    heads = (entry.head for line in content.lines(0) for _, entry in salvage(line))
    return {(head.kind, head.rollout) for head in heads if doomed(head)}


def _kept_lines(
    file: LedgerFile, content: Content, doomed: Doomed, prompts: PromptReader
) -> Iterator[bytes]:
    losing, bases = _doomed_heads(content, doomed), Bases()
    # It sorts where the old one did, and is not taken for a copy of it.
    new_name: str | None = f"{file.first_name.partition('~')[0]}~{os.urandom(4).hex()}"
    for line in content.lines(0):
        entries = [entry for _, entry in salvage(line)]
        if not entries and line.endswith(b"\n") and line.strip() and not ANY_HEADER.search(line):
            yield line  # damage stays, to be seen and perhaps repaired
        for entry in entries:
            if doomed(entry.head):
                continue
            if ("record", entry.head.rollout) in losing:
                entry = _independent(entry, prompts, bases)
            if new_name is not None:
                entry, new_name = entry.with_head(file=new_name), None
            yield entry.line + b"\n"


def _independent(entry: Entry, prompts: PromptReader, bases: Bases) -> Entry:
    """The same entry, borrowing only from those that `bases` has seen."""
    (encode,) = afresh([entry], prompts)
    return encode(bases)[-1]


def _remove_from_database(path: Path, doomed: Doomed) -> None:
    rows: dict[str | None, set[int]] = defaultdict(set)
    with closing(SqliteReader(path)) as source:
        for seq, entry in source.rows():
            if doomed(entry.head):
                rows[entry.head.rollout].add(seq)
    with closing(SqliteStore(path)) as store:
        while rows:
            batch: dict[str | None, set[int]] = {}
            while rows and sum(map(len, batch.values())) < _ROWS_IN_A_TURN:
                batch.update([rows.popitem()])
            store.in_turn(partial(_delete, batch, doomed))
        while store.in_turn(_free_some_pages):
            pass


def _delete(
    batch: dict[str | None, set[int]], doomed: Doomed, connection: sqlite3.Connection
) -> None:
    """Whole rollouts in one transaction, which also sees the calls that have come since."""
    with schema.transaction(connection):
        for rollout, rows in batch.items():
            # If the ledger was rotated since it was read, these are the numbers of other rows.
            gone = {
                seq
                for seq in rows
                for head, _, _ in schema.entries_where(connection, "seq = ?", seq)
                if head.rollout == rollout and doomed(head)
            }
            query = "SELECT seq FROM entries WHERE rollout IS CAST(? AS TEXT) AND kind = 'record'"
            records = [seq for (seq,) in connection.execute(query, [schema.column(rollout)])]
            if not gone.isdisjoint(records):
                prompts, bases = PromptReader(partial(schema.pieces, connection)), Bases()
                kept = [
                    (seq, _independent(entry, prompts, bases))
                    for seq in sorted(set(records) - gone)
                    for entry in schema.entries_where(connection, "seq = ?", seq)
                ]
                schema.put(connection, kept)
            schema.delete(connection, gone)
        schema.set_counter(connection, "removals", schema.counter(connection, "removals") + 1)


def _free_some_pages(connection: sqlite3.Connection) -> bool:
    """Give free pages back to the file system. True while there are more."""
    pages, free, size, is_incremental = (
        connection.execute(f"PRAGMA {name}").fetchone()[0]
        for name in ("page_count", "freelist_count", "page_size", "auto_vacuum")
    )
    is_small = (pages - free) * size <= _VACUUMED_BYTES
    if free and is_small:
        connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        with suppress(sqlite3.OperationalError):  # with no room for it, new rows use the pages
            connection.execute("VACUUM")
    elif free and is_incremental:
        connection.executescript(f"PRAGMA incremental_vacuum({_PAGES_IN_A_TURN})")
    connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
    return bool(is_incremental and not is_small and free > _PAGES_IN_A_TURN)
