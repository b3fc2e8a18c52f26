"""Takes entries out of a folder, by writing the files that the index names again without them."""

import gzip
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from io import FileIO
from pathlib import Path

from ..errors import Moved, StorageError, is_disk_full
from ..format.bases import Bases
from ..format.entries import Entry, Head, salvage
from ..format.episode_entries import EPISODE
from ..permissions import as_its_folder, closed
from ..store import Limits, independent
from .compaction import compact
from .files import (
    ANY_HEADER,
    COMPACTING,
    HEADER,
    OWN_PREFIX,
    TAKEN,
    Content,
    LedgerFile,
    Stamp,
    list_folder,
    read_at,
    recognise,
)
from .output import new_name, sync_folder
from .reader import FolderReader

Doomed = Mapping[str | None, Container[str]]

_COPIES = 3
_FOR_GOOD = "tombstones"


@dataclass
class _Losses:
    """The rollouts that lose something in one file."""

    calls: set[str | None] = field(default_factory=set)
    episode_entries: set[str | None] = field(default_factory=set)


class FolderPruner:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def size(self) -> int:
        return sum(stamp.size for stamp in list_folder(self._folder).files.values())

    def add(self, entries: Sequence[Entry], *, for_good: bool) -> None:
        """What is `for_good` goes on in one file. Each look at the folder pays for each file."""
        if not entries:
            return
        if for_good and (last := self._last_file_for_good()) is not None:
            with suppress(FileNotFoundError, PermissionError):
                if _append(last, entries):
                    return
        for _ in range(_COPIES):
            name = new_name(_FOR_GOOD if for_good else "ledger")
            if _append(self._folder / name, [entries[0].with_head(file=name), *entries[1:]]):
                sync_folder(self._folder)
                return
        raise StorageError(f"the files in {self._folder} keep vanishing")

    def remove(self, doomed: Doomed) -> None:
        while True:
            with suppress(Moved):
                self._remove_from(self._losses(doomed), doomed)
                return

    def _last_file_for_good(self) -> Path | None:
        last = max(self._folder.glob(f"{_FOR_GOOD}-*.jsonl"), default=None)
        return last if last and last.stat().st_size < Limits().file_bytes else None

    def _losses(self, doomed: Doomed) -> dict[LedgerFile, _Losses]:
        losses: dict[LedgerFile, _Losses] = defaultdict(_Losses)
        with FolderReader(self._folder) as reader:
            for file, head in reader.heads(doomed):
                if head.id in doomed[head.rollout]:
                    lost = losses[file]
                    (lost.episode_entries if head.kind == EPISODE else lost.calls).add(head.rollout)
            # A writer that stored nothing leaves only a header. If it lives, it makes another.
            unused = [it for it in reader.files() if it.stamp.size == len(HEADER) and not it.coding]
        return {**losses, **{file: _Losses() for file in unused}}

    def _remove_from(self, losses: dict[LedgerFile, _Losses], doomed: Doomed) -> None:
        """An episode's entries go only once no other file has its calls."""
        files_with_calls = Counter(label for lost in losses.values() for label in lost.calls)

        def rewrite(file: LedgerFile, lost: _Losses) -> tuple[LedgerFile | None, set[str | None]]:
            """Returns what is left of the file, and the episodes whose entries had to stay."""
            spared = {
                it for it in lost.episode_entries if files_with_calls[it] > (it in lost.calls)
            }

            def goes(head: Head) -> bool:
                is_spared = head.kind == EPISODE and head.rollout in spared
                return head.id in doomed.get(head.rollout, ()) and not is_spared

            rest = _rewrite(file, goes, lost.calls)
            files_with_calls.subtract(lost.calls)
            return rest, spared

        def calls_first(file: LedgerFile) -> tuple[bool, bool, int]:
            lost = losses[file]
            return not lost.calls, bool(lost.episode_entries), -len(lost.calls)

        without_room, unfinished = [], []
        for file in sorted(losses, key=calls_first):
            try:
                rest, spared = rewrite(file, losses[file])
            except OSError as error:
                if not is_disk_full(error):
                    raise
                without_room.append((file, losses[file]))  # the other files may yet make some
                continue
            if rest is not None and spared:
                unfinished.append((rest, _Losses(episode_entries=spared)))
        for file, lost in (*without_room, *unfinished):
            rewrite(file, lost)


def _append(path: Path, entries: Sequence[Entry]) -> bool:
    """All or nothing. False if the file ends in a torn line, or was taken away meanwhile."""
    with FileIO(path, "a+", opener=as_its_folder) as file:
        size = os.fstat(file.fileno()).st_size
        if size and read_at(file, size - 1, 1) != b"\n":
            return False
        lines = b"".join(entry.line + b"\n" for entry in entries)
        rest = memoryview(lines if size else HEADER + lines)
        try:
            while rest:
                rest = rest[file.write(rest) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(size) if size else path.unlink()
            raise
        return path.exists()


def _rewrite(
    file: LedgerFile, goes: Callable[[Head], bool], losing: Container[str | None]
) -> LedgerFile | None:
    """Returns the file that takes its place. `losing` are the rollouts that lose calls."""
    with closing(Content(file)) as content:
        if content.trouble is not None:
            return None  # what cannot be read of a compressed file may yet be repaired
    name = file.path.partition(TAKEN)[0].partition(COMPACTING)[0]
    try:
        # From here on its writer, if it has one, stores nothing in it that is not stored elsewhere.
        taken = Path(file.path).rename(f"{name}{TAKEN}{os.urandom(4).hex()}")
    except FileNotFoundError:
        raise Moved from None
    draft = taken.with_name(f"{OWN_PREFIX}draft")
    try:
        rest = _replace_with_copy(file._replace(path=str(taken)), draft, name, goes, losing)
    except OSError as error:
        draft.unlink(missing_ok=True)
        if not is_disk_full(error):
            raise
        rest = None if file.coding else compact(taken, name, goes)
        if rest is None:
            taken.rename(file.path)
            raise
    return recognise(str(rest), Stamp.of(rest.stat())) if rest and rest.exists() else None


def _replace_with_copy(
    file: LedgerFile,
    draft: Path,
    name: str,
    goes: Callable[[Head], bool],
    losing: Container[str | None],
) -> Path | None:
    taken = Path(file.path)
    for _ in range(_COPIES):
        file = file._replace(stamp=Stamp.of(taken.stat()))
        has_content = _copy(file, _kept_lines(file, goes, losing), draft)
        with taken.open("rb") as again:  # opening it makes NFS ask the server
            if os.fstat(again.fileno()).st_size == file.stamp.size:
                break
    else:
        draft.unlink()
        return None  # a writer on another host has not seen the rename; the next prune takes it
    rest = None
    if has_content:
        shutil.copymode(taken, draft)
        with suppress(OSError, AttributeError):  # or a prune by root could lock its readers out
            os.chown(draft, taken.stat().st_uid, taken.stat().st_gid)
        name += ".gz" if file.coding not in (None, "gzip") else ""
        rest = draft.rename(f"{name}.{os.urandom(4).hex()}" if Path(name).exists() else name)
        sync_folder(taken.parent)
    draft.unlink(missing_ok=True)
    taken.unlink()
    return rest


def _copy(file: LedgerFile, lines: Iterator[bytes], draft: Path) -> bool:
    """Returns whether there was any line. With none it takes no space, so a full disk will do."""
    draft.unlink(missing_ok=True)
    with open(draft, "xb", opener=closed) as raw:
        if (first := next(lines, None)) is None:
            return False
        with gzip.open(raw, "wb", 1) if file.coding else nullcontext(raw) as out:
            out.write(HEADER + first)
            out.writelines(lines)
        raw.flush()
        os.fsync(raw.fileno())
    return True


def _kept_lines(
    file: LedgerFile, goes: Callable[[Head], bool], losing: Container[str | None]
) -> Iterator[bytes]:
    # It sorts where the old one did, and is not taken for a copy of it.
    first_name: str | None = f"{file.first_name.partition('~')[0]}~{os.urandom(4).hex()}"
    with closing(Content(file)) as content, FolderReader(Path(file.path).parent) as reader:
        earlier, bases = reader.earlier_entries(), Bases()
        for line in content.lines(0):
            entries = [entry for _, entry in salvage(line)]
            if not entries and _is_damage(line):
                yield line  # it stays, to be seen and perhaps repaired
            for entry in entries:
                if goes(entry.head):
                    continue
                if entry.head.rollout in losing:
                    entry = independent(entry, earlier, bases)
                if first_name is not None:
                    entry, first_name = entry.with_head(file=first_name), None
                yield entry.line + b"\n"


def _is_damage(line: bytes) -> bool:
    return line.endswith(b"\n") and bool(line.strip()) and not ANY_HEADER.search(line)
