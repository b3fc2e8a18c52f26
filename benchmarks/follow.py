"""What `follow` costs as a ledger grows, the size of its cursor, and how soon it has a group."""

import statistics
import tempfile
import threading
import time
from collections import deque
from pathlib import Path

import streamtap

from .records import rollout
from .timing import best_cpu_seconds

STORES = {"JSON Lines": "runs", "SQLite": "runs.db"}
GROUP_SIZE = 2
NEW_GROUPS = 20


def play_one(ledger, group=None):
    episode = ledger.episode(group=group)
    ledger.write(next(rollout(episode.id, 1, 64, 16)))
    episode.finish()


def play(writers, numbers):
    """Each writer has one member of each group."""
    for number in numbers:
        for ledger in writers:
            play_one(ledger, str(number))


def follow(path, cursor, timeout=0):
    return streamtap.follow(path, group_size=GROUP_SIZE, after=cursor, timeout=timeout)


def take_the_new_groups(path, cursor):
    assert sum(len(group.rollouts) for group in follow(path, cursor)) == NEW_GROUPS * GROUP_SIZE


def delays(writers, path, cursor):
    """From the moment that a group's last end is stored until a waiting follower has it."""
    following, found = follow(path, cursor, timeout=60), []
    for _ in range(NEW_GROUPS):
        next(following)
    for number in range(10):
        got = []
        waiter = threading.Thread(target=lambda got=got: got.append((next(following), time.time())))
        waiter.start()
        time.sleep(0.1 + 0.007 * number)
        play(writers, [f"late {number}"])
        ended = time.time()
        waiter.join()
        found.append(max(got[0][1] - ended, 0))
    return found


def measure(name, folder, sizes):
    ledgers = {}
    for old in sizes:
        path = Path(folder, str(old), STORES[name])
        writers = [streamtap.Ledger(path, commit_timeout=60) for _ in range(GROUP_SIZE)]
        for number in range(old):  # each is a group by itself, which takes less time to make
            play_one(writers[number % GROUP_SIZE])
        (last,) = deque(follow(path, None), maxlen=1)
        play(writers, range(old, old + NEW_GROUPS))
        ledgers[old] = (writers, path, last.cursor)
    costs = best_cpu_seconds(
        {old: lambda old=old: take_the_new_groups(*ledgers[old][1:]) for old in sizes}, rounds=5
    )
    for old, (writers, path, cursor) in ledgers.items():
        waits = delays(writers, path, cursor)
        print(
            f"{name:12}{old:12,}{costs[old] * 1e3:10.1f}{costs[old] / costs[sizes[0]]:7.2f}x"
            f"{len(cursor):10}{statistics.median(waits) * 1e3:12.0f}{max(waits) * 1e3:10.0f}"
        )
        for ledger in writers:
            ledger.close()


def main(sizes=(2_000, 20_000)):
    print(f"Following {NEW_GROUPS} new groups of {GROUP_SIZE} from a cursor, then waiting for more")
    print(f"{'':12}{'old groups':>12}{'CPU ms':>18}{'cursor':>10}{'delay ms':>12}{'at most':>10}")
    for name in STORES:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, folder, sizes)


if __name__ == "__main__":
    main()
