"""From a real engine to a trainer's forward pass. `docs/verify.md` says how to run it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import openai
import pytest

import streamtap
from tests.cli import run

URL = os.environ.get("STREAMTAP_LIVE_URL", "").rstrip("/").removesuffix("/v1")
MODEL = os.environ.get("STREAMTAP_MODEL_DIR")
PYTHON = os.environ.get("STREAMTAP_TORCH_PYTHON", sys.executable)
NEUTRAL = {"temperature": 1, "top_p": 1, "extra_body": {"top_k": -1}}
OPENINGS = ["Invent a name for a new planet.", "Write one line about rain.", "What is a prime?"]

pytestmark = pytest.mark.skipif(
    not (URL and MODEL), reason="STREAMTAP_LIVE_URL and STREAMTAP_MODEL_DIR are not both set"
)


def forward_pass_errors(rows):
    script = Path(__file__).with_name("teacher_forced.py")
    output = subprocess.check_output([PYTHON, script, MODEL, rows])
    return [abs(error) for error in json.loads(output.splitlines()[-1])]


def converse(client, model, opening, seed, **settings):
    """Three turns. Returns how many tokens the server says that it sampled."""
    messages, sampled = [], 0
    for question in (opening, "Say more.", "Now in five words."):
        messages.append({"role": "user", "content": question})
        reply = client.chat.completions.create(
            model=model, messages=messages, max_tokens=30, seed=seed, **settings
        )
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        sampled += reply.usage.completion_tokens
    return sampled


def test_a_forward_pass_reproduces_every_exported_logprob(tmp_path):
    sampled = 0
    with streamtap.Ledger(tmp_path / "runs", strict=True) as ledger:
        client = openai.OpenAI(base_url=f"{URL}/v1", api_key="none")
        client = streamtap.attach(client, ledger, ask="auto", supply=True)
        card = client.models.list().data[0]
        for number, opening in enumerate(OPENINGS):
            with streamtap.labels(rollout=str(number)):
                sampled += converse(client, card.id, opening, seed=2 + number, **NEUTRAL)
    summary = streamtap.export(tmp_path / "runs", tmp_path / "samples.jsonl")

    errors = forward_pass_errors(tmp_path / "samples.jsonl")
    print(f"{len(errors)} of {sampled} tokens, {summary.links}: {max(errors):.2g}")
    if card.owned_by == "llamacpp":  # it can drop ids, and its arithmetic is not torch's
        assert max(errors) < 0.05
        return
    assert len(errors) == sampled and max(errors) < 1e-3
    verified = json.loads(run("verify", tmp_path / "runs", URL, "--json").stdout)
    print(f"verify: largest gap {verified['largest_gap']:.2g}, mean {verified['mean_gap']:.2g}")
    assert verified["tokens"] == sampled and verified["largest_gap"] < 1e-3


def test_the_readmes_loop_gives_the_samplers_logprobs_whatever_the_servers_defaults(tmp_path):
    sampled = 0
    with streamtap.Ledger(tmp_path / "runs", strict=True) as ledger:
        client = openai.OpenAI(base_url=f"{URL}/v1", api_key="none")
        client = streamtap.attach(client, ledger, ask="auto", supply=True)
        card = client.models.list().data[0]
        if card.owned_by == "llamacpp":
            pytest.skip("it drops ids")
        for number in range(4):
            with ledger.episode(group="g") as episode:
                sampled += converse(client, card.id, OPENINGS[0], seed=number)
                episode.reward(number)
    (group,) = streamtap.follow(tmp_path / "runs", group_size=4, timeout=0)
    batch = streamtap.collate(rows := streamtap.rows(group.rollouts))
    batched = zip(*(batch[name].tolist() for name in ("input_ids", "logprobs")), strict=True)
    with (tmp_path / "batch.jsonl").open("w") as file:
        for row, (ids, logprobs) in zip(rows, batched, strict=True):
            print(json.dumps(row | {"token_ids": ids, "logprobs": logprobs}), file=file)
    errors = forward_pass_errors(tmp_path / "batch.jsonl")
    print(f"{len(errors)} of {sampled} tokens, {rows[0]['sampling'][0]}: {max(errors):.2g}")
    assert len(errors) == sampled and max(errors) < 1e-3
