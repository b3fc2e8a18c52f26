"""500 concurrent streams through `examples/proxy.py`: its CPU and event-loop stalls, tapped or not.

The proxy runs in a process of its own, so its CPU time holds the tap and the ledger's writer thread
and nothing else. The engine and the clients are bare sockets in this process. The engine sends one
event to each stream, and the next only when the client has it. So every read holds a single event,
as with a real engine, which is the tap's worst case; and no stream begins before all are open.
"""

import argparse
import asyncio
import json
import multiprocessing
import resource
import socket
import statistics
import tempfile
import time
from typing import NamedTuple

import uvicorn

import streamtap
from examples import proxy

MODES = {"no tap": 0, "example proxy": 1, "both sides tapped": 2}  # records per call
PROMPT_TOKENS = 1000
TICK = 0.005


class Result(NamedTuple):
    cpu: float
    stall_median: float
    stall_p99: float
    stall_max: float


def events(tokens):
    """A vLLM chat stream with ids and logprobs."""

    def event(choices, **fields):
        head = {"id": "chatcmpl-8c1f2a9b7d3e4f50", "object": "chat.completion.chunk"}
        body = {**head, "created": 1790000000, "model": "m", "choices": choices, **fields}
        return b"data: %s\n\n" % json.dumps(body, separators=(",", ":")).encode()

    opening = {"index": 0, "delta": {"role": "assistant", "content": ""}}
    yield event([opening], prompt_token_ids=list(range(PROMPT_TOKENS)))
    for n in range(tokens):
        entry = {"token": " word", "logprob": -1 / (n + 3), "bytes": list(b" word")}
        choice = {
            "index": 0,
            "delta": {"content": " word"},
            "logprobs": {"content": [entry | {"top_logprobs": []}]},
            "finish_reason": "stop" if n == tokens - 1 else None,
            "token_ids": [1000 + n],
        }
        yield event([choice])
    yield event([], usage={"prompt_tokens": PROMPT_TOKENS, "completion_tokens": tokens})
    yield b"data: [DONE]\n\n"


def run_proxy(listener, upstream, path, taps, control):
    """Serve until told to stop, then report on the time since told to start."""
    ledger = streamtap.Ledger(path)
    client = proxy.connect(upstream)
    app = proxy.relay(streamtap.attach(client, ledger) if taps == 2 else client)
    app = proxy.recorded(app, ledger) if taps else app
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", backlog=4096))

    async def measure():
        serving = asyncio.create_task(server.serve([listener]))
        await asyncio.to_thread(control.recv)
        started, stalls = time.process_time(), []
        stop = asyncio.create_task(asyncio.to_thread(control.recv))
        while not stop.done():
            due = time.perf_counter() + TICK
            await asyncio.sleep(TICK)
            stalls.append(time.perf_counter() - due)
        ledger.close()
        cpu = time.process_time() - started
        cuts = statistics.quantiles(stalls, n=100, method="inclusive")
        control.send((cpu, cuts[49], cuts[98], max(stalls)))
        server.should_exit = True
        await serving

    asyncio.run(measure())


async def one_stream(port, accepted, stream, all_open):
    """Play both ends of one call, and check that the client gets the engine's bytes."""
    content = "word " * PROMPT_TOKENS
    request = {"model": "m", "stream": True, "messages": [{"role": "user", "content": content}]}
    body = json.dumps(request).encode()
    async with accepted.turn:  # one at a time, to know which upstream connection is this call's
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nx-rollout: %d\r\n" % id(reader)
        writer.write(head + b"content-length: %d\r\n\r\n%s" % (len(body), body))
        engine_reader, engine = await accepted.get()
    await engine_reader.readuntil(b"\r\n\r\n")
    await engine_reader.read(1 << 16)
    engine.write(
        b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
        b"transfer-encoding: chunked\r\nconnection: close\r\n\r\n"
    )
    await reader.readuntil(b"\r\n\r\n")
    await all_open.wait()
    for event in stream:
        frame = b"%x\r\n%s\r\n" % (len(event), event)
        engine.write(frame)
        if await reader.readexactly(len(frame)) != frame:
            raise SystemExit("The proxy changed the stream")
    engine.write(b"0\r\n\r\n")
    await reader.readuntil(b"0\r\n\r\n")
    for end in (engine, writer):
        end.close()


async def load(engine_socket, port, control, streams, tokens):
    accepted = asyncio.Queue()
    accepted.turn = asyncio.Lock()
    stream = list(events(tokens))

    async def burst(count):
        all_open = asyncio.Barrier(count)
        await asyncio.gather(*(one_stream(port, accepted, stream, all_open) for _ in range(count)))

    async with await asyncio.start_server(lambda *e: accepted.put_nowait(e), sock=engine_socket):
        await burst(1)  # the first call pays for imports
        control.send("start")
        await burst(streams)
        control.send("stop")


def listen():
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    listener.listen(4096)
    return listener


def measure(taps, streams, tokens):
    spawn = multiprocessing.get_context("spawn")
    control, theirs = spawn.Pipe()
    with listen() as engine, listen() as front, tempfile.TemporaryDirectory() as path:
        upstream = f"http://127.0.0.1:{engine.getsockname()[1]}"
        arguments = (front, upstream, path, taps, theirs)
        process = spawn.Process(target=run_proxy, args=arguments, daemon=True)
        process.start()
        asyncio.run(load(engine, front.getsockname()[1], control, streams, tokens))
        result = Result(*control.recv())
        process.join()
        if taps:
            check(path, (streams + 1) * taps, tokens)
    return result


def check(path, calls, tokens):
    ids = list(range(1000, 1000 + tokens))
    good = [
        [(c.verdict, c.aligned, list(c.token_ids)) for c in record.choices]
        == [("exact", True, ids)]
        for record in streamtap.read(path)
    ]
    if good != [True] * calls:
        raise SystemExit(f"Expected {calls} exact records; got {sum(good)} among {len(good)}")


def main(streams=500, tokens=200, rounds=3):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8 * streams)), hard))
    runs = {name: [] for name in MODES}
    for _ in range(rounds):  # interleaved, so that a busy spell falls on every mode
        for name, taps in MODES.items():
            runs[name].append(measure(taps, streams, tokens))
    best = {name: min(results) for name, results in runs.items()}
    print(f"{streams} concurrent streams of {tokens} tokens, all recorded exact; best of {rounds}")
    print(f"{'':20}{'CPU us/event':>14}{'added':>8}   event-loop stall ms: median, p99, max")
    for name, result in best.items():
        per_event = result.cpu / (streams * (tokens + 3)) * 1e6
        added = result.cpu / best["no tap"].cpu - 1
        stalls = "".join(f"{stall * 1e3:9.1f}" for stall in result[1:])
        print(f"{name:20}{per_event:14.1f}{added:8.1%}{'':15}{stalls}")
    print("Target: the example proxy adds at most 15%.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, default in {"--streams": 500, "--tokens": 200, "--rounds": 3}.items():
        parser.add_argument(option, type=int, default=default)
    main(**vars(parser.parse_args()))
