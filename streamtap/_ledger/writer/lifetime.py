"""What open ledgers do when the process forks or exits."""

import atexit
import logging
import os
import sys
from typing import Protocol

from ..._core.errors import Error


class Open(Protocol):
    def close(self) -> None: ...
    def _forked(self) -> None: ...


open_ledgers: set[Open] = set()
_worker_drained: int | None = None


def drain_when_worker_exits() -> None:
    """A `multiprocessing` worker skips `atexit`, and runs that package's finalizers instead."""
    global _worker_drained
    util = sys.modules.get("multiprocessing.util")
    if util is not None and _worker_drained != os.getpid():
        _worker_drained = os.getpid()
        if sys.modules["multiprocessing"].parent_process() is not None:
            util.Finalize(None, _close_all, exitpriority=0)


def _close_all() -> None:
    for ledger in list(open_ledgers):
        try:
            ledger.close()
        except Error as error:
            logging.getLogger("streamtap").error("At exit: %s", error)


def _after_fork_in_child() -> None:
    for ledger in list(open_ledgers):
        ledger._forked()


atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
