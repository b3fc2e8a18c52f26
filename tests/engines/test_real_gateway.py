"""Unchanged SDK clients, through `streamtap serve`, on a real vLLM or SGLang.

    STREAMTAP_LIVE_URL=http://127.0.0.1:8000 pytest -s tests/engines/test_real_gateway.py

The chats need a template that keeps old replies as they are, and no reasoning parser.
"""

import collections
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest

import streamtap

from .agents import AGENTS, ChatAgent

URL = os.environ.get("STREAMTAP_LIVE_URL", "").rstrip("/").removesuffix("/v1")
QUESTIONS = ["Invent a name for a new planet.", "Who lives there?", "Invent a word of theirs."]
CHATS = 20

pytestmark = pytest.mark.skipif(not URL, reason="STREAMTAP_LIVE_URL is not set")


@contextmanager
def gateway(path, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "streamtap", "serve", URL, path, "--port", str(port), *flags]
    with subprocess.Popen(command) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    httpx.get(f"http://127.0.0.1:{port}/health", timeout=120)
                    break
                time.sleep(0.1)
            else:
                pytest.skip("the gateway refused this engine")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def model():
    return httpx.get(f"{URL}/v1/models", timeout=60).json()["data"][0]["id"]


def chat(path, model):
    """The rollouts, and each one's messages."""

    def one(seed):
        agent = ChatAgent(f"{url}/rollouts/{seed}", model, tools=False)
        for question in QUESTIONS:
            agent.say(question, limit=40, temperature=1, seed=seed)
        return str(seed), agent.history

    with gateway(path) as url, ThreadPoolExecutor(16) as pool:
        histories = dict(pool.map(one, range(CHATS)))
    rollouts = list(streamtap.rollouts(streamtap.read(path)))
    links = collections.Counter(link.kind for rollout in rollouts for link in rollout.links)
    records = list(streamtap.read(path))
    endings = collections.Counter(record.choices[0].finish_reason for record in records)
    print(links, collections.Counter(record.supply for record in records), endings)
    return rollouts, histories


def test_no_chat_drifts_and_every_prompt_reads_as_the_engines_own(tmp_path, model):
    def ask(path, **fields):
        return httpx.post(URL + path, json={"model": model, **fields}, timeout=60).json()

    def text(ids):
        answer = ask("/detokenize", tokens=list(ids), skip_special_tokens=False)
        return answer.get("prompt") or answer["text"]

    rollouts, histories = chat(tmp_path / "runs", model)
    assert len(rollouts) == CHATS
    drifts = 0
    for rollout in rollouts:
        assert [link.kind for link in rollout.links] == ["root", "extends", "extends"]
        records = sorted(
            streamtap.read(tmp_path / "runs", rollout=rollout.id), key=lambda r: r.started_at
        )
        (sample,) = rollout.samples()
        assert sum(sample.loss_mask) == sum(r.usage.completion_tokens for r in records)
        before = []
        for turn, record in enumerate(records):
            own = ask("/tokenize", messages=histories[rollout.id][: 2 * turn + 1])["tokens"]
            assert text(record.prompt_token_ids) == text(own)
            drifts += own[: len(before)] != before
            before = [*own, *record.choices[0].token_ids]
    print(f"With the engine's own renderings, {drifts} of {2 * CHATS} links would have drifted.")


def test_every_api_is_trained_on_streamed_and_whole(tmp_path, model):
    """It prints a row of the table of versions in `docs/engines.md`."""
    cells = {
        f"{kind.__name__}-{way}": (kind, way) for kind in AGENTS for way in ("stream", "whole")
    }
    with gateway(tmp_path / "runs") as url:
        for name, (kind, way) in cells.items():
            agent = kind(f"{url}/rollouts/{name}", model, stream=way == "stream", tools=False)
            for question in QUESTIONS:
                agent.say(question, limit=60)
    rollouts = streamtap.rollouts(tmp_path / "runs")
    assert {rollout.id for rollout in rollouts} == cells.keys()
    for rollout in rollouts:
        trained = sum(sum(sample.loss_mask) for sample in rollout.samples())
        print(rollout.id, trained, [record.supply for record in rollout.records])
        assert trained == sum(record.usage.completion_tokens for record in rollout.records) > 0
