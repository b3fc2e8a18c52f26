"""Runs every benchmark. `docs/performance.md` has the figures and the method."""

from . import capture, export, follow, gateway, ledger, live, prune, replay, scale

if __name__ == "__main__":
    for benchmark in (capture, replay, live, gateway, ledger, follow, prune, export, scale):
        print(f"\n=== {benchmark.__name__}", flush=True)
        benchmark.main()
