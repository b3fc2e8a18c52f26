"""In a rollout, a trouble that passes makes a steered call wait, and never costs it its sample."""

import asyncio
import itertools
from contextlib import contextmanager, suppress

import anyio
import httpx
import pytest
from starlette.responses import JSONResponse, Response

import streamtap
from streamtap.testing import StubReply
from tests.engines.serving import serve

from .apis import MESSAGES, QUESTIONS, has_failed, heard, trained
from .disks import Disk
from .engine import ASK, CHAT, hanging
from .hosts import (
    DRIFTING,
    async_client,
    gateway,
    middleware,
    open_host,
    session,
    sync_client,
    two_turns,
)
from .server import Reply
from .streams import REQUEST, assert_exact

pytestmark = pytest.mark.anyio

PAUSED = {"error": {"message": "Generation is paused", "code": 503}}
PAUSED_STREAM = Response(  # as vLLM 0.36 answers, with status 200
    b'data: {"error":{"message":"Generation is paused","code":503}}\n\ndata: [DONE]\n\n',
    media_type="text/event-stream",
)


@pytest.fixture
def anyio_backend():
    return "asyncio"


def first(count, answer, where):
    """For `engine.instead`: `answer`, to the first `count` requests that `where` picks."""
    seen = itertools.count()
    return lambda path, body: answer if where(path, body) and next(seen) < count else None


def is_generation(path, body):
    return path == CHAT and body.get("messages", [{}])[0].get("content") == "Hi"


def is_render(path, body):
    return path.endswith(("/render", "/tokenize"))


@contextmanager
def ledger_on(disk):
    with suppress(streamtap.Error), streamtap.Ledger(disk) as ledger:  # `close` reports losses
        yield ledger


@pytest.mark.parametrize(
    ("stream", "answer"),
    [(False, JSONResponse(PAUSED, 429)), (False, JSONResponse({}, 500)), (True, PAUSED_STREAM)],
)
async def test_a_busy_engine_is_waited_for(host, engine, store, stream, answer):
    engine.reset("Hello")
    engine.instead = first(2, answer, is_generation)
    async with host(ask="vllm") as call:
        assert heard(await call(ASK | {"stream": stream})) == ("", "Hello")
    assert trained([store.only()]) == ["Hello<|end|>"]


async def test_a_pause_outlasts_any_count_of_tries(engine, store):
    engine.reset("Hello")
    refusal = JSONResponse(PAUSED, 503, {"retry-after": "0"})
    engine.instead = lambda path, body: is_generation(path, body) and next(answers, None)
    answers = iter([refusal, *[PAUSED_STREAM] * 8])
    async with open_host(middleware, engine, store.ledger, ask="vllm") as call:
        assert heard(await call(ASK | {"stream": True})) == ("", "Hello")


@pytest.mark.parametrize("where", [is_generation, is_render])
async def test_past_the_limit_a_call_fails_with_a_status_that_sdks_retry(
    host, engine, store, where
):
    engine.instead = first(1000, JSONResponse(PAUSED, 503), where)
    async with host(ask="vllm", max_wait=0.2) as call:
        reply = await call(QUESTIONS[MESSAGES], MESSAGES)
    assert (reply.status_code, reply.json()["type"]) == (503, "error")
    assert (store.only().status, store.only().http_status) == ("error", 503)


async def test_an_episode_whose_agent_gave_up_on_a_paused_engine_is_not_trained_on(engine, store):
    async with (
        store.ledger.episode(rollout="r") as episode,
        open_host(gateway, engine, store.ledger, max_wait=0.1) as call,
    ):
        await call(ASK)
        engine.instead = first(1000, JSONResponse(PAUSED, 503), lambda path, body: path == CHAT)
        assert (
            await call(ASK | {"messages": [{"role": "user", "content": "More"}]})
        ).status_code == 503
        episode.reward(0)
    (group,) = streamtap.follow(store.path, timeout=0)
    assert group.dropped == {"r": "interrupted"}


async def test_outside_a_rollout_the_caller_hears_of_it_at_once(engine, store):
    engine.instead = first(1, JSONResponse(PAUSED, 503), is_generation)
    async with async_client(engine, store.ledger, ask="vllm") as post:
        assert (await post(CHAT, json=ASK)).json() == PAUSED


async def test_a_refused_render_does_not_end_supply(host, engine, store):
    engine.reset(DRIFTING)
    engine.instead = first(
        4, JSONResponse(PAUSED, 503), lambda p, b: is_render(p, b) and len(b["messages"]) > 1
    )
    async with host(ask="vllm", supply=True) as call:
        await two_turns(call)
    assert [record.supply for record in store.records()] == ["first_turn", "supplied"]


async def test_a_render_that_never_comes_fails_the_call_and_does_not_degrade_it(
    host, engine, store
):
    engine.instead = first(1000, hanging, is_render)
    async with host(ask="vllm", max_wait=0.2) as call:
        assert (await call(QUESTIONS[MESSAGES], MESSAGES)).status_code == 503
    assert not any(is_generation(path, body) for path, _, body in engine.seen)


async def test_only_so_many_calls_render_at_once(engine, store):
    running = peak = 0

    async def slow(scope, receive, send):
        nonlocal running, peak
        peak = max(peak, running := running + 1)
        await anyio.sleep(0.1)
        running -= 1
        await engine.stub(scope, receive, send)

    engine.instead = first(1000, slow, is_render)
    async with open_host(middleware, engine, store.ledger, ask="vllm") as call:
        await asyncio.gather(*(call(QUESTIONS[MESSAGES], MESSAGES) for _ in range(40)))
    assert 1 < peak <= 16
    assert [record.choices[0].verdict for record in store.records()] == ["exact"] * 40


@pytest.mark.parametrize("kind", [sync_client, async_client, session, gateway])
async def test_a_connection_that_is_dropped_before_any_reply_is_made_again(kind, server, store):
    async with open_host(kind, server, store.ledger, ask="dynamo") as call:
        server.play(Reply(ending="mute"), Reply())
        assert not has_failed(await call(REQUEST))
    assert_exact(store.only())


@pytest.mark.parametrize("stream", [False, True])
async def test_an_engine_that_says_nothing_fails_the_call(engine, store, stream):
    engine.reset(StubReply("One two three", fault="stall"))
    async with open_host(gateway, engine, store.ledger, ask="vllm", max_silence=0.2) as call:
        reply = await call(ASK | {"stream": stream})
    assert has_failed(reply)
    assert "said nothing for 0.2 s" in reply.text
    assert store.only().status == "error"


# The disk


@pytest.mark.parametrize("stream", [False, True])
async def test_a_turn_is_not_served_until_it_is_stored(host, engine, stream):
    (disk := Disk()).hang_on_first_record()
    with streamtap.Ledger(disk, commit_timeout=0) as ledger:
        async with host(ledger=ledger, ask="vllm") as call:
            calling = asyncio.create_task(call(ASK | {"stream": stream}))
            await asyncio.to_thread(disk.storing.wait, 10)
            await asyncio.sleep(0.05)
            assert not calling.done()
            disk.go_on.set()
            assert not has_failed(await calling)
            assert len(trained(disk.read())) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("only_records", [False, True])
async def test_a_turn_that_cannot_be_stored_fails(host, engine, stream, only_records):
    def full(marks, records):
        if records or not only_records:
            raise OSError(28, "No space left on device")

    engine.reset("Hello")
    (disk := Disk()).before_write = full
    with ledger_on(disk) as ledger:
        async with host(ledger=ledger, ask="vllm") as call:
            reply = await call(QUESTIONS[MESSAGES] | {"stream": stream}, MESSAGES)
    assert has_failed(reply)
    assert "message_stop" not in reply.text
    assert only_records or reply.status_code == 503


async def test_a_turn_that_is_stored_after_its_call_failed_is_not_trained_on(host, engine):
    (disk := Disk()).hang_on_first_record()
    with streamtap.Ledger(disk, commit_timeout=0) as ledger:
        async with host(ledger=ledger, ask="vllm", max_wait=0.2) as call:
            assert (await call(ASK)).status_code == 503
        disk.go_on.set()
    assert any(record.status == "complete" for record in disk.read())
    assert trained(disk.read()) == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", QUESTIONS)
@pytest.mark.parametrize("through_gateway", [False, True])
async def test_a_reply_whose_agent_left_while_it_was_stored(engine, path, stream, through_gateway):
    engine.reset("Lost")
    (disk := Disk()).hang_on_first_record()
    question = QUESTIONS[path] | {"stream": stream}
    with streamtap.Ledger(disk) as ledger, serve(streamtap.Gateway(engine.url, ledger)) as url:
        http = httpx.AsyncClient(base_url=f"{url}/rollouts/r" if through_gateway else engine.url)
        async with http if through_gateway else streamtap.attach(http, ledger, ask="vllm"):
            with streamtap.labels(rollout="r"):
                leaving = asyncio.create_task(http.post(path, json=question))
                await asyncio.to_thread(disk.storing.wait, 10)
                leaving.cancel()
                with anyio.fail_after(10):
                    while ledger.stats().queued < 2:  # until its leaving has been heard of
                        await anyio.sleep(0.01)
                disk.go_on.set()
                engine.reset("Received")
                await http.post(path, json=question)
    assert trained(disk.read()) == ["Received<|end|>"]


# With no `ask`


async def test_an_episodes_sampling_steers_a_host_that_only_taps(host, engine, store):
    await anyio.to_thread.run_sync(
        lambda: store.ledger.episode(rollout="r", sampling={"temperature": 1})
    )
    async with host(ask=None) as call:
        await call(ASK | {"temperature": 0.2})
    assert engine.bodies()[-1]["temperature"] == 1
