"""What a long prompt costs the gateway: CPU for a supplied turn, and memory for an open stream.

The floor is the JSON work that no such gateway can avoid: decode and encode the request, decode the
ids of one render, encode the ids to send, and decode the ids that come back.
"""

import asyncio
import random
import sys
import tempfile
from contextlib import AsyncExitStack, contextmanager

import msgspec

import streamtap
from streamtap.testing import StubEngine, StubReply

from .gateway import CHAT, client, started
from .timing import best_cpu_seconds

SIZES = (10_000, 100_000, 1_000_000)
TURNS, TIMED, STREAMS = 40, 20, 20
HOLD = "Hold this stream open."


def stub():
    def reply(body):
        is_held = body["messages"][-1]["content"] == HOLD
        return StubReply("The quiet fox.", fault="stall" if is_held else None)

    return StubEngine(reply)


@contextmanager
def gateway():
    engine = [sys.executable, "-m", "uvicorn", "--factory", f"{__spec__.name}:stub"]
    with tempfile.TemporaryDirectory() as ledger, started(engine) as upstream:
        serve = [sys.executable, "-m", "streamtap", "serve", upstream.url, ledger]
        with started(serve, "/rollouts/{}") as running:
            yield running
        outcomes = {record.supply for record in streamtap.read(ledger)}
        if outcomes != {"first_turn", "supplied"}:
            raise SystemExit(f"Not every later turn was supplied: {outcomes}")


def user(text):
    return {"role": "user", "content": text}


def words(tokens):
    return random.randbytes(tokens // 2).hex()  # the stub has a token for each character


async def answer(http, url, messages):
    async with http.post(url + CHAT, json={"model": "stub", "messages": messages}) as reply:
        return {
            "role": "assistant",
            "content": (await reply.json())["choices"][0]["message"]["content"],
        }


def floor(request):
    body, ids = msgspec.json.encode(request), msgspec.json.encode(StubEngine.render(request))
    typed = msgspec.json.Decoder(list[int])

    def work():
        msgspec.json.encode(msgspec.json.decode(body))
        msgspec.json.encode(typed.decode(ids))
        typed.decode(ids)

    return best_cpu_seconds({"floor": work}, 9)["floor"]


async def cpu_of_a_turn(tokens):
    """Seconds for each of the last turns of a long chat, and for the floor."""
    messages = []
    with gateway() as running:
        async with client() as http:
            for turn in range(TURNS + TIMED):
                if turn == TURNS:
                    before = running.cpu()
                messages.append(user(words(tokens // TURNS if turn < TURNS else 20)))
                messages.append(await answer(http, running.url.format("long"), messages))
        spent = (running.cpu() - before) / TIMED
    return spent, floor({"model": "stub", "messages": messages})


async def memory_of_a_stream(tokens):
    """Bytes for each open stream, and for each that the process still has once all are closed."""
    with gateway() as running:
        async with client() as http:
            chats = {running.url.format(n): [user(words(tokens))] for n in range(STREAMS + 1)}
            for url, messages in chats.items():
                messages += [await answer(http, url, messages), user(HOLD)]

            async def burst(urls):
                async with AsyncExitStack() as streams:
                    for url in urls:
                        request = {"model": "stub", "messages": chats[url], "stream": True}
                        reply = await streams.enter_async_context(
                            http.post(url + CHAT, json=request)
                        )
                        await reply.content.readany()
                    held = running.process.memory_info().rss
                await asyncio.sleep(3)
                return held, running.process.memory_info().rss

            first, *others = chats
            _, before = await burst([first])  # it pays for what any such call needs at its peak
            held, after = await burst(others)
    return (held - before) / STREAMS, (after - before) / STREAMS


def main():
    print(
        f"CPU: the last {TIMED} of {TURNS + TIMED} supplied turns. Memory: {STREAMS} open streams."
    )
    print(f"{'tokens':>10}{'ms a turn':>11}{'floor':>8}{'ratio':>7}{'MB a stream':>13}{'after':>7}")
    for tokens in map(int, sys.argv[1:]) if sys.argv[1:] else SIZES:
        spent, least = asyncio.run(cpu_of_a_turn(tokens))
        held, kept = asyncio.run(memory_of_a_stream(tokens))
        cpu = f"{spent * 1e3:11.1f}{least * 1e3:8.1f}{spent / least:7.1f}"
        print(f"{tokens:10,}{cpu}{held / 1e6:13.2f}{kept / 1e6:7.2f}", flush=True)


if __name__ == "__main__":
    main()
