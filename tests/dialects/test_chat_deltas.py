"""What each field of a Chat payload says, and of which choice.

These look at the deltas. In a record of one choice, a value given to the wrong one does not show.
"""

import base64
import struct

import pytest

from streamtap._core.deltas import (
    JSON_EVENT,
    Count,
    End,
    Event,
    ExtraStep,
    Fault,
    Restated,
    Snapshot,
    Step,
    TokenLogprob,
)
from streamtap._core.json import Unreadable
from streamtap._core.limits import MAX_CHOICES, MAX_COUNT
from streamtap._core.record import (
    Alternative,
    Extra,
    RoutedExperts,
    ServerError,
    ToolCall,
    WeightSpan,
)
from streamtap._wire.dialects.choices.runs import RunTypes
from streamtap._wire.dialects.openai_chat import _ORDINARY_CHOICE, OpenAIChat, _CommonChoice
from streamtap._wire.dialects.openai_completions import OpenAICompletions
from tests.dialects.deltas import encoded, last_deltas

EXPERTS, EXPERTS_READ = "AQAAAA==", RoutedExperts(b"\1\0\0\0", "int32", None, None)
SPANS, SPANS_READ = [{"version": 3, "start": 0, "end": 1}], (WeightSpan("3", 0, 1),)
CANDIDATES = [{"9": {"logprob": -9}, "5": {"logprob": -0.5}}]


def second(**fields):
    return {"choices": [{"index": 1, "delta": {}, **fields}]}


def of_second(**values):
    return [Snapshot(field, value, 1) for field, value in values.items()]


def extra(kind, data):
    return ExtraStep(1, Extra(kind, data))


def scored(*logprobs):
    return [Step(1, logprobs=list(logprobs))]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"response_token_ids": [5]}, of_second(token_ids=[5])),
        (
            {"prompt_token_ids": [5], "prompt_logprobs": CANDIDATES},
            of_second(prompt_token_ids=[5], prompt_logprobs=[-0.5]),
        ),
        ({"weight_versions": SPANS}, of_second(weight_versions=SPANS_READ)),
        ({"routed_experts": EXPERTS}, of_second(routed_experts=EXPERTS_READ)),
        ({"sampling_mask": [[5, 6]]}, [Step(1, sampling_mask=[[5, 6]])]),
        ({"error": "down"}, [Snapshot("error", ServerError("down"))]),
        ({"meta_info": {"weight_versions": SPANS}}, of_second(weight_versions=SPANS_READ)),
        ({"meta_info": {"weight_version": 3}}, of_second(weight_version="3")),
        ({"meta_info": {"routed_experts": EXPERTS}}, of_second(routed_experts=EXPERTS_READ)),
        ({"meta_info": {"completion_tokens": 2}}, [Count(1, 2)]),
        ({"meta_info": {"output_token_sampling_mask": [[5]]}}, [Step(1, sampling_mask=[[5]])]),
        (
            {"meta_info": {"output_token_logprobs": [[-1, 5, "a"]]}},
            of_second(token_ids=[5], logprobs=[-1]),
        ),
        ({"provider_specific_fields": {"token_ids": [5]}}, [Step(1, token_ids=[5])]),
        (
            {"token_ids": [5], "provider_specific_fields": {"token_ids": [5]}},
            [Step(1, token_ids=[5])],
        ),
        (
            {"delta": {"content": "a", "token_id": 5}, "logprobs": -0.5},
            [Step(1, "a", None, [5], [TokenLogprob("a", -0.5)])],
        ),
        (
            {"delta": {"generation_token_ids": ["5"], "generation_log_probs": [-1]}},
            [Step(1, token_ids=[5], logprobs=[TokenLogprob(None, -1)])],
        ),
        (
            {"logprobs": {"token_logprobs": [-1], "tokens": ["a"], "token_ids": [5]}},
            scored(TokenLogprob("a", -1, 5)),
        ),
        (
            {
                "logprobs": {
                    "token_logprobs": [-1],
                    "tokens": ["a", "b"],
                    "top_logprobs": [{"b": -2}],
                }
            },
            scored(TokenLogprob(None, -1, None, (Alternative("b", -2),))),
        ),
        (
            {"logprobs": {"refusal": [{"logprob": -2}], "reasoning_content": [{"logprob": -1}]}},
            scored(TokenLogprob(None, -1), TokenLogprob(None, -2)),
        ),
        ({"logprobs": {"refusal": [{"logprob": -2}]}}, scored(TokenLogprob(None, -2))),
    ],
)
def test_a_field_of_a_choice(fields, expected):
    assert last_deltas(second(**fields)) == expected


@pytest.mark.parametrize(
    ("delta", "expected"),
    [
        ({"content": [1, 2]}, [Step(1, "[1,2]")]),
        ({"content": ["a", {"text": "b"}, {"type": "text", "text": "c"}]}, [Step(1, "abc")]),
        ({"content": [{"type": "text"}], "reasoning": "r"}, [Step(1, "", "r")]),
        (
            {
                "content": [
                    {"type": "thinking", "thinking": [{"text": "a"}, {"text": "b"}]},
                    {"type": "reasoning", "summary": [{"text": "c"}]},
                ]
            },
            [Step(1, "", "abc")],
        ),
        (
            {"content": [{"type": "reference"}, {"type": "image"}]},
            [
                Step(1, ""),
                extra("citation", {"type": "reference"}),
                extra("other", {"type": "image"}),
            ],
        ),
        ({"reasoning_details": [{"text": "a"}, {"summary": "b"}]}, [Step(1, None, "ab")]),
        ({"reasoning": "r", "reasoning_details": [{"text": "a"}]}, [Step(1, None, "r")]),
        ({"content": [{"type": "thinking", "text": "a"}], "reasoning": "r"}, [Step(1, "", "r")]),
        ({"refusal": "No"}, [extra("refusal", "No")]),
        (
            {"thinking_blocks": [{"signature": "s"}, {"data": "d"}, {"data": 7}]},
            [extra("signature", "s"), extra("signature", "d")],
        ),
        ({"extra_content": {"google": {"thought_signature": "s"}}}, [extra("signature", "s")]),
        ({"annotations": [{"url": "u"}]}, [extra("citation", {"url": "u"})]),
        ({"executed_tools": [{"name": "n"}]}, [extra("server_tool", {"name": "n"})]),
    ],
)
def test_a_field_of_a_message(delta, expected):
    assert last_deltas(second(delta=delta)) == expected


def prompt(ids):
    return Snapshot("prompt_token_ids", ids)


def engine(name):
    return Snapshot("engine", name)


DOWN = Snapshot("error", ServerError("down"))
PROMPT_LOGPROBS = Snapshot("prompt_logprobs", [-0.5])
FIRSTS_EXPERTS = Snapshot("routed_experts", EXPERTS_READ, 0)


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        (
            {"request_id": "r", "model": "m"},
            [Snapshot("response_id", "r"), Snapshot("model", "m")],
        ),
        ({"prompt_token_ids": [5], "prompt_logprobs": CANDIDATES}, [prompt([5]), PROMPT_LOGPROBS]),
        ({"prompt_token_ids_b64": base64.b64encode(struct.pack("<i", 5)).decode()}, [prompt([5])]),
        ({"provider_specific_fields": {"prompt_token_ids": [5]}}, [prompt([5])]),
        ({"metadata": {"weight_version": 3}}, []),
        ({"metadata": {"weight_version": 3}, **second()}, [Snapshot("weight_version", "3", 0)]),
        ({"error": "down"}, [DOWN]),
        ({"x_groq": {"error": "down"}}, [DOWN]),
        ({"object": "error", "message": "down"}, [DOWN]),
        ({"system_fingerprint": "vllm-1"}, [engine("vllm")]),
        ({"system_fingerprint": "fp_ollama"}, [engine("ollama")]),
        (second(matched_stop=None), [engine("sglang")]),
        (second(avg_decoded_tokens_per_iter=None), [engine("tensorrt-llm")]),
        ({"prompt_progress": {}, **second(token_ids=[0])}, []),
        (
            {"sglext": {"input_ids": [5], "output_ids": [None, [6]], "routed_experts": EXPERTS}},
            [engine("sglang"), prompt([5]), Snapshot("token_ids", [6], 1), FIRSTS_EXPERTS],
        ),
        (
            {"nvext": {"prompt_token_ids": [5], "prompt_logprobs": CANDIDATES}},
            [engine("dynamo"), prompt([5]), PROMPT_LOGPROBS],
        ),
        (
            {"nvext": {"completion_token_ids": [6], "routed_experts": EXPERTS}},
            [engine("dynamo"), Step(0, token_ids=[6]), FIRSTS_EXPERTS],
        ),
        (
            {"nvext": {"engine_data": {"completion_token_ids": [6], "completion_logprobs": [-1]}}},
            [engine("dynamo"), Snapshot("token_ids", [6], 0), Snapshot("logprobs", [-1], 0)],
        ),
        (
            {"timings": {"draft_n": 1, "predicted_n": 0, "prompt_n": 2, "cache_n": 3}},
            [engine("llamacpp"), Snapshot("zero_means_unknown", True), Count(None, 0, 5)],
        ),
        (
            {"timings": {"predicted_n": -1, "prompt_n": MAX_COUNT}},
            [engine("llamacpp"), Count(None, None, MAX_COUNT)],
        ),
    ],
)
def test_a_field_beside_the_choices(payload, expected):
    assert last_deltas(payload) == expected


def test_ids_for_too_many_choices_are_refused():
    assert last_deltas({"sglext": {"output_ids": [None] * MAX_CHOICES}}) == [engine("sglang")]
    with pytest.raises(Unreadable, match=f"more than {MAX_CHOICES} choices"):
        last_deltas({"sglext": {"output_ids": [None] * (MAX_CHOICES + 1)}})


@pytest.mark.parametrize(
    "fields",
    [
        {"provider_specific_fields": {"token_ids": [6]}},
        {"delta": {"provider_specific_fields": {"token_ids": [6]}}},
        {"delta": {"generation_token_ids": [6]}},
    ],
)
def test_a_copy_of_the_ids_that_differs_counts_against_its_own_choice(fields):
    (fault,) = (d for d in last_deltas(second(token_ids=[5], **fields)) if isinstance(d, Fault))
    assert (fault.finding.choice, fault.verdict) == (1, "conflict")
    assert "`token_ids`" in fault.finding.message


HANDS_OVER = {"disaggregated_params": {"request_type": "context_only"}}


@pytest.mark.parametrize(
    ("said", "fields", "around", "reason", "stop"),
    [
        ("stop", {"stop_reason": "END"}, {}, "stop", "END"),
        ("tool_calls", {"matched_stop": "END"}, {}, "tool_calls", "END"),
        ("stop", {}, {"nvext": {"stop_reason": "END"}}, "stop", "END"),
        ("stop", {"stop_reason": "end_turn"}, {}, "stop", None),
        ("length", {"stop_reason": "END"}, {}, "length", None),
        ("stop", {}, {"nvext": {"detailed_finish_reason": "abort"}}, "abort", None),
        ("length", HANDS_OVER, {}, "context_only", None),
        ("not_finished", HANDS_OVER, {}, "context_only", None),
        ("stop", HANDS_OVER, {}, "stop", None),
        ("length", {}, {"kv_transfer_params": {"do_remote_prefill": True}}, "context_only", None),
    ],
)
def test_why_a_choice_ended(said, fields, around, reason, stop):
    deltas = last_deltas(second(finish_reason=said, **fields) | around)
    expected = of_second(finish_reason=reason) + (of_second(stop_string=stop) if stop else [])
    assert [delta for delta in deltas if delta.choice == 1] == expected


def test_a_closing_message_restates_the_stream_and_adds_its_extras_once():
    call = {"index": 0, "id": "t", "function": {"name": "ls", "arguments": "{}"}}
    message = {"content": "a", "reasoning": "r", "refusal": "No", "tool_calls": [call, call]}
    closing = second(delta=None, message=message, token_ids=[5], logprobs=-0.5)
    restated = Restated("a", "r", (ToolCall("t", "ls", "{}"),) * 2)
    said = of_second(restated=restated, token_ids=[5], logprobs=[-0.5])
    assert last_deltas(second(), closing) == [*said, extra("refusal", "No")]
    assert last_deltas(second(), closing, closing) == said
    assert last_deltas(second(delta={"refusal": "No"}), closing) == said


def test_a_message_beside_a_delta_is_read_only_at_the_finish():
    message = {"generation_token_ids": [5]}
    assert last_deltas(second(), second(message=message)) == []
    assert last_deltas(second(), second(message=message, finish_reason="stop")) == of_second(
        token_ids=[5], restated=Restated("", "", ()), finish_reason="stop"
    )


def test_citations_are_taken_once_and_go_to_the_first_choice():
    cited = second() | {"citations": ["u"]}
    assert last_deltas({"citations": ["u"]}) == []
    assert last_deltas(second() | {"citations": []}, cited) == [extra("citation", "u")]
    assert last_deltas(cited, cited) == []


@pytest.mark.parametrize(("total", "completion"), [(10, 7), (5, 2)])
def test_reasoning_is_added_to_the_count_only_if_the_total_has_it_apart(total, completion):
    usage = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": total}
    usage["completion_tokens_details"] = {"reasoning_tokens": 5}
    assert last_deltas(second() | {"usage": usage}) == [Count(1, completion, 3)]
    assert last_deltas(second(), {"usage": usage}) == [Count(None, completion, 3, final=True)]


@pytest.mark.parametrize(
    ("choice", "is_whole"),
    [
        ({"message": {}}, True),
        ({"message": {}, "delta": {}, "finish_reason": "stop"}, True),
        ({"message": {}, "delta": {"content": "a"}, "finish_reason": "stop"}, False),
        ({"message": {}, "delta": {}}, False),
        ({"delta": {}, "finish_reason": "stop"}, False),
    ],
)
def test_a_body_of_one_payload_ends_the_call_only_if_it_is_a_whole_reply(choice, is_whole):
    for names in ([JSON_EVENT], ["message"], [JSON_EVENT, JSON_EVENT], []):
        dialect = OpenAIChat()
        for name in names:
            dialect.read(Event(encoded({"choices": [choice]}), name))
        assert dialect.close() == ([End()] if is_whole and names == [JSON_EVENT] else [])


@pytest.mark.parametrize(("usage", "expected"), [({}, [End()]), (None, [])])
def test_a_completions_body_is_whole_only_with_its_usage(usage, expected):
    dialect = OpenAICompletions()
    dialect.read(Event(encoded({"choices": [{"text": "a"}], "usage": usage}), JSON_EVENT))
    assert dialect.close() == expected


def test_an_event_with_no_index_is_a_fault_only_if_it_has_tokens():
    first, bare = ({"choices": [{"index": index, "delta": {}}]} for index in (0, None))
    assert last_deltas(first, bare) == []
    fault, step = last_deltas(first, {"choices": [{"delta": {}, "token_ids": [5]}]})
    assert (fault.finding.code, step) == ("event_unreadable", Step(0, token_ids=[5]))


@pytest.mark.parametrize(
    ("payload", "is_chat"),
    [
        ({"choices": [{"delta": {}}]}, True),
        ({"choices": [{"message": {}}]}, True),
        ({"choices": [], "object": "chat.completion.chunk"}, True),
        ({"choices": [{"text": ""}], "object": "chat.completion"}, False),
        ({"choices": []}, False),
        ({"object": "chat.completion"}, False),
    ],
)
def test_what_is_taken_for_chat(payload, is_chat):
    assert OpenAIChat.recognises(payload) is is_chat


def test_an_ordinary_event_has_one_choice_its_names_and_perhaps_a_count():
    types = RunTypes(_ORDINARY_CHOICE, _CommonChoice)
    choice = {"index": 1, "delta": {"content": "a"}}
    names = {"id": "c", "request_id": "r", "model": "m", "system_fingerprint": "f"}
    event = {"choices": [choice], "object": "chat.completion.chunk", **names}
    chunk = types.decode_chunk(encoded(event | {"usage": {"completion_tokens": 2}}))
    assert {name: getattr(chunk, name) for name in names} == names
    assert (chunk.choices[0].delta.content, chunk.usage.completion_tokens) == ("a", 2)
    for odd in ({"choices": [choice] * 2}, {"object": "error"}, {"citations": []}, {"error": "e"}):
        with pytest.raises(ValueError):
            types.decode_chunk(encoded(event | odd))


def test_only_the_commonest_type_refuses_a_field_of_the_servers_own():
    types = RunTypes(_ORDINARY_CHOICE, _CommonChoice)
    choice = {"index": 1, "delta": {}}
    unusual = encoded(choice | {"content_filter_results": {}})
    assert types.decode_commonest(encoded(choice)).index == types.decode_choice(unusual).index == 1
    assert RunTypes(_ORDINARY_CHOICE).decode_commonest(unusual).index == 1
    with pytest.raises(ValueError):
        types.decode_commonest(unusual)
