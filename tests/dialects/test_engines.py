"""The rarer fields of the engines' own extensions."""

import base64
import math

import pytest

from tests.corpus import capture, codes
from tests.wire import DONE, chunk, sse, usage

from .reading import streamed

STOP = chunk(finish="stop")
ROUTES = base64.b64encode(bytes(8)).decode()
PROMPT = {"prompt_token_ids": [4, 5], "prompt_logprobs": [None, {"5": {"logprob": -1}}]}


def generated(*ids, count, finish=None, **meta):
    meta = {"id": "a", "completion_tokens": count, "finish_reason": finish, **meta}
    return {"output_ids": ids, "meta_info": meta}


@pytest.mark.parametrize(
    "payload",
    [
        chunk(finish="stop", meta_info={"routed_experts": ROUTES}),
        STOP | {"sglext": {"routed_experts": ROUTES, "output_ids": [None]}},
        STOP | {"nvext": {"routed_experts": {"data": ROUTES}}},
        generated(1, count=1, finish={"type": "stop"}, routed_experts=ROUTES),
    ],
)
def test_routed_experts(payload):
    assert streamed(payload).choices[0].routed_experts.data == bytes(8)


@pytest.mark.parametrize(
    "payload",
    [
        chunk(finish="stop", **PROMPT),
        STOP | {"nvext": PROMPT},
        generated(1, count=1, input_token_logprobs=[[-1, 5, None]]) | {"prompt_token_ids": [4, 5]},
    ],
)
def test_prompt_logprobs_line_up_with_the_prompt(payload):
    first, second = streamed(payload).choices[0].prompt_logprobs
    assert math.isnan(first) and second == -1


def test_a_dynamo_engine_that_did_not_finish():
    assert streamed(STOP | {"nvext": {"engine_data": {"finished": False}}}).status == "error"


@pytest.mark.parametrize(
    "payload",
    [
        STOP | {"sglext": {"output_ids": [None] * 20_000}},
        STOP | {"prompt_token_ids_b64": "AAA="},
        chunk(routed_experts=base64.b64encode(b"\x93NUMPY    what\n").decode()),
    ],
    ids=["too many choices", "half an id", "a bad header"],
)
def test_token_data_that_makes_no_sense(payload):
    assert "event_unreadable" in codes(capture(sse(payload)))


def test_sglang_events_that_could_be_read_two_ways():
    def verdict(*events):
        record = capture(sse(*events) + DONE)
        return record.choices[0].verdict, codes(record)[0]

    assert verdict(generated(5, count=1), generated(6, count=None))[1] == "event_unreadable"
    abort = generated(5, 6, 6, count=3, finish={"type": "abort"})
    assert verdict(generated(5, count=1), abort) == ("conflict", "ids_disagree")
    other = generated(7, 8, 9, count=3, finish={"type": "stop"})
    assert verdict(generated(5, 6, count=2), other) == ("conflict", "ids_disagree")


def test_llamacpp_with_an_empty_event_and_an_error():
    token = {"content": "T", "tokens": [1], "stop": False}
    failed = capture(sse(token, {"id_slot": 0}, {"error": {"message": "full"}}))
    assert (failed.choices[0].token_ids, failed.error.message) == ([1], "full")


def test_llamacpps_count_that_follows_no_finish_is_nobodys():
    count = usage(1) | {"timings": {"predicted_n": 1}}
    record = capture(sse(chunk(1, finish="stop"), count, chunk(2, index=1), count) + DONE)
    assert [choice.verdict == "exact" for choice in record.choices] == [True, False]
