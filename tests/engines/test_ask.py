"""`ask=`: the record gets everything, and the caller gets what it would have got without it."""

import json

import pytest

from streamtap._engines import prompt_ids_field
from streamtap._engines.relay import StreamFilter
from streamtap.testing import StubReply
from tests.corpus import CASES

from .calls import CHAT, GENERATE, HI, RESPONSES
from .steered import Host, events, stub

REPLY = StubReply("Hi \N{SNOWMAN}", reasoning="Let me", tool_calls=[("f", {"a": 1})])
USAGE = {"stream_options": {"include_usage": True}}
COMPLETIONS = "/v1/completions"


def content(body):
    """The events, or the one object, without null fields, which no client can tell from absent."""

    def pruned(value):
        if isinstance(value, dict):
            return {key: pruned(item) for key, item in value.items() if item is not None}
        return list(map(pruned, value)) if isinstance(value, list) else value

    return pruned(events(body) or [json.loads(body)])


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": HI}),
        (CHAT, {"messages": HI, "n": 2}),
        (CHAT, {"messages": HI, "logprobs": False, "return_token_ids": False}),
        (CHAT, {"messages": HI, "logprobs": True, "top_logprobs": 2}),
        (CHAT, {"messages": HI, "return_token_ids": True}),
        (CHAT, {"messages": HI, "include_reasoning": False}),
        (CHAT, {"messages": HI, **USAGE}),
        (CHAT, {"messages": HI, "stream_options": {"continuous_usage_stats": True}}),
        (GENERATE, {"token_ids": [7, 8]}),
        (RESPONSES, {"input": "Hi", "store": True}),
    ],
)
def test_the_caller_gets_the_reply_to_its_own_request(path, fields, stream):
    request = {k: v for k, v in fields.items() if stream or k != "stream_options"} | {
        "stream": stream
    }
    done = Host(stub(REPLY)).post(path, request, chunk_size=7)
    _, unasked = stub(REPLY)(path, json.dumps(request).encode())
    assert content(done.body) == content(unasked)
    assert done.body.endswith(b"[DONE]\n\n") == unasked.endswith(b"[DONE]\n\n")
    for choice in done.record.choices:
        assert (choice.verdict, bool(choice.prompt_token_ids)) == ("exact", True)
        assert choice.aligned or (path == RESPONSES and stream)


@pytest.mark.parametrize("ending", [b"data: [DONE]\n\n", b""])
def test_the_finish_reason_is_released_only_after_the_hidden_usage(ending):
    plan = Host(stub())._plan(CHAT, json.dumps({"messages": HI, "stream": True}).encode())
    _, body = stub()(CHAT, plan.body)
    rewriter = plan.reply_filter(200, "text/event-stream")
    assert b'"stop"' not in rewriter.feed(body.removesuffix(b"data: [DONE]\n\n"))
    rest = rewriter.feed(ending) + rewriter.close()
    assert [event["choices"][0]["finish_reason"] for event in events(rest)] == ["stop"]
    assert rest.endswith(ending)


def keys_in(value):
    if isinstance(value, dict):
        return {key for key, item in value.items() if item} | keys_in(list(value.values()))
    return {key for item in value for key in keys_in(item)} if isinstance(value, list) else set()


@pytest.mark.parametrize(
    ("engine", "path", "case", "hidden"),
    [
        ("vllm", CHAT, "vllm-chat-weights", "token_ids prompt_token_ids weight_versions usage"),
        ("vllm", COMPLETIONS, "vllm-completions-multi-prompt", "token_ids prompt_token_ids usage"),
        ("sglang", CHAT, "sglang-chat-ids-incremental", "sglext usage"),
        ("sglang", CHAT, "sglang-chat-ids-framed-cumulative", "sglext usage"),
        ("sglang", CHAT, "sglang-chat-whole-cumulative", "response_token_ids prompt_token_ids"),
        ("sglang", "/generate", "sglang-generate-utf8-incremental", "output_token_logprobs"),
        ("llamacpp", CHAT, "llamacpp-chat-logprobs-eos", "usage"),
        ("llamacpp", "/completion", "llamacpp-native-emoji", "completion_probabilities"),
    ],
)
def test_nothing_of_a_real_engines_token_data_is_left(engine, path, case, hidden):
    flags = ("logprobs", "top_logprobs", "n_probs", "stream_options")
    own = {k: v for k, v in CASES[case].request.items() if k not in flags and "return_" not in k}
    server = lambda at, _: (200, CASES[case].body) if at == path else (404, b"")  # noqa: E731
    done = Host(server, ask=engine).post(path, own, chunk_size=100)
    before, after = content(CASES[case].body), content(done.body)
    assert set(hidden.split()) <= keys_in(before)
    assert not keys_in(after) & {"logprobs", *hidden.split()}
    assert all(event.get("choices", True) for event in after)
    assert b"sglext" not in done.body
    assert texts(after) == texts(before) != []


def texts(events):
    parts = (part for event in events for part in event.get("choices", [event]))
    said = (p.get("delta") or p.get("message") or p.get("text") or p.get("content") for p in parts)
    return [text for text in said if text]


def answering(body):
    return lambda path, request: (200, body)


def test_dynamos_extension_keeps_only_what_the_caller_asked_of_it():
    chunk = {"choices": [{"index": 0, "delta": {"content": "a"}}]}
    sent = chunk | {"nvext": {"timing": 1, "completion_token_ids": [5], "engine_data": {}}}
    host = Host(answering(b"data: %b\n\n" % json.dumps(sent).encode()), ask="dynamo")
    done = host.chat(*HI, stream=True, nvext={"extra_fields": ["timing"]})
    assert events(done.body) == [chunk | {"nvext": {"timing": 1}}]


def test_ollamas_lines_stay_lines():
    body = b'{"response":"a","logprobs":[],"done":false}\n{"response":"","done":true}\n'
    done = Host(answering(body), ask="ollama").post("/api/generate", {"prompt": "Hi"}, 5)
    assert done.sent["logprobs"] is True
    assert done.body == body.replace(b'"logprobs":[],', b"")


def test_a_flag_that_would_take_the_callers_text_away_is_not_set():
    host = Host(answering(b"{}"), ask="tensorrt-llm")
    assert "detokenize" not in host.post(COMPLETIONS, {"prompt": "Hi"}).sent
    host = Host(answering(b"{}"))
    assert "return_token_ids" not in host.post(COMPLETIONS, {"prompt": "Hi", "echo": True}).sent


def test_numbers_that_only_some_parsers_keep_pass_both_ways():
    body = b'data: {"choices":[{"delta":{"content":"\\ud83d"},"logprobs":{"a":-Infinity}}]}\n\n'
    done = Host(answering(body)).chat(*HI, stream=True, logprobs=True, seed=2**70)
    assert (done.body, done.sent["seed"]) == (body, 2**70)


@pytest.mark.parametrize("ending", [b"\n\n", b"\r\n\r\n"])
def test_events_are_found_wherever_the_bytes_are_cut(ending):
    sent = [b": ping" + ending, b"event: a\ndata: 1" + ending, b"data: 2" + ending, b"data: 3"]
    body = b"".join(sent)
    for size in range(1, len(body)):
        seen = []
        rewriter = StreamFilter(lambda event, seen=seen: seen.append(event) or b"")
        for at in range(0, len(body), size):
            rewriter.feed(body[at : at + size])
        rewriter.close()
        assert seen == sent


@pytest.mark.parametrize(
    ("path", "fields"), [(CHAT, {"messages": HI}), (COMPLETIONS, {"prompt": "Hi"})]
)
@pytest.mark.parametrize("length", [37, 36])
def test_llamacpp_gets_prompt_ids_from_its_own_rendering_if_the_count_agrees(path, fields, length):
    def server(at, body):
        if at == "/apply-template":
            return 200, b'{"prompt": "Hi"}'
        if at == "/tokenize":
            assert json.loads(body) == {"content": "Hi", "add_special": True, "parse_special": True}
            return 200, json.dumps({"tokens": [*range(length)]}).encode()
        return 200, CASES["llamacpp-chat-logprobs-eos"].body

    record = Host(server, ask="llamacpp").post(path, fields | {"stream": True}).record
    assert list(record.choices[0].prompt_token_ids or ()) == ([*range(37)] if length == 37 else [])


def test_auto_asks_once_which_engine_it_is():
    host = Host(stub(), ask="auto")
    assert [host.chat(*HI).record.choices[0].verdict for _ in range(2)] == ["exact"] * 2
    assert (host.paths.count("/v1/models"), host.generations) == (1, [CHAT, CHAT])


def test_auto_changes_nothing_until_a_reply_has_named_the_engine():
    server = stub()
    host = Host(lambda at, body: server(at, body) if body else (404, b""), ask="auto")
    first, second = host.chat(*HI), host.chat(*HI)
    assert first.sent == {"model": "stub", "messages": HI}
    assert [finding.code for finding in first.record.findings] == ["engine_unknown"]
    assert second.record.choices[0].verdict == "exact"


def test_auto_outlasts_a_list_of_models_that_fails_at_first_and_again_later():
    server, lists = stub(), False

    def nameless(path, body):
        if body or lists:
            status, reply = server(path, body)
            return status, reply.replace(b"vllm-stub", b"fp")
        return None

    host = Host(nameless, ask="auto")
    verdicts = []
    for lists in (False, True, False):  # noqa: B007
        verdicts.append(host.chat(*HI).record.choices[0].verdict)
        host.steering.lost_contact("server")
    assert verdicts == ["absent", "exact", "exact"]


def refusing(word):
    server = stub()
    return lambda at, body: (400, b"{}") if word in body else server(at, body)


def test_a_server_that_refuses_spans_is_asked_for_them_once():
    host = Host(refusing(b"return_weight_versions"))
    assert [host.chat(*HI).record.choices[0].verdict for _ in range(2)] == ["exact"] * 2
    assert len(host.generations) == 3


@pytest.mark.parametrize("odd", [{"model": "judge"}, {"user": "judge"}])
def test_flags_that_have_worked_can_still_be_refused(odd):
    server = stub()

    def router(at, body):
        return (400, b"{}") if b"judge" in body and b"logprobs" in body else server(at, body)

    host = Host(router)
    first, second, third = host.chat(*HI), host.chat(*HI, **odd), host.chat(*HI)
    assert (second.status, second.record.findings[-1].code) == (200, "flags_refused")
    assert first.record.choices[0].verdict == third.record.choices[0].verdict == "exact"


def test_a_server_that_refuses_the_flags_still_answers():
    done = Host(refusing(b"return_token_ids")).chat(*HI)
    assert (done.status, done.sent) == (200, {"model": "stub", "messages": HI})
    assert [finding.code for finding in done.record.findings] == ["flags_refused"]


@pytest.mark.parametrize(
    "request_", [[], {"messages": 5}, {"messages": [5]}, {"messages": HI, "stream_options": 1}]
)
def test_a_bad_request_gets_the_engines_own_error(request_):
    done = Host(stub(), supply=False).post(CHAT, request_)
    assert (done.status, done.body) == stub()(CHAT, json.dumps(request_).encode())
    assert [finding.code for finding in done.record.findings if "flags" in finding.code] == []


@pytest.mark.parametrize(
    ("request_", "field"),
    [
        ({"prompt": ["a", "b"], "kv_transfer_params": {}}, None),
        ({"prompt": ["a", 5]}, "prompt"),
        ({"prompt": [["5"]]}, "prompt"),
        ({"input_ids": []}, "input_ids"),
        ({"nvext": {"token_data": [5]}}, "nvext.token_data"),
    ],
)
def test_prompt_ids_are_found_in_every_engines_field(request_, field):
    assert prompt_ids_field(request_) == field
