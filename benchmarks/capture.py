"""The cost of `Capture`: CPU per event beside its peers, growth, memory and import time."""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import deque
from functools import partial

import streamtap
from streamtap import stages
from streamtap._wire.dialects.openai_chat import OpenAIChat

from . import peers, streams
from .timing import best_cpu_seconds, peak_bytes

TOKENS = 8_000
ROUNDS = 25


def capture(chunks):
    recorder = streamtap.Capture(strict=True)
    for chunk in chunks:
        recorder.feed(chunk)
    record = recorder.close()
    assert record.status == "complete" and not record.findings, record.findings


def compare(title, events, shape, quick_peers, slow_peers):
    """Print CPU per event, and its ratio to the floor's, for both ways of reading."""
    columns = []
    for chunks in (streams.in_large_reads(events), events):
        quick = {"floor": partial(peers.floor, shape=shape), "streamtap": capture, **quick_peers}
        times = best_cpu_seconds(
            {name: partial(run, chunks) for name, run in quick.items()}, ROUNDS
        )
        for run in slow_peers.values():
            run([*events[:4], *events[-3:]])  # so that imports and model building are not timed
        times |= best_cpu_seconds(
            {name: partial(run, chunks) for name, run in slow_peers.items()}, 1
        )
        columns.append(times)
    print(f"\n{title:<42}{'64 KiB reads':>20}{'one event a read':>22}")
    for name in columns[0]:
        cells = (
            f"{c[name] / len(events) * 1e6:9.2f} us {c[name] / c['floor']:7.2f}x" for c in columns
        )
        print(f"  {name:<39}", " ".join(cells))


def compare_all(with_sdks):
    plain = {"httpx-sse + orjson": peers.plain_loop}
    chat = {"openai accumulator": peers.openai_chat}
    if peers.has_litellm():
        chat["litellm builder"] = peers.litellm_builder
    else:
        print("litellm is not installed, so it is left out.")
    responses = {"openai accumulator": peers.openai_responses}
    messages = {"anthropic accumulator": peers.anthropic_messages}
    for title, events, shape, quick, slow in [
        ("Chat, ids and logprobs", streams.vllm_chat(TOKENS), peers.ChatChunk, plain, chat),
        ("Chat, five top logprobs", streams.vllm_chat(TOKENS, top=5), peers.ChatChunk, plain, chat),
        (
            "Chat, long tool arguments",
            streams.vllm_chat(TOKENS, tool=True),
            peers.ChatChunk,
            plain,
            chat,
        ),
        ("Responses", streams.responses(TOKENS), peers.ResponsesEvent, {}, responses),
        ("Messages", streams.messages(TOKENS), peers.MessagesEvent, {}, messages),
    ]:
        compare(title, events, shape, quick, slow if with_sdks else {})


def profile():
    """Each stage alone, on the input that the one before it gives."""

    def feed_all(make_stage, items):
        feed = make_stage().feed
        for item in items:
            feed(item)

    def in_runs(stage, reads):
        given = []
        for items in reads:
            stage._feed_all(items, given)
        return given

    def detect():
        detector = stages.DialectDetector()
        for items in reads:
            detector._feed_all(items, [])

    chunks = streams.in_large_reads(streams.vllm_chat(TOKENS))
    reads = list(map(stages.BodyParser().feed, chunks))
    events = [event for items in reads for event in items]
    deltas = in_runs(stages.DialectDetector(), reads)
    replies = in_runs(stages.DeltaMerger(), [deltas])
    choices = [event.data.partition(b'"choices":[')[2][:-2] for event in events[1:-3]]
    parts = {
        "floor": partial(peers.floor, chunks, peers.ChatChunk),
        "all of Capture": partial(capture, chunks),
        "parser": partial(feed_all, stages.BodyParser, chunks),
        "dialect": detect,
        "of which decoding": lambda: deque(map(OpenAIChat.ordinary.decode_commonest, choices), 0),
        "merger": partial(feed_all, stages.DeltaMerger, deltas),
        "reconciler": partial(feed_all, stages.TokenReconciler, replies),
    }
    times = best_cpu_seconds(parts, 2 * ROUNDS)
    print("\nChat in 64 KiB reads, by stage")
    for name, seconds in times.items():
        print(
            f"  {name:<39} {seconds / len(events) * 1e6:9.2f} us {seconds / times['floor']:7.2f}x"
        )


def growth_and_memory():
    short, long = streams.vllm_chat(TOKENS), streams.vllm_chat(10 * TOKENS)
    # The short stream is read ten times, so that both runs are equally exposed to noise.
    contenders = {
        "short": lambda: [capture(short) for _ in range(10)],
        "long": lambda: capture(long),
    }
    times = best_cpu_seconds(contenders, 7)
    ratio = times["long"] / times["short"]
    print(f"\nCost per token at {10 * TOKENS:,} tokens over that at {TOKENS:,}: {ratio:.2f}x")
    for name, chunks in (
        ("one event a read", short),
        ("64 KiB reads", streams.in_large_reads(short)),
    ):
        print(f"Peak bytes a token, {name}: {peak_bytes(partial(capture, chunks)) / TOKENS:.0f}")


def import_time():
    """With bytecode cached, as it is once the package is installed."""
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        for statement in ("import streamtap", "from streamtap import Capture"):
            script = (
                f"from time import perf_counter as now; t = now(); {statement}; print(now() - t)"
            )
            command = [sys.executable, "-c", script]
            best = min(float(subprocess.check_output(command, env=environment)) for _ in range(10))
            print(f"{statement}: {best * 1000:.0f} ms")


def main(argv=()):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-sdks", action="store_true", help="leave out the slow peers")
    compare_all(with_sdks=not parser.parse_args(argv).no_sdks)
    profile()
    growth_and_memory()
    import_time()


if __name__ == "__main__":
    main(sys.argv[1:])
