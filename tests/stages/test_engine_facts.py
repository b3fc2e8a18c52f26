"""What engines say beside the tokens: why a choice ended, its weights, its sampling mask."""

import base64
import json
import struct

import pytest

from streamtap import WeightSpan
from tests.wire import DONE, captured, chunk, sse, usage


def choice_of(*payloads):
    (choice,) = captured(sse(*payloads) + DONE).choices
    return choice


def generated(ids, total=None, finish=None, **meta):
    counts = {"prompt_tokens": 2, "completion_tokens": total or len(ids)}
    return {"output_ids": ids, "meta_info": {"id": "a", "finish_reason": finish, **counts, **meta}}


LENGTH = {"type": "length"}


@pytest.mark.parametrize(
    ("ending", "stop_string"),
    [
        (chunk(1, finish="stop", stop_reason=", 4"), ", 4"),
        (chunk(1, finish="stop", stop_reason=151645), None),
        (chunk(1, finish="stop", stop_reason="end_turn"), None),
        (chunk(1, finish="repetition", stop_reason="repetition_detected"), None),
        (chunk(1, finish="tool_calls", matched_stop="</call>"), "</call>"),
        (chunk(1, finish="stop", matched_stop=2), None),
        (chunk(1, finish="stop") | {"nvext": {"stop_reason": "END"}}, "END"),
        (generated([1], finish={"type": "stop", "matched": "END"}), "END"),
        (generated([1], finish={"type": "stop", "matched": 2}), None),
        ({"content": "", "stop": True, "stop_type": "word", "stopping_word": "END"}, "END"),
        ({"content": "", "stop": True, "stop_type": "eos", "stopping_word": ""}, None),
        ({"type": "message_delta", "delta": {"stop_sequence": "END"}}, "END"),
        ({"type": "message", "content": [], "stop_sequence": "END"}, "END"),
    ],
)
def test_the_stop_string_is_kept_and_a_stop_token_is_none(ending, stop_string):
    assert choice_of(ending).stop_string == stop_string


def test_dynamos_detailed_reason_shows_the_abort_of_one_choice():
    ends = [
        chunk(7, index=index, finish="stop") | {"nvext": {"detailed_finish_reason": detail}}
        for index, detail in enumerate(["eos", "cancelled"])
    ]
    record = captured(sse(*ends, usage(2)) + DONE)
    assert [choice.finish_reason for choice in record.choices] == ["stop", "cancelled"]


def test_dynamos_detailed_reason_shows_an_error():
    ending = chunk(7, finish="stop") | {"nvext": {"detailed_finish_reason": "error"}}
    assert captured(sse(ending, usage(1)) + DONE).status == "error"


@pytest.mark.parametrize(
    ("kind", "finish", "wanted"),
    [
        ("context_only", "length", "context_only"),
        ("context_only", "stop", "stop"),
        ("generation_only", "length", "length"),
    ],
)
def test_a_reply_that_another_worker_takes_over_says_so(kind, finish, wanted):
    ending = chunk(7, finish=finish, disaggregated_params={"request_type": kind})
    assert choice_of(ending).finish_reason == wanted


def test_so_does_the_reply_of_vllms_prefill_worker():
    ending = chunk(7, finish="length") | {"kv_transfer_params": {"do_remote_prefill": True}}
    assert choice_of(ending).finish_reason == "context_only"


def test_one_weight_label_covers_the_whole_choice():
    events = generated([1], weight_version="7"), generated([1, 2], 2, LENGTH, weight_version="7")
    assert choice_of(*events).weight_versions == (WeightSpan("7", 0, 2),)
    whole = chunk(1, 2, finish="stop") | {"metadata": {"weight_version": 7}}
    assert choice_of(whole).weight_versions == (WeightSpan("7", 0, 2),)
    assert choice_of(events[0]).weight_versions is None


def test_a_label_that_changes_places_no_span_unless_the_server_does():
    first = generated([1], weight_version="7")
    record = captured(sse(first, generated([1, 2], 2, LENGTH, weight_version="8")) + DONE)
    assert record.choices[0].weight_versions is None
    assert [finding.code for finding in record.findings] == ["spans_invalid"]

    spans = [{"version": "7", "start": 0, "end": 1}, {"version": "8", "start": 1, "end": 2}]
    last = generated([1, 2], 2, LENGTH, weight_version="8", weight_versions=spans)
    record = captured(sse(first, last) + DONE)
    assert [span.version for span in record.choices[0].weight_versions] == ["7", "8"]
    assert not record.findings


ROWS = [[1, 9], [2], [3, 8, 7]]


def packed(*numbers):
    return base64.b64encode(struct.pack(f"<{len(numbers)}i", *numbers)).decode()


def masked(ids, total, rows, finish=None):
    return generated(ids, total, finish, output_token_sampling_mask=rows)


def vllm_generated(ids, rows, finish=None):
    choice = {"index": 0, "token_ids": ids, "sampling_mask": rows, "finish_reason": finish}
    return {"request_id": "generate-tokens-1", "choices": [choice]}


FLAT = {
    "output_token_sampling_mask_flat": [1, 9, 2, 3, 8, 7],
    "output_token_sampling_mask_row_lengths": [2, 1, 3],
}
MASKS = {
    "vllm": [vllm_generated([1], ROWS[:1]), vllm_generated([2, 3], ROWS[1:], "length")],
    "sglang deltas": [masked([1], 1, ROWS[:1]), masked([2, 3], 3, ROWS[1:], LENGTH)],
    "sglang cumulative": [masked([1], 1, ROWS[:1]), masked([1, 2, 3], 3, ROWS, LENGTH)],
    "sglang flat": [generated([1, 2, 3], 3, LENGTH, **FLAT)],
    "sglang base64": [
        generated([1, 2, 3], 3, LENGTH, **{f"{k}_b64": packed(*v) for k, v in FLAT.items()})
    ],
    "sglang chat": [chunk(1, 2, 3, finish="stop", meta_info={"output_token_sampling_mask": ROWS})],
    "sglang chat flat": [chunk(1, 2, 3, finish="stop", meta_info=FLAT)],
}


@pytest.mark.parametrize("form", MASKS)
def test_a_sampling_mask_has_a_row_for_each_token(form):
    mask = choice_of(*MASKS[form]).sampling_mask
    assert (mask.ids, mask.counts) == ([1, 9, 2, 3, 8, 7], [2, 1, 3])


def test_a_flat_mask_whose_rows_do_not_add_up_is_reported():
    broken = FLAT | {"output_token_sampling_mask_row_lengths": [2, 1, 9]}
    record = captured(json.dumps(generated([1, 2, 3], 3, LENGTH, **broken)).encode())
    assert "sampling mask" in record.findings[-1].message


@pytest.mark.parametrize(
    ("timings", "counts"),
    [
        ({"predicted_n": 1, "prompt_n": 3, "cache_n": 4}, (7, 1)),
        ({"predicted_n": 1, "prompt_n": 0, "cache_n": -1}, (0, 1)),
        ({"predicted_n": 1, "prompt_n": -1}, (None, 1)),
    ],
)
def test_llamacpps_timings_are_a_count_in_which_minus_one_is_unset(timings, counts):
    record = captured(sse(chunk(7, finish="stop") | {"timings": timings}) + DONE)
    assert (record.usage.prompt_tokens, record.usage.completion_tokens) == counts
    assert record.choices[0].verdict == "exact"


def test_sglangs_count_for_each_choice_checks_that_choice():
    ends = [
        chunk(7, index=n, finish="stop", meta_info={"completion_tokens": n + 1}) for n in (0, 1)
    ]
    record = captured(sse(*ends) + DONE)
    assert [choice.verdict for choice in record.choices] == ["exact", "partial"]


def test_the_older_form_of_logprobs_keeps_labels_and_alternatives():
    arrays = {"token_logprobs": [-1.0], "tokens": ["a"], "top_logprobs": [{"b": -0.5}]}
    choice = choice_of({"choices": [{"index": 0, "text": "a", "logprobs": arrays}]})
    ((other,),) = choice.top_logprobs
    assert (choice.tokens, other.token, other.logprob) == (("a",), "b", -0.5)


def test_a_closing_message_brings_its_choices_ids_and_logprobs():
    closing = chunk(1, 2, finish="stop", message={"content": "ab"})
    del closing["choices"][0]["delta"]
    choice = choice_of(chunk(text="a"), chunk(text="b"), closing, usage(2))
    assert (choice.text, choice.token_ids, choice.logprobs) == ("ab", [1, 2], [-1 / 8, -2 / 8])
    assert (choice.verdict, choice.aligned) == ("exact", True)
