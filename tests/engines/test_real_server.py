"""Checks against a real vLLM or llama.cpp server, with the openai SDK.

    STREAMTAP_LIVE_URL=http://127.0.0.1:8000 pytest tests/engines/test_real_server.py

On vLLM, one test pauses the server and changes its weight label for a moment, so do not point
this at a server that a training run depends on.
"""

import json
import os
import uuid

import httpx
import openai
import pytest

import streamtap
from streamtap._cli import main

URL = os.environ.get("STREAMTAP_LIVE_URL", "").rstrip("/").removesuffix("/v1")
KEY = os.environ.get("STREAMTAP_API_KEY", "none")
STORY = [{"role": "user", "content": "Tell me a long story."}]

pytestmark = pytest.mark.skipif(not URL, reason="STREAMTAP_LIVE_URL is not set")


@pytest.fixture(scope="module")
def server():
    """Plain HTTP, for what the tests learn without streamtap."""
    headers = {"Authorization": f"Bearer {KEY}"}
    with httpx.Client(base_url=URL, headers=headers, timeout=120) as client:
        yield client


@pytest.fixture(scope="module")
def model(server):
    return server.get("/v1/models").raise_for_status().json()["data"][0]


@pytest.fixture
def vllm(model):
    if model["owned_by"] != "vllm":
        pytest.skip("the server is not vLLM")


@pytest.fixture
def llamacpp(model):
    if model["owned_by"] != "llamacpp":
        pytest.skip("the server is not llama.cpp")


@pytest.fixture
def chat(model, tmp_path):
    """Streams one call. Returns its stored record, and the chunks that the SDK gave."""

    def run(*, extra=None, on_chunk=lambda count: None, weight_versions=False, **fields):
        body = {"model": model["id"], "messages": STORY, "stream": True, **fields}
        flagged = streamtap.with_token_flags(
            body | (extra or {}),
            model["owned_by"],
            weight_versions=weight_versions,
            flags_only=True,
        )
        chunks = []
        with (
            streamtap.Ledger(tmp_path / "runs", strict=True) as ledger,
            streamtap.attach(openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY), ledger) as client,
        ):
            for chunk in client.chat.completions.create(**body, extra_body=(extra or {}) | flagged):
                chunks.append(chunk)
                on_chunk(len(chunks))
        *_, record = sorted(streamtap.read(tmp_path / "runs"), key=lambda r: r.started_at)
        return record, chunks

    return run


@pytest.fixture
def report(capsys):
    assert main(["probe", URL, "--json", "--timeout", "120"]) == 0
    return json.loads(capsys.readouterr().out)


def exact_endpoints(report):
    return {(row["path"], row["stream"]) for row in report["endpoints"] if row["exact"]}


def test_vllm_is_exact(vllm, chat, server, model):
    record, chunks = chat(max_tokens=12, n=2, seed=1)
    assert (record.engine, record.status, record.findings) == ("vllm", "complete", ())
    assert [(choice.verdict, choice.aligned) for choice in record.choices] == [("exact", True)] * 2
    for choice in record.choices:
        seen = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert list(choice.token_ids) == [i for c in seen for i in getattr(c, "token_ids", ())]
        assert choice.text == "".join(c.delta.content or "" for c in seen)
    rendered = server.post("/tokenize", json={"model": model["id"], "messages": STORY})
    assert list(record.prompt_token_ids) == rendered.json()["tokens"]


def test_vllm_gives_two_spans_when_the_weights_change(vllm, chat, server):
    def relabel(version):
        try:
            server.post("/pause", params={"mode": "keep"}).raise_for_status()
            server.post("/update_weight_version", json={"new_version": version}).raise_for_status()
        finally:
            server.post("/resume").raise_for_status()

    before, _ = chat(max_tokens=1, weight_versions=True)
    old, new = before.choices[0].weight_versions[0].version, f"test-{uuid.uuid4().hex[:8]}"
    try:
        record, _ = chat(
            max_tokens=100,
            extra={"ignore_eos": True},
            weight_versions=True,
            on_chunk=lambda count: count == 3 and relabel(new),
        )
    finally:
        relabel(old)
    (choice,) = record.choices
    assert (choice.verdict, choice.aligned, record.findings) == ("exact", True, ())
    first, second = choice.weight_versions
    assert (first.version, second.version) == (old, new)
    assert 0 == first.start < first.end == second.start < second.end == len(choice.token_ids)


def test_probe_is_right_about_vllm(vllm, report):
    assert (report["engine"], report["exact"]) == ("vllm", True)
    assert {("/v1/chat/completions", True), ("/v1/completions", True)} <= exact_endpoints(report)


@pytest.mark.parametrize("text", ["Yes.", "I love 🦙🎉"], ids=["end token", "split character"])
def test_llamacpps_dropped_tokens_are_partial(llamacpp, chat, text):
    record, chunks = chat(max_tokens=40, temperature=0, extra={"grammar": f'root ::= "{text}"'})
    (choice,) = record.choices
    assert (record.engine, record.status, choice.text) == ("llamacpp", "complete", text)
    assert choice.verdict == "partial"
    assert 0 < len(choice.token_ids) < chunks[-1].usage.completion_tokens
    assert record.findings


def test_probe_is_right_about_llamacpp(llamacpp, report):
    assert report["engine"] == "llamacpp"
    assert exact_endpoints(report) == {("/completion", False)}
    assert {row["verdict"] for row in report["endpoints"] if not row["exact"]} == {"partial"}
