"""`python -m tests.soak.gateway SWITCH serve ...` is `streamtap serve ...` on a slow disk.

While the file SWITCH.stalled exists, no write begins. While SWITCH.slow does, each takes a while.
"""

import fcntl
import os
import runpy
import sys
import time
from pathlib import Path

_SLOW_SECONDS = 0.05


def main(switch):
    stalled, slow = Path(f"{switch}.stalled"), Path(f"{switch}.slow")
    write, flock = os.write, fcntl.flock

    def wait_to_begin():
        while stalled.exists():
            time.sleep(0.01)
        crawl()

    def crawl():
        if slow.exists():
            time.sleep(_SLOW_SECONDS)

    def slow_write(descriptor, data):
        wait_to_begin()
        written = write(descriptor, data)
        crawl()  # others can read it already
        return written

    def slow_flock(descriptor, operation):
        """SQLite's writes are out of Python's reach, but a writer holds a lock around each."""
        if operation & fcntl.LOCK_EX:
            wait_to_begin()
        flock(descriptor, operation)
        if operation & fcntl.LOCK_UN:
            crawl()

    os.write, fcntl.flock = slow_write, slow_flock
    runpy.run_module("streamtap", run_name="__main__")


if __name__ == "__main__":
    main(sys.argv.pop(1))
