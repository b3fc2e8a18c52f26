"""What a server says twice is dropped only if nothing is lost by it."""

import pytest

from streamtap._core.deltas import Restated
from streamtap.stages._merge.repeats import mended_arguments, with_restated


@pytest.mark.parametrize(
    ("fragments", "meant"),
    [
        (["{}", '{"a":', "1}"], '{"a":1}'),
        (['{"a":1}', "{}"], '{"a":1}'),
        (["{", '"a"', '{"a":1}'], '{"a":1}'),
        (['{"a":1,"b":2}', '{"b":2,"a":1}'], '{"a":1,"b":2}'),
        (['{"a":1}', '{"b":2}'], None),
        (['{"a":1}', '{"a":1}', "more"], None),
        (['{"a":', "1}"], None),
    ],
)
def test_arguments_are_mended_only_where_they_repeat(fragments, meant):
    mended = mended_arguments(fragments)
    assert (mended and mended[0]) == meant


def test_a_closing_message_fills_in_what_was_not_streamed():
    faults, closing = [], Restated("a", "r", ())
    for streamed in (Restated("a", "", ()), Restated("", "r", ()), closing):
        assert with_restated(streamed, closing, 1, faults.append) == closing
    assert not faults


@pytest.mark.parametrize("part", ["text", "reasoning"])
def test_a_closing_message_that_differs_is_reported_and_not_taken(part):
    faults, said = [], {"text": "a", "reasoning": "r", "tool_calls": ()}
    streamed, closing = Restated(**said), Restated(**said | {part: "x"})
    assert with_restated(streamed, closing, 1, faults.append) == streamed
    (fault,) = faults
    assert fault.finding.choice == 1 and f"in its {part}" in fault.finding.message
