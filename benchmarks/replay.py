"""What `replay` costs over `Capture`, on the same responses."""

import json

import streamtap

from . import streams
from .timing import best_cpu_seconds

ROUNDS = 7
TOKENS = 10_000


def _responses(make, size):
    """So many bodies of `size` tokens, each with ids of its own."""
    body = b"".join(make(size))
    return [
        body.replace(b"9f1c2b7a", b"%08x" % n).replace(b"b17b63e7", b"%08x" % n)
        for n in range(TOKENS // size)
    ]


def _in_docker(log):
    lines = log.decode().splitlines(keepends=True)
    records = ({"log": line, "stream": "stdout", "time": "2026-03-04T05:06:07Z"} for line in lines)
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _with_prefix(log):
    return b"".join(b"2026-03-04 05:06:07,000 INFO " + line for line in log.splitlines(True))


def _ratio(bodies, save=bytes):
    log, reads = save(b"".join(bodies)), [streams.in_large_reads([body]) for body in bodies]

    def capture():
        records = []
        for chunks in reads:
            recorder = streamtap.Capture()
            for chunk in chunks:
                recorder.feed(chunk)
            records.append(recorder.close())
        return records

    def replay():
        return list(streamtap.replay(log))

    assert [record.choices for record in replay()] == [record.choices for record in capture()]
    best = best_cpu_seconds({"capture": capture, "replay": replay}, ROUNDS)
    return best["replay"] / best["capture"]


def main():
    kinds = {
        "chat, ids and logprobs": streams.vllm_chat,
        "chat, top 5": lambda size: streams.vllm_chat(size, top=5),
        "chat, a tool call": lambda size: streams.vllm_chat(size, tool=True),
        "responses": streams.responses,
        "messages": streams.messages,
    }
    print(f"{'replay over Capture':28}{'200 tokens':>12}{'2,000 tokens':>14}")
    for name, make in kinds.items():
        short, long = (_ratio(_responses(make, size)) for size in (200, 2000))
        print(f"{name:28}{short:11.1f}x{long:13.1f}x", flush=True)
    for name, save in (("chat, a logger's prefix", _with_prefix), ("chat, Docker", _in_docker)):
        print(f"{name:28}{_ratio(_responses(streams.vllm_chat, 200), save):11.1f}x", flush=True)


if __name__ == "__main__":
    main()
