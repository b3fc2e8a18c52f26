"""Messages and Responses on vLLM, as the official SDKs see them."""

import json

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent

import streamtap
from streamtap._engines import error_body, through_chat
from streamtap.testing import StubEngine, StubReply
from tests.corpus import CASES

from .agents import AGENTS, MessagesAgent, ResponsesAgent, Said
from .calls import CHAT, HI, MESSAGES, RESPONSES
from .steered import Host, bytewise, events, stub, user

CALLS = [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]
CALLING = StubReply("Hello", reasoning="Let me think", tool_calls=CALLS)
ASK = {
    MESSAGES: {"model": "m", "messages": HI, "max_tokens": 99},
    RESPONSES: {"model": "m", "input": "Hi"},
}
converted = pytest.mark.parametrize("kind", [MessagesAgent, ResponsesAgent])
each_path = pytest.mark.parametrize("path", ASK)
both_ways = pytest.mark.parametrize("stream", [True, False])


def agent_on(host, kind, **options):
    return kind("http://stub", "m", http_client=host.client(), **options)


@both_ways
@pytest.mark.parametrize("kind", AGENTS)
def test_tool_calls_and_dropped_reasoning_make_one_sample(tmp_path, kind, stream):
    replies = iter([CALLING, bytewise("the fox"), StubReply("world")])
    with streamtap.Ledger(tmp_path / "runs", strict=True) as ledger:
        host = Host(stub(lambda body: next(replies)), ledger, supply=True)
        agent = agent_on(host, kind, stream=stream)
        assert agent.say("Hi") == Said("Hello", "Let me think", CALLS)
        assert agent.answer("Sun").text == "the fox"
        agent.say("More")
    records = [call.record for call in host.calls]
    assert [record.supply for record in records] == ["first_turn", "supplied", "supplied"]
    assert agent.reply.id == records[-1].response_id
    (rollout,) = streamtap.rollouts(records)
    (sample,) = rollout.samples()
    assert sum(sample.loss_mask) == sum(record.usage.completion_tokens for record in records)


def test_claude_codes_changing_block_does_not_stop_supply(tmp_path):
    def system(serial):
        texts = [f"x-anthropic-billing-header: cch={serial};", "Be brief."]
        return [{"type": "text", "text": text} for text in texts]

    with streamtap.Ledger(tmp_path / "runs", strict=True) as ledger:
        host = Host(stub(bytewise("Hello world")), ledger, supply=True)
        agent = agent_on(host, MessagesAgent)
        for serial in range(3):
            agent.say("Hi", system=system(serial))
    (rollout,) = streamtap.rollouts(call.record for call in host.calls)
    assert [link.kind for link in rollout.links] == ["root", "extends", "extends"]


@converted
def test_a_router_that_drops_the_ids_still_gives_the_model_the_conversation(kind):
    server = stub(CALLING)
    host = Host(lambda path, body: server(path, body.replace(b"kv_transfer", b"lost")))
    agent = agent_on(host, kind, keeps_reasoning=True)
    system = {"system" if kind is MessagesAgent else "instructions": "Be brief."}
    agent.say("Hi", **system)
    agent.answer("Sun", **system)
    for call in host.calls:
        sent = StubEngine.decode(call.sent["kv_transfer_params"]["prompt_token_ids"])
        assert StubEngine.decode(call.record.prompt_token_ids) == sent


@pytest.mark.parametrize(
    ("path", "asked", "sent"),
    [
        (
            MESSAGES,
            {
                "temperature": 0,
                "top_k": 3,
                "stop_sequences": ["x"],
                "thinking": {"type": "disabled"},
            },
            {
                "temperature": 0,
                "top_k": 3,
                "stop": ["x"],
                "reasoning_effort": "none",
                "max_tokens": 99,
            },
        ),
        (
            MESSAGES,
            {
                "tools": [{"name": "f"}],
                "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
            },
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            MESSAGES,
            {"tools": [], "tool_choice": {"type": "auto"}},
            {"tools": None, "tool_choice": None},
        ),
        (
            RESPONSES,
            {
                "max_output_tokens": 7,
                "seed": 1,
                "text": {"format": {"type": "json_schema", "name": "n", "schema": {}}},
            },
            {
                "max_tokens": 7,
                "seed": 1,
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "n", "schema": {}},
                },
            },
        ),
        (
            RESPONSES,
            {
                "tools": [{"type": "function", "name": "f"}],
                "tool_choice": {"type": "function", "name": "f"},
            },
            {"tool_choice": {"type": "function", "function": {"name": "f"}}},
        ),
    ],
)
def test_the_callers_settings_reach_chat(path, asked, sent):
    done = Host(stub()).post(path, ASK[path] | asked)
    assert {name: done.sent.get(name) for name in sent} == sent


@pytest.mark.parametrize(
    "case", ["tools-parallel", "reasoning", "length", "split-utf8", "keep-alive", "abort"]
)
@pytest.mark.parametrize(
    ("endpoint", "schema"),
    [
        ("anthropic.messages", pydantic.TypeAdapter(RawMessageStreamEvent)),
        ("openai.responses", pydantic.TypeAdapter(ResponseStreamEvent)),
    ],
)
def test_a_real_chat_stream_becomes_events_that_pass_the_sdks_schemas(case, endpoint, schema):
    original = CASES[f"vllm-chat-{case}"].body
    rewriter = through_chat.reply_filter(endpoint, {"stream": True}, 200, "text/event-stream")
    rewriter.strict = True
    body = rewriter.feed(original) + rewriter.close()
    for event in events(body):
        schema.validate_python(event)

    def read(stream):
        capture = streamtap.Capture()
        capture.feed(stream)
        record = capture.close()
        (choice,) = record.choices
        return record.status, record.usage, choice.text, choice.reasoning, choice.tool_calls

    assert read(body) == read(original)


@both_ways
@converted
def test_a_reply_cut_by_length_says_so(kind, stream):
    agent = agent_on(Host(stub("Hello world and")), kind, stream=stream)
    assert agent.say("Hi", limit=2).text == "Hello world"
    if kind is MessagesAgent:
        assert agent.reply.stop_reason == "max_tokens"
    else:
        assert agent.reply.incomplete_details.reason == "max_output_tokens"
    assert agent.reply.usage.output_tokens == 2


@both_ways
@converted
def test_the_engines_failure_is_raised_by_the_sdk(kind, stream):
    agent = agent_on(Host(stub(StubReply("Hello world and", fault="fail"))), kind, stream=stream)
    with pytest.raises((anthropic.APIError, openai.APIError), match="as it was scripted to"):
        agent.say("Hi")


@each_path
def test_a_stream_that_is_cut_gets_no_ending(path):
    done = Host(stub(StubReply("a b c d", fault="cut"))).post(path, ASK[path] | {"stream": True})
    assert events(done.body)[-1]["type"].endswith("delta")
    assert done.record.status == "truncated"


@each_path
@pytest.mark.parametrize(
    "missing", [(403, "render"), (404, ("messages/render", "responses/render"))]
)
def test_no_render_route_is_needed(path, missing):
    server, (status, routes) = stub("Hello"), missing
    host = Host(lambda at, body: (status, b"") if at.endswith(routes) else server(at, body))
    record = host.post(path, ASK[path]).record
    assert (host.generations, record.findings, record.choices[0].aligned) == ([CHAT], (), True)
    assert record.prompt_token_ids == StubEngine.render(ASK[path])


@each_path
def test_a_request_that_chat_refuses_is_answered_by_its_own_route(path):
    server = stub()
    done = Host(lambda at, body: (400, b"{}") if at == CHAT else server(at, body)).post(
        path, ASK[path]
    )
    assert done.status == 200
    assert "flags_refused" in [finding.code for finding in done.record.findings]


def test_one_callers_unknown_model_is_not_taken_for_a_missing_route():
    server = stub()
    unknown = 404, b'{"error":{"message":"No such model.","param":"model"}}'
    host = Host(lambda at, body: unknown if b"nobody" in body else server(at, body))
    done = host.post(MESSAGES, ASK[MESSAGES] | {"model": "nobody"})
    assert [finding.code for finding in done.record.findings] == ["server_error"]
    assert host.post(MESSAGES, ASK[MESSAGES]).record.choices[0].verdict == "exact"


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (MESSAGES, {"messages": [user([{"type": "document", "source": {}}])]}),
        (RESPONSES, {"store": True}),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}),
    ],
)
def test_what_chat_cannot_do_stays_on_its_own_route(path, fields):
    host = Host(stub())
    done = host.post(path, ASK[path] | fields)
    assert (done.status, host.generations) == (200, [path])
    assert "not_through_chat" in [finding.code for finding in done.record.findings]


def test_a_prefix_in_the_path_is_kept():
    server = stub()
    host = Host(lambda at, body: server(at.removeprefix("/llm"), body), ask="auto")
    host.post(f"/llm{MESSAGES}", ASK[MESSAGES])
    assert all(path.startswith("/llm/") for path in host.paths)
    assert host.generations == [f"/llm{CHAT}"]


def test_responses_has_logprobs_only_for_a_caller_that_asks():
    def logprobs(**fields):
        done = Host(stub("Hello world")).post(RESPONSES, ASK[RESPONSES] | {"stream": True} | fields)
        (part,) = events(done.body)[-1]["response"]["output"][0]["content"]
        return [entry["token"] for entry in part["logprobs"]]

    assert logprobs() == []
    assert logprobs(include=["message.output_text.logprobs"]) == ["Hello", " world"]


def test_an_error_is_written_in_the_dialect_of_its_path():
    assert json.loads(error_body(f"{MESSAGES}/count_tokens", 413, "Big.")) == {
        "type": "error",
        "error": {"type": "request_too_large", "message": "Big."},
    }
    for path in (CHAT, "/other"):
        assert json.loads(error_body(path, 502, "Down."))["error"]["message"] == "Down."
