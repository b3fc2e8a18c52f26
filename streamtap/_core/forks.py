"""A lock that a forked child can use."""

import os
import threading


def fork_safe_lock() -> threading.Lock:
    """It is held across a fork, as a child has no thread that would let go of it.

    It is never freed, so make it once, for a module.
    """
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock
