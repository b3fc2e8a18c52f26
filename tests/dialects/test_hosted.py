"""How hosted providers and gateways bend Chat and Completions."""

import json

import pytest

import streamtap
from tests.corpus import capture, codes
from tests.wire import DONE, chunk, sse, usage

from .reading import calls, extras, read, streamed, whole

STOP = chunk(finish="stop")
LS = {"id": "a", "function": {"name": "ls", "arguments": '{"a": 1}'}}


def reply(content=None, **message):
    choice = {"message": {"content": content, **message}, "finish_reason": "stop"}
    return {"id": "c1", "object": "chat.completion", "choices": [choice]}


def closing(content, **choice):
    payload = reply(content, **choice.pop("message", {}))
    payload["choices"][0] |= {"index": 0, **choice}
    return payload


def fragment(arguments, name=None, id=None, index=0):
    call = {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}
    return chunk(delta={"tool_calls": [call]})


def test_a_whole_message_beside_an_empty_delta():
    payload = closing("Tea", delta={"role": "assistant", "content": ""})
    for record in (whole(payload), streamed(payload), streamed(chunk(), payload)):
        assert (record.status, record.choices[0].text, codes(record)) == ("complete", "Tea", [])


def test_the_message_so_far_beside_each_delta():
    steps = [chunk(text="T", message={"content": "T"}), closing("Tea", delta={"content": "ea"})]
    assert streamed(*steps).choices[0].text == "Tea"


@pytest.mark.parametrize("kind", ["chat.completion", "chat.completion.chunk", None])
@pytest.mark.parametrize("before", [[], [STOP]])
def test_a_closing_message_adds_nothing(kind, before):
    said = {"reasoning": "Hm", "tool_calls": [LS], "refusal": "No"}
    steps = [chunk(1, text="T"), chunk(2, text="ea"), fragment('{"a":1}', "ls", "a")]
    steps.append(chunk(delta={"reasoning": "Hm", "refusal": "No"}))
    again = {"token_ids": [1, 2], "logprobs": {"content": [{"logprob": -9}] * 2}}
    last = closing("Tea", message=said, **again) | {"object": kind}
    record = streamed(*steps, *before, last, usage(2))
    (choice,) = record.choices
    assert (choice.text, choice.reasoning, len(choice.tool_calls)) == ("Tea", "Hm", 1)
    assert (choice.token_ids, choice.logprobs, choice.verdict) == (
        [1, 2],
        [-1 / 8, -2 / 8],
        "exact",
    )
    assert (extras(choice), codes(record)) == ([("refusal", "No")], [])


def test_a_closing_message_fills_in_what_the_deltas_left_out():
    last = closing("Tea", message={"tool_calls": [LS], "annotations": [{"url": "u"}]})
    (choice,) = streamed(chunk(delta={"reasoning": "Hm"}), last).choices
    assert (choice.reasoning, choice.text, calls(choice)) == (
        "Hm",
        "Tea",
        [("a", "ls", '{"a": 1}')],
    )
    assert extras(choice) == [("citation", {"url": "u"})]


@pytest.mark.parametrize(
    "last", [closing("Tea"), closing("T", message={"tool_calls": [LS]})], ids=["text", "call"]
)
def test_a_closing_message_that_differs_is_a_finding(last):
    record = streamed(chunk(text="T"), fragment('{"a"', "ls", "a"), last)
    assert (record.choices[0].text, codes(record)) == ("T", ["content_disagrees"])


@pytest.mark.parametrize("content", [{"cups": 2, "é": [1]}, [{"cups": 2}], [1, 2], 7, {}])
def test_content_that_was_parsed_is_its_json(content):
    for record in (whole(reply(content)), streamed(chunk(delta={"content": content}), STOP)):
        assert json.loads(record.choices[0].text) == content


def test_content_in_typed_parts():
    parts = [
        {"type": "thinking", "thinking": [{"type": "text", "text": "H"}, "m", 7]},
        {"type": "reasoning", "summary": [{"text": "!"}]},
        {"type": "text", "text": "T"},
        "ea",
        {"type": "reference", "ids": [1]},
        {"type": "image"},
    ]
    (choice,) = whole(reply(parts)).choices
    assert (choice.reasoning, choice.text) == ("Hm!", "Tea")
    assert extras(choice) == [("citation", parts[4]), ("other", parts[5])]


def test_reasoning_counts_once_and_its_signatures_are_kept():
    details = [{"text": "Hm", "signature": "s1"}, {"data": "s2"}, {}]
    google = {"google": {"thought_signature": "s3"}}
    for copies in ({}, {"reasoning": "Hm", "reasoning_content": "Hm"}):
        payload = reply(reasoning_details=details, extra_content=google, **copies)
        (choice,) = whole(payload).choices
        assert choice.reasoning == "Hm"
        assert extras(choice) == [("signature", text) for text in ("s1", "s2", "s3")]
    payload = reply(tool_calls=[LS | {"extra_content": google}], executed_tools=[{"n": 1}])
    assert extras(whole(payload).choices[0]) == [("signature", "s3"), ("server_tool", {"n": 1})]


@pytest.mark.parametrize(
    ("kind", "dialect"),
    [("chat.completion", "openai.chat"), ("text_completion", "openai.completions")],
)
def test_a_filtered_choice_with_no_message(kind, dialect):
    choice = {"index": 0, "finish_reason": "content_filter"}
    record = whole(usage(2, 3) | {"object": kind, "choices": [choice]})
    assert (record.dialect, record.status, codes(record)) == (dialect, "complete", [])
    assert (record.choices[0].finish_reason, record.usage.completion_tokens) == (
        "content_filter",
        2,
    )


@pytest.mark.parametrize("field", [b'{"message": "full"}', b'{"error": "full"}', b"full"])
def test_an_error_field_in_place_of_data(field):
    record = read(sse(chunk(text="T")) + b"error: %b\n\n" % field + DONE)
    assert (record.status, record.error.message, record.choices[0].text) == ("error", "full", "T")


def test_a_programs_own_complaint_is_no_error_field():
    log = b"error: no config\n\n" + sse(chunk(text="T")) + b"error: no disk\n" + sse(STOP) + DONE
    assert [record.status for record in streamtap.replay(log)] == ["complete"]


@pytest.mark.parametrize(
    ("payload", "error"),
    [
        (chunk(error={"message": "m", "code": 502}), ("m", None, "502")),
        ({"object": "error", "message": "m"}, ("m", None, None)),
        ({"x_groq": {"error": "m"}}, ("m", None, None)),
        ({"error": [{"msg": "m", "input": "secret"}, "n"]}, ("m; n", None, None)),
        ({"error": {"message": "m", "status": "S", "status_code": 4}}, ("m", "S", "4")),
    ],
)
def test_errors_in_a_stream(payload, error):
    found = capture(sse(chunk(text="T"), payload) + DONE).error
    assert (found.message, found.type, found.code) == error


def test_errors_in_place_of_a_reply():
    assert whole({"detail": "Not Found"}).error.message == "Not Found"
    assert whole({"type": "error", "message": "m"}).error.message == "m"
    deep = json.loads("[" * 200 + "]" * 200)
    assert "too deep" in capture(sse({"error": {"message": deep}})).error.message


@pytest.mark.parametrize(
    "payloads",
    [
        [chunk(1, 2, finish="stop"), usage(2.0, 3.0)],
        [chunk(1, 2, finish="stop", meta_info={"completion_tokens": 2.0}), usage(2, 3e0)],
        [
            {
                "output_ids": [1, 2],
                "meta_info": {
                    "finish_reason": {"type": "stop"},
                    "prompt_tokens": 3.0,
                    "completion_tokens": 2.0,
                },
            }
        ],
        [{"content": "", "stop": True, "tokens_predicted": 2.0, "tokens_evaluated": 3.0}],
        [{"response": "a", "done": True, "eval_count": 2.0, "prompt_eval_count": 3.0}],
        [{"usageMetadata": {"candidatesTokenCount": 2.0, "promptTokenCount": 3.0}}],
        [{"type": "message", "content": [], "usage": {"input_tokens": 3.0, "output_tokens": 2.0}}],
        [
            {
                "status": "completed",
                "output": [],
                "usage": {"input_tokens": 3.0, "output_tokens": 2.0},
            }
        ],
    ],
)
def test_counts_written_as_floats(payloads):
    record = read(sse(*payloads))
    assert repr((record.usage.prompt_tokens, record.usage.completion_tokens)) == "(3, 2)"
    assert "event_unreadable" not in codes(record)


def test_a_count_that_is_not_whole_is_damage():
    record = streamed(chunk(1, 2, finish="stop"), usage(2.5))
    assert "event_unreadable" in codes(record) and record.choices[0].verdict != "exact"


def test_a_final_usage_that_is_lower_stands():
    def counts(input, cached):
        return {"input_tokens": input, "cache_read_input_tokens": cached, "output_tokens": 2}

    def prompt_tokens(first, last):
        start = {"type": "message_start", "message": {"usage": first}}
        end = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": last}
        return read(sse(start, end, {"type": "message_stop"})).usage.prompt_tokens

    assert prompt_tokens(counts(10, 500), counts(18, 0)) == 18
    assert prompt_tokens(counts(10, 500), counts(0, 0)) == 510
    record = streamed(chunk(text="T") | {"usage": usage(9, 9)["usage"]}, STOP, usage(2, 3))
    assert (record.usage.prompt_tokens, record.usage.completion_tokens) == (3, 2)


def test_counts_in_other_places():
    groq = streamed(STOP | {"x_groq": {"usage": {"completion_tokens": 4}}})
    assert groq.usage.completion_tokens == 4
    for total, sampled in ((10, 7), (5, 2)):  # xAI leaves reasoning out of the completion
        counts = usage(2, 3)
        counts["usage"] |= {
            "total_tokens": total,
            "completion_tokens_details": {"reasoning_tokens": 5},
        }
        assert streamed(STOP, counts).usage.completion_tokens == sampled


@pytest.mark.parametrize(
    ("fragments", "arguments", "mended"),
    [
        (["{}", '{"a":1}'], '{"a":1}', True),
        (["{}", '{"a"', ":1}"], '{"a":1}', True),
        (['{"a"', ":1}", "{}"], '{"a":1}', True),
        (["{}", "{}"], "{}", True),
        (['{"a"', ":1}", '{"a":1}'], '{"a":1}', True),
        (['{"a"', ":1}", '{"a": 1}'], '{"a":1}', True),
        (['{"a"', ":1}", '{"a"', ":1}"], '{"a":1}', True),
        (['{"a"', ":", '{"a":1}'], '{"a":1}', True),
        (["{}", '{"a', '{"a":1}'], '{"a":1}', True),
        (['{"a":', "{}", "}"], '{"a":{}}', False),
        (['{"a":1}', '{"b":2}'], '{"a":1}{"b":2}', False),
        (['{"a":1}', '{"a":true}'], '{"a":1}{"a":true}', False),
        (["{}", '{"a":'], '{}{"a":', False),
    ],
)
def test_arguments_with_a_placeholder_or_sent_again(fragments, arguments, mended):
    chat = [fragment("", "ls", "a"), *map(fragment, fragments), STOP]
    block = {"type": "tool_use", "id": "a", "name": "ls", "input": {}}
    messages = [
        {"type": "content_block_start", "content_block": block},
        *({"type": "content_block_delta", "delta": {"partial_json": text}} for text in fragments),
        {"type": "message_stop"},
    ]
    for record in (streamed(*chat), streamed(*messages)):
        assert calls(record.choices[0]) == [("a", "ls", arguments)]
        assert codes(record) == ["arguments_cumulative"] * mended


@pytest.mark.parametrize(
    ("fragments", "found"),
    [
        ([("{}", "ls", "a"), ("{}", "cat", "b")], ["ls{}", "cat{}"]),
        ([("{", "ls", "a"), ("{}", "cat", "b"), ("}", None, "a")], ["ls{}", "cat{}"]),
        ([("{", "ls", "a"), ("}", None, "b")], ["ls{}"]),
        ([("{", "ls", "a"), ("}", "ls", "a")], ["ls{}"]),
        ([("{", "l"), ("}", "s")], ["ls{}"]),
        ([("{}", "ls"), ("", "ls")], ["ls{}"]),
        ([("{}", "ls", None, None), ("{}", "ls", None, None)], ["ls{}", "ls{}"]),
        ([("{}", "ls", "a", 0), ("{}", "cat", "a", 1)], ["ls{}", "cat{}"]),
        ([("{", "ls", "a", 0), ("}", None, "a", 1)], ["ls{}"]),
        ([("{}", "cat", "b", 2), ("{}", "ls", "a", 1)], ["ls{}", "cat{}"]),
        ([({"a": 1}, "ls", "a")], ['ls{"a":1}']),
    ],
)
def test_whose_a_fragment_is(fragments, found):
    (choice,) = streamed(*(fragment(*one) for one in fragments), STOP).choices
    assert [call.name + call.arguments for call in choice.tool_calls] == found


def test_older_and_custom_calls():
    custom = {"id": "a", "custom": {"name": "sh", "input": "ls -l"}}
    assert calls(whole(reply(tool_calls=[custom])).choices[0]) == [("a", "sh", "ls -l")]
    older = reply(function_call={"name": "ls", "arguments": "{}"})
    assert calls(whole(older).choices[0]) == [("", "ls", "{}")]


def test_togethers_ids_and_logprobs():
    step = chunk(delta={"content": "T", "token_id": 7}, logprobs=-0.5, finish="stop")
    arrays = {"tokens": ["T"], "token_logprobs": [-0.5], "token_ids": [7]}
    arrays["top_logprobs"] = [[{"token": "T", "logprob": -0.5}]]
    for record in (streamed(step, usage(1)), whole(usage(1) | closing("T", logprobs=arrays))):
        (choice,) = record.choices
        assert (choice.token_ids, choice.logprobs, choice.verdict) == ([7], [-0.5], "exact")
    assert choice.top_logprobs[0][0].token == "T"


def test_deepseeks_logprobs_for_reasoning_come_first():
    scores = {"content": [{"logprob": -2}], "reasoning_content": [{"logprob": -1}]}
    assert whole(closing("T", logprobs=scores)).choices[0].logprobs == [-1, -2]


def test_perplexitys_citations_count_once():
    steps = [chunk(text="T") | {"citations": sources} for sources in ([], ["u"], ["u"])]
    assert extras(streamed(*steps, STOP).choices[0]) == [("citation", "u")]


def test_azures_blank_opening():
    record = streamed({"id": "", "model": "", "choices": []}, STOP | {"model": "m"})
    assert (record.response_id, record.model, codes(record)) == ("c1", "m", [])
