"""Runs tasks in this process, in a pool or on a cluster, with the same results in the same order.

A task only reads, and returns what it found; the caller alone writes. So a task that a cluster
runs twice, because its worker died, makes no duplicates.
"""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, Future
from contextlib import contextmanager
from typing import TypeVar

from .errors import Error, UsageError

Item = TypeVar("Item")
Task = TypeVar("Task")
Result = TypeVar("Result")

_TASKS_PER_WORKER = 2  # one running and one waiting, so that no worker idles
_CONNECT_SECONDS = 10


class WorkerError(Error):
    """The workers could not be reached, or died."""


@contextmanager
def open_executor(jobs: int = 1, scheduler: str | None = None) -> Iterator[Executor | None]:
    """A Dask cluster's executor, or a pool of `jobs` processes; `None` stands for this process."""
    if scheduler is not None:
        with _cluster(scheduler) as executor:
            yield executor
    elif jobs > 1:
        with _pool(jobs) as executor:
            yield executor
    else:
        yield None


def batched(
    items: Iterable[Item], size_of: Callable[[Item], int], enough: int
) -> Iterator[list[Item]]:
    """Gathers items into tasks, each ending once its sizes add up to `enough`."""
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += size_of(item)
        if size >= enough:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def ordered_map(
    work: Callable[[Task], Result], tasks: Iterable[Task], executor: Executor | None
) -> Generator[Result, None, None]:
    """`map(work, tasks)` on an executor. `work`, its tasks and its results must pickle.

    `Executor.map` submits every task at once, and results pile up behind a slow reader. This
    runs only a few ahead, and cancels those when it is closed.
    """
    if executor is None:
        yield from map(work, tasks)
        return
    if not callable(getattr(executor, "submit", None)):
        raise UsageError(f"executor must be a concurrent.futures.Executor, not {executor!r}")
    ahead = _TASKS_PER_WORKER * _width(executor)
    pending: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending.append(executor.submit(work, task))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except Exception as error:
        # Dask's class is matched by name, since importing it takes a second.
        if isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker":
            raise WorkerError(f"A worker died, perhaps for lack of memory: {error}") from error
        if isinstance(error, CancelledError):
            raise WorkerError("A task was cancelled: its pool or scheduler has gone") from error
        raise
    finally:
        for future in pending:
            future.cancel()


def _width(executor: Executor) -> int:
    """How many tasks can run at once. `Executor` has no public way to say."""
    client = getattr(executor, "_client", None)
    if hasattr(client, "nthreads"):  # Dask; workers may still be on their way
        return max(sum(client.nthreads().values()), 4)  # type: ignore[union-attr]
    return getattr(executor, "_max_workers", None) or os.cpu_count() or 1


@contextmanager
def _pool(jobs: int) -> Iterator[Executor]:
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    # A fork would copy locks that other threads hold, such as a ledger's writer.
    pool = ProcessPoolExecutor(jobs, get_context("spawn"), initializer=_follow_parent)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and do not outlive it if it is killed."""
    from multiprocessing import parent_process

    def exit_with_parent() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


@contextmanager
def _cluster(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError as error:
        raise UsageError("--scheduler needs Dask: install streamtap's `dask` extra") from error
    try:
        client = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise WorkerError(f"No Dask scheduler answers at {address!r}: {error}") from error
    with client:
        # Not pure: the same task gives another result once the files have changed.
        yield client.get_executor(pure=False)
