"""Takes entries out of a ledger, beside its writers and readers. `prune` decides which."""

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol

from .._core.errors import UsageError
from .errors import noting_damage, storage_errors
from .folder.files import OWN_PREFIX
from .folder.pruner import FolderPruner
from .format.entries import Entry
from .reading import is_database
from .sqlite.pruner import database_pruner


class Pruner(Protocol):
    """A kill at any point leaves every other entry readable."""

    def add(self, entries: Sequence[Entry], *, for_good: bool) -> None:
        """Store entries so that they outlive a power cut. With `for_good`, no prune takes them."""

    def remove(self, doomed: Mapping[str | None, Container[str]]) -> None:
        """Remove, of each rollout, the calls and episode entries with these ids.

        It needs no free space. An episode's entries outlive its calls, so that the next prune
        finds what this one has left. A kept call that borrowed from a removed one is stored again.
        """

    def size(self) -> int:
        """The bytes that the ledger takes."""


@contextmanager
def pruner_of(path: Path) -> Iterator[Pruner]:
    """It keeps any other prune out of the ledger."""
    from filelock import FileLock

    with storage_errors("prune", path), noting_damage():
        if not (path.is_dir() or is_database(path)):
            raise UsageError(f"{path} is one file of a ledger; prune its folder")
        lock = path / f"{OWN_PREFIX}prune" if path.is_dir() else Path(f"{path}-prune")
        with FileLock(lock):
            try:
                if path.is_dir():
                    yield FolderPruner(path)
                else:
                    with database_pruner(path) as pruner:
                        yield pruner
            finally:
                with suppress(OSError):
                    lock.unlink()
