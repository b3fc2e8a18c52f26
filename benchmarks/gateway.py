"""`streamtap serve` beside other gateways: CPU for each event, and time added to the first token.

Each gateway is a process of its own, started as its manual says, in front of the same engine. They
take turns, so that a busy spell falls on all alike. The peers are looked for in virtual
environments named `rllm` and `litellm` under `$BENCH_GATEWAYS`, by default `.venv/gateways`.
"""

import asyncio
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil
from aiohttp import web

import streamtap
from streamtap.testing import StubEngine

from .live import PROMPT_TOKENS, events

PEERS = Path(os.environ.get("BENCH_GATEWAYS", ".venv/gateways")).absolute()
# LiteLLM fetches each of these lists at start unless it is told to use its own copy.
LISTS = "MODEL_COST_MAP ANTHROPIC_BETA_HEADERS AUTOROUTER_PRESETS BLOG_POSTS POLICY_TEMPLATES"
QUIET = {f"LITELLM_LOCAL_{name}": "True" for name in LISTS.split()}
QUIET |= {"DO_NOT_TRACK": "1", "OTEL_SDK_DISABLED": "true"}
CHAT = "/v1/chat/completions"
KEY = "sk-benchmark-on-loopback"
STREAMS, TOKENS, SECONDS_A_TOKEN = 20, 200, 0.025
TURNS, CONTEXT = 50, 32_000
ROUNDS = 3


class Running(NamedTuple):
    url: str
    """With `{}` for the rollout, where the gateway has a place for one."""
    process: psutil.Process

    def cpu(self):
        family = [self.process, *self.process.children(recursive=True)]
        return sum(sum(process.cpu_times()[:2]) for process in family)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def started(command, prefix=""):
    port = free_port()
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    environment = os.environ | QUIET | {"LITELLM_MASTER_KEY": KEY}
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while not is_listening(port):
                if process.poll() is not None:
                    raise SystemExit(f"This did not start: {' '.join(command)}")
                time.sleep(0.1)
            yield Running(f"http://127.0.0.1:{port}{prefix}", psutil.Process(process.pid))
        finally:
            process.terminate()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def start_gateways(stack, engine, folder):
    serve = [sys.executable, "-m", "streamtap", "serve", engine]
    commands = {
        "streamtap": ([*serve, folder / "supplied"], "/rollouts/{}"),
        "streamtap --supply off": ([*serve, folder / "asked", "--supply", "off"], "/rollouts/{}"),
    }
    if (rllm := PEERS / "rllm/bin/rllm-model-gateway").exists():
        options = ["--worker", f"{engine}/v1", "--db-path", folder / "rllm.db"]
        commands["rllm-model-gateway"] = [rllm, *options, "--log-level", "warning"], "/sessions/{}"
    if (litellm := PEERS / "litellm/bin/litellm").exists():
        route = {"model": "hosted_vllm/stub", "api_base": f"{engine}/v1"}
        config = {"model_list": [{"model_name": "stub", "litellm_params": route}]}
        (folder / "litellm.yaml").write_text(json.dumps(config))
        commands["LiteLLM proxy"] = [litellm, "--config", folder / "litellm.yaml"], ""
    return {name: stack.enter_context(started(*command)) for name, command in commands.items()}


def paced_engine():
    """It sends a vLLM stream with ids and logprobs at a steady rate, for any long prompt."""
    stream = list(events(TOKENS))

    async def chat(request):
        if len(await request.read()) < PROMPT_TOKENS:  # `serve` is trying its engine
            raise web.HTTPBadRequest
        reply = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await reply.prepare(request)
        for event in stream:
            await reply.write(event)
            await asyncio.sleep(SECONDS_A_TOKEN * (b"token_ids" in event))
        return reply

    async def models(request):
        return web.json_response({"data": [{"id": "stub", "owned_by": "vllm"}]})

    app = web.Application()
    app.add_routes(
        [web.post(CHAT, chat), web.get("/v1/models", models), web.get("/health", models)]
    )
    return app


async def chat(http, url, messages):
    """The reply's text, and the seconds until its first piece."""
    request = json.dumps({"model": "stub", "messages": messages, "stream": True})
    text, start, first = "", time.perf_counter(), None
    async with http.post(url + CHAT, data=request, raise_for_status=True) as reply:
        async for line in reply.content:
            event = json.loads(line[6:]) if line.startswith(b"data: {") else {"choices": []}
            if "choices" not in event:
                raise SystemExit(f"{url} sent {event}")
            for choice in event["choices"]:
                text += choice["delta"].get("content") or ""
            if text and first is None:
                first = time.perf_counter() - start
    return text, first


def client():
    headers = {"content-type": "application/json", "authorization": f"Bearer {KEY}"}
    return aiohttp.ClientSession(headers=headers, read_bufsize=1 << 20)


async def cpu_for_each_event(folder):
    runner = web.AppRunner(paced_engine(), access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port := free_port()).start()
    messages, spent = [{"role": "user", "content": "word " * PROMPT_TOKENS}], Counter()
    with ExitStack() as stack:
        engine = f"http://127.0.0.1:{port}"
        gateways = await asyncio.to_thread(start_gateways, stack, engine, folder)
        async with client() as http:
            for number, streams in enumerate(
                [1] + [STREAMS] * ROUNDS
            ):  # the first pays for imports
                for name, gateway in gateways.items():
                    before = gateway.cpu()
                    urls = [gateway.url.format(f"{number}-{n}") for n in range(streams)]
                    replies = await asyncio.gather(*(chat(http, url, messages) for url in urls))
                    if {len(text.split()) for text, _ in replies} != {TOKENS}:
                        raise SystemExit(f"{name} changed the reply")
                    await asyncio.sleep(0.3)  # some store their record after the reply
                    spent[name] += (gateway.cpu() - before) * (number > 0)
    await runner.cleanup()
    verdicts = [record.choices[0].verdict for record in streamtap.read(folder / "supplied")]
    if verdicts != ["exact"] * (1 + STREAMS * ROUNDS):
        raise SystemExit(f"Not every call was recorded exact: {Counter(verdicts)}")
    return {name: cpu / (ROUNDS * STREAMS * (TOKENS + 3)) for name, cpu in spent.items()}


def stub():
    return StubEngine("The quiet fox finds the river.", delay=0.01)


async def time_to_first_token(folder):
    """The median at the last turn, which is asked again and again, and the prompt's length."""
    command = [sys.executable, "-m", "uvicorn", "--factory", "benchmarks.gateway:stub"]
    question = "the quiet river finds the early stone " * 1000
    question = StubEngine.decode(StubEngine.encode(question)[: CONTEXT // TURNS - 10])
    with ExitStack() as stack:
        engine = stack.enter_context(started(command))
        gateways = {"no gateway": engine, **start_gateways(stack, engine.url, folder)}
        urls = {name: gateway.url.format("long") for name, gateway in gateways.items()}
        messages, times = [{"role": "user", "content": question}], {name: [] for name in urls}
        async with client() as http:
            for _ in range(TURNS - 1):
                text, _ = await chat(http, urls["streamtap"], messages)
                messages += [{"role": "assistant", "content": text}, messages[0]]
            for _ in range(15):
                for name, url in urls.items():
                    times[name].append((await chat(http, url, messages))[1])
                    await asyncio.sleep(0.05)
    last = max(streamtap.read(folder / "supplied"), key=lambda record: record.id)
    if last.supply != "supplied":
        raise SystemExit(f"The last turn was not supplied: {last.supply}")
    return {name: statistics.median(t) for name, t in times.items()}, len(last.prompt_token_ids)


def main():
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        cpu = asyncio.run(cpu_for_each_event(Path(first)))
        waits, prompt_tokens = asyncio.run(time_to_first_token(Path(second)))
    direct = waits["no gateway"]
    print(f"CPU: {STREAMS} streams of {TOKENS} tokens at once, {ROUNDS} times; all costs included.")
    print(f"First token: turn {TURNS}, with {prompt_tokens:,} prompt tokens.")
    print(f"With no gateway it takes {direct * 1e3:.1f} ms: the stub's tokenizer, and one step.")
    print("Like vLLM, the stub skips its tokenizer when given ids, so it reads each prompt once.")
    print("What supply adds includes the stub's time for three short renders, and for the ids.")
    print(f"{'':24}{'CPU us/event':>14}{'ratio':>8}{'ms added to the first token':>30}")
    for name, seconds in cpu.items():
        added = (waits[name] - direct) * 1e3
        print(f"{name:24}{seconds * 1e6:14.0f}{seconds / cpu['streamtap']:8.2f}{added:30.1f}")
    if len(cpu) < 4:
        print(f"A peer is missing from {PEERS}; `make bench` installs both.")


if __name__ == "__main__":
    main()
