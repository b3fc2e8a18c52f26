import math
import time

import pytest

import streamtap
from streamtap import Alternative, Extra, Finding, ToolCall, WeightSpan
from streamtap.stages import (
    Count,
    DeltaMerger,
    End,
    ExtraStep,
    Fault,
    Snapshot,
    Step,
    TokenLogprob,
    ToolCallStep,
)

from .deltas import finish, found, record_of, tokens


def test_interleaved_choices_are_kept_apart_and_sorted():
    steps = [Step(1, "x", "r"), Step(0, "a"), Step(1, "y", "s"), Step(0, "b")]
    merged = [(c.index, c.text, c.reasoning) for c in record_of(*steps).choices]
    assert merged == [(0, "ab", ""), (1, "xy", "rs")]


def test_a_text_snapshot_replaces_what_was_appended():
    assert record_of(Step(0, "abc"), Snapshot("text", "a", 0), Step(0, "z")).choices[0].text == "az"


def test_parallel_tool_calls_merge_by_slot_and_keep_their_first_id():
    record = record_of(
        ToolCallStep(0, 5, "", "sec"),
        ToolCallStep(0, 2, "a", "first", "{"),
        ToolCallStep(0, 5, "b", "ond", "[]"),
        ToolCallStep(0, 2, "later", "", "}"),
        ToolCallStep(0, 9),
    )
    expected = (ToolCall("a", "first", "{}"), ToolCall("b", "second", "[]"), ToolCall("", "", ""))
    assert record.choices[0].tool_calls == expected


@pytest.mark.parametrize(
    ("fragments", "arguments", "cumulative"),
    [
        (['{"a"', '{"a":1}'], '{"a":1}', True),
        (['{"', '{"a', '{"a":1}'], '{"a":1}', True),
        (["1", "12"], "112", False),
        (['{"a"', '{"a":'], '{"a"{"a":', False),
        (["{}", "[]"], "{}[]", False),
    ],
)
def test_arguments_are_cumulative_only_if_nothing_else_fits(fragments, arguments, cumulative):
    record = record_of(
        *(ToolCallStep(0, 0, "", "f" * (n == 0), f) for n, f in enumerate(fragments))
    )
    assert record.choices[0].tool_calls[0].arguments == arguments
    what = "Each fragment of the arguments to 'f' repeats the one before"
    assert found(record) == [("arguments_cumulative", 0, None, None, what)] * cumulative


def test_extras_keep_their_order_and_neighbouring_refusals_join():
    sent = [
        ("refusal", "N"),
        ("refusal", "o"),
        ("citation", {}),
        ("refusal", "a"),
        ("refusal", "b"),
    ]
    record = record_of(*(ExtraStep(0, Extra(*extra)) for extra in sent))
    expected = (Extra("refusal", "No"), Extra("citation", {}), Extra("refusal", "ab"))
    assert record.choices[0].extras == expected


def test_details_stay_with_their_logprob_when_only_some_have_them():
    top = (Alternative("b", -2.0, 4),)
    entries = [TokenLogprob(), TokenLogprob("a", -1.0, 7, top), TokenLogprob("c", -3.0)]
    entries += [TokenLogprob("d", -4.0, None, top), TokenLogprob("e", -5.0, 10), TokenLogprob()]
    record = record_of(Step(0, token_ids=[6, 7, 8, 9, 10, 11], logprobs=entries))
    (choice,) = record.choices
    assert choice.tokens == ("", "a", "c", "d", "e", "")
    assert choice.top_logprobs == ((), top, (), top, (), ())
    assert math.isnan(choice.logprobs[0]) and choice.logprobs[1:5] == [-1.0, -3.0, -4.0, -5.0]
    assert [finding.code for finding in record.findings] == ["count_absent", "logprob_invalid"]


def test_each_field_follows_its_declared_rule():
    record = record_of(
        *(Snapshot(field, value) for value in "ab" for field in ("model", "engine", "response_id")),
        Snapshot("dialect", "d"),
        finish(),
        Snapshot("finish_reason", "length", 0),
        Snapshot("routed_experts", "experts", 0),
    )
    assert (record.model, record.engine, record.response_id, record.dialect) == tuple("aaad")
    assert record.choices[0].finish_reason == "length"
    assert record.choices[0].routed_experts == "experts"


def test_two_values_that_must_agree_and_do_not_are_both_dropped():
    spans = [Snapshot("weight_versions", [WeightSpan(name, 0, 1)], 0) for name in "ab"]
    record = record_of(*spans, *(Snapshot("prompt_token_ids", [id]) for id in (1, 2, 1)))
    assert record.prompt_token_ids is None and record.choices[0].weight_versions is None
    what = "The server sent two different values for"
    assert found(record) == [
        ("values_disagree", None, None, None, f"{what} prompt_token_ids"),
        ("values_disagree", 0, None, None, f"{what} weight_versions"),
    ]


def test_a_count_that_leaves_a_number_out_keeps_the_earlier_one():
    for whose in (0, None):
        record = record_of(tokens(1), finish(), Count(whose, 1, 4), Count(whose))
        assert (record.usage, record.choices[0].verdict) == (streamtap.Usage(4, 1), "exact")


def test_there_is_one_reply_and_nothing_counts_after_it():
    merger = DeltaMerger()
    merger.feed(Step(0, "a"))
    (reply,) = merger.feed(End())
    assert (reply.ended, reply.choices[0].text) == (True, "a")
    assert merger.feed(Step(0, "b")) == merger.feed(End()) == merger.close() == []
    assert DeltaMerger().close()[0].ended is False


@pytest.mark.parametrize(
    "output",
    [Step(0, "a"), Step(0, None, "r"), Step(0, token_ids=[1]), ToolCallStep(0, 0), tokens(1)],
)
def test_the_first_token_is_timed_at_the_first_output(output):
    assert record_of(Step(0, "")).first_token_at is None
    before = time.time()
    record = record_of(Step(0, ""), output)
    assert before <= record.first_token_at <= record.ended_at <= time.time()


@pytest.mark.parametrize(("sent", "suffix"), [(65, ""), (70, " (And 5 more like it.)")])
def test_a_flood_of_one_finding_is_counted_and_hides_no_other(sent, suffix):
    flood = [Fault(Finding("flood", f"#{number}")) for number in range(sent)]
    record = record_of(*flood, Fault(Finding("other", "x")))
    expected = [*(f"#{number}" for number in range(64)), "x", f"#64{suffix}"]
    assert [finding.message for finding in record.findings] == expected


def test_what_is_not_a_delta_is_refused():
    with pytest.raises(streamtap.Error, match=r"^DeltaMerger takes deltas, not bytes$"):
        DeltaMerger().feed(b"data")
    with pytest.raises(streamtap.Error, match="'colour' is not one of the fields dialect, engine"):
        DeltaMerger().feed(Snapshot("colour", 1))
