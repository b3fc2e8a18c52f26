"""A run of ordinary events gives what its events give when each is read in full."""

import gc
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest

import streamtap
from streamtap import stages
from streamtap._wire.dialects.choices.reader import ChoicesDialect
from streamtap._wire.dialects.choices.wire import Chunk, Envelope
from streamtap._wire.dialects.openai_chat import _Choice, _Message
from tests.corpus import CASES, timeless
from tests.wire import DONE, captured, chat, chunk, sse, usage

_READ = ChoicesDialect.read


@contextmanager
def without_runs():
    with mock.patch.object(stages.DialectDetector, "_feed_all", _read_each):
        yield


def _read_each(detector, events, deltas):
    for event in events:
        deltas += detector._read(event)


def assert_same_as_in_full(body, **options):
    record = captured(body, **options)
    with without_runs():
        # As text, because a server's own JSON may hold a NaN, which equals nothing.
        assert repr(timeless(record)) == repr(timeless(captured(body, **options)))
    return record


def amid_tokens(*events):
    tokens = chat(*range(1, 9))
    return sse(*tokens[:5], *events, *tokens[5:]) + DONE


@pytest.mark.parametrize("name", CASES)
def test_a_recorded_stream(name):
    assert_same_as_in_full(CASES[name].body, request=CASES[name].request)


def test_an_error_beside_a_token_late_in_the_stream():
    event = chunk(9) | {"x_groq": {"error": "over_capacity"}}
    assert captured(amid_tokens(event)).status == "error"


@pytest.mark.parametrize("value", [{"error": "e"}, [7], "error", 7])
def test_no_field_that_is_read_in_full_is_missed_beside_a_token(value):
    for name in (*Chunk.__struct_fields__, *Envelope.__struct_fields__):
        assert_same_as_in_full(amid_tokens(chunk(9) | {name: value}))
    for name in _Choice.__struct_fields__:
        event = chunk(9)
        event["choices"][0][name] = value
        assert_same_as_in_full(amid_tokens(event))
    for name in _Message.__struct_fields__:
        assert_same_as_in_full(amid_tokens(chunk(9, delta={name: value})))


def test_ordinary_events_are_not_read_in_full():
    def call(**fields):
        return {"tool_calls": [{"index": 0, "function": {"arguments": "1"}, **fields}]}

    thoughts = [{"reasoning": "a"}, {"reasoning_content": "b"}, {"reasoning": "c"}]
    events = [chunk(7, delta=delta) for delta in (*thoughts, call(id="t"), call(), call())] * 50
    events[100:200] = [event | {"created": n} for n, event in enumerate(events[100:200])]
    with mock.patch.object(ChoicesDialect, "read", autospec=True, side_effect=_READ) as read:
        (choice,) = captured(amid_tokens(*events)).choices
    assert read.call_count == 5  # the role, the first token, the finish, the usage and `[DONE]`
    assert (choice.reasoning, choice.tool_calls[0].arguments) == ("abc" * 50, "1" * 150)
    assert choice.text == "<1><2><3><4><5><6><7><8>"
    assert choice.token_ids == [1, 2, 3, 4, *[7] * 300, 5, 6, 7, 8]
    assert choice.logprobs == [-id / 8 for id in choice.token_ids]


def test_a_server_that_adds_a_field_of_its_own_is_still_read_in_runs():
    events = [chunk(7, content_filter_results={})] * 40
    with mock.patch.object(ChoicesDialect, "read", autospec=True, side_effect=_READ) as read:
        (choice,) = captured(amid_tokens(*events)).choices
    assert (read.call_count, len(choice.token_ids)) == (5, 48)


@pytest.mark.parametrize(
    "odd",
    [
        sse(chunk(9, id="c2")),
        sse(chunk(9, index=1)),
        sse(chunk(9, finish="stop")),
        sse(chunk(9)["choices"][0]),
        b"event: error\n" + sse(chunk(9)),
    ],
)
def test_an_odd_event_amid_a_long_read(odd):
    usual = sse(*map(chunk, range(20)))
    assert_same_as_in_full(usual + odd + usual)


def test_a_capture_is_freed_without_the_cycle_collector():
    gc.disable()
    try:
        capture = streamtap.Capture()
        capture.feed(amid_tokens())
        parts = [weakref.ref(part) for part in (capture._driver, capture._detector._dialect)]
        del capture
        assert [part() for part in parts] == [None, None]
    finally:
        gc.enable()


def test_ids_and_logprobs_that_only_even_out_over_a_run_are_not_paired():
    ahead, behind = chunk(token_ids=[9]), chunk(logprobs={"content": [{"logprob": -1}]})
    assert not assert_same_as_in_full(amid_tokens(ahead, behind)).choices[0].aligned
    assert assert_same_as_in_full(amid_tokens(chunk(9, 10), chunk())).choices[0].aligned


def test_an_empty_list_of_ids_is_not_the_same_as_none():
    text = [chunk(text="x")] * 4
    assert assert_same_as_in_full(sse(*text)).choices[0].token_ids is None
    record = assert_same_as_in_full(sse(*text, chunk(token_ids=[], logprobs={"content": []})))
    assert (record.choices[0].token_ids, record.choices[0].logprobs) == ([], [])


def test_interleaved_choices_with_running_counts():
    def event(n):
        counted = {"usage": {"completion_tokens": n // 3 + 1}} if n % 2 else {}
        return chunk(n, index=n % 3) | counted

    ends = [chunk(finish="stop", index=i) | {"usage": {"completion_tokens": 9}} for i in range(3)]
    record = assert_same_as_in_full(sse(*map(event, range(27)), *ends, usage(27)))
    assert [choice.token_ids for choice in record.choices] == [[*range(i, 27, 3)] for i in range(3)]
    assert not record.findings


def test_a_choice_that_is_not_under_way_does_not_ride_in_anothers_frame():
    for stranger in (chunk(9, index=1), chunk(9, index=None)):
        assert_same_as_in_full(amid_tokens(stranger))
    late = sse(*chat(1, 2, 3, 4), chunk(5), chunk(6), chunk(7))
    assert assert_same_as_in_full(late).choices[0].token_ids == [1, 2, 3, 4, 5, 6, 7]


def test_a_frame_is_not_learnt_from_an_event_that_holds_its_choice_twice():
    twice = [{"copy": chunk(3)["choices"], **chunk(n)} for n in (3, 4, 5)]
    record = assert_same_as_in_full(sse(*chat(1)[:2], *twice))
    assert record.choices[0].token_ids == [1, 3, 4, 5]


def test_two_choices_in_one_frame_are_both_read():
    both = chunk(9)
    both["choices"] += chunk(10)["choices"]
    assert 10 in assert_same_as_in_full(amid_tokens(both)).choices[0].token_ids


def text_delta(n, **fields):
    event = {"type": "response.output_text.delta", "item_id": "m", "output_index": 0}
    return event | {"sequence_number": n, "delta": f"<{n}>", **fields}


def block_delta(n, **delta):
    return {"type": "content_block_delta", "index": 0, "delta": delta or {"text": f"<{n}>"}}


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (text_delta, text_delta(3)),
        (text_delta, text_delta(2)),
        (text_delta, text_delta(None)),
        (text_delta, text_delta(3, logprobs=[{"token": "x", "logprob": -1}])),
        (text_delta, text_delta(3, type="response.reasoning_text.delta")),
        (text_delta, text_delta(3, type="response.refusal.delta")),
        (text_delta, text_delta(3, item_id="other", output_index=1)),
        (block_delta, block_delta(3, thinking="Hm")),
        (block_delta, block_delta(3, text="a", thinking="b")),
        (block_delta, block_delta(3, citation={"url": "u"})),
        (block_delta, block_delta(3, summary="s")),
        (chunk, chunk(3)),
    ],
)
@pytest.mark.parametrize("heading", [b"", b"event: error\n"])
def test_an_odd_event_amid_a_run(usual, odd, heading):
    body = sse(*map(usual, range(3))) + heading + sse(odd, *map(usual, range(4, 7)))
    assert_same_as_in_full(body)


@pytest.mark.parametrize(
    ("empty", "first"),
    [
        (chunk(), chunk(1)),
        (text_delta(None, delta=""), text_delta(None)),
        (block_delta(0, text=""), block_delta(1)),
    ],
)
def test_the_first_token_is_timed_when_it_comes(empty, first):
    capture = streamtap.Capture(strict=True)
    capture.feed(sse(empty, empty, empty))
    with mock.patch("time.time", return_value=7.0):
        capture.feed(sse(first))
    assert capture.close().first_token_at == 7.0


def test_a_long_run_is_not_held_whole():
    events = [stages.Event(sse(payload)[6:-2]) for payload in chat(*range(1000))[:-2]]
    for reads in ([events], [[event] for event in events]):
        detector, deltas = stages.DialectDetector(), []
        for read in reads:
            detector._feed_all(read, deltas)
        sizes = [len(d.token_ids or ()) for d in deltas if isinstance(d, stages.Step)]
        assert max(sizes) <= 256 and sum(sizes) > 850 and len(sizes) < 12
