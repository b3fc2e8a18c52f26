"""An abort never reaches the agent as an answer."""

import json
from dataclasses import replace

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.responses import JSONResponse, Response

import streamtap
from streamtap.testing import StubEngine, StubReply

from .apis import MESSAGES, QUESTIONS, has_failed, heard, payloads_of, trained
from .disks import Disk
from .engine import ASK, CHAT
from .hosts import async_client, gateway, middleware, open_host

pytestmark = pytest.mark.anyio

ANSWER = StubReply("It is naïve: a 🦩 will not do.", reasoning="Let me think about it.")
SAID = f"<think>{ANSWER.reasoning}</think>{ANSWER.text}<|end|>"
COUNT = len(StubEngine.encode(SAID))
TOOLS = [{"type": "function", "function": {"name": "ls"}}]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def aborting(reply, *places):
    """A script that aborts each leg after so many tokens, and then loads new weights."""
    places, version = list(places), 0

    def script(body):
        nonlocal version
        if body["messages"][0]["content"] != "Hi":
            return None  # a trial of the server
        version += 1
        fault = {"fault": "abort", "fault_at": places.pop(0)} if places else {}
        return replace(reply, weight_versions={0: f"v{version}"}, **fault)

    return script


def uninterrupted(reply):
    """The choice that the engine samples if nothing aborts it, by way of no steering."""
    capture = streamtap.Capture(request=ASK)

    async def ask():
        transport = httpx.ASGITransport(StubEngine(reply))
        async with httpx.AsyncClient(transport=transport, base_url="http://a") as http:
            body = streamtap.with_token_flags(ASK, "vllm")
            capture.feed((await http.post(CHAT, json=body)).content)
        return capture.close().choices[0]

    return ask()


def legs(engine):
    return [body for body in engine.bodies() if body["messages"][0]["content"] == "Hi"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", QUESTIONS)
async def test_a_reply_is_continued_from_its_own_ids(host, engine, store, path, stream):
    places = 4, len(StubEngine.encode(f"<think>{ANSWER.reasoning}</think>It is")) - 4
    engine.reset(aborting(ANSWER, *places))
    async with host(ask="vllm") as call:
        reply = await call(QUESTIONS[path] | {"stream": stream}, path)
    assert heard(reply) == (ANSWER.reasoning, ANSWER.text)
    assert len({each["id"] for each in payloads_of(reply) if "id" in each}) <= 1
    assert "abort" not in reply.text
    assert path == CHAT or f'"output_tokens":{COUNT}' in reply.text

    record, true = store.only(), await uninterrupted(ANSWER)
    (choice,) = record.choices
    assert (choice.token_ids, choice.logprobs) == (true.token_ids, true.logprobs)
    assert (choice.verdict, record.findings) == ("exact", ())
    assert record.prompt_token_ids == true.prompt_token_ids
    assert (record.usage.prompt_tokens, record.usage.completion_tokens) == (
        len(true.prompt_token_ids),
        COUNT,
    )
    spans = [(span.version, span.end) for span in choice.weight_versions]
    assert spans == [("v1", places[0]), ("v2", sum(places)), ("v3", COUNT)]


@settings(max_examples=15, deadline=None)
@given(
    places=st.lists(st.integers(0, COUNT), max_size=3),
    stream=st.booleans(),
    limit=st.integers(5, COUNT + 3),
)
async def test_wherever_it_is_aborted_it_is_the_reply_that_it_would_have_been(
    places, stream, limit
):
    async def run(*places):
        disk = Disk()
        with streamtap.Ledger(disk, strict=True) as ledger:
            async with open_host(
                middleware, StubEngine(aborting(ANSWER, *places)), ledger, ask="vllm"
            ) as call:
                reply = await call(ASK | {"stream": stream, "max_tokens": limit})
        ((choice,),) = [record.choices for record in disk.read()]
        return heard(reply), choice.token_ids, choice.logprobs, choice.finish_reason, choice.verdict

    assert await run(*places) == await run()


async def test_the_next_leg_keeps_the_limits_true_and_draws_new_numbers(engine, store):
    engine.reset(aborting(ANSWER, 4))
    async with open_host(gateway, engine, store.ledger, ask="vllm") as call:
        await call(ASK | {"stream": True, "max_completion_tokens": 9, "min_tokens": 6, "seed": 1})
    first, second = legs(engine)
    assert (second["max_completion_tokens"], second["min_tokens"]) == (5, 2)
    assert second["seed"] != first["seed"]
    assert len(store.only().choices[0].token_ids) == 9


@pytest.mark.parametrize("neutral", [{"n": 1}, {"frequency_penalty": 0}, {"echo": False}])
async def test_a_setting_that_changes_nothing_does_not_stop_it(engine, store, neutral):
    engine.reset(aborting(ANSWER, 4))
    async with open_host(gateway, engine, store.ledger, ask="vllm") as call:
        await call(ASK | neutral | {"stream": True})
    assert (len(legs(engine)), store.only().status) == (2, "complete")


INEXACT = {
    "in a tool call": (
        StubReply("Sure.", tool_calls=[("ls", {"path": "a/b/c/d"})]),
        14,
        {"tools": TOOLS},
    ),
    "in the start of a stop string": (
        StubReply(token_ids=list(b"One EN two")),
        6,
        {"stop": ["END"]},
    ),
    "under a penalty": (ANSWER, 4, {"frequency_penalty": 0.5}),
    "under a grammar": (ANSWER, 4, {"response_format": {"type": "json_object"}}),
    "with a truncated prompt": (ANSWER, 4, {"truncate_prompt_tokens": 999}),
    "with two choices": (ANSWER, 4, {"n": 2}),
}


@pytest.mark.parametrize("case", INEXACT)
async def test_where_it_cannot_be_exact_a_stream_ends_in_an_error(engine, store, case):
    script, place, fields = INEXACT[case]
    engine.reset(aborting(script, place))
    async with open_host(gateway, engine, store.ledger, ask="vllm") as call:
        reply = await call(ASK | fields | {"stream": True})
    assert "cannot be continued" in payloads_of(reply)[-1]["error"]["message"]
    assert not any(c["finish_reason"] for p in payloads_of(reply) for c in p.get("choices", ()))
    assert (store.only().status, store.only().choices[0].finish_reason) == ("error", "abort")
    assert (len(legs(engine)), trained(store.records())) == (1, [])


@pytest.mark.parametrize("case", INEXACT)
async def test_and_a_whole_reply_is_asked_for_again(engine, store, case):
    script, place, fields = INEXACT[case]
    engine.reset(aborting(script, place))
    async with open_host(gateway, engine, store.ledger, ask="vllm") as call:
        reply = await call(ASK | fields)
    assert reply.json()["choices"][0]["finish_reason"] in ("stop", "tool_calls")
    assert legs(engine)[0] == legs(engine)[1]
    assert store.only().choices[0].verdict == "exact"


@pytest.mark.parametrize("stream", [False, True])
async def test_an_engine_that_ignores_ids_never_gets_its_reply_joined(engine, store, stream):
    def without_ids(path, body):
        async def app(scope, receive, send):
            await receive()
            unread = [
                {
                    "type": "http.request",
                    "body": json.dumps(body | {"kv_transfer_params": None}).encode(),
                }
            ]

            async def again():
                return unread.pop() if unread else await receive()

            await engine.stub(scope, again, send)

        return path == CHAT and app

    engine.reset(aborting(ANSWER, 4))
    engine.instead = without_ids
    async with open_host(gateway, engine, store.ledger, ask="vllm") as call:
        reply = await call(ASK | {"stream": stream})
    assert has_failed(reply) == stream == ("--enable-prompt-token-ids" in reply.text)
    assert trained(store.records()) == ([] if stream else [SAID])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, MESSAGES])  # vLLM's own Responses calls one `completed`
async def test_a_gateway_that_asks_for_no_ids_still_serves_no_abort(engine, store, path, stream):
    faults = iter([replace(ANSWER, fault="abort", fault_at=4)])
    engine.reset(lambda body: next(faults, ANSWER))
    async with open_host(gateway, engine, store.ledger, ask=None) as call:
        reply = await call(QUESTIONS[path] | {"stream": stream}, path)
    assert has_failed(reply) if stream else heard(reply) == (ANSWER.reasoning, ANSWER.text)


@pytest.mark.parametrize("anyio_backend", ["trio"])
@pytest.mark.parametrize("kind", [async_client, middleware])
async def test_on_trio_too(kind, engine, store):
    engine.reset(aborting(ANSWER, 4))
    async with open_host(kind, engine, store.ledger, ask="vllm") as call:
        assert heard(await call(ASK | {"stream": True})) == (ANSWER.reasoning, ANSWER.text)
    assert trained(store.records()) == [SAID]


async def test_a_pause_between_two_legs_is_waited_out(host, engine, store):
    refusals = [JSONResponse({"error": {"message": "Paused"}}, 503)] * 2
    engine.reset(aborting(ANSWER, 4))
    engine.instead = lambda path, body: (
        path == CHAT and len(legs(engine)) > 1 and refusals and refusals.pop()
    )
    async with host(ask="vllm") as call:
        assert heard(await call(ASK | {"stream": True})) == (ANSWER.reasoning, ANSWER.text)
    assert trained(store.records()) == [SAID]


@pytest.mark.parametrize("stream", [False, True])
async def test_reasoning_that_goes_on_as_text_is_never_served_as_an_answer(engine, store, stream):
    # Such a parser takes only what follows `<think>` in the same request for reasoning.
    replies = iter([replace(ANSWER, fault="abort", fault_at=3), StubReply(" think about it.")])
    engine.reset(
        lambda body: next(replies, ANSWER) if body["messages"] == ASK["messages"] else None
    )
    async with open_host(gateway, engine, store.ledger, ask="vllm") as call:
        reply = await call(ASK | {"stream": stream})
    assert has_failed(reply) if stream else heard(reply) == (ANSWER.reasoning, ANSWER.text)


def sglang_leg(name, prompt, pieces, finish):
    """As SGLang 1.0.1 streams: no event says which ids it holds, and all of them come last."""
    head = {"id": name, "object": "chat.completion.chunk", "created": 1, "model": "stub"}
    ids = [id for piece in pieces for id in StubEngine.encode(piece)]

    def choice(delta, finish=None, piece=""):
        scores = [{"token": "t", "logprob": -id / 1000} for id in StubEngine.encode(piece)]
        return {
            "choices": [
                {
                    "index": 0,
                    "delta": delta,
                    "logprobs": {"content": scores},
                    "finish_reason": finish,
                }
            ]
        }

    events = [
        choice({"role": "assistant", "content": ""}),
        *(choice({"content": piece}, piece=piece) for piece in pieces),
        choice({}, finish),
        {"choices": [], "sglext": {"input_ids": prompt, "output_ids": [ids]}},
        {"choices": [], "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}},
    ]
    body = "".join(f"data: {json.dumps(head | event)}\n\n" for event in events) + "data: [DONE]\n\n"
    return Response(body, media_type="text/event-stream")


@pytest.mark.parametrize(("cut", "is_exact"), [(" two", True), (" <tool", False)])
async def test_on_sglang(engine, store, cut, is_exact):
    def answer(path, body):
        if path == "/detokenize":
            return JSONResponse({"text": StubEngine.decode(body["tokens"])})
        if path != CHAT or not body.get("stream"):
            return None
        if body["messages"] != ASK["messages"]:
            return sglang_leg("trial", [1], ["a"], "length")
        if "input_ids" in body:
            return sglang_leg("second", body["input_ids"], [" three"], "stop")
        return sglang_leg("first", [1, 2], ["One", cut], "abort")

    engine.instead = answer
    async with open_host(gateway, engine, store.ledger, ask="sglang") as call:
        reply = await call(ASK | {"stream": True})
    assert has_failed(reply) != is_exact
    if is_exact:
        assert heard(reply) == ("", "One two three")
        (choice,) = store.only().choices
        assert StubEngine.decode(choice.token_ids) == "One two three"
        assert (choice.verdict, choice.aligned, list(choice.prompt_token_ids)) == (
            "exact",
            True,
            [1, 2],
        )


async def test_a_whole_reply_on_sglang_keeps_each_legs_weight_version(engine, store):
    def leg(prompt, text, finish, version):
        ids = StubEngine.encode(text)
        meta = {"output_token_logprobs": [[-id / 1000, id, "t"] for id in ids]}
        meta |= {"completion_tokens": len(ids), "weight_version": version}
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "meta_info": meta}
        choice |= {"finish_reason": finish, "prompt_token_ids": prompt, "response_token_ids": ids}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": len(ids)}
        head = {"id": version, "object": "chat.completion", "metadata": {"weight_version": version}}
        return JSONResponse(head | {"choices": [choice], "usage": usage})

    def answer(path, body):
        if path == "/detokenize":
            return JSONResponse({"text": StubEngine.decode(body["tokens"])})
        if path != CHAT or body["messages"] != ASK["messages"]:
            return None
        if "input_ids" in body:
            return leg(body["input_ids"], "ef", "stop", "v2")
        return leg([1, 2], "bcd", "abort", "v1")

    engine.instead = answer
    async with open_host(gateway, engine, store.ledger, ask="sglang") as call:
        assert heard(await call(ASK)) == ("", "bcdef")
    (choice,) = store.only().choices
    assert (StubEngine.decode(choice.token_ids), choice.verdict) == ("bcdef", "exact")
    assert list(choice.logprobs) == pytest.approx([-id / 1000 for id in b"bcdef"])
    assert [(span.version, span.end) for span in choice.weight_versions] == [("v1", 3), ("v2", 5)]
