"""From a real vLLM server to a trainer's forward pass. `docs/training.md` says how to run it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import openai
import pytest

import streamtap

URL = os.environ.get("STREAMTAP_LIVE_URL", "").rstrip("/").removesuffix("/v1")
MODEL = os.environ.get("STREAMTAP_MODEL_DIR")
PYTHON = os.environ.get("STREAMTAP_TORCH_PYTHON", sys.executable)
OPENINGS = ["Invent a name for a new planet.", "Write one line about rain.", "What is a prime?"]

pytestmark = pytest.mark.skipif(
    not (URL and MODEL), reason="STREAMTAP_LIVE_URL and STREAMTAP_MODEL_DIR are not both set"
)


def converse(client, opening, seed):
    """Three turns. Returns how many tokens the server says that it sampled."""
    model, messages, sampled = client.models.list().data[0].id, [], 0
    for question in (opening, "Say more.", "Now in five words."):
        messages.append({"role": "user", "content": question})
        ask = {"model": model, "messages": messages, "stream": True}
        ask |= {"temperature": 1, "max_tokens": 40, "seed": seed}
        flagged = streamtap.with_token_flags(ask, "vllm")
        *chunks, last = client.chat.completions.create(**ask, extra_body=flagged)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        messages.append({"role": "assistant", "content": text})
        sampled += last.usage.completion_tokens
    return sampled


def test_a_forward_pass_reproduces_every_exported_logprob(tmp_path):
    sampled = 0
    with streamtap.Ledger(tmp_path / "runs", strict=True) as ledger:
        client = streamtap.attach(openai.OpenAI(base_url=f"{URL}/v1", api_key="none"), ledger)
        for number, opening in enumerate(OPENINGS * 2):
            with streamtap.labels(rollout=str(number)):
                sampled += converse(client, opening, seed=2 + number)
    summary = streamtap.export(tmp_path / "runs", tmp_path / "samples.jsonl")

    script = Path(__file__).with_name("teacher_forced.py")
    output = subprocess.check_output([PYTHON, script, MODEL, tmp_path / "samples.jsonl"])
    errors = [abs(error) for error in json.loads(output.splitlines()[-1])]
    print(f"{len(errors)} tokens in {summary.samples} samples, {summary.links}: {max(errors):.2g}")
    assert summary.links["extends"] > 0
    assert len(errors) == sampled
    assert max(errors) < 1e-3
