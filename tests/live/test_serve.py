"""`streamtap serve`, as a process."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

import streamtap
from streamtap._cli import main
from streamtap.testing import StubReply

from .engine import ASK, CHAT

LISTENING = re.compile(r"(?<=Listening on )http://127\.0\.0\.1:\d+")


@contextmanager
def serving(*arguments):
    command = [sys.executable, "-m", "streamtap", "serve", *map(str, arguments), "--port", "0"]
    environment = os.environ | {"STREAMTAP_CONTROL_KEY": "control"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+", process.stderr.readline())[0]
        finally:
            process.send_signal(signal.SIGTERM)
            assert "Traceback" not in process.communicate(timeout=60)[1]


def test_workers_share_rollouts_episodes_and_counts(engine, tmp_path):
    engine.reset(StubReply(token_ids=list(b"Hello world")))  # it drifts unless it is supplied

    def episode(number):
        # A new connection for each request, so that any worker may get it.
        headers = {"connection": "close", "authorization": "Bearer control"}
        with httpx.Client(base_url=f"{url}/rollouts/{number}", headers=headers, timeout=60) as http:
            http.post("/start", json={"group": "g"}).raise_for_status()
            turns = []
            for _ in range(3):
                turns.append({"role": "user", "content": f"Task {number}"})
                reply = http.post(CHAT, json=ASK | {"messages": turns})
                turns.append(reply.json()["choices"][0]["message"])
            http.post("/finish", json={"reward": number}).raise_for_status()

    with serving(engine.url, tmp_path, "--workers", 2) as url, ThreadPoolExecutor(4) as pool:
        list(pool.map(episode, range(4)))
        assert 'calls_total{verdict="exact"} 12' in httpx.get(f"{url}/metrics").text
    rollouts = sorted(streamtap.rollouts(tmp_path), key=lambda rollout: rollout.id)
    assert [rollout.reward for rollout in rollouts] == [0, 1, 2, 3]
    assert all([link.kind for link in r.links][1:] == ["extends"] * 2 for r in rollouts)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--workers", "0"], "--workers"),
        (["--port", "70000"], "--port"),
        (["--ask", "vlm"], "vllm"),
        (["--ask", "off", "--supply", "on"], "--supply"),
        (["--max-body-bytes", "0"], "positive"),
    ],
)
def test_bad_options_are_named(engine, tmp_path, capsys, arguments, cause):
    assert main(["serve", engine.url, str(tmp_path), *arguments]) == 2
    assert cause in capsys.readouterr().err


def test_a_port_that_is_taken(engine, tmp_path, capsys):
    assert main(["serve", engine.url, str(tmp_path), "--port", engine.url.split(":")[2]]) == 2
    assert "in use" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="it finds the workers through /proc")
def test_a_workers_death_is_logged_and_workers_end_with_a_killed_parent(engine, tmp_path):
    def workers():
        children = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
        return [
            int(id) for id in children if b"spawn_main" in Path(f"/proc/{id}/cmdline").read_bytes()
        ]

    command = [sys.executable, "-m", "streamtap", "serve", engine.url, tmp_path, "--port", "0"]
    with subprocess.Popen(
        [*command, "--workers", "2"], stderr=subprocess.PIPE, text=True
    ) as parent:
        try:
            url = next(found[0] for line in parent.stderr if (found := LISTENING.search(line)))
            httpx.get(f"{url}/health", timeout=60)
            os.kill(victim := workers()[0], signal.SIGKILL)
            assert str(victim) in next(line for line in parent.stderr if "died" in line)
        finally:
            parent.kill()
        parent.communicate(timeout=60)  # the pipe ends only when every worker has
    with pytest.raises(httpx.ConnectError):
        httpx.get(f"{url}/health")
