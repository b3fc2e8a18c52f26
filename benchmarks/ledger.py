"""Ledger writes and reads beside plain JSON Lines, and the cost of one long rollout."""

import tempfile
import time
from pathlib import Path

import orjson

import streamtap

from . import lookups
from .records import rollout, write

STORES = {"JSON Lines": "runs", "SQLite": "runs.db"}


def seconds(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def size_of(path):
    return sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]))


def write_plainly(path, records):
    with path.open("wb", buffering=0) as file:
        for record in records:
            (choice,) = record.choices
            lists = (record.prompt_token_ids, choice.token_ids, choice.logprobs)
            file.write(orjson.dumps([choice.text, *(items.tolist() for items in lists)]) + b"\n")


def read_plainly(path):
    with path.open("rb") as file:
        return sum(1 for _ in map(orjson.loads, file))


def read(path):
    return sum(1 for _ in streamtap.read(path))


def throughput():
    records = [call for number in range(1000) for call in rollout(str(number), 1, 4096, 1024)]
    ways = {"plain orjson lines": ("plain", write_plainly, read_plainly)}
    ways |= {name: (file, write, read) for name, file in STORES.items()}
    runs = {name: [] for name in ways}
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            for name, (file, writer, reader) in ways.items():
                path = Path(folder, file)
                runs[name].append(
                    (seconds(writer, path, records), seconds(reader, path), size_of(path))
                )
    best = {
        name: [min(column) for column in zip(*rows, strict=True)] for name, rows in runs.items()
    }
    print("Records of 4,096 prompt ids and 1,024 sampled tokens, each write waited for")
    print(f"{'':20}{'writes/s':>18}{'reads/s':>18}{'KB a record':>14}")
    for name, (wrote, got, size) in best.items():
        plain_write, plain_read, _ = best["plain orjson lines"]
        print(
            f"{name:20}{len(records) / wrote:10,.0f} {plain_write / wrote:6.2f}x"
            f"{len(records) / got:10,.0f} {plain_read / got:6.2f}x{size / len(records) / 1e3:14.1f}"
        )


def long_rollout():
    records = list(rollout("long", 200, 400, 100))
    full = sum(4 * len(record.prompt_token_ids) for record in records)
    print("\nOne rollout of 200 turns that ends at 100,000 tokens, a fifth of them sampled")
    for name, file in STORES.items():
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, file), records)
            started = time.perf_counter()
            (found,) = streamtap.rollouts(streamtap.read(path))
            (sample,) = found.samples()
            took = time.perf_counter() - started
            assert len(sample.token_ids) == 100_000
            share = size_of(path) / full
            print(f"{name:20}{share:6.1%} of its prompts as int32; read and linked in {took:.2f} s")


def main():
    throughput()
    long_rollout()
    lookups.main()


if __name__ == "__main__":
    main()
