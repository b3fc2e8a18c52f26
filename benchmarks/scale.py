"""Large and hostile input, and more workers. Each run is a process of its own. Linux only."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import streams

# The kernel's figure for a child would include this process's own peak, so each reports its own.
_REPORT_PEAK = """
import atexit, re
atexit.register(lambda: print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
"""
_COMMAND = "from streamtap._cli import main; assert main() == 0"
_HOSTILE = """
import resource, streamtap
from itertools import chain, repeat
resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
with streamtap.tap({chunks}, strict=True) as stream:
    passed = sum(map(len, stream))
assert passed > 300_000 and stream.record.findings
"""


def measure(program, *arguments):
    """Wall seconds and peak megabytes."""
    command = [sys.executable, "-c", _REPORT_PEAK + program, *map(str, arguments)]
    started = time.perf_counter()
    done = subprocess.run(command, capture_output=True, check=True)
    return time.perf_counter() - started, int(done.stdout.split()[-1]) * 1024 / 1e6


def report(name, seconds, megabytes):
    print(f"{name:<48}{seconds:7.2f} s{megabytes:7.0f} MB")


def hostile_streams():
    for name, chunks in {
        "A 1.5 GB line with no end": "chain([b'data: '], repeat(b'x' * 65536, 22_889))",
        "300,000 nested brackets": "[b'data: ' + b'[' * 300_000 + b'\\n\\n']",
    }.items():
        report(f"{name}, under a 1 GiB cap", *measure(_HOSTILE.format(chunks=chunks)))


def large_log(folder, body):
    with (folder / "large.sse").open("wb") as file:
        file.write(body[:1000].replace(b"chatcmpl-", b"cut-") + b"\n")  # all else waits behind it
        file.writelines([body] * (10**9 // len(body) + 1))
    report("Replay of a 1 GB log", *measure(_COMMAND, "replay", "-q", folder / "large.sse"))
    (folder / "large.sse").unlink()


def two_workers(folder, body):
    (logs := folder / "logs").mkdir()
    for number in range(600):
        (logs / f"{number}.sse").write_bytes(body)
    runs = [[measure(_COMMAND, "replay", "-q", "-j", n, logs)[0] for n in (1, 2)] for _ in range(3)]
    one, two = map(min, zip(*runs, strict=True))
    print(f"Replay of 600 files: {one:.1f} s by one worker, {two:.1f} s by two: {one / two:.2f}x")


def main():
    body = b"".join(streams.vllm_chat(1000))
    hostile_streams()
    with tempfile.TemporaryDirectory() as folder:
        large_log(Path(folder), body)
        two_workers(Path(folder), body)


if __name__ == "__main__":
    main()
