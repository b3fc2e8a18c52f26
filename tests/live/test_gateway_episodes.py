"""The gateway's routes for the trainer, and what it does for an episode while that runs."""

import asyncio
import json

import anyio
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Mount

import streamtap
from streamtap.testing import StubEngine, StubReply
from tests.engines.serving import serve

from .apis import MESSAGES, QUESTIONS, has_failed, heard
from .disks import Disk
from .engine import ASK, CHAT
from .hosts import two_turns

pytestmark = pytest.mark.anyio

TRAINER = {"authorization": "Bearer control"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


def client_of(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://gateway:9")


@pytest.fixture
def worker(engine, store):
    return lambda **options: client_of(
        streamtap.Gateway(engine.url, store.ledger, control_key="control", **options)
    )


async def control(http, route, **fields):
    return await http.post(f"/rollouts{route}", json=fields, headers=TRAINER)


async def metrics(http):
    families = text_string_to_metric_families((await http.get("/metrics")).text)
    samples = (sample for family in families for sample in family.samples)
    return {(s.name.removeprefix("streamtap_"), *s.labels.values()): s.value for s in samples}


async def test_the_gateway_makes_the_id_and_answers_for_the_episode(engine, store):
    gateway = streamtap.Gateway(engine.url, store.ledger, control_key="control")
    http = client_of(Starlette(routes=[Mount("/llm", gateway)]))
    start = {"group": "g", "labels": {"env": "math"}}
    made = (await http.post("/llm/rollouts", json=start, headers=TRAINER)).json()
    url = made["base_url"]
    assert (url, len(made["id"])) == (f"http://gateway:9/llm/rollouts/{made['id']}", 32)
    await http.post(url + CHAT, json=ASK)
    assert (await http.get(url)).status_code == 401
    assert (await http.get(url, headers=TRAINER)).json()["status"] == "open"
    await http.post(f"{url}/finish", json={"reward": 1, "rewards": {"form": 0.5}}, headers=TRAINER)
    assert (await http.get(url, headers=TRAINER)).json() == {
        "id": made["id"],
        "status": "finished",
        "group": "g",
        "rewards": {"reward": 1, "form": 0.5},
        "calls": 1,
    }
    (rollout,) = streamtap.rollouts(store.path)
    assert rollout.labels["env"] == "math"


@pytest.mark.parametrize(
    ("route", "fields", "status"),
    [
        ("/typo/finish", {"reward": 1}, 404),
        ("", {"grop": "g"}, 400),
        ("", {"labels": {"step": 1}}, 400),
        ("", {"train": "no"}, 400),
        ("/a/start", {"sampling": [1]}, 400),
        ("/a/v1/start", {}, 404),
    ],
)
async def test_a_refused_request_leaves_no_episode(worker, store, route, fields, status):
    assert (await control(worker(), route, **fields)).status_code == status
    assert list(streamtap.rollouts(store.path)) == []


async def test_an_id_with_v1_in_it(worker, store):
    http = worker()
    url = (await control(http, "/swe/v1/7/start")).json()["base_url"]
    for base in (url, "/rollouts/swe/v1/7"):
        assert (await http.post(base + CHAT, json=ASK)).status_code == 200
    assert {record.labels["rollout"] for record in store.records()} == {"swe/v1/7"}


@pytest.mark.parametrize("id", ["task/start", "task/finish"])
async def test_an_id_that_ends_as_a_route_does_has_a_state(worker, id):
    await control(worker(), f"/{id}/start", group="g")
    shown = (await worker().get(f"/rollouts/{id}", headers=TRAINER)).json()
    assert (shown["id"], shown["status"], shown["group"]) == (id, "open", "g")


@pytest.mark.parametrize("path", QUESTIONS)
async def test_a_call_to_an_ended_episode_costs_nothing(worker, engine, store, path):
    await control(worker(), "/a/start")
    await control(worker(), "/a/finish", failed=True, retry=True)
    reply = await worker().post(f"/rollouts/a{path}", json=QUESTIONS[path])
    assert (reply.status_code, reply.json()["error"]["message"]) == (410, "This episode has ended")
    assert engine.seen == store.records() == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("same_worker", [False, True])
async def test_a_call_that_is_running_at_the_end_is_stopped(
    worker, engine, store, stream, same_worker
):
    http = worker()
    await http.post(f"/rollouts/a{CHAT}", json=ASK)
    engine.reset(StubReply("Never done", fault="stall", fault_at=1))
    running = asyncio.create_task(http.post(f"/rollouts/a{CHAT}", json=ASK | {"stream": stream}))
    while not engine.bodies():
        await asyncio.sleep(0.01)
    await control(http if same_worker else worker(), "/a/finish", reward=0)
    reply = await asyncio.wait_for(running, 10)
    assert has_failed(reply)
    assert "This episode has ended" in reply.text
    (group,) = streamtap.follow(store.path, timeout=0)
    assert [rollout.reward for rollout in group.rollouts] == [0]


@pytest.mark.parametrize(("path", "ping"), [(CHAT, ": keep-alive"), (MESSAGES, "event: ping")])
async def test_a_stream_is_kept_alive_while_it_is_held_and_while_it_is_silent(
    worker, engine, path, ping
):
    refusals = [JSONResponse({}, 503, {"retry-after": "0.3"})]
    engine.reset(StubReply("One two", fault="stall", fault_at=1, stall_seconds=0.3))
    engine.instead = lambda path, body: (body or {}).get("stream") and refusals and refusals.pop()
    http = worker(max_wait=0.5)  # a keep-alive is due after a quarter of this
    reply = await http.post(f"/rollouts/a{path}", json=QUESTIONS[path] | {"stream": True})
    before, after = reply.text.split('"O"')
    assert before.startswith(ping)
    assert ping in after
    assert heard(reply) == ("", "One two")


async def test_a_stream_that_was_begun_for_its_keep_alives_fails_in_an_event(worker, engine):
    busy = JSONResponse({"error": {"message": "Paused"}}, 503)
    engine.instead = lambda path, body: (body or {}).get("stream") and busy
    reply = await worker(max_wait=0.4).post(f"/rollouts/a{CHAT}", json=ASK | {"stream": True})
    assert reply.status_code == 200
    assert json.loads(reply.text.rpartition("data: ")[2])["error"]["message"] == "Paused"


async def test_metrics(worker, engine, store):
    faults = iter([StubReply("One two three", fault="abort", fault_at=2)])
    engine.reset(lambda body: next(faults, "One two three") if body.get("stream") else None)
    refusals = [JSONResponse({}, 429, {"retry-after": "0.3"})]
    engine.instead = lambda path, body: (body or {}).get("stream") and refusals and refusals.pop()
    http = worker()
    await control(http, "/a/start")
    calling = asyncio.create_task(http.post(f"/rollouts/a{CHAT}", json=ASK | {"stream": True}))
    while not (await metrics(http))["held_calls",]:
        assert not calling.done()
        await asyncio.sleep(0.01)
    await calling
    for _ in range(2):
        await control(http, "/a/finish", reward=1)
    found, usage = await metrics(http), store.only().usage
    assert [found["episodes_total", s] for s in ("started", "finished", "failed")] == [1, 1, 0]
    assert (found["held_calls",], found["calls_held_total",]) == (0, 1)
    assert found["aborts_total", "continued"] == 1
    assert found["tokens_total", "prompt"] == usage.prompt_tokens
    assert found["tokens_total", "completion"] == usage.completion_tokens


async def test_a_router_gets_one_key_for_all_of_a_rollouts_requests(worker, engine):
    http, keys = worker(), []
    for rollout in ("a", "é", "a"):
        engine.reset()
        own = {"x-session-id": "chosen by the agent"}
        await two_turns(
            lambda body, r=rollout, h=own: http.post(f"/rollouts/{r}{CHAT}", json=body, headers=h)
        )
        assert any(path != CHAT for path, _, _ in engine.seen)
        (key,) = {
            seen[n] for _, seen, _ in engine.seen for n in (b"x-session-id", b"x-smg-routing-key")
        }
        keys.append(key)
    assert keys[0] == keys[2] != keys[1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("server", ["gateway", "steering middleware", "plain middleware"])
@pytest.mark.parametrize("agent_stays", [False, True])
async def test_a_turn_that_is_stored_counts_only_once_it_is_known_to_be_served(
    engine, server, stream, agent_stays
):
    def app_of(ledger):
        if server == "gateway":
            return streamtap.Gateway(engine.url, ledger)
        steering = {"ask": "vllm"} if server == "steering middleware" else {}
        return streamtap.TapMiddleware(
            StubEngine(), ledger, labels=lambda scope: {"rollout": "r"}, **steering
        )

    def write_and_hang(marks, records):
        Disk.write(disk, marks, records)
        if records:
            disk.storing.set()
            assert disk.go_on.wait(20)

    def followed(**options):
        groups = streamtap.follow(disk, timeout=0.05, **options)
        return [(len(group.rollouts), group.dropped) for group in groups]

    engine.reset("Hello")
    disk = Disk()
    disk.write = write_and_hang
    with streamtap.Ledger(disk, commit_timeout=20) as ledger, serve(app_of(ledger)) as url:
        async with httpx.AsyncClient(base_url=url, headers={"x-rollout": "r"}) as http:
            question = streamtap.with_token_flags(ASK | {"stream": stream}, "vllm")
            calling = asyncio.create_task(http.post(CHAT, json=question))
            await asyncio.to_thread(disk.storing.wait, 10)
            with streamtap.Ledger(Disk(disk)) as another_workers:
                await another_workers.episode(rollout="r").afinish()
            assert followed() == []
            # This is all that a kill would leave.
            assert followed(abandon_after=0.001) == [(0, {"r": "incomplete_rollout"})]
            if not agent_stays:
                calling.cancel()
                with anyio.fail_after(10):
                    while ledger.stats().queued < 2:  # until its leaving has been heard of
                        await anyio.sleep(0.01)
            disk.go_on.set()
            await asyncio.wait([calling])
    (group,) = streamtap.follow(disk, timeout=0)
    assert len(streamtap.rows(group.rollouts)) == agent_stays
    assert "incomplete_rollout" not in group.dropped.values()
