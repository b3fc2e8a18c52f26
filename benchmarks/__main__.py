"""Runs every benchmark. `docs/performance.md` has the figures and the method."""

from . import capture, ledger, live, scale

if __name__ == "__main__":
    for benchmark in (capture, ledger, live, scale):
        print(f"\n=== {benchmark.__name__}", flush=True)
        benchmark.main()
