"""What `prune` reads, and what it and `follow` cost after much has been pruned. Linux only."""

import logging
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import streamtap

from .ledger import STORES, size_of
from .records import rollout


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def last_cursor(path, after=None):
    return list(streamtap.follow(path, after=after, timeout=0))[-1].cursor


def cpu_ms(work, *arguments, **options):
    started = time.process_time()
    work(*arguments, **options)
    return 1000 * (time.process_time() - started)


def one_of_many(path, episodes=1000, writers=8):
    with ExitStack() as stack:
        ledgers = [stack.enter_context(streamtap.Ledger(path)) for _ in range(writers)]
        for number in range(episodes):
            with (ledger := ledgers[number % writers]).episode() as episode:
                for call in rollout(episode.id, 2, 4096, 256):
                    ledger.write(call)
    cursor = next(streamtap.follow(path)).cursor
    size, before = size_of(path), bytes_read()
    assert streamtap.prune(path, before=cursor) == 1
    share = (bytes_read() - before) / size
    print(f"  one of {episodes:,}, {writers} writers: {share:.1%} of {size / 1e6:.0f} MB read")


def after_pruning(path, rounds, writers=10, episodes=5):
    """The least CPU of the last three prunes, and of a look that finds nothing."""
    cursor, prunes = None, []
    for _ in range(rounds):
        with ExitStack() as stack:
            for _ in range(writers):
                ledger = stack.enter_context(streamtap.Ledger(path))
                for _ in range(episodes):
                    ledger.episode().finish()
        cursor = last_cursor(path, cursor)
        prunes.append(cpu_ms(streamtap.prune, path, before=cursor))

    def look():
        assert not list(streamtap.follow(path, after=cursor, timeout=0))

    return min(prunes[-3:]), min(cpu_ms(look) for _ in range(20))


def main():
    logging.getLogger("streamtap").setLevel(logging.ERROR)  # episodes with no calls are dropped
    for store, file in STORES.items():
        print(store)
        with tempfile.TemporaryDirectory() as folder:
            one_of_many(Path(folder, "many", file))
            few, many = (after_pruning(Path(folder, str(n), file), n) for n in (10, 100))
        for job, usual, large in zip(("prune", "follow"), few, many, strict=True):
            print(
                f"  {job} after 100 writers and 500 episodes were pruned: {usual:.2f} ms; "
                f"after ten times as many: {large / usual:.2f}x"
            )


if __name__ == "__main__":
    main()
