"""A progress bar on standard error, shown only on a terminal and only once the work runs long."""

import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from .._core.progress import watching_indexing

_DELAY_SECONDS = 0.5


class Progress:
    def __init__(self, total: int | None, *, shares_terminal: bool, samples: bool = False) -> None:
        """It counts bytes replayed, or with `samples`, samples scored.

        `shares_terminal`: the output scrolls by on the same screen, which is progress enough.
        """
        self._total = total
        self._samples = samples
        self._done = 0
        self._wanted = sys.stderr.isatty() and not shares_terminal
        self._began = time.monotonic()
        self._bar: Any = None

    def advance(self, size: int) -> None:
        self._done += size
        if self._bar is None and self._wanted and time.monotonic() - self._began > _DELAY_SECONDS:
            title = "scoring samples" if self._samples else "replaying"
            self._bar = _start_bar(title, self._total, samples=self._samples)
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=self._done)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()


class _Indexing:
    """It shows from the first report, as a look reports only once it has run for a while."""

    def __init__(self) -> None:
        self._bar: Any = None

    def show(self, done: int, total: int) -> None:
        if done >= total:
            self.close()
        elif sys.stderr.isatty():
            self._bar = self._bar or _start_bar("indexing the ledger", total, samples=False)
            self._bar.update(self._bar.task_ids[0], completed=done, total=total)

    def close(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.stop()


@contextmanager
def showing_indexing() -> Iterator[None]:
    """A host's first look at a folder reads all of it."""
    with closing(_Indexing()) as indexing, watching_indexing(indexing.show):
        yield


def _start_bar(title: str, total: int | None, *, samples: bool) -> Any:
    from rich import progress
    from rich.console import Console

    done = progress.MofNCompleteColumn() if samples else progress.DownloadColumn()
    columns = (progress.BarColumn(), done, progress.TimeRemainingColumn())
    console = Console(stderr=True)
    bar = progress.Progress(
        title,
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task("", total=total)
    bar.start()
    return bar
