"""Property 3: after any damage to an event, a choice is either not `exact` or still true."""

import re
import warnings
from contextlib import suppress
from dataclasses import replace
from random import Random

import pytest
from hypothesis import assume, given, note, settings
from hypothesis import strategies as st

import streamtap
from tests.corpus import CASES, capture

from .calls import calls, each_wire
from .damage import (
    LOSSES,
    MIXTURES,
    MOVES,
    REPEATS,
    frames_of,
    garble,
    garble_the_encoding,
    key_offsets,
)
from .oracle import assert_claims_are_true, is_lossless, truth_of

DEEP = settings().max_examples > 100
FEW = settings().max_examples // 5
SOME = settings().max_examples if DEEP else 8  # for each of some twenty wire formats
_RUNNING = ("sglang-generate", "llamacpp-native")  # these always have running counts


def _damages(*, lossless):
    # No client can see a repeated event that makes up for a token that the engine lost.
    return LOSSES + REPEATS * lossless


@each_wire(lambda wire: wire.ids)
@settings(max_examples=SOME)
@given(data=st.data(), first=st.integers(0, 99), offset=st.integers(0, 999))
def test_no_damage_to_an_event_makes_a_false_claim(wire, data, first, offset):
    call = data.draw(calls(wire))
    frames = call.frames
    for at in range(len(frames)) if DEEP else [first % len(frames)]:
        for damage in _damages(lossless=is_lossless(call)):
            _check_call(call, damage(frames, at, offset), damage, at, offset)


@each_wire(lambda wire: wire.ids)
@settings(max_examples=settings().max_examples // 3 if DEEP else FEW)
@given(data=st.data(), at=st.integers(0, 99))
def test_no_missing_field_makes_a_false_claim(wire, data, at):
    call = data.draw(calls(wire))
    frames = call.frames
    at %= len(frames)
    for offset in key_offsets(frames[at]):
        _check_call(call, garble(frames, at, offset), garble, at, offset)


@each_wire(lambda wire: wire.ids)
@settings(max_examples=SOME)
@given(data=st.data())
def test_no_set_of_lost_events_makes_a_false_claim(wire, data):
    call = data.draw(calls(wire))
    frames = call.frames
    lost = data.draw(st.sets(st.integers(0, len(frames) - 1), min_size=1))
    # llama.cpp's counts name no choice. Losing one and the next finish hands it another's count.
    gone = b"".join(frames[at] for at in lost)
    assume(not (len(lost) > 2 and call.generation.samples[1:] and b'"timings"' in gone))
    kept = [frame for at, frame in enumerate(frames) if at not in lost]
    note(b"".join(kept).decode())
    assert_claims_are_true(call.record(kept), truth_of(call.generation))


def _twin(call):
    """The same reply but for its logprobs, its ids and its response id, so every count agrees."""
    samples = [
        replace(s, tokens=[replace(t, id=t.id ^ 8, logprob=t.logprob - 50) for t in s.tokens])
        for s in call.generation.samples
    ]
    steps = [replace(step, sample=samples[step.sample.index]) for step in call.generation.steps]
    twin = replace(call, generation=replace(call.generation, samples=samples, steps=steps))
    return twin, [_RESPONSE_ID.sub(rb"\g<0>-twin", frame) for frame in twin.frames]


_RESPONSE_ID = re.compile(rb'"(r1|resp_1|generate-tokens-1|[0-9a-f]{32})(?=")')


@each_wire(lambda wire: wire.ids and wire.dialect != "llamacpp.completion")  # that has no id
@settings(max_examples=FEW)
@given(data=st.data(), first=st.integers(0, 99))
def test_no_mixture_of_two_responses_is_exact(wire, data, first):
    call = data.draw(calls(wire))
    twin, others = _twin(call)
    frames, truths = call.frames, [truth_of(each.generation) for each in (call, twin)]
    for at in range(len(frames)) if DEEP else [first % len(frames)]:
        for mix in MIXTURES:
            body = b"".join(mix(frames, others, at))
            for record in (capture(body), *_replayed(body)):
                for choice in (c for c in record.choices if c.verdict == "exact"):
                    sampled = [truth[choice.index][0] for truth in truths]
                    assert list(choice.token_ids) in sampled, (mix.__name__, at)


def _replayed(body):
    """A mixture can look like a log in reverse order. To refuse it claims nothing."""
    records = []
    with warnings.catch_warnings(action="ignore"), suppress(streamtap.Error):
        records.extend(streamtap.replay(body))
    return records


@each_wire(lambda wire: "running" in wire.name or wire.name.startswith(_RUNNING))
@settings(max_examples=FEW)
@given(data=st.data(), first=st.integers(0, 99), offset=st.integers(0, 999))
def test_no_event_out_of_its_place_makes_a_false_claim(wire, data, first, offset):
    """Only running counts can show this. Without them, two events can change places unseen."""
    call = data.draw(calls(wire))
    frames = call.frames
    for at in range(len(frames)) if DEEP else [first % len(frames)]:
        for damage in MOVES:
            _check_call(call, damage(frames, at, offset), damage, at, offset)


def _exact_choices(case):
    choices = case.expected["record"].get("choices") or ()
    return [choice for choice in choices if choice.get("verdict") == "exact"]


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if _exact_choices(case)])
def test_no_damage_to_any_event_of_a_recorded_stream_makes_a_false_claim(name):
    case, random = CASES[name], Random(name)
    frames = frames_of(case.body)
    # The corpus tests hold this undamaged record to what the engine really sampled.
    choices = capture(case.body, request=case.request).choices
    truth = {c.index: (list(c.token_ids), list(c.logprobs or ())) for c in choices}
    lossless = all(c.verdict == "exact" and (c.aligned or not c.logprobs) for c in choices)
    for at, frame in enumerate(frames):
        if not DEEP and 4 < at < len(frames) - 5 and at % 8:
            continue  # the events in the middle are much alike
        trials = [(d, random.randrange(len(frame))) for d in _damages(lossless=lossless)]
        trials += [(garble, offset) for offset in key_offsets(frame) if DEEP]
        for damage, offset in trials:
            record = capture(b"".join(damage(frames, at, offset)), request=case.request)
            _check(record, truth, damage, at, offset)


def _check_call(call, damaged, damage, at, offset):
    # Gemini leaves out zeros, so without one of these keys an event is valid and says "0".
    if call.wire.dialect == "gemini" and damage in (garble, garble_the_encoding):
        keys = (b'"index"', b'"thoughtsTokenCount"')
        if any(call.frames[at].count(key) != damaged[at].count(key) for key in keys):
            return
    _check(call.record(damaged), truth_of(call.generation), damage, at, offset)


def _check(record, truth, damage, at, offset):
    try:
        assert_claims_are_true(record, truth)
    except AssertionError as failure:
        failure.add_note(f"after {damage.__name__}(frames, {at}, {offset})")
        raise
