"""A progress bar on standard error, shown only on a terminal and only once the work runs long."""

import sys
import time
from typing import Any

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
            self._bar = _start_bar(self._total, samples=self._samples)
        if self._bar is not None:
            self._bar.update(self._bar.task_ids[0], completed=self._done)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()


def _start_bar(total: int | None, *, samples: bool) -> Any:
    from rich import progress
    from rich.console import Console

    done = progress.MofNCompleteColumn() if samples else progress.DownloadColumn()
    columns = (progress.BarColumn(), done, progress.TimeRemainingColumn())
    console = Console(stderr=True)
    bar = progress.Progress(
        "scoring samples" if samples else "replaying",
        *columns,
        console=console,
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task("", total=total)
    bar.start()
    return bar
