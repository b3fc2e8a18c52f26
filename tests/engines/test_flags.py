import copy

import openai
import pytest

import streamtap
from streamtap import with_token_flags
from streamtap.testing import StubEngine
from tests.corpus import CASES, capture

from .calls import CHAT, GENERATE, HI, RESPONSES, post
from .serving import serve

USAGE = {"stream_options": {"include_usage": True}}
STREAMED_CHAT = {"messages": HI, "stream": True}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
FOR_ANY_N = ["prompt_token_ids", "detailed_finish_reason"]
DYNAMO = {"nvext": {"extra_fields": ["completion_token_ids", *FOR_ANY_N, "engine_data"]}}
DYNAMO_BATCH = {"return_tokens_as_token_ids": True, "nvext": {"extra_fields": FOR_ANY_N}}


@pytest.mark.parametrize(
    ("case", "engine", "options"),
    [
        ("vllm-chat-weights", "vllm", {"weight_versions": True}),
        ("vllm-chat-whole", "vllm", {}),
        ("vllm-rs-chat-basic", "vllm", {}),
        ("vllm-rs-completions-echo", "vllm", {}),
        ("vllm-generate-weights", "vllm", {"weight_versions": True}),
        ("vllm-generate-whole", "vllm", {}),
        ("vllm-messages-thinking-tools", "vllm", {}),
        ("sglang-chat-ids-cumulative", "sglang", {"weight_versions": True}),
        ("sglang-generate-utf8-incremental", "sglang", {}),
        ("llamacpp-native-emoji-json", "llamacpp", {}),
    ],
)
def test_it_rebuilds_requests_that_real_engines_answered(case, engine, options):
    request = CASES[case].request
    bare = {
        key: value
        for key, value in copy.deepcopy(request).items()
        if not key.startswith("return_") and key not in ("logprobs", "n_probs", "stream_options")
    }
    bare.get("sampling_params", {}).pop("logprobs", None)
    assert with_token_flags(bare, engine, **options) == request


@pytest.mark.parametrize(
    ("engine", "body", "added"),
    [
        ("vllm", {"stream": True}, {"return_token_ids": True, "logprobs": True, **USAGE}),
        ("vllm", {"input": "Hi", "stream": True}, {"enable_response_messages": True}),
        (
            "vllm",
            {"input": "Hi", "model": "openai/gpt-oss-20b"},
            {"enable_response_messages": True},
        ),
        ("vllm", {**STREAMED_CHAT, "system": "Be brief."}, {}),
        ("sglang", {"prompt": "Hi"}, {"return_token_ids": True, "logprobs": 1}),
        (
            "sglang",
            {"messages": HI},
            dict.fromkeys(
                ["return_token_ids", "return_prompt_token_ids", "return_meta_info", "logprobs"],
                True,
            ),
        ),
        ("sglang", {"input_embeds": [[0.5]]}, {"return_logprob": True}),
        (
            "sglang",
            {"text": "Hi", "sampling_params": {"beam_width": 2}},
            {"return_prompt_token_ids": True},
        ),
        ("sglang", {"input": "Hi", "text": {}, "stream": True}, {}),
        ("llamacpp", {"messages": HI, "tools": TOOLS}, {"logprobs": True, "top_logprobs": 1}),
        (
            "llamacpp",
            {**STREAMED_CHAT, "tools": TOOLS},
            {"n_probs": 1, "timings_per_token": True, **USAGE},
        ),
        ("llamacpp", {"messages": HI, "logprobs": False}, {}),
        ("tensorrt-llm", STREAMED_CHAT, {"logprobs": True, **USAGE}),
        ("tensorrt-llm", {"prompt": "Hi"}, {"detokenize": False, "logprobs": 1}),
        ("dynamo", STREAMED_CHAT, {**DYNAMO, "logprobs": True, **USAGE}),
        ("dynamo", {"prompt": [1, 2]}, {**DYNAMO, "logprobs": 1}),
        ("dynamo", {"prompt": ["a", "b"]}, {**DYNAMO_BATCH, "logprobs": 1}),
        (
            "dynamo",
            {"messages": HI, "n": 2},
            {**DYNAMO_BATCH, "logprobs": True},
        ),
        ("ollama", STREAMED_CHAT, {"logprobs": True, **USAGE}),
        ("ollama", {"prompt": "Hi", "stream": True}, {"logprobs": True}),
        ("ollama", {"prompt": "Hi", "max_tokens": 5}, {"logprobs": 1}),
    ],
)
def test_each_engine_gets_its_own_flags_and_no_others(engine, body, added):
    assert with_token_flags(body, engine) == {**body, **added}


@pytest.mark.parametrize("endpoint", ["/v1/messages", "messages", "http://host/v1/messages/?a=b"])
def test_a_named_endpoint_wins_over_the_body(endpoint):
    assert with_token_flags(STREAMED_CHAT, "vllm", endpoint=endpoint) == STREAMED_CHAT


def test_the_users_values_are_kept_and_their_body_is_not_changed():
    body = {
        **STREAMED_CHAT,
        "logprobs": False,
        "stream_options": {"continuous_usage_stats": True},
        "nvext": {"extra_fields": ["timing", "engine_data"], "greed_sampling": True},
    }
    before = copy.deepcopy(body)
    flagged = with_token_flags(body, "dynamo")
    assert body == before
    assert flagged["logprobs"] is False
    assert flagged["stream_options"] == {"continuous_usage_stats": True, "include_usage": True}
    assert flagged["nvext"] == {
        "extra_fields": ["timing", "engine_data", "completion_token_ids", *FOR_ANY_N],
        "greed_sampling": True,
    }
    assert with_token_flags(flagged, "dynamo") == flagged


def test_the_flags_alone_hold_none_of_the_conversation():
    body = {**STREAMED_CHAT, "timeout": object(), "stream_options": {"other": 1}, "logprobs": False}
    assert with_token_flags(body, "vllm", flags_only=True) == {
        "return_token_ids": True,
        "logprobs": False,
        "stream_options": {"other": 1, "include_usage": True},
    }


def test_null_counts_as_unset():
    assert with_token_flags({"logprobs": None}, "vllm")["logprobs"] is True


def test_results_share_nothing():
    with_token_flags({"stream": True}, "vllm")["stream_options"].clear()
    assert with_token_flags({"stream": True}, "vllm")["stream_options"]


@pytest.mark.parametrize(
    ("body", "engine", "endpoint", "cause"),
    [
        ({}, "vlm", None, "'vlm' is not a known engine; use one of vllm, sglang"),
        ({}, None, None, "streamtap probe"),
        (b"{}", "vllm", None, "must be a mapping, not bytes"),
        ({}, "vllm", "/v1/embeddings?key=secret", "'/v1/embeddings' is not a known endpoint"),
        ({"token_ids": [1]}, "sglang", None, "request for vllm.generate"),
        ({"stream": True, "stream_options": 1}, "vllm", None, "`stream_options` must be a mapping"),
        ({"input": "Hi", "include": "all"}, "vllm", None, "`include` must be a list"),
    ],
)
def test_errors_name_the_cause(body, engine, endpoint, cause):
    with pytest.raises(streamtap.Error, match=cause):
        with_token_flags(body, engine, endpoint=endpoint)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("path", "body"),
    [(CHAT, {"messages": HI}), (GENERATE, {"token_ids": [1]}), (RESPONSES, {"input": "Hi"})],
)
def test_the_flags_give_an_exact_record(path, body, stream):
    record = post(StubEngine(), path, with_token_flags({**body, "stream": stream}, "vllm")).record
    assert (record.choices[0].verdict, record.findings) == ("exact", ())
    assert record.prompt_token_ids


def test_as_the_openai_sdks_extra_body():
    with serve(StubEngine()) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        said = client.chat.completions.create(model="m", messages=HI).choices[0].message
        body = {"model": "m", "messages": [*HI, said, *HI], "stream": True}
        create = client.chat.completions.with_streaming_response.create
        with create(**body, extra_body=with_token_flags(body, "vllm")) as response:
            (choice,) = capture(response.read()).choices
    assert (choice.verdict, choice.aligned) == ("exact", True)
    assert said.content in StubEngine.decode(choice.prompt_token_ids)
