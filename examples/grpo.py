"""Trains SmolLM2 by asynchronous GRPO to answer with digits. Kill it, and run it again to resume.

    VLLM_SERVER_DEV_MODE=1 vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 \\
        --dtype float32 --logprobs-mode processed_logprobs --enable-prompt-token-ids
    export STREAMTAP_CONTROL_KEY=secret
    streamtap serve http://127.0.0.1:8000 run/ledger
    python examples/grpo.py http://127.0.0.1:8000 run/
    streamtap show run/ledger --html report.html  # the reward curve, at any time

It needs torch, transformers, `streamtap[httpx,numpy,serve]`, and a folder that vLLM can read.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy

import streamtap

AGENT = [sys.executable, Path(__file__).with_name("grpo_agent.py")]
SAMPLING = {"temperature": 0.8, "max_tokens": 4}
GROUP_SIZE = 8
AHEAD = 2  # The agents may play this many groups more than the trainer has asked for.
MAX_LAG = 2  # A token from weights that are older by more steps is masked. At least AHEAD.


def grade(messages):
    """Each of the two replies earns 0.5 if it has a digit."""
    replies = [it["content"] or "" for it in messages if it["role"] == "assistant"]
    return sum(0.5 for reply in replies if any(map(str.isdigit, reply)))


def post(client, path, **body):
    return client.post(path, json=body).raise_for_status()


def play(gateway, group):
    """One episode. The agent is a process of its own, which gets a URL and not the control key."""
    episode = post(gateway, "/rollouts", group=group, sampling=SAMPLING).json()
    environment = os.environ | {"OPENAI_BASE_URL": episode["base_url"] + "/v1"}
    environment.pop("STREAMTAP_CONTROL_KEY", None)
    agent = subprocess.run(AGENT, env=environment, stdout=subprocess.PIPE, check=False)
    end = {"failed": True} if agent.returncode else {"reward": grade(json.loads(agent.stdout))}
    post(gateway, f"/rollouts/{episode['id']}/finish", **end)


def recover(gateway, ledger):
    """Give up the episodes that a kill left open. Returns how many places each group has filled."""
    filled = Counter()
    for rollout in streamtap.rollouts(ledger):
        if rollout.status == "open":
            post(gateway, f"/rollouts/{rollout.id}/finish", failed=True, retry=True)
        elif not rollout.retry:
            filled[rollout.group] += 1
    return filled


def batch_of(group, step):
    """A group's arrays, with an advantage for each row, and no loss on stale tokens."""
    batch = streamtap.collate(streamtap.rows(group.rollouts))
    # A rollout that forks has several rows, and counts once in the baseline.
    _, first_rows = numpy.unique(batch["rollout_index"], return_index=True)
    rewards = batch["reward"][first_rows]
    batch["advantage"] = (batch["reward"] - rewards.mean()) / (rewards.std() + 1e-6)

    versions = batch["weight_step"][batch["loss_mask"] == 1]
    if versions.min() < 0:
        raise SystemExit("The engine does not say which weights sampled each token.")
    batch["loss_mask"] *= batch["weight_step"] >= step - MAX_LAG
    print(
        f"step {step}: {group.id}, reward {rewards.mean():.2f}, weights v{versions.min()} to "
        f"v{versions.max()}, {batch['loss_mask'].sum()} of {versions.size} tokens fresh",
        flush=True,
    )
    return batch


def publish(engine, policy, folder, step, pause):
    """Have the engine sample with the policy's weights from now on, even in running replies."""
    folder.mkdir(exist_ok=True)
    policy.export(folder)
    post(engine, f"/pause?mode={pause}")  # This also clears the prefix cache.
    path = str(folder.resolve())
    post(engine, "/collective_rpc", method="reload_weights", kwargs={"weights_path": path})
    post(engine, "/update_weight_version", new_version=f"v{step}")
    post(engine, "/resume")


def train(policy, engine, gateway, folder, steps, pause):
    ledger, checkpoint = folder / "ledger", folder / "checkpoint"
    trained, cursor = policy.load(checkpoint) if checkpoint.exists() else ([], None)
    publish(engine, policy, folder / "weights", len(trained), pause)  # A kill may leave it paused.
    filled = recover(gateway, ledger)
    filled |= dict.fromkeys(trained, GROUP_SIZE)  # A ledger that you prune no longer has these.
    groups = streamtap.follow(ledger, group_size=GROUP_SIZE, after=cursor, timeout=600)

    with ThreadPoolExecutor(GROUP_SIZE) as agents:
        for step in range(len(trained), steps):
            for name in (f"task{number}" for number in range(min(step + 1 + AHEAD, steps))):
                while filled[name] < GROUP_SIZE:
                    playing = agents.submit(play, gateway, name)
                    playing.add_done_callback(Future.result)  # This logs what it raised.
                    filled[name] += 1

            group = next(groups, None)  # Whichever fills first. The other agents play on.
            if group is None:
                raise SystemExit(f"No group came in ten minutes. Does the gateway write {ledger}?")
            if group.rollouts and (batch := batch_of(group, step))["loss_mask"].any():
                policy.learn(batch)
            trained.append(group.id)
            # One file holds the cursor and the weights, so a kill leaves both old or both new.
            policy.save(checkpoint.with_suffix(".new"), (trained, group.cursor))
            checkpoint.with_suffix(".new").replace(checkpoint)
            # Only saved weights are published, so a version means the same after a kill.
            publish(engine, policy, folder / "weights", step + 1, pause)


if __name__ == "__main__":
    from grpo_policy import Policy

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url", help="the vLLM server")
    parser.add_argument("folder", type=Path, help="has the gateway's ledger, as `ledger`")
    parser.add_argument("--gateway", default="http://127.0.0.1:9000")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--pause", choices=["keep", "abort", "wait"], default="keep")
    args = parser.parse_args()
    key = {"Authorization": f"Bearer {os.environ['STREAMTAP_CONTROL_KEY']}"}
    with (
        httpx.Client(base_url=args.url, timeout=600) as engine,
        httpx.Client(base_url=args.gateway, headers=key, timeout=600) as gateway,
    ):
        train(Policy(args.model), engine, gateway, args.folder, args.steps, args.pause)
