"""Real processes that play, train and prune, and are killed at random moments.

Run as a program, as it forks. What each process has done is in files beside the ledger.
"""

import json
import os
import random
import signal
import sys
import time
import traceback
from itertools import count
from pathlib import Path

import streamtap
from tests.episodes.playing import call

GROUP_SIZE = 3


def play_for_ever(path, name):
    """Each episode's one token and its reward are its number. It logs the ends it was told of."""
    rotation = {} if path.suffix else {"max_file_bytes": 20_000}
    ledger = streamtap.Ledger(path, commit_timeout=60, strict=True, **rotation)
    with path.with_name("ended").open("ab", buffering=0) as ended:
        for number in count():
            with ledger.episode(rollout=f"{name}-{number}", group=f"g{number % 2}") as episode:
                call(ledger, number)
                episode.reward(number)
            ended.write(f"{episode.id}\n".encode())
            time.sleep(0.005)


def train(path, **options):
    """The checkpoint holds what was trained on and the cursor, and is replaced in one step."""
    checkpoint = path.with_name("checkpoint")
    cursor, seen = json.loads(checkpoint.read_text())
    for group in streamtap.follow(path, after=cursor, **{"group_size": GROUP_SIZE} | options):
        for rollout in group.rollouts:
            number = int(rollout.id.partition("-")[2])
            (sample,) = rollout.samples()
            assert (sample.token_ids, rollout.reward) == ([1, 2, number], number)
        seen.append([[rollout.id for rollout in group.rollouts], group.dropped])
        checkpoint.with_suffix(".new").write_text(json.dumps([group.cursor, seen]))
        checkpoint.with_suffix(".new").replace(checkpoint)


def prune_for_ever(path):
    while True:
        if cursor := json.loads(path.with_name("checkpoint").read_text())[0]:
            streamtap.prune(path, before=cursor)
        time.sleep(0.02)


def start(work, *arguments):
    if (pid := os.fork()) == 0:
        try:
            work(*arguments)
        except BaseException:
            traceback.print_exc()
        os._exit(1)
    return pid


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    assert os.WIFSIGNALED(os.waitpid(pid, 0)[1]), "a process failed by itself"


def main(path, kills, seed):
    streamtap.follow, streamtap.prune  # noqa: B018 (imported once here, and not in every child)
    streamtap.Ledger(path).close()
    checkpoint = path.with_name("checkpoint")
    checkpoint.write_text("[null, []]")
    draw, names = random.Random(seed), map(str, count())
    roles = [lambda: start(play_for_ever, path, next(names))] * 2
    roles += [lambda: start(train, path), lambda: start(prune_for_ever, path)]
    running = [role() for role in roles]
    try:
        # On a busy machine, go on until there has been something to prune.
        while (kills := kills - 1) >= 0 or len(json.loads(checkpoint.read_text())[1]) < 3:
            time.sleep(draw.uniform(0, 0.06))
            kill(running[at := draw.randrange(len(roles))])
            running[at] = roles[at]()
    finally:
        for pid in running:
            os.kill(pid, signal.SIGKILL)
    assert all(os.WIFSIGNALED(os.waitpid(pid, 0)[1]) for pid in running)
    train(path, timeout=0)
    train(path, timeout=0, abandon_after=0, group_size=1)


if __name__ == "__main__":
    main(Path(sys.argv[1]), kills=int(sys.argv[2]), seed=int(sys.argv[3]))
