"""Property 2: how a reply is sent, cut or read makes no difference to its record."""

import io
from dataclasses import replace
from itertools import zip_longest

import anyio
import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamtap
from streamtap import stages
from tests.corpus import CASES, capture, timeless
from tests.stages.test_runs import assert_same_as_in_full

from .calls import calls, each_wire
from .damage import LOSSES, MOVES, REPEATS
from .encoders.sglang import CUMULATIVE, INCREMENTAL
from .framing import cut, read_sizes
from .oracle import assert_claims_are_true, is_lossless, truth_of

SOME = settings().max_examples if settings().max_examples > 100 else 8  # for each wire format


@st.composite
def bodies(draw):
    """A call's body, damaged or not, and its request."""
    call = draw(calls())
    frames = call.frames
    if damage := draw(st.none() | st.sampled_from(LOSSES + REPEATS + MOVES)):
        frames = damage(frames, draw(st.integers(0, len(frames) - 1)), draw(st.integers(0, 999)))
    return b"".join(frames), call.request


def _outcome(record):
    """All that a reply says of the generation."""
    return record.dialect, record.status, record.usage, record.prompt_token_ids, record.choices


async def _arriving(chunks):
    for chunk in chunks:
        yield chunk


@given(bodies(), read_sizes)
def test_any_cutting_of_the_bytes_gives_the_same_record(drawn, sizes):
    body, request = drawn
    whole = capture(body, request=request)
    assert timeless(capture(*cut(body, sizes), request=request)) == timeless(whole)


@each_wire(lambda wire: wire.dialect.startswith(("openai", "vllm", "anthropic")))
@settings(max_examples=settings().max_examples // 5)
@given(data=st.data(), at=st.integers(0, 99), offset=st.integers(0, 999))
def test_a_run_equals_its_events_read_one_by_one(wire, data, at, offset):
    call = data.draw(calls(wire))
    frames = call.frames
    damage = data.draw(st.sampled_from(LOSSES + REPEATS + MOVES))
    for body in (frames, damage(frames, at % len(frames), offset)):
        assert_same_as_in_full(b"".join(body), request=call.request)


@pytest.mark.parametrize("name", CASES)
def test_any_cutting_of_a_recorded_stream_gives_the_same_record(name):
    body, request = CASES[name].body, CASES[name].request
    whole = timeless(capture(body, request=request))
    for chunks in (cut(body, [1, 2, 0, 61]), body.splitlines(keepends=True)):
        assert timeless(capture(*chunks, request=request)) == whole


@each_wire(lambda wire: wire.whole)
@settings(max_examples=SOME)
@given(data=st.data())
def test_streamed_equals_unstreamed(wire, data):
    call = data.draw(calls(wire))
    streamed, unstreamed = call.record(), call.record([call.whole_body])
    assert_claims_are_true(unstreamed, truth_of(call.generation))
    if wire.name == "llamacpp-native" and not is_lossless(call):
        # Only the unstreamed reply has the ids of tokens that end inside a character.
        assert (streamed.choices[0].verdict, unstreamed.choices[0].verdict) == ("partial", "exact")
    else:
        assert _outcome(streamed) == _outcome(unstreamed)
        assert streamed.conversation == unstreamed.conversation


@given(calls(CUMULATIVE))
def test_cumulative_equals_incremental(call):
    assert timeless(call.record()) == timeless(replace(call, wire=INCREMENTAL).record())


@given(calls(), read_sizes)
def test_live_equals_replay(call, sizes):
    with streamtap.tap(cut(call.body, sizes), request=call.request, strict=True) as live:
        saved = b"".join(live)
    (replayed,) = streamtap.replay(io.BytesIO(saved), request=call.request)
    assert timeless(msgspec.structs.replace(replayed, source=None)) == timeless(live.record)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@given(bodies(), read_sizes)
def test_pipe_and_an_async_tap_equal_capture(backend, drawn, sizes):
    body, request = drawn

    async def read():
        async with streamtap.tap(_arriving(cut(body, sizes)), request=request, strict=True) as live:
            readers = stages.BodyParser(), stages.DialectDetector(), stages.DeltaMerger()
            piped = stages.pipe(live, *readers, stages.TokenReconciler(request=request))
            return [*[record async for record in piped], live.record]

    expected = timeless(capture(body, request=request))
    assert [timeless(record) for record in anyio.run(read, backend=backend)] == [expected] * 2


@given(calls(), calls())
def test_a_stream_gives_the_same_record_whatever_runs_beside_it(one, other):
    alone = [timeless(call.record()) for call in (one, other)]
    captures = [streamtap.Capture(request=call.request, strict=True) for call in (one, other)]
    for frames in zip_longest(one.frames, other.frames, fillvalue=b""):
        for recorder, frame in zip(captures, frames, strict=True):
            recorder.feed(frame)
    assert [timeless(recorder.close()) for recorder in captures] == alone
