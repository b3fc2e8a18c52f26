"""What a capture must get right, through the dialects."""

import base64
import math
import struct

import pytest

import streamtap
from streamtap import WeightSpan
from tests.corpus import CASES, capture, codes, timeless
from tests.wire import DONE, chat, chunk, sse, usage


def test_a_chunk_with_tokens_and_no_text_is_never_skipped():
    body = sse(
        chunk(1, text="a"), chunk(2), chunk(3, delta={"role": None}, finish="stop"), usage(3)
    )
    (choice,) = capture(body + DONE).choices
    assert (choice.token_ids, choice.logprobs) == ([1, 2, 3], [-0.125, -0.25, -0.375])
    assert (choice.text, choice.verdict, choice.aligned) == ("a", "exact", True)


PACKED = base64.b64encode(struct.pack("<3i", 5, 6, 70000)).decode()
CONTEXT_ONLY = {"choices": [{"index": 0, "message": {"content": ""}, "finish_reason": "length"}]}


@pytest.mark.parametrize(
    "payloads",
    [
        [chunk() | {"prompt_token_ids": [5, 6, 70000]}],
        [chunk(prompt_token_ids=[5, 6, 70000])],
        [*chat(1, 2, 3), usage(3) | {"prompt_token_ids": [5, 6, 70000]}],
        [*chat(1), {"choices": [], "sglext": {"input_ids": [5, 6, 70000]}}],
        [CONTEXT_ONLY | {"prompt_token_ids": [5, 6, 70000]}],
        [CONTEXT_ONLY | {"prompt_token_ids_b64": PACKED}],
        [{"object": "chat.completion", "choices": [], "prompt_token_ids_b64": PACKED}],
    ],
)
def test_prompt_ids_are_kept_wherever_they_arrive(payloads):
    assert capture(sse(*payloads) + DONE).prompt_token_ids == [5, 6, 70000]


def test_a_tool_calls_own_tokens_keep_their_ids_and_logprobs():
    def fragment(id, **function):
        entry = {"id": id, "token": "x", "logprob": -id / 2}  # as llama.cpp writes it
        delta = {"tool_calls": [{"index": 0, "function": function}]}
        return chunk(delta=delta, logprobs={"content": [entry]})

    fragments = fragment(4, name="f"), fragment(5, arguments="{"), fragment(6, arguments="}")
    (choice,) = capture(sse(*fragments, chunk(finish="tool_calls"), usage(3)) + DONE).choices
    assert (choice.tool_calls[0].name, choice.tool_calls[0].arguments) == ("f", "{}")
    assert (choice.token_ids, choice.logprobs, choice.aligned) == ([4, 5, 6], [-2, -2.5, -3], True)


def test_weight_versions_pass_through_per_choice_and_must_tile():
    def last(index, end):
        spans = [{"version": "7", "start": 0, "end": 1}, {"version": "8", "start": 1, "end": end}]
        return chunk(1, 2, index=index, finish="stop", weight_versions=spans)

    record = capture(sse(last(0, 2), last(1, 3), chunk(3, index=2, finish="stop"), usage(5)) + DONE)
    assert record.choices[0].weight_versions == (WeightSpan("7", 0, 1), WeightSpan("8", 1, 2))
    assert record.choices[2].weight_versions is None
    assert [(finding.code, finding.choice) for finding in record.findings] == [("spans_invalid", 1)]


def test_no_state_outlives_a_request():
    alone = {name: repr(timeless(capture(case.body))) for name, case in CASES.items()}
    beside = {name: streamtap.Capture(strict=True) for name in reversed(CASES)}
    for at in range(0, max(len(case.body) for case in CASES.values()), 500):
        for name, recorder in beside.items():
            recorder.feed(CASES[name].body[at : at + 500])
    assert {name: repr(timeless(recorder.close())) for name, recorder in beside.items()} == alone


def test_json_that_the_fast_decoder_refuses_is_still_read():
    odd = [{"token": "\ud83e", "logprob": -math.inf}, {"token": "b", "logprob": math.nan}]
    body = sse(*chat(1)[:2], chunk(2, 3, text="\ud83e", logprobs={"content": odd}), usage(3))
    (choice,) = capture(body + DONE).choices
    assert (choice.text, choice.verdict, choice.aligned) == ("<1>\ud83e", "exact", False)
    assert choice.logprobs[1] == -math.inf and math.isnan(choice.logprobs[2])


def test_a_named_dialect_overrides_detection():
    body = sse({"choices": [{"text": "a", "delta": {"content": "b"}}]})
    assert capture(body).choices[0].text == "b"
    assert capture(body, dialect="openai.completions").choices[0].text == "a"
    with pytest.raises(streamtap.Error, match=r"Unknown dialect 'chat'.*openai\.chat"):
        capture(dialect="chat")


def test_tensorrt_completions_give_ids_in_place_of_text():
    scored = {"token_logprobs": [-0.5, -1.0], "tokens": ["a", "b"], "top_logprobs": []}
    choice = {"text": "", "token_ids": [3, 4], "logprobs": scored, "finish_reason": "length"}
    record = capture(sse({"choices": [choice | {"avg_decoded_tokens_per_iter": 1.0}]}, usage(2)))
    assert (record.engine, record.choices[0].token_ids) == ("tensorrt-llm", [3, 4])
    assert (record.choices[0].verdict, record.choices[0].aligned) == ("exact", True)


def test_dynamo_ids_are_compared_with_its_final_list():
    def stream(final):
        whole = {"completion_token_ids": final, "completion_logprobs": [-1, -2]}
        return capture(
            sse(
                chunk(text="a") | {"nvext": {"completion_token_ids": [3], "token_ids": [9, 9]}},
                chunk(text="b") | {"nvext": {"completion_token_ids": [4]}},
                chunk(finish="stop")
                | {"nvext": {"engine_data": whole | {"prompt_token_ids": [1]}}},
                usage(2),
            )
        )

    (choice,) = stream([3, 4]).choices
    assert (choice.token_ids, choice.logprobs, choice.prompt_token_ids) == ([3, 4], [-1, -2], [1])
    assert (choice.verdict, stream([3, 5]).choices[0].verdict) == ("exact", "conflict")


def test_a_responses_error_event_takes_up_its_sequence_number():
    created = {"type": "response.created", "sequence_number": 0, "response": {}}
    error = {"type": "error", "sequence_number": 1, "message": "quota"}
    failed = {"type": "response.failed", "sequence_number": 2, "response": {}}
    assert codes(capture(sse(created), b"event: error\n", sse(error, failed))) == ["server_error"]


def test_a_fault_of_our_own_is_a_finding_unless_strict(monkeypatch, caplog):
    monkeypatch.setattr("streamtap.stages._merge.draft.DraftChoice.add_step", lambda *_: 1 / 0)
    lenient = streamtap.Capture()
    lenient.feed(sse(*chat(1)) + DONE)
    assert "capture_fault" in codes(lenient.close()) and len(caplog.records) == 1
    with pytest.raises(streamtap.Error, match="ZeroDivisionError"):
        capture(sse(*chat(1)))
