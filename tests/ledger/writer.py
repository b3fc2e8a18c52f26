"""A process that records calls for ever, and prints each one whose terminal chunk it was given."""

import os
import sys
from itertools import count

import streamtap
from tests.wire import DONE, chunk, sse, usage


def record_for_ever(path, name, report):
    ledger = streamtap.Ledger(path, commit_timeout=60, strict=True)
    for turn in count():
        reply = chunk(turn, finish="stop") | {"prompt_token_ids": prompt_of(turn)}
        labels = {"rollout": name, "turn": str(turn)}
        for piece in streamtap.tap([sse(reply, usage(1)), DONE], ledger, labels=labels):
            if piece is DONE:
                os.write(report, f"{name} {turn}\n".encode())


def prompt_of(turn):
    return list(range(100 * (1 + turn % 20)))


def kill_writers(path, kills, seed):
    """Keep three writers going, and kill one at a random moment, over and over."""
    import random
    import signal
    import time

    streamtap.Ledger, streamtap.tap  # noqa: B018 (imported once here, and not in every child)
    draw, names = random.Random(seed), map(str, count())

    def start():
        name, (ready, child_ready) = next(names), os.pipe()
        if (pid := os.fork()) == 0:
            os.write(child_ready, b".")
            record_for_ever(path, name, 1)
        os.read(ready, 1)
        os.close(ready)
        os.close(child_ready)
        return pid

    writers = [start() for _ in range(3)]
    for left in reversed(range(kills + 3)):
        time.sleep(draw.uniform(0, 0.03))
        os.kill(pid := writers.pop(draw.randrange(len(writers))), signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(pid, 0)[1]), "a writer failed by itself"
        writers += [start()] if left >= 3 else []


if __name__ == "__main__":
    kill_writers(sys.argv[1], kills=100, seed=0)
