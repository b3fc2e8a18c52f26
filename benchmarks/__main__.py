"""Runs every benchmark. `docs/performance.md` has the figures and the method."""

from . import capture, export, follow, gateway, ledger, live, long_prompts, prune, replay, scale

if __name__ == "__main__":
    for benchmark in (
        capture,
        replay,
        live,
        gateway,
        long_prompts,
        ledger,
        follow,
        prune,
        export,
        scale,
    ):
        print(f"\n=== {benchmark.__name__}", flush=True)
        benchmark.main()
