"""`TapMiddleware`, driven message by message."""

import gzip
import json

import anyio
import brotli
import httpx
import pytest
import zstandard
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import StreamingResponse
from starlette.routing import Route

import streamtap
from streamtap import TapMiddleware
from streamtap.testing import StubEngine
from tests.corpus import capture, codes

from .asgi import app_sending, call, response
from .engine import ASK
from .streams import BODY, EVENTS, REQUEST, SECRET, Store, assert_cut, assert_exact, message_of

pytestmark = pytest.mark.anyio

HALF = response(EVENTS[:3])[:-1]


def rollout_header(scope):
    return {"rollout": dict(scope["headers"])[b"x-rollout"].decode(), "unset": None}


async def test_each_message_passes_at_once_and_as_it_is(store):
    messages, seen = response(), []

    async def app(scope, receive, send):
        assert json.loads((await receive())["body"] + (await receive())["body"]) == REQUEST
        for message in messages:
            await send(message)
            assert seen[-1] is message

    await call(TapMiddleware(app, store.ledger), on_send=seen.append)
    assert seen == response()
    assert_exact(record := store.only())
    assert record.conversation == capture(BODY, request=REQUEST).conversation
    assert (record.labels["side"], record.http_status) == ("served", 200)


async def test_an_app_that_never_reads_the_request(store):
    await call(TapMiddleware(StreamingResponse(iter(EVENTS)), store.ledger))
    assert_exact(store.only())


async def test_compressed_both_ways_with_headers_that_can_be_read_only_once(store):
    coding = [(b"Content-Encoding", b"gzip")]
    messages = response([gzip.compress(BODY)])
    messages[0]["headers"] = iter(coding)
    body = gzip.compress(json.dumps(REQUEST).encode())
    sent = await call(TapMiddleware(app_sending(messages), store.ledger), body=body, headers=coding)
    assert (list(sent[0]["headers"]), sent[1:]) == (coding, messages[1:])
    assert_exact(record := store.only())
    assert record.conversation == capture(BODY, request=REQUEST).conversation


@pytest.mark.parametrize(
    ("coding", "compress"),
    [
        (b"gzip", gzip.compress),
        (b"zstd", zstandard.compress),
        (b"br", lambda text: brotli.compress(text, quality=1)),
    ],
)
@pytest.mark.parametrize(
    "text", [b" " * (8 << 20), b'{"messages":[%s{}]}' % (b"{}," * 50_000)], ids=["bytes", "values"]
)
async def test_a_request_that_expands_too_far(store, coding, compress, text):
    app = TapMiddleware(app_sending(response()), store.ledger)
    await call(app, body=compress(text), headers=[(b"content-encoding", coding)])
    assert_exact(record := store.only())
    assert "expands" in message_of(record, "request_unreadable")


async def test_an_error_status_and_a_request_that_is_not_json(store):
    await call(TapMiddleware(app_sending(response([b"No"], status=400)), store.ledger), body=b"{{")
    record = store.only()
    assert (record.status, record.http_status) == ("error", 400)
    assert "request_unreadable" in codes(record)


@pytest.mark.parametrize("messages", [[], HALF], ids=["at once", "midway"])
async def test_an_app_that_raises(store, messages):
    error = RuntimeError(SECRET)

    async def fail(receive):
        raise error

    with pytest.raises(RuntimeError) as raised:
        await call(TapMiddleware(app_sending(messages, fail), store.ledger))
    assert raised.value is error
    assert [record.status for record in store.so_far()] == ["truncated"]
    assert "RuntimeError" in message_of(store.only(), "stream_interrupted")


async def test_a_client_that_leaves(store):
    async def go_on_regardless(scope, receive, send):
        await app_sending(HALF, lambda receive: receive())(scope, receive, send)
        for message in response()[len(HALF) :]:
            await send(message)

    await call(TapMiddleware(go_on_regardless, store.ledger), leave=True)
    assert_cut(record := store.only())
    assert "disconnected" in message_of(record, "stream_interrupted")


async def test_a_client_that_left_is_noticed_though_the_app_never_asks(store):
    async def slow(scope, receive, send):
        await app_sending([], lambda receive: anyio.sleep(0.01))(scope, receive, send)
        for message in response():
            await send(message)
        assert (await receive())["type"] == "http.disconnect"  # it is still there for the app

    await call(TapMiddleware(slow, store.ledger), leave=True)
    assert codes(store.only()) == ["client_left"]


async def no_lifespan(scope, receive, send):
    assert scope["type"] == "http"


async def takes_it_for_a_request(scope, receive, send):
    await app_sending(response())(scope, receive, send)


@pytest.mark.parametrize("living", [Starlette(), no_lifespan, takes_it_for_a_request])
async def test_shutdown_stores_the_apps_running_calls_and_no_other(tmp_path, living):
    async def app(scope, receive, send):
        async def go_on(receive):
            upstream = streamtap.Recording(store.ledger)
            upstream.feed(b"".join(EVENTS[:3]))
            running.set()
            await anyio.sleep_forever()

        await (app_sending(HALF, go_on) if scope["type"] == "http" else living)(
            scope, receive, send
        )

    async def receive():
        await running.wait()
        return {"type": phases.pop(0)}

    async def send(message):
        stored[message["type"]] = store.so_far()

    store = Store(tmp_path / "ledger", commit_timeout=0)
    running, phases, stored = anyio.Event(), ["lifespan.startup", "lifespan.shutdown"], {}
    tapped, other = TapMiddleware(app, store.ledger), streamtap.Recording(store.ledger)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call, tapped)
        await tapped({"type": "lifespan"}, receive, send)
        tasks.cancel_scope.cancel()
    assert list(stored) == ["lifespan.startup.complete", "lifespan.shutdown.complete"]
    served, upstream = stored["lifespan.shutdown.complete"]
    assert_cut(served)
    assert_cut(upstream)
    other.feed(BODY)
    assert_exact(other.close())
    assert len(store.records()) == 3


async def test_with_no_ledger_it_reads_the_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("STREAMTAP_LEDGER", raising=False)
    with pytest.raises(streamtap.Error, match="STREAMTAP_LEDGER"):
        TapMiddleware(StubEngine())
    monkeypatch.setenv("STREAMTAP_LEDGER", str(tmp_path))
    monkeypatch.setenv("STREAMTAP_ASK", "vllm")
    body = json.dumps(ASK).encode()
    await call(TapMiddleware(app=StubEngine()), body=body, headers=[(b"x-rollout", b"7")])
    (record,) = streamtap.read(tmp_path, rollout="7")
    assert record.choices[0].verdict == "exact"


async def test_a_send_that_fails(store):
    def hang_up(message):
        if message.get("body") == EVENTS[2]:
            raise BrokenPipeError

    with pytest.raises(BrokenPipeError):
        await call(TapMiddleware(app_sending(response()), store.ledger), on_send=hang_up)
    assert_cut(store.only())


async def test_cancellation(store):
    with anyio.move_on_after(0.01) as scope:
        await call(TapMiddleware(app_sending(HALF, lambda receive: receive()), store.ledger))
    assert scope.cancelled_caught
    assert_cut(store.only())


@pytest.mark.parametrize(
    "scope",
    [
        {"type": "websocket", "path": "/v1/responses"},
        {"type": "http", "method": "GET", "path": "/v1/responses"},
        {"type": "http", "method": "POST", "path": "/v1/embeddings"},
    ],
)
async def test_everything_else_is_left_alone(store, scope):
    given = []

    async def app(*arguments):
        given.extend(arguments)

    await TapMiddleware(app, store.ledger, labels=rollout_header)(scope, "receive", "send")
    assert given == [scope, "receive", "send"]
    assert store.so_far() == []


async def test_wrapping_twice_records_once(store):
    await call(TapMiddleware(TapMiddleware(app_sending(response()), store.ledger), store.ledger))
    assert_exact(store.only())


async def test_an_inner_one_that_steers_is_not_passed_over(store):
    inner = TapMiddleware(StubEngine(), store.ledger, ask="vllm")
    await call(TapMiddleware(inner, store.ledger), body=json.dumps(ASK).encode())
    assert sorted(record.choices[0].verdict for record in store.records()) == ["absent", "exact"]
    assert streamtap.audit(store.path).samples == 1


@pytest.mark.parametrize("ask", [None, "vllm"])
async def test_between_starlettes_own_middleware(store, ask):
    def wrapped(app):
        return BaseHTTPMiddleware(GZipMiddleware(app, 1), lambda request, on: on(request))

    app = wrapped(TapMiddleware(wrapped(StubEngine("Hello")), store.ledger, ask=ask))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        reply = await client.post("http://app/v1/chat/completions", json=ASK)
    assert reply.json()["choices"][0]["message"]["content"] == "Hello"
    assert (store.only().status, codes(store.only())) == ("complete", [])


async def test_both_sides_share_the_exchange_and_the_labels(server, store):
    client = streamtap.attach(httpx.AsyncClient(base_url=server.url), store.ledger)

    async def body():  # Starlette runs this in a task of its own
        async with client.stream("POST", "/v1/chat/completions", json=REQUEST) as upstream:
            async for chunk in upstream.aiter_bytes():
                yield chunk

    async def endpoint(request):
        await request.body()
        return StreamingResponse(body())

    app = Starlette(
        routes=[Route("/v1/chat/completions", endpoint, methods=["POST"])],
        middleware=[Middleware(TapMiddleware, store.ledger, labels=rollout_header)],
    )
    async with client, anyio.create_task_group() as tasks:
        for name in (b"a", b"b"):
            tasks.start_soon(lambda name=name: call(app, headers=[(b"x-rollout", name)]))
    labels = [record.labels for record in store.records()]
    exchanges = {label["rollout"]: label["exchange"] for label in labels}
    assert exchanges["a"] != exchanges["b"]
    assert sorted(labels, key=lambda label: (label["rollout"], label["side"])) == [
        {"rollout": name, "exchange": exchanges[name], "side": side}
        for name in "ab"
        for side in ("served", "upstream")
    ]


async def test_a_tap_inside_is_upstream_and_one_after_is_not(store):
    async def convert(receive):
        list(streamtap.tap(EVENTS, store.ledger))

    await call(TapMiddleware(app_sending([], convert), store.ledger))
    list(streamtap.tap(EVENTS, store.ledger))
    served, upstream, after = sorted(store.records(), key=lambda record: record.id)
    assert upstream.labels == served.labels | {"side": "upstream"}
    assert after.labels == {}


@pytest.mark.parametrize("labels", [rollout_header, lambda scope: {"n": 1}, lambda scope: "n"])
async def test_a_labels_function_that_fails(tmp_path, caplog, labels):
    store = Store(tmp_path / "ledger", strict=False)
    with pytest.raises(streamtap.Error, match="labels function"):
        await call(TapMiddleware(app_sending([]), store.ledger, labels=labels, strict=True))
    app = TapMiddleware(app_sending(response()), store.ledger, labels=labels)
    assert await call(app) == await call(app) == response()
    assert [codes(record) for record in store.records()] == [["labels_failed"]] * 2
    assert len(caplog.records) == 1


def test_misuse_is_named(store):
    with pytest.raises(streamtap.Error, match="Ledger"):
        TapMiddleware(app_sending([]), "runs/")
    with pytest.raises(streamtap.Error, match="function"):
        TapMiddleware(app_sending([]), store.ledger, labels={"rollout": "7"})
