"""Measures contenders against each other in one run."""

import time
import tracemalloc


def best_cpu_seconds(contenders, rounds):
    """Each contender's least CPU time. Rounds interleave them, so a busy spell hits all alike."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, run in contenders.items():
            started = time.process_time()
            run()
            best[name] = min(best[name], time.process_time() - started)
    return best


def peak_bytes(run):
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
