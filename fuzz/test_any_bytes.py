"""Property 4: any bytes at all pass through unchanged, and raise nothing but the declared error."""

from copy import deepcopy

from hypothesis import given
from hypothesis import strategies as st

from .calls import calls, each_wire
from .damage import spoil_a_value
from .encoders import WIRES
from .encoders.wire import Event
from .framing import Framing, cut, read_sizes
from .invariants import check_body, check_log

_DIALECTS = st.none() | st.sampled_from(sorted({wire.dialect for wire in WIRES.values()}))
_FRAGMENTS = st.sampled_from(
    [
        *(b"data:", b"data: ", b"event: error", b"id:", b":", b"\n", b"\n\n", b"\r", b" ", b"\0"),
        *(b"\xef\xbb\xbf", b"\xef", b"\xff", b"[DONE]", b"{", b"}", b"[", b"]", b",", b'"', b"<"),
        *(b'{"choices":[{"delta":{"content":"a"}}]}', b'{"error":', b'{"done":true}', b"[" * 2000),
    ]
)
noise = st.lists(_FRAGMENTS | st.binary(max_size=6), max_size=20).map(b"".join)


@given(noise, read_sizes, _DIALECTS)
def test_any_bytes_pass_through_and_give_one_record(body, sizes, dialect):
    check_body(cut(body, sizes), dialect=dialect)


@given(calls(), noise, st.integers(0, 9999), read_sizes)
def test_noise_inside_a_stream_passes_through(call, inserted, at, sizes):
    body = call.body
    at %= len(body)
    check_body(cut(body[:at] + inserted + body[at:], sizes), request=call.request)


@given(calls(), _DIALECTS)
def test_a_stream_read_as_another_dialect_passes_through(call, dialect):
    check_body(call.frames, dialect=dialect)


@each_wire()
@given(data=st.data(), random=st.randoms(use_true_random=True))
def test_a_value_of_any_type_in_any_field_passes_through(wire, data, random):
    generation = data.draw(calls(wire)).generation
    whole = wire.whole and random.random() < 0.3
    events = [Event(wire.whole(generation))] if whole else list(wire.stream(generation))
    events = deepcopy(events)
    for _ in range(random.randint(1, 2)):
        spoil_a_value(random.choice(events).payload, random)
    framing = Framing(escaped=True)
    check_body(framing.ndjson(events) if whole or wire.ndjson else framing.sse(events))


@given(noise, st.none() | calls(), noise)
def test_any_file_replays_or_raises_the_declared_error(before, call, after):
    check_log(before + (call.body if call else b"") + after)
