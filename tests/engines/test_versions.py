"""What each version of an engine ignores is worked around, or said once with its own remedy."""

import json
import logging

import anyio.to_thread
import httpx2
import openai
import pytest
from starlette.responses import Response

import streamtap
from streamtap._cli import main
from streamtap.testing import StubEngine, StubReply

from .agents import AGENTS, Said
from .calls import CHAT, HI, MESSAGES
from .serving import serve
from .steered import Host, bytewise, stub, user


def vllm(version, *, takes_ids, reply=None):
    server = stub(reply or bytewise("Hello world"))

    def answer(path, body):
        if path == "/version":
            return (200, json.dumps({"version": version}).encode()) if version else (404, b"")
        return server(path, body if takes_ids else body.replace(b"kv_transfer", b"unknown"))

    return answer


def sglang(version, *, parser="qwen", owner="sglang", reply=None):
    """It refuses no flag. 0.5.15 gives ids only in a whole reply, and 0.5.12 in none."""
    server = stub(reply)

    def answer(path, body):
        if path == "/v1/models":
            return 200, json.dumps({"data": [{"id": "m", "owned_by": owner}]}).encode()
        if path == "/server_info" and owner == "sglang":
            return 200, json.dumps({"version": version, "tool_call_parser": parser}).encode()
        if path not in (CHAT, "/tokenize", "/detokenize"):
            return 404, b""
        request = json.loads(body)
        gives = version == "1.0.1" or (version == "0.5.15" and not request.get("stream"))
        gives &= owner != "local"
        ids = {"prompt_token_ids": request.get("input_ids") if gives else None}
        request |= {"return_token_ids": gives, "kv_transfer_params": ids}
        status, answer = server(path, json.dumps(request).encode())
        return status, answer.replace(b"vllm-stub", b"").replace(b"stop_reason", b"matched_stop")

    return answer


def as_app(server):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            body = (await receive()).get("body", b"")
            status, answer = await anyio.to_thread.run_sync(server, scope["path"], body)
            await Response(answer, status)(scope, receive, send)

    return app


def attached(server, ledger, **options):
    def handle(request):
        status, body = server(request.url.path, request.content)
        kind = "text/event-stream" if body.startswith(b"data:") else "application/json"
        return httpx2.Response(status, content=body, headers={"content-type": kind})

    return streamtap.attach(
        httpx2.Client(transport=httpx2.MockTransport(handle)), ledger, **options
    )


@pytest.mark.parametrize(
    ("version", "remedy"),
    [
        ("0.36.0", "Start vLLM 0.36.0 with --enable-prompt-token-ids"),
        ("0.24.0+cpu", "Upgrade it to 0.33"),
        ("0.33.1", "router"),
        (None, "--enable-prompt-token-ids"),
    ],
)
def test_ignored_ids_are_said_once_in_the_log_and_in_audit_and_probe(
    tmp_path, caplog, capsys, version, remedy
):
    server, messages = vllm(version, takes_ids=False), []
    with streamtap.Ledger(tmp_path, strict=True) as ledger, caplog.at_level(logging.WARNING):
        host = Host(server, ledger, supply=True)
        for _ in range(3):
            messages.append(user("More"))
            messages.append(host.chat(*messages).message)
    (logged,) = caplog.messages
    assert remedy in logged
    assert ("--enable" in logged) is ("--enable" in remedy)
    main(["audit", str(tmp_path)])
    assert f"In 2 calls: {logged}" in capsys.readouterr().out
    with serve(as_app(server)) as url:
        main(["probe", url])
    assert remedy in capsys.readouterr().out


@pytest.mark.parametrize(
    ("server", "cause"),
    [(sglang("0.5.12"), "Upgrade it to 0.5.15"), (sglang("1.0.1", owner="local"), "sglang-router")],
)
def test_a_server_that_gives_no_ids_is_named_and_is_not_served(tmp_path, capsys, server, cause):
    (finding,) = Host(server, ask="sglang").chat(*HI, stream=True).record.findings
    assert finding.code == "flags_ignored" and cause in finding.message
    with serve(as_app(server)) as url:
        assert main(["serve", url, str(tmp_path), "--port", "0"]) == 2
    said = capsys.readouterr().err
    assert cause in said and "--ask off" in said and "Listening" not in said


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("kind", AGENTS)
@pytest.mark.parametrize(
    ("options", "streams"),
    [
        ({"version": "1.0.1"}, True),
        ({"version": "1.0.1", "parser": None}, False),
        ({"version": "0.5.15"}, False),
        ({"version": "0.5.15", "owner": "sglang, behind a proxy"}, False),
    ],
)
def test_every_api_gives_one_sample_on_sglang(tmp_path, options, streams, kind, stream):
    calls = [("weather", {"city": "Oslo"})]
    first = StubReply("Hello", reasoning="Let me think", tool_calls=calls)
    streamed = []

    def reply(body):
        streamed.append(bool(body.get("stream")))
        return first if len(body["messages"]) == 1 else bytewise("the fox")

    with streamtap.Ledger(tmp_path, strict=True) as ledger, streamtap.labels(rollout="r"):
        http = attached(sglang(**options, reply=reply), ledger, supply=True)
        agent = kind("http://127.0.0.1", "m", stream=stream, http_client=http)
        assert agent.say("Hi") == Said("Hello", "Let me think", calls)
        assert agent.answer("Sun").text == agent.say("More").text == "the fox"
    assert streamed[-3:] == [stream and streams] * 3
    (rollout,) = streamtap.rollouts(tmp_path)
    (sample,) = rollout.samples()
    assert sum(sample.loss_mask) == sum(r.usage.completion_tokens for r in rollout.records)


def test_a_whole_reply_that_is_served_as_a_stream_has_only_what_was_asked_for(tmp_path):
    with streamtap.Ledger(tmp_path, strict=True) as ledger:
        http = attached(sglang("0.5.15", reply="Hello"), ledger, ask="sglang")
        create = openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="-", http_client=http)
        ask = {"model": "m", "messages": HI, "stream": True}
        plain = list(create.chat.completions.create(**ask))
        *_, counted = create.chat.completions.create(**ask, stream_options={"include_usage": True})
    assert [chunk.choices[0].finish_reason for chunk in plain] == [None, "stop"]
    assert not any(c.usage or c.choices[0].logprobs or "token_ids" in c.to_json() for c in plain)
    assert (counted.choices, counted.usage.completion_tokens) == ([], 2)


def test_a_prompt_that_chat_renders_otherwise_is_a_finding_where_ids_are_ignored():
    def with_other_rendering(server):
        def answer(path, body):
            status, reply = server(path, body)
            return status, reply.replace(b"[", b"[7,", 1) if "messages/" in path else reply

        return answer

    request = {"messages": HI, "max_tokens": 9}
    used = Host(with_other_rendering(vllm("0.36.0", takes_ids=True))).post(MESSAGES, request).record
    assert (used.prompt_token_ids, used.findings) == ([7, *StubEngine.render(request)], ())
    host = Host(with_other_rendering(vllm("0.36.0", takes_ids=False)))
    assert [found.code for found in host.post(MESSAGES, request).record.findings] == [
        "prompt_changed"
    ]
