"""The speed and memory of an export. Each run is a process. Linux only."""

import os
import subprocess
import sys
import tempfile
import uuid
from itertools import product
from pathlib import Path

from msgspec.structs import replace

import streamtap

from .records import rollout, write

ROOT = Path(__file__).parent.parent
_EXPORT = """
import re, sys, time, streamtap
export, started = streamtap.export, time.process_time()
summary = export(*sys.argv[1:])
assert summary.trainable_share == 1
peak = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(summary.calls, time.process_time() - started, peak)
"""


def measure(ledger, output=os.devnull):
    """Calls for each second of CPU, and peak megabytes."""
    command = [sys.executable, "-c", _EXPORT, ledger, output]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, check=True)
    calls, seconds, peak = map(float, done.stdout.split())
    return calls / seconds, peak * 1024 / 1e6


def as_captured(call):
    """With the response id, count and token labels that a reply from vLLM also has."""
    (choice,) = call.choices
    tokens = tuple(f"word{id % 1000}" for id in choice.token_ids)
    usage = streamtap.Usage(len(call.prompt_token_ids), len(tokens))
    choices = (replace(choice, tokens=tokens),)
    return replace(call, choices=choices, response_id=uuid.uuid4().hex, usage=usage)


def many_rollouts(folder, workloads, rounds):
    for (rollouts, kind), file in product(workloads, ("runs", "runs.db")):
        path = folder / f"{kind}-{rollouts}" / file
        calls = (call for n in range(rollouts) for call in rollout(str(n), 4, 300, 200))
        write(path, map(as_captured, calls) if kind == "captured" else calls, commit_timeout=0)
        first, *later = (measure(path) for _ in range(1 + rounds))
        rate, peak = max(later)
        print(
            f"{rollouts:,} rollouts of 4 {kind} calls in {file}: {peak:.0f} MB, "
            f"{rate:,.0f} calls a second; {first[0] / rate:.2f}x that at a host's first look"
        )


def one_long_rollout(folder, lengths):
    for file in ("runs", "runs.db"):
        for turns in lengths:
            path, output = folder / f"long-{turns}" / file, folder / "row.jsonl"
            write(path, rollout("long", turns, 32, 32))
            rate, peak = measure(path, output)
            print(
                f"One rollout of {turns:,} turns in {file}: {peak:.0f} MB for "
                f"{output.stat().st_size / 1e6:.1f} MB of rows, {rate:,.0f} calls a second"
            )


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        workloads = [(1_000, "captured"), (1_000, "bare"), (10_000, "bare")]
        many_rollouts(folder, workloads, rounds=2)
        one_long_rollout(folder, lengths=(150, 1_500))


if __name__ == "__main__":
    main()
