"""`examples/proxy.py` under uvicorn, with the openai SDK in front of it."""

import httpx
import openai
import pytest

from examples import proxy
from streamtap.testing import StubEngine
from tests.engines.serving import serve

from .server import Reply
from .streams import BODY, EVENTS, REQUEST, SECRET, assert_cut

ASK = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


def proxying(upstream, store):
    return serve(proxy.recorded(proxy.relay(proxy.connect(upstream)), store.ledger))


@pytest.mark.parametrize("stream", [True, False])
def test_an_agent_that_asks_for_no_ids_is_recorded_exactly(store, stream):
    with (
        serve(StubEngine("Hello there, friend.")) as engine,
        proxying(engine, store) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key=SECRET) as client,
    ):
        reply = client.chat.completions.create(
            **ASK, stream=stream, extra_headers={"x-rollout": "7"}
        )
        parts = (
            [c.delta for e in reply for c in e.choices] if stream else [reply.choices[0].message]
        )
        (record,) = store.so_far()
    (choice,) = record.choices
    assert "".join(part.content or "" for part in parts) == choice.text == "Hello there, friend."
    assert (choice.verdict, choice.aligned, record.labels["rollout"]) == ("exact", True, "7")
    assert StubEngine.decode(choice.token_ids).startswith(choice.text)
    assert store.only() == record


def test_a_client_that_leaves_stops_the_engine(server, store):
    server.play(Reply([b"".join(EVENTS[:3])], ending="stall"))
    with (
        proxying(server.url, store) as url,
        openai.OpenAI(base_url=url + "/v1", api_key="-") as sdk,
    ):
        with sdk.chat.completions.create(**ASK, stream=True) as stream:
            next(stream)
        assert server.client_left.wait(10)
    assert_cut(store.only())


def test_failures_are_answered_and_recorded(server, store):
    server.play(Reply(ending="mute"))
    with proxying(server.url, store) as url:
        assert httpx.post(f"{url}/v1/chat/completions", json=ASK).status_code == 502
        assert httpx.post(f"{url}/v1/chat/completions", content=b"[").status_code == 400
    assert [(r.status, r.http_status) for r in store.records()] == [("error", 502), ("error", 400)]


def test_labels_do_not_leak_to_a_connection_s_next_request(server, store):
    large = REQUEST | {"user": "x" * 500_000}  # makes uvicorn pause reading, and resume in the app
    with proxying(server.url, store) as url, httpx.Client(base_url=url) as client:
        for headers in ({"x-rollout": "7"}, {}):
            assert client.post("/v1/chat/completions", json=large, headers=headers).content == BODY
    assert [record.labels.get("rollout") for record in store.records()] == ["7", None]
