import json

import pytest

import streamtap
from streamtap._engines import Steering
from streamtap.testing import StubEngine, StubReply

from .calls import CHAT, RESPONSES
from .steered import Host, bytewise, stub, user

encode = StubEngine.encode
HI, MORE = user("Hi"), user("More")
NEXT_TURN = encode("<|user|>More<|end|><|assistant|>")
TOOLS = [{"type": "function", "function": {"name": "f", "description": "Finds."}}]
CALLING = StubReply(reasoning="Let me think", tool_calls=[("f", '{ "a":1}')])
DRIFTING = bytewise("Hello world")


@pytest.fixture
def host(tmp_path):
    with streamtap.Ledger(tmp_path / "runs", strict=True) as ledger:

        def make(reply=DRIFTING, *, supply=True, around=None, **options):
            server = stub(reply)
            return Host(around(server) if around else server, ledger, supply=supply, **options)

        yield make


def tokens(done):
    return [*done.record.prompt_token_ids, *done.record.choices[0].token_ids]


def two_turns(host, first=None, second=None, new=(MORE,)):
    one = host.chat(HI, **first or {})
    return one, host.chat(HI, one.message, *new, **second or {})


def assert_refused(done, reason):
    assert (done.status, done.record.supply) == (200, reason)
    assert "prompt_token_ids" not in done.sent.get("kv_transfer_params", {})


def result(message):
    return {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "4"}


def test_each_prompt_is_the_last_calls_ids_and_then_the_new_message(host):
    agent, messages, before = host(), [{"role": "system", "content": "Be brief."}, HI], None
    for turn in range(4):
        done = agent.chat(*messages)
        assert done.record.supply == ("supplied" if turn else "first_turn")
        if before:
            assert list(done.record.prompt_token_ids) == tokens(before) + NEXT_TURN
        messages, before = [*messages, done.message, MORE], done


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_a_chat_that_opens_with_a_fixed_greeting_is_continued(host, system):
    def needing_a_user(server):
        def answer(path, body):
            return (400, b"{}") if body and b'"user"' not in body else server(path, body)

        return answer

    agent = host(around=needing_a_user)
    messages = [*system, {"role": "assistant", "content": "How can I help?"}, HI]
    before = agent.chat(*messages)
    for _ in range(3):
        messages += [before.message, MORE]
        done = agent.chat(*messages)
        assert list(done.record.prompt_token_ids) == tokens(before) + NEXT_TURN
        before = done


def test_without_supply_the_same_chat_drifts(host):
    one, two = two_turns(host(supply=False))
    assert two.record.supply is None
    assert list(two.record.prompt_token_ids) != tokens(one) + NEXT_TURN


def test_another_worker_continues_the_rollout(host):
    one = host().chat(HI)
    assert host().chat(HI, one.message, MORE).record.supply == "supplied"


def test_another_rollouts_reply_is_not_continued(host):
    agent = host()
    one = agent.chat(HI)
    agent.rollout = "other"
    assert_refused(agent.chat(HI, one.message, MORE), "parent_not_found")


def test_the_choice_that_was_echoed_is_continued(host):
    agent = host(lambda body: [bytewise("Hello"), bytewise("the fox")])
    one = agent.chat(HI, n=2)
    two = agent.chat(HI, json.loads(one.body)["choices"][1]["message"], MORE)
    said = [*b"the fox", *encode("<|end|>")]
    assert list(two.record.prompt_token_ids) == [*one.record.prompt_token_ids, *said, *NEXT_TURN]


def test_dropped_reasoning_and_respelt_arguments_are_kept_as_sampled(host):
    agent = host(CALLING)
    one = agent.chat(HI, tools=TOOLS)
    echo = {key: value for key, value in one.message.items() if key != "reasoning"}
    echo["tool_calls"][0]["function"]["arguments"] = '{"a": 1}'
    two = agent.chat(HI, echo, result(echo), tools=TOOLS)
    assert list(two.record.prompt_token_ids) == tokens(one) + encode(
        "<|tool|>4<|end|><|assistant|>"
    )


@pytest.mark.parametrize("text", ["Hello world", "1234567", "a bird\n", "caf\N{SNOWMAN}"])
def test_a_reply_cut_by_length_is_closed_though_no_end_token_was_ever_seen(host, text):
    limit = len(text.encode()) - text.endswith("\N{SNOWMAN}")
    one, two = two_turns(host(bytewise(text + " and so on")), {"max_tokens": limit})
    assert two.record.supply == "supplied"
    assert list(two.record.prompt_token_ids) == tokens(one) + encode("<|end|>") + NEXT_TURN


def rewriting(old, new, only=None):
    def around(server):
        def answer(path, body):
            status, reply = server(path, body)
            return status, reply.replace(old, new) if only in (None, path) else reply

        return answer

    return around


def test_an_end_token_that_is_reported_as_a_cut_is_not_doubled(host):
    one, two = two_turns(host(around=rewriting(b'"stop"', b'"length"')))
    assert list(two.record.prompt_token_ids) == tokens(one) + NEXT_TURN


def test_a_stop_token_of_the_callers_is_not_taken_for_the_end_of_the_turn(host):
    (mark,) = encode("<|user|>")
    agent = host(StubReply(token_ids=[*b"Hi", mark]), around=rewriting(b'"length"', b'"stop"'))
    options = {"stop_token_ids": [mark], "max_tokens": 3}
    assert_refused(two_turns(agent, options, options)[1], "closer_missing")


def test_responses_that_stay_on_their_own_route_are_supplied_too(host):
    agent, request = host(), {"input": [HI], "store": True}
    one = agent.post(RESPONSES, request)
    two = agent.post(RESPONSES, request | {"input": [HI, *json.loads(one.body)["output"], MORE]})
    assert (two.record.dialect, two.record.supply) == ("openai.responses", "supplied")
    assert list(two.record.prompt_token_ids) == tokens(one) + NEXT_TURN


def test_sglang_renders_at_tokenize_and_takes_input_ids(host):
    def as_sglang(server):
        def answer(path, body):
            request = json.loads(body or "null")
            assert not path.endswith("render")
            if path == CHAT:
                ids = {"prompt_token_ids": request.pop("input_ids", None)}
                body = json.dumps(request | {"kv_transfer_params": ids}).encode()
            return server(path, body)

        return answer

    one, two = two_turns(host(around=as_sglang, ask="sglang"))
    assert (two.sent["input_ids"], two.record.supply) == (tokens(one) + NEXT_TURN, "supplied")


def test_an_engine_that_takes_no_ids_is_sent_none(host):
    assert_refused(two_turns(host(ask="dynamo"))[1], "not_supported")


def test_same_text_supplies_other_ids_but_never_other_text(host):
    assert two_turns(host(supply="same_text"))[1].record.supply == "supplied"
    agent = host(StubReply("Hello", reasoning="Let me think"), supply="same_text")
    agent.rollout = "thinks"
    agent.chat(HI)
    assert_refused(agent.chat(HI, {"role": "assistant", "content": "Hello"}, MORE), "text_differs")


IMAGE = user([{"type": "image_url", "image_url": {"url": "data:,"}}])


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("parent_closed", {"new": []}),
        ("no_new_items", {"new": [], "second": {"add_generation_prompt": True}}),
        ("media", {"new": [IMAGE]}),
        ("echo", {"second": {"echo": True}}),
        ("truncation", {"second": {"truncate_prompt_tokens": 9}}),
        ("own_template", {"second": {"chat_template": "x"}}),
        ("continues_message", {"second": {"add_generation_prompt": False}}),
        ("new_assistant_turn", {"new": [MORE, {"role": "assistant", "content": "So"}]}),
        ("template_changed", {"second": {"reasoning_effort": "low"}}),
        ("template_changed", {"second": {"chat_template_kwargs": {"enable_thinking": False}}}),
        ("tools_changed", {"second": {"tools": TOOLS}}),
        ("model_changed", {"second": {"model": "other"}}),
    ],
)
def test_a_request_that_ids_cannot_stand_for_goes_without_them(host, reason, options):
    assert_refused(two_turns(host(), **options)[1], reason)


@pytest.mark.parametrize(
    ("reason", "reply", "first"),
    [
        ("cut_in_reasoning", StubReply("Hello", reasoning="Let me think"), {"max_tokens": 3}),
        ("cut_in_tool_call", StubReply(tool_calls=[("f", {"a": 1})]), {"max_tokens": 5}),
        # The parser shows nothing of a call whose name is not complete.
        ("cut_in_tool_call", StubReply("Hello", tool_calls=[("find", {})]), {"max_tokens": 3}),
    ],
)
def test_a_reply_cut_inside_a_block_is_not_closed(host, reason, reply, first):
    assert_refused(two_turns(host(reply), first)[1], reason)


@pytest.mark.parametrize(
    ("reason", "old", "new", "only"),
    [
        ("stop_string", b'"stop_reason":null', b'"stop_reason":"!"', CHAT),
        ("parent_aborted", b'"stop"', b'"abort"', CHAT),
        ("calibration_failed", b'"token_ids":[', b'"token_ids":[5,', f"{CHAT}/render"),
        ("render_failed", b'"token_ids":[', b'"token_ids":["', f"{CHAT}/render"),
        ("too_long", b'"owned_by"', b'"max_model_len":20,"owned_by"', "/v1/models"),
    ],
)
def test_what_the_engine_says_can_stop_it(host, reason, old, new, only):
    assert_refused(two_turns(host(around=rewriting(old, new, only)))[1], reason)


def test_a_template_that_changes_during_the_rollout_stops_it(host):
    one, two = two_turns(host())
    restarted = host(around=rewriting(b'"token_ids":[', b'"token_ids":[5,', f"{CHAT}/render"))
    assert_refused(restarted.chat(HI, one.message, MORE, two.message, MORE), "template_changed")


def printing_call_ids(server):
    """As Mistral's template does, it shows the model which call a result answers."""

    def answer(path, body):
        request = json.loads(body or "{}")
        for message in request.get("messages", ()):
            if message["role"] == "tool":
                message["content"] = f"{message['tool_call_id']}: {message['content']}"
        return server(path, body and json.dumps(request).encode())

    return answer


@pytest.mark.parametrize("later_turn", [False, True])
@pytest.mark.parametrize(
    ("around", "outcome"), [(None, "supplied"), (printing_call_ids, "call_ids_changed")]
)
def test_renamed_call_ids_stop_it_only_where_they_are_printed(host, around, outcome, later_turn):
    replies = iter([CALLING, DRIFTING, DRIFTING])
    agent = host(lambda body: next(replies), around=around)
    echo = agent.chat(HI, tools=TOOLS).message
    after = [agent.chat(HI, echo, result(echo), tools=TOOLS).message, MORE] if later_turn else []
    echo["tool_calls"][0]["id"] = "mine"
    assert agent.chat(HI, echo, result(echo), *after, tools=TOOLS).record.supply == outcome


def test_the_callers_own_ids_are_left_alone(host):
    own = {"kv_transfer_params": {"prompt_token_ids": [7, 8]}}
    done = two_turns(host(), second=own)[1]
    assert (done.record.supply, list(done.record.prompt_token_ids)) == ("own_prompt_ids", [7, 8])


def answering(reply, when):
    def around(server):
        return lambda path, body: reply if when(path, body or b"") else server(path, body)

    return around


@pytest.mark.parametrize("reply", [None, (500, b"oops"), (200, b"<html>"), (200, b"[]")])
def test_a_render_that_fails_or_is_slow_never_fails_the_call(host, reply):
    agent = host(around=answering(reply, lambda path, _: path != CHAT))
    assert_refused(two_turns(agent)[1], "render_failed")


def test_chat_needs_no_render_route(host):
    agent = host(around=answering((403, b""), lambda path, _: path.endswith("/render")))
    one, two = two_turns(agent)
    assert list(two.record.prompt_token_ids) == tokens(one) + NEXT_TURN
    agent.paths.clear()
    assert agent.chat(HI, one.message, MORE, two.message, MORE).record.supply == "supplied"
    assert agent.paths == ["/tokenize"] * 4 + [CHAT]


def test_ids_that_the_engine_refuses_are_left_out_of_a_second_attempt(host):
    agent = host(around=answering((400, b"{}"), lambda _, body: b"kv_transfer" in body))
    done = two_turns(agent)[1]
    assert_refused(done, "ids_refused")
    assert done.record.choices[0].verdict == "exact"


def test_ids_that_a_router_drops_are_recorded_as_ignored(host):
    def around(server):
        return lambda path, body: server(path, body and body.replace(b"kv_transfer", b"lost"))

    assert two_turns(host(around=around))[1].record.supply == "ignored"


def test_a_fault_of_our_own_is_a_finding_unless_strict(host, monkeypatch):
    monkeypatch.setattr("streamtap._engines.supply.find_seam", None)
    agent = host(strict=False)
    one, two = two_turns(agent)
    assert_refused(two, "steering_failed")
    assert "steering_failed" in [finding.code for finding in two.record.findings]
    with pytest.raises(streamtap.Error):
        host().chat(HI, one.message, MORE)


@pytest.mark.parametrize(
    "options", [{"ask": "vlm"}, {"ask": True}, {"supply": "yes"}, {"supply": 1}]
)
def test_an_unknown_option_is_refused(options):
    with pytest.raises(streamtap.Error, match=next(iter(options))):
        Steering(**options)
