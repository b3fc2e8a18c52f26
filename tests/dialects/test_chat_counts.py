"""Whose tokens a `usage` counts, which the wire never says."""

import pytest

from streamtap._core.deltas import Count
from tests.dialects.deltas import last_deltas
from tests.wire import chunk

USAGE = {"usage": {"completion_tokens": 4}}
TIMINGS = {"timings": {"predicted_n": 4}}
NO_CHOICE = {"choices": []}
GOES_ON = [chunk(index=index) for index in (0, 1)]
ENDS = [chunk(index=index, finish="stop") for index in (0, 1)]
SUM = Count(None, 4, final=True)

CASES = {
    "the only choice ends": ([ENDS[0] | USAGE], [Count(0, 4)]),
    "a choice goes on": ([ENDS[0], GOES_ON[1] | USAGE], [Count(1, 4)]),
    "a choice ends before another": ([GOES_ON[0], ENDS[1] | USAGE], [Count(1, 4)]),
    "the last choice ends": ([ENDS[0], ENDS[1] | USAGE], [SUM]),
    "the last ends, and the first had its own": ([ENDS[0] | USAGE, ENDS[1] | USAGE], [Count(1, 4)]),
    "the last ends with timings": ([ENDS[0], ENDS[1] | TIMINGS], [Count(1, 4)]),
    "two choices in one chunk": (
        [{"choices": GOES_ON[0]["choices"] + GOES_ON[1]["choices"]} | USAGE],
        [SUM],
    ),
    "usage alone": ([*ENDS, NO_CHOICE | USAGE], [SUM]),
    "timings alone after a finish": ([*ENDS, NO_CHOICE | TIMINGS], [Count(1, 4)]),
    "timings alone whose finish is lost": ([ENDS[0], GOES_ON[1], NO_CHOICE | TIMINGS], []),
    "timings alone twice": ([*ENDS, NO_CHOICE | TIMINGS, NO_CHOICE | TIMINGS], []),
    "timings alone with one choice": ([GOES_ON[0], NO_CHOICE | TIMINGS], [SUM]),
}


@pytest.mark.parametrize("name", CASES)
def test_whose_count_it_is(name):
    payloads, expected = CASES[name]
    assert [delta for delta in last_deltas(*payloads) if isinstance(delta, Count)] == expected


def test_reasoning_is_seen_to_be_apart_with_no_count_of_the_prompt():
    usage = {"completion_tokens": 2, "total_tokens": 7}
    usage["completion_tokens_details"] = {"reasoning_tokens": 5}
    assert last_deltas({"usage": usage}) == [Count(None, 7)]
