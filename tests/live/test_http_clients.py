"""`attach` on httpx and httpx2 clients, over loopback sockets."""

import gc
import gzip
import json
import pickle
import socket
import zlib

import anyio
import brotli
import pytest
import zstandard

import streamtap
from tests.corpus import capture, codes

from .server import Reply
from .streams import BODY, EVENTS, REQUEST, SECRET, WHOLE, assert_cut, assert_exact, message_of

pytestmark = pytest.mark.anyio

CHAT = f"/v1/chat/completions?key={SECRET}"
CUT = b"".join(EVENTS[:3])


@pytest.fixture
def options(server):
    return {"base_url": server.url, "headers": {"authorization": f"Bearer {SECRET}"}}


@pytest.fixture
def client(library, options, store):
    with library.Client(**options) as client:
        assert streamtap.attach(client, store.ledger) is client
        yield client


@pytest.fixture
async def aclient(library, options, store):
    async with streamtap.attach(library.AsyncClient(**options), store.ledger) as client:
        yield client


def assert_knows_the_request(record):
    assert record.conversation == capture(BODY, request=REQUEST).conversation
    assert record.conversation != capture(BODY).conversation


@pytest.mark.parametrize("method", ["iter_bytes", "iter_raw"])
def test_a_stream(client, store, method):
    with streamtap.labels(rollout="7"):
        response = client.send(client.build_request("POST", CHAT, json=REQUEST), stream=True)
    assert b"".join(getattr(response, method)()) == BODY
    assert response.elapsed.total_seconds() > 0
    assert_exact(record := store.only())
    assert (record.labels, record.http_status) == ({"rollout": "7"}, 200)
    assert_knows_the_request(record)


@pytest.mark.parametrize("method", ["aiter_bytes", "aiter_raw"])
async def test_a_stream_async(aclient, store, method):
    async with aclient.stream("POST", CHAT, json=REQUEST) as response:
        assert b"".join([chunk async for chunk in getattr(response, method)()]) == BODY
    assert response.elapsed.total_seconds() > 0
    assert_exact(store.only())


def test_the_server_and_the_user_see_what_they_would_without_it(library, options, client, server):
    tapped = client.post(CHAT, json=REQUEST)
    with library.Client(**options) as plain_client:
        plain = plain_client.post(CHAT, json=REQUEST)
    first, second = [(headers.items(), body) for _, headers, body in server.requests]
    assert first == second
    assert list(tapped.headers) == list(plain.headers)
    assert pickle.loads(pickle.dumps(tapped)).content == plain.content


def test_an_unstreamed_reply_is_stored_when_the_call_returns(client, server, store):
    server.play(Reply([WHOLE[:99], WHOLE[99:]], headers={"content-type": "application/json"}))
    assert client.post(CHAT, json=REQUEST).content == WHOLE
    assert [record.choices[0].verdict for record in store.so_far()] == ["exact"]


def test_an_http_error(client, server, store):
    server.play(Reply([b'{"error":{"message":"Slow down"}}'], status=429))
    assert client.post(CHAT, json=REQUEST).status_code == 429
    record = store.only()
    assert (record.status, record.http_status, record.error.message) == ("error", 429, "Slow down")


def test_a_dropped_connection(library, client, server, store):
    server.play(Reply(EVENTS[:3], ending="cut"))
    with pytest.raises(library.RemoteProtocolError):
        client.post(CHAT, json=REQUEST)
    assert_cut(record := store.only())
    assert "RemoteProtocolError" in message_of(record, "stream_interrupted")


async def test_a_dropped_connection_async(library, aclient, server, store):
    server.play(Reply(EVENTS[:3], ending="cut"))
    with pytest.raises(library.RemoteProtocolError):
        await aclient.post(CHAT, json=REQUEST)
    assert_cut(store.only())


@pytest.mark.parametrize("wanted", [b"", CUT], ids=["unread", "midway"])
def test_leaving_early_closes_the_connection(client, server, store, wanted):
    server.play(Reply([CUT], ending="stall"))
    with client.stream("POST", CHAT, json=REQUEST) as response:
        assert not wanted or next(response.iter_bytes()) == wanted
    assert [record.status for record in store.so_far()] == ["truncated"]
    assert server.client_left.wait(10)


@pytest.mark.parametrize("wanted", [b"", CUT], ids=["unread", "midway"])
async def test_leaving_early_closes_the_connection_async(aclient, server, store, wanted):
    server.play(Reply([CUT], ending="stall"))
    async with aclient.stream("POST", CHAT, json=REQUEST) as response:
        chunks = response.aiter_raw()
        assert not wanted or await anext(chunks) == wanted
    assert [record.status for record in store.so_far()] == ["truncated"]
    assert await anyio.to_thread.run_sync(server.client_left.wait, 10)
    await chunks.aclose()


async def test_cancellation_midway(aclient, server, store):
    server.play(Reply([CUT], ending="stall"))
    with anyio.CancelScope() as scope:
        async with aclient.stream("POST", CHAT, json=REQUEST) as response:
            async for _ in response.aiter_bytes():
                scope.cancel()
    assert scope.cancelled_caught
    assert await anyio.to_thread.run_sync(server.client_left.wait, 10)
    assert_cut(store.only())


async def test_cancellation_before_the_response(aclient, server, store):
    server.play(Reply(status=None, ending="stall"))
    with anyio.move_on_after(0.03):
        await aclient.post(CHAT, json=REQUEST)
    assert "Cancelled" in message_of(store.only(), "stream_interrupted")


def test_an_abandoned_response(client, server, store):
    server.play(Reply([CUT], ending="stall"))
    client.send(client.build_request("POST", CHAT, json=REQUEST), stream=True)
    gc.collect()
    assert store.only().status == "truncated"


def test_a_call_that_cannot_connect(library, client, store):
    with socket.socket() as unheard, pytest.raises(library.ConnectError):
        unheard.bind(("127.0.0.1", 0))
        client.post(f"http://127.0.0.1:{unheard.getsockname()[1]}{CHAT}", json=REQUEST)
    (record,) = store.so_far()
    assert (record.status, record.choices, record.http_status) == ("truncated", (), None)
    assert "ConnectError" in message_of(store.only(), "stream_interrupted")


async def test_a_call_that_gets_no_response(library, aclient, server, store):
    server.play(Reply(ending="mute"))
    with pytest.raises(library.RemoteProtocolError):
        await aclient.post(CHAT, json=REQUEST)
    assert [record.status for record in store.so_far()] == ["truncated"]


def test_a_redirect_is_part_of_its_call(client, server, store):
    server.play(Reply([], status=307, headers={"location": "/other/v1/chat/completions"}), Reply())
    response = client.post(CHAT, json=REQUEST, follow_redirects=True)
    assert (response.content, len(response.history)) == (BODY, 1)
    assert_exact(store.only())


def raw_deflate(data):
    return zlib.compress(data, wbits=-15)


CODINGS = [
    ("gzip", gzip.compress),
    ("GZIP", lambda data: gzip.compress(data[:500]) + gzip.compress(data[500:])),
    ("deflate", zlib.compress),
    ("deflate", raw_deflate),
    ("br", brotli.compress),
    ("zstd", lambda data: zstandard.compress(data[:500]) + zstandard.compress(data[500:])),
    ("gzip, br", lambda data: brotli.compress(gzip.compress(data))),
    ("identity", bytes),
]


@pytest.mark.parametrize(("coding", "compress"), CODINGS)
def test_a_compressed_body_stays_compressed_for_the_user(client, server, store, coding, compress):
    wire = compress(BODY)
    chunks = [wire[:1], *(wire[n : n + 97] for n in range(1, len(wire), 97))]
    server.play(Reply(chunks, headers={"content-encoding": coding}))
    with client.stream("POST", CHAT, json=REQUEST) as response:
        assert b"".join(response.iter_raw()) == wire
    assert response.headers["content-encoding"] == coding
    assert_exact(store.only())


async def test_a_compressed_body_async(aclient, server, store):
    server.play(Reply([gzip.compress(BODY)], headers={"content-encoding": "gzip"}))
    assert (await aclient.post(CHAT, json=REQUEST)).content == BODY
    assert_exact(store.only())


@pytest.mark.parametrize("coding", ["gzip", "br", "zstd"])
def test_a_body_that_is_not_what_its_header_says(client, server, store, coding):
    server.play(Reply(headers={"content-encoding": coding}))
    with client.stream("POST", CHAT, json=REQUEST) as response:
        assert b"".join(response.iter_raw()) == BODY
    assert f"not valid {coding}" in message_of(store.only(), "body_undecodable")


def test_a_streamed_and_compressed_request(client, server, store):
    wire = gzip.compress(json.dumps(REQUEST).encode())
    client.post(CHAT, content=iter([wire[:9], wire[9:]]), headers={"content-encoding": "gzip"})
    assert server.requests[0][2] == wire
    assert_knows_the_request(store.only())


async def test_a_streamed_request_async(aclient, store):
    async def parts():
        for part in json.dumps(REQUEST).partition(","):
            yield part.encode()

    await aclient.post(CHAT, content=parts())
    assert_knows_the_request(store.only())


def test_the_user_s_hooks_may_read_the_body_or_raise(library, client, server, store):
    client.event_hooks = {"response": [library.Response.read, library.Response.raise_for_status]}
    gzipped = Reply([gzip.compress(BODY)], headers={"content-encoding": "gzip"})
    server.play(gzipped, Reply([b'{"error":{"message":"No"}}'], status=400))
    assert client.post(CHAT, json=REQUEST).content == BODY
    with pytest.raises(library.HTTPStatusError):
        client.post(CHAT, json=REQUEST)
    good, bad = store.records()
    assert_exact(good)
    assert (bad.http_status, bad.error.message) == (400, "No")


def test_attaching_twice_records_once_and_touches_no_other_client(library, options, client, store):
    streamtap.attach(client, store.ledger).post(CHAT, json=REQUEST)
    with library.Client(**options) as other:
        other.post(CHAT, json=REQUEST)
    assert codes(store.only()) == []


def test_attaching_again_changes_the_ledger(client, store, tmp_path):
    with streamtap.Ledger(tmp_path / "next", strict=True) as ledger:
        streamtap.attach(client, ledger).post(CHAT, json=REQUEST)
    assert store.so_far() == []
    assert_exact(*streamtap.read(tmp_path / "next"))


async def test_concurrent_rollouts_never_mix(aclient, store):
    async def rollout(n):
        with streamtap.labels(rollout=str(n)):
            await aclient.post(CHAT, json=REQUEST | {"seed": n})

    async with anyio.create_task_group() as tasks:
        for n in range(10):
            tasks.start_soon(rollout, n)
    pairs = sorted((r.sampling["seed"], r.labels["rollout"]) for r in store.records())
    assert pairs == [(n, str(n)) for n in range(10)]


GENERATIONS = """
    /v1/chat/completions /chat/completions/ /openai/deployments/d/chat/completions /v1/completions
    /v1/responses /gateway/anthropic/v1/messages /inference/v1/generate /generate /completion
    /infill /api/chat /api/generate /v1beta/models/g:generateContent
    /v1beta/models/g%3AstreamGenerateContent /v1/publishers/anthropic/models/c:streamRawPredict
""".split()  # noqa: SIM905
OTHERS = """
    / /v1/embeddings /v1/messages/count_tokens /v1/messages/batches /v1/responses/input_tokens
    /v1/responses/resp_1/cancel /v1/chat/completions/chatcmpl-1 /v1/threads/t/messages /tokenize
    /v1/images/generations /v1beta/models/g:countTokens /api/embed /x?next=/v1/completions
    /v1/publishers/anthropic/models/count-tokens:rawPredict
""".split()  # noqa: SIM905


def test_only_generations_are_recorded(library, store):
    transport = library.MockTransport(lambda request: library.Response(200, content=BODY))
    client = streamtap.attach(library.Client(transport=transport), store.ledger)
    for path in GENERATIONS + OTHERS:
        for method in ("POST", "GET"):
            with streamtap.labels(call=f"{method} {path}"):
                client.request(method, f"http://engine.test{path}", json=REQUEST)
    records = store.records()
    assert [record.labels["call"] for record in records] == [f"POST {p}" for p in GENERATIONS]
    assert_exact(records[0])


def test_misuse_is_named(library, store):
    with pytest.raises(streamtap.Error, match="not object"):
        streamtap.attach(object(), store.ledger)
    with pytest.raises(streamtap.Error, match="Ledger"):
        streamtap.attach(library.Client(), "runs/")
