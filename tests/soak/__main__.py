"""`make soak`: the soak and the overload, on both stores. It needs Linux."""

import argparse
import asyncio
import json
import resource
import sys
import tempfile
from functools import partial
from pathlib import Path

from .runs import overload, soak

_STORES = ("runs", "runs.db")
_ROUND_SIZE = 100


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--episodes", type=int, default=5000, help="for each store; 0 for no soak")
    parser.add_argument("--seconds", type=float, default=6, help="of overload; 0 for none")
    parser.add_argument("--store", choices=_STORES, help="only this one")
    args = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    runs = []
    if rounds := args.episodes // _ROUND_SIZE:
        sizes = {"rounds": rounds, "round_size": _ROUND_SIZE, "prune_every": 25}
        runs.append(partial(soak, trouble_share=0.02, **sizes))
    if args.seconds:
        runs.append(partial(overload, seconds=args.seconds))
    failures = 0
    for run in runs:
        for store in [args.store] if args.store else _STORES:
            with tempfile.TemporaryDirectory() as folder:
                figures, wrongs = asyncio.run(run(Path(folder, store), seed=args.seed))
            print(f"{run.func.__name__} on {store}: {len(wrongs)} wrong", *wrongs[:20], sep="\n")
            print(json.dumps(figures, indent=2), flush=True)
            failures += len(wrongs)
    return 1 if failures else 0


sys.exit(main())
