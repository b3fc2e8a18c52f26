"""The asynchronous loop of `examples/grpo.py`, with its real agent and gateway, and no model."""

import itertools
import json
import runpy
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import httpx
import pytest

import streamtap
from streamtap.testing import StubEngine, StubReply
from tests.engines.serving import serve
from tests.training import grpo_trainer

grpo = runpy.run_path(grpo_trainer.EXAMPLE)
CONTROLS = ("/pause", "/collective_rpc", "/update_weight_version", "/resume")


class UpdatedEngine:
    """The stub with vLLM's routes for new weights. No two of its replies are the same."""

    def __init__(self):
        self.version, self.loaded, self.published = "default", None, []
        self.serial = itertools.count()
        self.stub = StubEngine(self.reply)

    def reply(self, request):
        return StubReply(f"{next(self.serial):03}", weight_versions={0: self.version})

    async def __call__(self, scope, receive, send):
        if scope.get("path") not in CONTROLS:
            await self.stub(scope, receive, send)
            return
        body = json.loads((await receive())["body"])
        if scope["path"] == "/collective_rpc":
            self.loaded = Path(body["kwargs"]["weights_path"], "steps").read_text()
        if scope["path"] == "/update_weight_version":
            self.version = body["new_version"]
            self.published.append((self.version, self.loaded))
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})


def gateway_for(url, ledger):
    return serve(streamtap.Gateway(url, ledger, control_key="key"))


def test_after_a_kill_and_a_prune_every_episode_is_trained_on_once(tmp_path):
    engine = UpdatedEngine()
    with (
        streamtap.Ledger(tmp_path / "ledger") as ledger,
        serve(engine) as url,
        gateway_for(url, ledger) as gateway,
    ):
        command = [sys.executable, grpo_trainer.__file__, url, gateway, tmp_path, "4"]
        assert subprocess.run([*command, "2"], check=False).returncode == -signal.SIGKILL
        (_, cursor), _ = json.loads((tmp_path / "checkpoint").read_text())
        first = next(streamtap.follow(tmp_path / "ledger", group_size=8))
        assert streamtap.prune(tmp_path / "ledger", before=cursor) == 8
        subprocess.run([*command, "0"], check=True, timeout=60)

    finished = [it for it in streamtap.rollouts(tmp_path / "ledger") if it.status == "finished"]
    finished += first.rollouts
    assert Counter(it.group for it in finished) == {f"task{n}": 8 for n in range(4)}
    _, batches = json.loads((tmp_path / "checkpoint").read_text())
    trained = [
        ids[: sum(mask)]
        for batch in batches
        for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    ]
    assert sorted(trained) == sorted(list(it.samples()[0].token_ids) for it in finished)
    # Each version has the weights of that many steps, also the one that is published twice.
    assert engine.published == [(f"v{n}", str(n)) for n in (0, 1, 1, 2, 3, 4)]


def test_a_resumed_run_plays_only_the_places_that_are_free(tmp_path):
    with streamtap.Ledger(tmp_path) as ledger, serve(StubEngine()) as url:
        ledger.episode(group="a").finish()
        ledger.episode(group="a").finish(failed=True)
        ledger.episode(group="a").finish(failed=True, retry=True)
        killed = ledger.episode(group="a")
        with (
            gateway_for(url, ledger) as gateway,
            httpx.Client(base_url=gateway, headers={"Authorization": "Bearer key"}) as client,
        ):
            assert grpo["recover"](client, tmp_path) == {"a": 2}
            assert grpo["recover"](client, tmp_path) == {"a": 2}

    (given_up,) = (it for it in streamtap.rollouts(tmp_path) if it.id == killed.id)
    assert (given_up.status, given_up.retry) == ("failed", True)


def group_of(folder, episodes, versions):
    """Each episode is a reward and its questions, which are asked in separate conversations."""
    engine = StubEngine(StubReply("abc", weight_versions=versions))
    with streamtap.Ledger(folder) as ledger, serve(engine) as url, httpx.Client() as client:
        streamtap.attach(client, ledger, ask="vllm")
        for reward, questions in episodes:
            with ledger.episode(group="g") as episode:
                for question in questions:
                    chat = {"model": "stub", "messages": [{"role": "user", "content": question}]}
                    client.post(f"{url}/v1/chat/completions", json=chat)
                episode.reward(reward)
    return next(streamtap.follow(folder, group_size=len(episodes), timeout=0))


def test_a_rollout_with_several_rows_counts_once_in_the_baseline(tmp_path):
    group = group_of(tmp_path, [(1, "xyz"), (0, "w")], {0: "v0"})
    assert grpo["batch_of"](group, 0)["advantage"] == pytest.approx([1, 1, 1, -1], abs=1e-4)


@pytest.mark.parametrize("step, kept", [(5, "abc"), (6, "bc"), (7, "c"), (8, "")])
def test_only_the_stale_tokens_of_a_reply_are_masked(tmp_path, step, kept):
    group = group_of(tmp_path, [(1, "x")], {0: "v3", 1: "v4", 2: "v5"})
    batch = grpo["batch_of"](group, step)
    trained = batch["input_ids"][batch["loss_mask"] == 1].tolist()
    assert StubEngine.decode(trained[:-1]) == kept  # the last is the end token


def test_an_engine_that_names_no_step_stops_the_run(tmp_path):
    with pytest.raises(SystemExit, match="which weights"):
        grpo["batch_of"](group_of(tmp_path, [(1, "x")], {0: "default"}), 0)
