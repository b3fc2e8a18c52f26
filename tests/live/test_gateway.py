"""`Gateway`: what it relays and refuses, its errors, and its routes for the trainer."""

import gzip
import json
from contextlib import contextmanager

import anthropic
import httpx
import openai
import pytest
from starlette.applications import Starlette
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse
from starlette.routing import Mount

import streamtap
from streamtap.testing import StubReply
from tests.engines.serving import serve

from .engine import ASK, CHAT
from .server import Reply
from .streams import BODY, EVENTS, REQUEST, SECRET, assert_cut

pytestmark = pytest.mark.anyio

TRAINER = {"authorization": "Bearer control"}
UNSTEERED = {"ask": None, "supply": False}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://gateway")


@pytest.fixture
def http(engine, store):
    options = {"control_key": "control", "max_body_bytes": 1 << 20}
    return client_of(streamtap.Gateway(engine.url + "/v1/", store.ledger, **options))


@contextmanager
def served(upstream, store, **options):
    with serve(streamtap.Gateway(upstream, store.ledger, **options)) as url:
        yield url


async def test_the_rollout_comes_from_the_path_or_else_the_header(http, store):
    for prefix, named in [("/rollouts/a%2Fé", "x"), ("", "a/é"), ("", "")]:
        reply = await http.post(prefix + CHAT, json=ASK, headers={b"x-rollout": named.encode()})
        assert reply.status_code == 200
    assert [record.labels.get("rollout") for record in store.records()] == ["a/é", "a/é", None]


async def test_models_and_counts_are_relayed_and_not_recorded(http, engine, store):
    headers = {"x-api-key": SECRET, "anthropic-beta": "b", "x-data-parallel-rank": "1"}
    assert (await http.get("/rollouts/a/v1/models")).json()["data"][0]["id"] == "stub"
    counted = await http.post("/v1/messages/count_tokens?beta=true", json=ASK, headers=headers)
    assert counted.json()["input_tokens"] > 0
    _, relayed, _ = engine.seen[-1]
    assert [name.encode() in relayed for name in headers] == [True, True, False]
    assert store.records() == []


@pytest.mark.parametrize(
    "path",
    [
        *("/pause", "/collective_rpc", "/tokenize", "/generate", "/inference/v1/generate"),
        *("/v1/load_lora_adapter", "/v1/chat/completions/render", "/v1/models", "/health"),
        *("/v1/%2e%2e/pause", "/v1/%2e%2e/inference/v1/completions", "/pause%3F/v1/completions"),
    ],
)
async def test_nothing_else_reaches_the_engine(http, engine, path):
    for prefix in ("", "/rollouts/a")[: 1 if "%3F" in path else 2]:
        assert (await http.post(prefix + path, json=ASK)).status_code in (404, 405)
    assert engine.seen == []


@pytest.mark.parametrize(
    "body",
    [
        b'{"input_ids": [1]}',
        b'{"input\\u005fids": [1], "temperature": NaN}',
        b'{"prompt": [[1]]}',
        b'{"messages": [{"role": "user", "content": [{"type": "prompt_embeds", "data": "AA"}]}]}',
        b'{"input": [{"role": "user", "content": [{"image_embeds": "AA"}]}]}',
        b'{"kv_transfer_params": {"prompt_token_ids": [1]}}',
        b'{"kv_transfer_params": {"do_remote_prefill": true}}',
        '{"input_ids": [1]}'.encode("utf-16"),
        b"[]",
        b"",
    ],
)
async def test_ids_and_what_could_hide_them_are_refused(http, engine, store, body):
    for path in (CHAT, "/v1/completions", "/v1/messages/count_tokens"):
        assert (await http.post(path, content=body)).status_code == 400
    packed = {"content": gzip.compress(body), "headers": {"content-encoding": "gzip"}}
    assert (await http.post(CHAT, **packed)).status_code == 400
    assert engine.seen == store.records() == []


async def test_a_large_body_is_refused_however_it_comes(http, engine):
    async def endless():
        while True:
            yield b" " * 65536

    large = json.dumps(ASK | {"user": "x" * (1 << 20)}).encode()
    for request in (
        {"content": large},
        {"content": endless()},
        {"content": gzip.compress(large), "headers": {"content-encoding": "gzip"}},
        {"content": b'{"messages":[%s{}]}' % (b"{}," * 300_000)},
    ):
        reply = await http.post("/v1/messages", **request)
        assert (reply.status_code, reply.json()["type"]) == (413, "error")
    assert engine.seen == []


@pytest.mark.parametrize(
    ("answer", "status", "message"),
    [
        (JSONResponse({"error": "Unauthorized"}, 401), 401, "Unauthorized"),
        (JSONResponse({"detail": "Not Found"}, 404), 404, "Not Found"),
        (JSONResponse({"object": "error", "message": "Too long"}, 400), 400, "Too long"),
        (JSONResponse({"error": {"message": "Busy"}}, 429, {"retry-after": "3"}), 429, "Busy"),
        (HTMLResponse("<h1>Down</h1>", 503), 503, "<h1>Down</h1>"),
        (RedirectResponse("/pause"), 502, "The engine redirects; give its final URL"),
    ],
)
async def test_errors_come_in_the_clients_dialect(http, engine, store, answer, status, message):
    engine.instead = lambda path, body: None if "/render" in path or not body else answer
    for path in (CHAT, "/v1/messages", "/v1/responses"):
        body = {"model": "stub", "input": "Hi"} if "resp" in path else ASK | {"max_tokens": 9}
        reply = await http.post(path, json=body)
        assert (reply.status_code, reply.json()["error"]["message"]) == (status, message)
        assert (reply.json().get("type") == "error") == (path == "/v1/messages")
        assert reply.headers.get("retry-after") == ("3" if status == 429 else None)
    assert [record.http_status for record in store.records()] == [status] * 3


async def test_an_engine_that_does_not_answer(server, store):
    server.play(Reply(ending="mute"))
    reply = await client_of(streamtap.Gateway(server.url, store.ledger)).post(CHAT, json=ASK)
    assert reply.status_code == 502
    assert "127.0.0.1" not in reply.text
    assert store.only().status == "error"


@pytest.mark.parametrize("options", [{}, UNSTEERED], ids=["steered", "unsteered"])
def test_each_sdk_raises_its_own_error_when_the_engine_dies_midway(engine, store, options):
    engine.reset(StubReply("One two three four", fault="crash"))
    with (
        served(engine.url, store, **options) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="-") as gpt,
        anthropic.Anthropic(base_url=url, api_key="-") as claude,
    ):
        with pytest.raises(openai.APIError, match="broke off"):
            list(gpt.chat.completions.create(**ASK, stream=True))
        with pytest.raises(openai.APIError, match="broke off"):
            list(gpt.responses.create(model="stub", input="Hi", stream=True))
        with pytest.raises(anthropic.APIStatusError, match="broke off"):
            list(claude.messages.create(**ASK, max_tokens=50, stream=True))
    assert [record.status for record in store.records()] == ["error"] * 3


async def test_events_are_relayed_whole_however_they_were_cut(server, store):
    body = BODY.replace(b"\n", b"\r\n") + b": unfinished"
    pieces = [body[start : start + 97] for start in range(0, len(body), 97)]
    server.play(Reply(pieces), Reply([EVENTS[0], EVENTS[1][:30]], ending="cut"))
    http = client_of(streamtap.Gateway(server.url, store.ledger, **UNSTEERED))
    assert (await http.post(CHAT, json=REQUEST)).content == body
    last = (await http.post(CHAT, json=REQUEST)).content.removeprefix(EVENTS[0])
    assert "broke off" in json.loads(last.removeprefix(b"data: "))["error"]["message"]


def test_a_client_that_leaves_stops_the_engine(server, store):
    server.play(Reply([b"".join(EVENTS[:3])], ending="stall"), Reply(status=None, ending="stall"))
    # Steered, but as an engine that is sent no side request: this server has only two replies.
    with served(server.url, store, ask="ollama", supply=False) as url, httpx.Client() as http:
        with http.stream("POST", url + CHAT, json=REQUEST) as reply:
            next(reply.iter_bytes())
        assert server.client_left.wait(10)
        server.client_left.clear()
        with pytest.raises(httpx.ReadTimeout):
            http.post(url + CHAT, json=ASK, timeout=0.3)
        assert server.client_left.wait(10)
    streamed, whole = sorted(store.records(), key=lambda record: record.id)
    assert_cut(streamed)
    assert (whole.status, whole.choices) == ("truncated", ())


def test_labels_do_not_leak_to_a_connections_next_request(server, store):
    large = REQUEST | {"user": "x" * 500_000}  # makes uvicorn pause reading, and resume in the app
    with served(server.url, store, **UNSTEERED) as url, httpx.Client(base_url=url) as client:
        for headers in ({"x-rollout": "7"}, {}):
            assert client.post(CHAT, json=large, headers=headers).content == BODY
    assert [record.labels.get("rollout") for record in store.records()] == ["7", None]


async def test_an_episode(http, store):
    async def control(path, **fields):
        return (await http.post(f"/rollouts/{path}", json=fields, headers=TRAINER)).status_code

    assert await control("a/start", group="g") == 200
    for name in "abc":
        await http.post(f"/rollouts/{name}{CHAT}", json=ASK | {"seed": ord(name)})
    assert await control("a/finish", rewrad=1) == await control("c/finish", reward="1") == 400
    assert await control("a/finish", reward=0.5) == await control("a/finish", reward=0.5) == 200
    assert await control("a/finish", reward=1) == 409
    assert await control("b/v1/finish") == 404
    assert await control("b/finish", failed=True) == 200
    found = {r.id: (r.status, r.group, r.reward) for r in streamtap.rollouts(store.path)}
    assert found == {"a": ("finished", "g", 0.5), "b": ("failed", None, None), "c": (None,) * 3}


@pytest.mark.parametrize(("key", "status"), [(None, 403), ("", 403), ("control", 401)])
async def test_an_agent_cannot_start_or_finish(engine, store, monkeypatch, key, status):
    monkeypatch.delenv("STREAMTAP_CONTROL_KEY", raising=False)
    if key is not None:
        monkeypatch.setenv("STREAMTAP_CONTROL_KEY", key)
    http = client_of(streamtap.Gateway(engine.url, store.ledger))
    for given in (b"", b"Bearer ", b"Bearer None", b"Bearer contro\xff", b"control"):
        for path in ("/rollouts/a/start", "/rollouts/a/finish"):
            reply = await http.post(path, headers={b"authorization": given})
            assert reply.status_code == status
    assert list(streamtap.rollouts(store.path)) == engine.seen == []


async def test_mounted_with_health_and_metrics(engine, store):
    http = client_of(Starlette(routes=[Mount("/llm", streamtap.Gateway(engine.url, store.ledger))]))
    await http.post(f"/llm/rollouts/a{CHAT}", json=ASK)
    assert (await http.get("/llm/health")).status_code == 200
    assert 'streamtap_calls_total{verdict="exact"} 1' in (await http.get("/llm/metrics")).text


@pytest.mark.parametrize("url", ["127.0.0.1:8000", f"http://127.0.0.1?key={SECRET}", None])
def test_a_url_that_cannot_work(store, url):
    with pytest.raises(streamtap.Error, match="engine's URL") as raised:
        streamtap.Gateway(url, store.ledger)
    assert SECRET not in str(raised.value)
