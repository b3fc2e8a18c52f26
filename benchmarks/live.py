"""500 concurrent streams through a plain proxy: its CPU and event-loop stalls, tapped or not.

The proxy runs in a process of its own, so its CPU time holds the tap and the ledger's writer thread
and nothing else. The engine and the clients are bare sockets in this process. The engine sends one
event to each stream, and the next only when the client has it. So every read holds a single event,
as with a real engine, which is the tap's worst case; and no stream begins before all are open.
The proxies take turns, a few events at a time, so that a busy spell falls on all of them alike.
"""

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

from . import plain_proxy as proxy

MODES = {"no tap": 0, "TapMiddleware": 1}  # records per call
PROMPT_TOKENS = 1000
EVENTS_A_TURN = 3
TICK = 0.02


class Result(NamedTuple):
    cpu: float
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
        word = f" w{n % 1000:03}"  # LiteLLM ends a stream that repeats one
        entry = {"token": word, "logprob": -1 / (n + 3), "bytes": list(word.encode())}
        choice = {
            "index": 0,
            "delta": {"content": word},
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
    app = proxy.relay(proxy.connect(upstream))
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
        control.send((cpu, cuts[98], max(stalls)))
        server.should_exit = True
        await serving

    asyncio.run(measure())


class Call:
    """Plays both ends of one call, and checks that the client gets the engine's bytes."""

    async def open(self, port, accepted):
        content = "word " * PROMPT_TOKENS
        request = {"model": "m", "stream": True, "messages": [{"role": "user", "content": content}]}
        body = json.dumps(request).encode()
        self.reader, self.writer = await asyncio.open_connection("127.0.0.1", port)
        head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nx-rollout: %d\r\n" % id(self)
        self.writer.write(head + b"content-length: %d\r\n\r\n%s" % (len(body), body))
        engine_reader, self.engine = await accepted.get()
        await engine_reader.readuntil(b"\r\n\r\n")
        await engine_reader.read(1 << 16)
        self.engine.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
            b"transfer-encoding: chunked\r\nconnection: close\r\n\r\n"
        )
        await self.reader.readuntil(b"\r\n\r\n")
        return self

    async def send(self, some_events):
        for event in some_events:
            frame = b"%x\r\n%s\r\n" % (len(event), event)
            self.engine.write(frame)
            if await self.reader.readexactly(len(frame)) != frame:
                raise SystemExit("The proxy changed the stream")

    async def close(self):
        await self.send([b""])
        for end in (self.engine, self.writer):
            end.close()


async def load(engine_socket, proxies, streams, tokens):
    accepted, stream = asyncio.Queue(), list(events(tokens))

    async def burst(count):
        groups = [[await Call().open(p.port, accepted) for _ in range(count)] for p in proxies]
        for start in range(0, len(stream), EVENTS_A_TURN):
            for calls in groups:
                some = stream[start : start + EVENTS_A_TURN]
                await asyncio.gather(*(call.send(some) for call in calls))
        for calls in groups:
            await asyncio.gather(*(call.close() for call in calls))

    async with await asyncio.start_server(lambda *e: accepted.put_nowait(e), sock=engine_socket):
        for count, signal in ((1, "start"), (streams, "stop")):  # the first call pays for imports
            await burst(count)
            for running in proxies:
                running.control.send(signal)


def listen():
    listener = socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.bind(("127.0.0.1", 0))
    listener.listen(4096)
    return listener


class Proxy:
    def __init__(self, engine, path, taps):
        spawn = multiprocessing.get_context("spawn")
        self.control, theirs = spawn.Pipe()
        with listen() as front:
            self.port = front.getsockname()[1]
            arguments = (front, f"http://127.0.0.1:{engine.getsockname()[1]}", path, taps, theirs)
            self.process = spawn.Process(target=run_proxy, args=arguments, daemon=True)
            self.process.start()


def measure(streams, tokens):
    """One result for each of `MODES`."""
    with listen() as engine, tempfile.TemporaryDirectory() as folder:
        proxies = [Proxy(engine, f"{folder}/{taps}", taps) for taps in MODES.values()]
        asyncio.run(load(engine, proxies, streams, tokens))
        results = [Result(*running.control.recv()) for running in proxies]
        for running, taps in zip(proxies, MODES.values(), strict=True):
            running.process.join()
            check(f"{folder}/{taps}", (streams + 1) * taps, tokens)
    return results


def check(path, calls, tokens):
    ids = list(range(1000, 1000 + tokens))
    good = [
        [(c.verdict, c.aligned, list(c.token_ids)) for c in record.choices]
        == [("exact", True, ids)]
        for record in streamtap.read(path)
    ]
    if good != [True] * calls:
        raise SystemExit(f"Expected {calls} exact records; got {sum(good)} among {len(good)}")


def compare(streams, tokens, rounds):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 12 * streams)), hard))
    runs = sorted(
        (measure(streams, tokens) for _ in range(rounds)), key=lambda r: r[1].cpu / r[0].cpu
    )
    middle = runs[len(runs) // 2]
    print(
        f"{streams} concurrent streams of {tokens} tokens, all recorded exact; median of {rounds}"
    )
    print(f"{'':20}{'CPU us/event':>14}{'added':>8}   event-loop stall ms: p99, max")
    for name, result in zip(MODES, middle, strict=True):
        per_event = result.cpu / (streams * (tokens + 3)) * 1e6
        added = result.cpu / middle[0].cpu - 1
        stalls = "".join(f"{stall * 1e3:9.1f}" for stall in result[1:])
        print(f"{name:20}{per_event:14.1f}{added:8.1%}{'':15}{stalls}")
    spread = ", ".join(f"{run[1].cpu / run[0].cpu - 1:.1%}" for run in runs)
    print(f"The tap added {spread}.")


def main():
    compare(streams=500, tokens=200, rounds=3)
    compare(streams=500, tokens=1000, rounds=1)


if __name__ == "__main__":
    main()
