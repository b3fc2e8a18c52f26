"""What `prefix` and the read of one rollout cost, at a usual size and at ten times it."""

import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from statistics import median

import orjson
from msgspec.structs import replace

import streamtap

from .records import write

STORES = {"JSON Lines": "runs", "SQLite": "runs.db"}
_FIRST_LOOK = """
import sys, time, streamtap
path, job = sys.argv[1:]
request = sys.stdin.read()
with streamtap.Ledger(path) as ledger:
    started = time.process_time()
    assert ledger.prefix(request) if job == "prefix" else list(streamtap.read(path, "7"))
    print(time.process_time() - started)
"""


def conversation(name, turns, tokens, asked=None, **labels):
    """Each record, and the request that follows it. A turn adds `tokens`, half of them sampled.

    With `asked`, only those turns keep digests of their requests, which take long to make.
    """
    draw, half = random.Random(name), tokens // 2
    ids, messages = streamtap.TokenIds(), [{"role": "user", "content": f"{name} " + "word" * half}]
    for turn in range(turns):
        ids += draw.choices(range(150_000), k=half)
        sampled = draw.choices(range(150_000), k=half)
        message = {"role": "assistant", "content": f"{turn} " + "word" * half}
        choice = {"index": 0, "finish_reason": "stop", "message": message, "token_ids": sampled}
        reply = {"id": f"chatcmpl-{name}-{turn}", "object": "chat.completion", "choices": [choice]}
        reply |= {"prompt_token_ids": [0], "usage": {"completion_tokens": half}}
        request = {"messages": messages} if asked is None or turn + 1 in asked else None
        capture = streamtap.Capture(request=request, labels=labels)
        capture.feed(orjson.dumps(reply))
        record = capture.close()
        choices = (replace(record.choices[0], prompt_token_ids=ids),)
        messages = [*messages, message, {"role": "user", "content": "word" * half}]
        yield replace(record, prompt_token_ids=ids, choices=choices), {"messages": messages}
        ids += sampled


def milliseconds(work, *arguments, clock=time.thread_time, **options):
    started = clock()
    assert work(*arguments, **options)
    return 1000 * (clock() - started)


def in_a_new_process(path, job, request):
    command = [sys.executable, "-c", _FIRST_LOOK, path, job]
    runs = [subprocess.check_output(command, input=orjson.dumps(request)) for _ in range(3)]
    return 1000 * min(map(float, runs))


def show(job, store, usual, large):
    print(f"{job:52}{store:12}{usual:8.2f}{large:9.2f}{large / usual:7.1f}x", flush=True)


def as_the_rollout_grows(folder, turns, tokens):
    """As an agent does it: each turn is stored, and then looked up once."""
    asked = {last - back for last in (turns, 10 * turns) for back in range(6)}
    for store, file in STORES.items():
        costs = []
        with streamtap.Ledger(folder / f"long-{tokens}" / file, commit_timeout=60) as ledger:
            calls = conversation("r", 10 * turns, tokens, asked, rollout="r")
            for turn, (call, request) in enumerate(calls, 1):
                ledger.write(call)
                if turn in asked:
                    costs.append(milliseconds(ledger.prefix, request, rollout="r"))
        job = f"prefix at turn {turns}, with {turns * tokens // 1000}k tokens"
        show(job, store, median(costs[1:6]), median(costs[7:]))
        show("  the first in a process", store, costs[0], costs[6])


def as_the_ledger_grows(folder, calls):
    for store, file in STORES.items():
        path, costs = folder / "many" / file, []
        for numbers in (range(calls // 2), range(calls // 2, 5 * calls)):
            names = [(n, labels) for n in numbers for labels in ({}, {"rollout": str(n)})]
            write(path, (next(conversation(n, 1, 512, **labels))[0] for n, labels in names))
            _, request = next(conversation(7, 1, 512))
            with streamtap.Ledger(path) as ledger:
                jobs = [(ledger.prefix, request), (lambda at: list(streamtap.read(at, "7")), path)]
                warm = [min(milliseconds(*job) for _ in range(5)) for job in jobs]
            costs.append(warm + [in_a_new_process(path, j, request) for j in ("prefix", "read")])
        jobs = [f"{job} of {calls:,} calls" for job in ("prefix with no label", "read one rollout")]
        jobs += [f"{job}, new process" for job in jobs]
        for job, usual, large in zip(jobs, *costs, strict=True):
            show(job, store, usual, large)


def beside_a_long_rollout(folder):
    """Wall time: a short rollout's look-up, alone and while a thread looks up a long one."""
    for store, file in STORES.items():
        with streamtap.Ledger(folder / "beside" / file, commit_timeout=60) as ledger:
            requests = {}
            for name, turns in (("long", 400), ("short", 2)):
                for call, request in conversation(name, turns, 1280, {turns}):
                    ledger.write(call)
                    requests[name] = request
            alone = {
                name: min(milliseconds(ledger.prefix, request) for _ in range(3))
                for name, request in requests.items()
            }
            stop = threading.Event()
            arguments = ledger, requests["long"], stop
            (other := threading.Thread(target=keep_asking, args=arguments)).start()
            beside = median(
                milliseconds(ledger.prefix, requests["short"], clock=time.perf_counter)
                for _ in range(50)
            )
            stop.set()
            other.join()
        print(
            f"{store}: a short rollout's prefix takes {alone['short']:.2f} ms alone, and "
            f"{beside:.2f} ms beside a thread whose own take {alone['long']:.1f} ms each"
        )


def keep_asking(ledger, request, stop):
    while not stop.is_set():
        ledger.prefix(request)


def main():
    print(f"\n{'Look-ups, in ms of CPU':64}{'usual':>8}{'10 times':>9}")
    with tempfile.TemporaryDirectory() as name:
        as_the_rollout_grows(Path(name), turns=100, tokens=1280)
        as_the_ledger_grows(Path(name), calls=1000)
        beside_a_long_rollout(Path(name))


if __name__ == "__main__":
    main()
