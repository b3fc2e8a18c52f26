"""A real Dask cluster of two worker processes on this machine."""

import logging
import os
import signal
from contextlib import contextmanager

from distributed import Nanny, Scheduler, SpecCluster, WorkerPlugin

# Left to itself, Dask serves HTTP on every interface and opens a socket towards a public address
# to learn its own. So every address is spelt out.
LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}


@contextmanager
def loopback_cluster(scratch):
    worker = {**LOOPBACK, "nthreads": 1, "memory_limit": 0, "local_directory": str(scratch)}
    with SpecCluster(
        scheduler={"cls": Scheduler, "options": {**LOOPBACK, "port": 0}},
        workers={name: {"cls": Nanny, "options": worker} for name in ("a", "b")},
        silence_logs=logging.CRITICAL,
    ) as cluster:
        yield cluster


class DieOnce(WorkerPlugin):
    """The first worker to finish a task is killed before it can report, and leaves `marker`."""

    name = "die-once"

    def __init__(self, marker):
        self.marker = marker

    def transition(self, key, start, finish, **details):
        if (start, finish) == ("executing", "memory"):
            try:
                self.marker.touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)
