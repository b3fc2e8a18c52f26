"""`ask=` and `supply=` do the same in every host. `tests/engines` has what they decide."""

import gzip
import json

import anthropic
import anyio
import httpx
import openai
import pytest
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import JSONResponse

import streamtap
from streamtap.testing import StubEngine

from .engine import ASK, CHAT, hanging
from .hosts import DRIFTING, async_client, two_turns
from .streams import SECRET

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def payloads(reply):
    """Each one's fields that have a value, but for its id."""

    def said(pairs):
        return {name: value for name, value in pairs if value is not None and name != "id"}

    lines = [line.removeprefix("data: ") for line in reply.text.splitlines() if "{" in line]
    return [json.loads(line, object_pairs_hook=said) for line in lines]


@pytest.mark.parametrize("stream", [True, False])
async def test_the_record_is_exact_and_the_caller_gets_what_it_asked_for(
    host, engine, store, stream
):
    async with httpx.AsyncClient() as plain:
        unsteered = await plain.post(engine.url + CHAT, json=ASK | {"stream": stream})
    async with host(ask="auto") as call:
        assert payloads(await call(ASK | {"stream": stream})) == payloads(unsteered)
        (record,) = store.so_far()
    assert (record.choices[0].verdict, record.choices[0].aligned) == ("exact", True)
    assert (record.supply, record.findings) == (None, ())
    assert all(seen[b"authorization"].endswith(SECRET.encode()) for _, seen, _ in engine.seen[1:])


@pytest.mark.parametrize(("supply", "kind"), [(True, "extends"), (False, "drifted")])
async def test_supply_prevents_drift_and_stages_see_what_came_of_it(
    host, engine, store, supply, kind
):
    class Note:
        def feed(self, record):
            noted.append(record.supply)
            return [record]

        def close(self):
            return []

    noted = []
    engine.reset(DRIFTING)
    async with host(ask="vllm", supply=supply, stages=lambda line: [*line, Note()]) as call:
        await two_turns(call)
    (rollout,) = streamtap.rollouts(store.records())
    assert [link.kind for link in rollout.links][1:] == [kind]
    assert noted[1] == ("supplied" if supply else None)


@pytest.mark.parametrize("render", [JSONResponse({}, 404), JSONResponse({"token_ids": "?"})])
async def test_a_render_that_will_never_work_does_not_fail_the_call(host, engine, store, render):
    engine.reset(DRIFTING)
    engine.instead = lambda path, body: None if path in (CHAT, "/v1/models") else render
    async with host(ask="vllm", supply=True) as call:
        assert (await two_turns(call)).json()["choices"][0]["message"]["content"] == "Hello world"
    second = max(store.records(), key=lambda record: record.id)
    assert second.choices[0].verdict == "exact"
    assert second.supply not in ("supplied", "ignored", None)


@pytest.mark.parametrize("status", [400, 413])
async def test_ids_that_the_engine_refuses_are_left_out_and_leave_no_second_record(
    host, engine, store, status
):
    engine.reset(DRIFTING)
    refusal = JSONResponse({"error": {"message": "No"}}, status)
    engine.instead = lambda path, body: refusal if "kv_transfer_params" in (body or {}) else None
    async with host(ask="vllm", supply=True) as call:
        assert (await two_turns(call)).status_code == 200
    first, second = sorted(store.records(), key=lambda record: record.id)
    assert (first.status, second.status, second.supply) == ("complete", "complete", "ids_refused")


async def test_an_error_of_the_callers_own_reaches_it_once(host, engine, store):
    engine.instead = lambda path, body: JSONResponse({"error": {"message": "Too long"}}, 400)
    async with host(ask="vllm") as call:
        reply = await call(ASK)
    assert (reply.status_code, reply.json()["error"]["message"]) == (400, "Too long")
    assert engine.bodies()[-1] == ASK
    assert (store.only().http_status, store.only().error.message) == (400, "Too long")


async def test_compression_both_ways(host, engine, store):
    def insisting(path, body):
        async def app(scope, receive, send):
            scope = scope | {"headers": [(b"accept-encoding", b"gzip")]}
            await GZipMiddleware(engine.stub, minimum_size=1)(scope, receive, send)

        return app

    engine.instead = insisting
    async with host(ask="vllm") as call:
        reply = await call(ASK, encode=gzip.compress, headers={"content-encoding": "gzip"})
    assert reply.json()["choices"][0].get("token_ids") is None
    assert store.only().choices[0].verdict == "exact"


async def test_messages_go_through_chat(host, engine, store):
    engine.reset("Hello there.")
    async with host(ask="vllm") as call:
        reply = await call(ASK | {"max_tokens": 50}, "/v1/messages")
    assert reply.json()["content"] == [{"type": "text", "text": "Hello there."}]
    assert StubEngine.decode(store.only().choices[0].token_ids) == "Hello there.<|end|>"


async def test_the_sdks_need_no_change(engine, store):
    engine.reset(DRIFTING)
    gpt = openai.AsyncOpenAI(base_url=engine.url + "/v1", api_key=SECRET)
    claude = anthropic.AsyncAnthropic(base_url=engine.url, api_key=SECRET)
    turns = list(ASK["messages"])
    async with (
        streamtap.attach(gpt, store.ledger, supply=True),
        streamtap.attach(claude, store.ledger, supply=True),
    ):
        with streamtap.labels(rollout="r"):
            stream = await gpt.chat.completions.create(**ASK, stream=True)
            text = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
        for _ in range(2):
            with streamtap.labels(rollout="s"):
                async with claude.messages.stream(model="stub", messages=turns, max_tokens=50) as s:
                    said = await s.get_final_text()
            turns += [{"role": "assistant", "content": said}, {"role": "user", "content": "And?"}]
    assert text == said == "Hello world"
    store.records()
    assert streamtap.audit(store.path).trainable_share == 1
    assert sum(record.supply == "supplied" for record in store.records()) == 1


def test_hooks_that_read_and_raise_and_a_request_that_is_sent_twice(engine, store):
    refusal = JSONResponse({"error": {"message": "No"}}, 400)
    engine.instead = lambda path, body: refusal if body.get("return_weight_versions") else None
    hooks = {"response": [httpx.Response.read, httpx.Response.raise_for_status]}
    with streamtap.attach(httpx.Client(event_hooks=hooks), store.ledger, ask="vllm") as client:
        parts = iter([json.dumps(ASK).encode()])
        request = client.build_request("POST", engine.url + CHAT, content=parts)
        for _ in range(2):
            reply = client.send(request)
            assert reply.json()["choices"][0].get("token_ids") is None
            assert json.loads(reply.request.content) == ASK
    assert [record.choices[0].verdict for record in store.records()] == ["exact"] * 2


async def test_a_call_that_is_cancelled_while_it_is_planned_has_its_record(engine, store):
    engine.instead = lambda path, body: hanging
    async with async_client(engine, store.ledger, ask="auto") as post:
        with anyio.move_on_after(0.05):
            await post(CHAT, json=ASK)
    assert (store.only().status, engine.bodies()) == ("truncated", [])


@pytest.mark.parametrize("options", [{"ask": "vlm"}, {"supply": "yes"}, {"stages": []}])
def test_options_are_checked_at_once(store, options):
    for make in (streamtap.attach, streamtap.TapMiddleware):
        with pytest.raises(streamtap.Error, match=next(iter(options))):
            make(httpx.Client(), store.ledger, **options)
