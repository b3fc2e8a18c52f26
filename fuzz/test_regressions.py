"""What the fuzzers have found, each at its smallest."""

import json

import pytest

from tests.corpus import capture, codes
from tests.wire import DONE, sse

from .invariants import check_body


def verdicts(body):
    return [choice.verdict for choice in capture(body).choices]


def chat(**choice):
    return {"choices": [{"delta": {}, **choice}]}


def test_a_choice_that_lost_its_index_is_not_added_to_choice_zero():
    body = sse(
        chat(index=0, token_ids=[1]),
        chat(index=1, token_ids=[2]),
        chat(token_ids=[3]),
        chat(index=0, finish_reason="length"),
        chat(index=1, finish_reason="length"),
        {"choices": [], "usage": {"completion_tokens": 3}},
    )
    assert "exact" not in verdicts(body + DONE)


def test_an_sglang_event_that_lost_its_index_does_not_extend_choice_zero():
    def event(ids, **more):
        meta = {"completion_tokens": len(ids), "finish_reason": {"type": "length"}}
        return {"text": "", "output_ids": ids, "meta_info": meta, **more}

    choice = capture(sse(event([7], index=0), event([7, 8])) + DONE).choices[0]
    assert choice.verdict != "exact" or choice.token_ids == [7]


def _llamacpp_token(index, id):
    return chat(index=index, logprobs={"content": [{"id": id, "token": "a", "logprob": -1.0}]})


def _llamacpp_usage(count):
    return {"choices": [], "usage": {"completion_tokens": count}, "timings": {"predicted_n": count}}


@pytest.mark.parametrize(
    "ending",
    [
        pytest.param([_llamacpp_usage(3)], id="finish-lost"),
        pytest.param(
            [
                chat(index=1, finish_reason="stop"),
                {"choices": [], "usage": {"completion_tokens": 3}},
            ],
            id="timings-lost",
        ),
    ],
)
def test_one_choices_llamacpp_count_is_not_read_as_the_sum(ending):
    first = [_llamacpp_token(0, 1), chat(index=0, finish_reason="stop"), _llamacpp_usage(2)]
    # Choice 1 has one id of three, and three less choice 0's two is one.
    assert "exact" not in verdicts(sse(*first, _llamacpp_token(1, 5), *ending) + DONE)


def test_gemini_thoughts_stay_counted_when_the_last_event_leaves_them_out():
    chosen = {"chosenCandidates": [{"tokenId": 7, "logProbability": -1.0}]}
    body = sse(
        {"candidates": [{"content": {"parts": []}}], "usageMetadata": {"thoughtsTokenCount": 1}},
        {
            "candidates": [{"logprobsResult": chosen, "finishReason": "STOP"}],
            "usageMetadata": {"candidatesTokenCount": 1},
        },
    )
    assert verdicts(body) == ["partial"]


def test_a_gemini_thought_count_does_not_stand_in_for_a_lost_count_of_candidates():
    chosen = {"chosenCandidates": [{"tokenId": 7, "logProbability": -1.0}]}
    candidate = {"logprobsResult": chosen, "finishReason": "STOP"}
    body = sse({"candidates": [candidate], "usageMetadata": {"thoughtsTokenCount": 1}})
    assert verdicts(body) == ["unverified"]


def test_a_part_that_is_still_open_at_the_end_can_be_unreadable_too():
    deep = json.loads("[" * 200 + "]" * 200)
    call = {"functionCall": {"name": "f", "args": {"a": deep}, "willContinue": True}}
    for ending in (b"", DONE):
        record = capture(sse({"candidates": [{"content": {"parts": [call]}}]}) + ending)
        assert "event_unreadable" in codes(record)


def test_an_event_over_many_lines_that_loses_one_is_not_believed():
    meta = '{"completion_tokens": 1, "finish_reason": {"type": "stop"}, "output_token_logprobs":'
    body = f'data: {{"output_ids": [7], "meta_info": {meta} [[\nxata: -1.0,\ndata: 7, null]]}}}}'
    assert verdicts(body.encode()) == []


def test_a_choice_of_one_event_that_lost_its_index_is_not_added_to_choice_zero():
    events = (
        chat(token_ids=[2], finish_reason="stop"),
        chat(index=0, token_ids=[1], finish_reason="stop"),
    )
    count = {"choices": [], "usage": {"completion_tokens": 2}}
    assert verdicts(sse(*events, count)) == ["conflict"]


def test_repeated_byte_order_marks_are_skipped_wherever_the_bytes_are_cut():
    padding = b"\xef\xbb\xbf \xef\xbb\xbf\n\xef\xbb\xbf"
    stream = sse(chat(index=0, token_ids=[1], finish_reason="stop"))
    assert list(capture(padding + stream).choices[0].token_ids) == [1]
    for body in (padding, padding + stream):
        check_body([bytes([byte]) for byte in body])
