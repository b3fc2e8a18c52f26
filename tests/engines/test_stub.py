import math

import anyio
import pytest
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

import streamtap
from streamtap import WeightSpan
from streamtap.testing import StubEngine, StubReply
from tests.corpus import codes

from .calls import BODIES, CHAT, GENERATE, HI, MESSAGES, WITH_IDS, Exchange, body_for, call, post

RICH = StubReply("Hello 東京", reasoning="Hmm", tool_calls=[("a", {"x": 1}), ("b", "{}")])
RICH_SPELLED = (
    '<think>Hmm</think>Hello 東京<tool_call>a<|arguments|>{"x": 1}</tool_call>'
    "<tool_call>b<|arguments|>{}</tool_call><|end|>"
)
both_ways = pytest.mark.parametrize("stream", [True, False], ids=["streamed", "whole"])


@settings(max_examples=50, deadline=None)
@given(st.lists(st.text() | st.sampled_from([" the", "fox", "<|end|>", "<think"])).map("".join))
def test_the_tokenizer_is_reversible(text):
    assert StubEngine.decode(StubEngine.encode(text)) == text


@both_ways
@pytest.mark.parametrize("path", WITH_IDS)
def test_a_scripted_reply_is_exact(path, stream):
    record = call(StubEngine(RICH), path, stream)
    (choice,) = record.choices
    assert (record.status, choice.verdict, record.findings) == ("complete", "exact", ())
    assert StubEngine.decode(choice.token_ids) == RICH_SPELLED
    prompt = "\x07\x08" if path == GENERATE else "<|user|>Hi<|end|><|assistant|>"
    assert StubEngine.decode(record.prompt_token_ids) == prompt


@both_ways
@pytest.mark.parametrize("path", [path for path in BODIES if path != GENERATE])
def test_the_content_is_parsed_from_the_tokens(path, stream):
    (choice,) = call(StubEngine(RICH), path, stream).choices
    assert (choice.text, choice.reasoning) == ("Hello 東京", "Hmm")
    calls = [(call.name, call.arguments.replace(" ", "")) for call in choice.tool_calls]
    assert calls == [("a", '{"x":1}'), ("b", "{}")]
    assert len({call.id for call in choice.tool_calls}) == 2


def test_nothing_is_sent_unasked():
    record = post(StubEngine(), CHAT, {"messages": HI, "stream": True}).record
    (choice,) = record.choices
    assert choice.text
    assert choice.token_ids is choice.logprobs is choice.weight_versions is None
    assert record.usage is record.prompt_token_ids is None


def test_messages_carry_no_ids():
    assert call(StubEngine(), MESSAGES, return_token_ids=True).choices[0].verdict == "absent"


def test_hidden_reasoning_hides_every_id():
    (choice,) = call(StubEngine(RICH), CHAT, include_reasoning=False).choices
    assert (choice.text, choice.reasoning, choice.token_ids) == ("Hello 東京", "", None)


def test_ids_can_come_as_the_logprobs_labels():
    record = call(StubEngine("ab"), CHAT, return_token_ids=False, return_tokens_as_token_ids=True)
    assert record.choices[0].tokens[:2] == ("token_id:97", "token_id:98")


def test_top_logprobs_start_with_the_sampled_token_and_sum_to_under_one():
    (choice,) = call(StubEngine(), CHAT, top_logprobs=3).choices
    for logprob, top in zip(choice.logprobs, choice.top_logprobs, strict=True):
        assert (len(top), top[0].logprob) == (3, logprob)
        assert sum(math.exp(other.logprob) for other in top) < 1


def test_a_logprob_depends_on_the_context_and_not_on_the_endpoint():
    engine = StubEngine("The fox")
    chat = call(engine, CHAT)
    same = call(engine, GENERATE, token_ids=list(chat.prompt_token_ids))
    other = call(engine, GENERATE)
    assert chat.choices[0].aligned
    assert chat.choices[0].logprobs == same.choices[0].logprobs != other.choices[0].logprobs


@both_ways
@pytest.mark.parametrize("path", [CHAT, GENERATE])
def test_weight_spans(path, stream):
    reply = StubReply("abcde", weight_versions={2: "v1", 3: "v1", 4: "v2", 99: "never"})
    (choice,) = call(StubEngine(reply), path, stream, return_weight_versions=True).choices
    spans = [("default", 0, 2), ("v1", 2, 4), ("v2", 4, 6)]
    assert choice.weight_versions == tuple(WeightSpan(*span) for span in spans)


@both_ways
def test_choices_take_a_scripted_list_in_turn(stream):
    record = call(StubEngine(lambda request: ["a", StubReply("bcd")]), CHAT, stream, n=3)
    assert [(choice.text, choice.verdict) for choice in record.choices] == [
        ("a", "exact"),
        ("bcd", "exact"),
        ("a", "exact"),
    ]
    assert record.usage.completion_tokens == 2 + 4 + 2


def test_unscripted_replies_vary_with_the_choice_the_seed_and_the_prompt():
    engine, other = StubEngine(), [{"role": "user", "content": "Bye"}]
    records = [
        call(engine, CHAT, n=2),
        call(engine, CHAT, seed=1),
        call(engine, CHAT, messages=other),
    ]
    assert len({choice.text for record in records for choice in record.choices}) == 4


@pytest.mark.parametrize(
    ("path", "limit", "reason"),
    [
        (CHAT, {"max_tokens": 3}, "length"),
        (CHAT, {"max_completion_tokens": 3}, "length"),
        (GENERATE, {"sampling_params": {"max_tokens": 3}}, "length"),
        (MESSAGES, {"max_tokens": 3}, "max_tokens"),
        ("/v1/responses", {"max_output_tokens": 3}, "incomplete"),
    ],
)
def test_the_token_limit(path, limit, reason):
    record = call(StubEngine(), path, **limit)
    assert (record.usage.completion_tokens, record.choices[0].finish_reason) == (3, reason)


@both_ways
@pytest.mark.parametrize("path", WITH_IDS)
def test_a_dropped_token_is_counted_but_not_sent(path, stream):
    record = call(StubEngine(StubReply("abcd", fault="drop", fault_at=1)), path, stream)
    assert StubEngine.decode(record.choices[0].token_ids) == "acd<|end|>"
    assert (record.choices[0].verdict, record.usage.completion_tokens) == ("partial", 5)


def test_a_running_count_locates_the_dropped_token():
    options = {"include_usage": True, "continuous_usage_stats": True}
    record = call(StubEngine(StubReply("abcd", fault="drop")), CHAT, stream_options=options)
    assert [(f.start, f.end) for f in record.findings if f.code == "token_gap"] == [(2, 3)]


@both_ways
@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(("fault", "status"), [("cut", "truncated"), ("fail", "error")])
def test_faults_that_end_a_reply(path, stream, fault, status):
    record = call(StubEngine(StubReply("abcd", fault=fault)), path, stream)
    assert record.status == status
    assert record.http_status == (500 if fault == "fail" and not stream else 200)
    if stream and path != GENERATE:
        assert record.choices[0].text == "ab"


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize("path", [CHAT, GENERATE])
def test_an_abort_ends_properly(path, position):
    record = call(StubEngine(StubReply("abcd", fault="abort", fault_at=position)), path)
    assert (record.status, record.choices[0].finish_reason) == ("complete", "abort")
    assert record.usage.completion_tokens == position


def test_a_fault_past_the_end_still_happens():
    engine = StubEngine(StubReply("a", fault="cut", fault_at=50))
    assert "stream_truncated" in codes(call(engine, CHAT))


def test_a_crash_reaches_the_server():
    with pytest.raises(ConnectionAbortedError):
        call(StubEngine(StubReply("abcd", fault="crash")), CHAT)


@pytest.mark.anyio
async def test_a_stall_lasts_until_the_client_leaves():
    engine = StubEngine(StubReply("abcd", fault="stall"))
    with anyio.fail_after(30):
        exchange = await Exchange(CHAT, body_for(CHAT), leave_after=3).run(engine)
    assert (exchange.record.status, exchange.record.choices[0].text) == ("truncated", "ab")


def test_pacing_and_stalls_take_their_time():
    async def run():
        engine = StubEngine(StubReply("abcd", fault="stall", stall_seconds=100), delay=2)
        start = trio.current_time()
        exchange = await Exchange(CHAT, body_for(CHAT)).run(engine)
        return exchange.record.choices[0].verdict, trio.current_time() - start

    assert trio.run(run, clock=trio.testing.MockClock(autojump_threshold=0)) == ("exact", 110)


def sampled(exchange):
    (choice,) = exchange.record.choices
    return exchange.record.status, choice.text, choice.token_ids, choice.logprobs


@pytest.mark.anyio
@pytest.mark.parametrize("path", BODIES)
async def test_every_request_starts_afresh(path):
    body = body_for(path)
    expected = sampled(await Exchange(path, body).run(StubEngine()))
    engine = StubEngine()

    cut_off = await Exchange(path, body, leave_after=3).run(engine)
    assert cut_off.record.status == "truncated"
    await Exchange(path, {**body, "max_tokens": 2, "max_output_tokens": 2}).run(engine)
    assert sampled(await Exchange(path, body).run(engine)) == expected

    concurrent = [Exchange(path, body) for _ in range(8)]
    async with anyio.create_task_group() as tasks:
        for exchange in concurrent:
            tasks.start_soon(exchange.run, engine)
    assert [sampled(exchange) for exchange in concurrent] == [expected] * 8
    assert len({exchange.record.response_id for exchange in concurrent}) == 8


def test_a_request_id_makes_the_bytes_repeat():
    engine, body = StubEngine(RICH), body_for(CHAT, request_id="mine")
    assert post(engine, CHAT, body).chunks == post(engine, CHAT, body).chunks


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        (CHAT, b"{not json", 400, "bad request"),
        (CHAT, [], 400, "Expected `object`"),
        (CHAT, {"messages": []}, 400, "no messages"),
        (CHAT, {"messages": [{"role": "bard"}]}, 400, "'bard' is not a role"),
        (CHAT, {"messages": HI, "n": 0}, 400, "$.n"),
        (CHAT, {"messages": HI, "top_logprobs": 2}, 400, "needs `logprobs"),
        (CHAT, {"messages": HI, "stream_options": {"include_usage": True}}, 400, "needs `stream"),
        (CHAT, {"messages": HI, "model": "\ud800"}, 400, "surrogate"),
        (GENERATE, {"token_ids": []}, 400, "$.token_ids"),
        (MESSAGES, {}, 400, "`messages`"),
        ("/v1/responses", {"input": "Hi", "previous_response_id": "r"}, 400, "stores nothing"),
        ("/v1/embeddings", {}, 404, "does not serve"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(path, body, status, cause):
    exchange = post(StubEngine(), path, body)
    assert exchange.status == status
    assert cause in exchange.record.error.message


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda: StubReply(fault="melt"), "not a fault"),
        (lambda: StubReply(fault_at=-1), "negative"),
        (lambda: StubReply("a", token_ids=[1]), "not both"),
        (lambda: StubReply(token_ids=[10**6]), "outside"),
        (lambda: StubReply(tool_calls=[{"name": "a"}]), "pairs"),
        (lambda: StubEngine(["a"]), "must be a string"),
        (lambda: StubEngine.decode([-1]), "outside"),
        (lambda: StubEngine.render({"prompt": "Hi"}), "`messages`"),
        (lambda: call(StubEngine(lambda request: 7), CHAT), "no reply"),
    ],
)
def test_misuse_raises(misuse, cause):
    with pytest.raises(streamtap.Error, match=cause):
        misuse()
