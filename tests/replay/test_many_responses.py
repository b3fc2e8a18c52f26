"""Logs with many responses: one after another, interleaved, cut and damaged."""

import random
import warnings

import pytest

import streamtap
from fuzz.damage import frames_of
from tests.corpus import CASES, codes
from tests.wire import DONE, chat, chunk, sse, usage

from .forms import bare_payloads, replay_within
from .test_forms import DEEP, live, replayed


def bodies(*names):
    return [CASES[name].body for name in names]


def named(*parts):
    """The recorded streams that opened and ended properly, and have one of these in their name."""
    return [
        case.body
        for name, case in CASES.items()
        if any(part in name for part in parts)
        and case.path.suffix == ".sse"
        and case.expected["record"].get("status") == "complete"
        and not any(odd in name for odd in ("first", "no-start"))
    ]


def interleave(streams, seed):
    """Each begins in turn, and then they go on in any order."""
    events = [frames_of(stream) for stream in streams]
    order = [number for number, some in enumerate(events) for _ in some[1:]]
    random.Random(seed).shuffle(order)
    return b"".join(events[number].pop(0) for number in [*range(len(events)), *order])


@pytest.mark.parametrize("join", [b"".join, lambda some: b"".join(map(bytes.rstrip, some))])
def test_responses_of_every_dialect_one_after_another(join):
    streams = named("vllm-", "sglang-", "llamacpp-") * 2
    random.Random(0).shuffle(streams)
    assert replayed(join(streams)) == live(*streams)


def test_responses_with_no_terminal_events_one_after_another():
    streams = [body.replace(DONE, b"") for body in named("vllm-c", "vllm-generate")] * 2
    assert replayed(b"".join(map(bare_payloads, streams))) == live(*streams)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", ["vllm-c", "vllm-generate", "llamacpp-chat", "vllm-responses"])
def test_interleaved_responses_are_told_apart_by_their_ids(kind, seed):
    streams = named(kind)
    assert len(streams) > 2
    assert replayed(interleave(streams, seed)) == live(*streams)


@pytest.mark.parametrize("seed", range(5))
def test_a_choice_with_its_own_id_stays_with_its_response(seed):
    streams = bodies("sglang-chat-ids-framed-cumulative", "vllm-chat-real-model")
    assert replayed(interleave(streams, seed)) == live(*streams)


def test_an_id_that_changes_mid_stream_starts_no_response():
    changing = sse(*chat(1, id="a")[:2], chunk(2, id="b"), chunk(3, id="c", finish="stop"))
    changing += sse(usage(3, id="d")) + DONE
    assert replayed(changing * 2) == live(changing, changing)


@pytest.mark.parametrize("kind", ["vllm-messages", "llamacpp-native"])
def test_interleaved_responses_with_no_ids_are_doubted_by_line(tmp_path, kind):
    (tmp_path / "log").write_bytes(
        interleave([named(kind)[0].replace(b'"id":"', b'"id":"x'), named(kind)[0]], 0)
    )
    records = list(streamtap.replay(tmp_path / "log"))
    assert len(records) >= 2
    for record in records:
        (doubt,) = (f for f in record.findings if f.code == "log_ambiguous")
        assert "log, line " in doubt.message
        assert all(choice.verdict != "exact" for choice in record.choices)


def test_mixed_ollama_streams_are_doubted():
    line = b'{"model":"m","response":"a","done":false}\n'
    done = b'{"model":"m","response":"","done":true,"eval_count":3}\n'
    assert [codes(r) for r in streamtap.replay((line * 3 + done) * 2)] == [[], []]
    assert [codes(r) for r in streamtap.replay(line * 6 + done * 2)] == [["log_ambiguous"]] * 2


@pytest.mark.parametrize("kind", ["vllm-chat", "vllm-messages", "vllm-responses", "sglang-gen"])
def test_a_cut_response_does_not_cost_the_next(kind):
    first, second, *_ = named(kind)
    cut = b"".join(frames_of(first)[:2])
    assert replayed(cut + second) == live(cut, second)
    torn, whole = replayed(cut + frames_of(first)[2][:-30] + second)
    assert [whole] == live(second) and "event_unreadable" in torn


def test_damage_goes_to_the_response_that_it_names_or_else_to_all_that_are_open():
    a, b = ([*map(sse, chat(1, id=id)), DONE] for id in "ab")

    def findings(damage):
        log = b"".join([a[0], b[0], damage, *a[1:], *b[1:]])
        return [codes(record) for record in streamtap.replay(log)]

    assert findings(b'data: {"id": "a", "cho\n\n') == [["event_unreadable"], []]
    assert findings(b'ken_ids": [7]}]}\n\n') == [["event_unreadable"]] * 2


def test_records_do_not_pile_up_behind_a_response_that_never_ends():
    read = []

    class Endless:
        def read(self, size):
            read.append(size)
            assert len(read) < 100_000
            return sse(*chat(7, id=f"{len(read)}")[: 1 if len(read) == 1 else None]) + DONE * (
                len(read) > 1
            )

    records = replay_within(Endless(), waiting=10)
    assert [next(records).status for _ in range(3)] == ["truncated", "complete", "complete"]


@pytest.mark.parametrize("size", [61, 300, 1024])
def test_streams_written_in_blocks_side_by_side_are_never_falsely_exact(size):
    truth = {name: list(range(start, start + 30)) for name, start in (("a", 800), ("b", 8000))}
    for seed in range(100 if DEEP else 25):
        draw = random.Random(seed)
        streams = [sse(*chat(*ids, id=name)) + DONE for name, ids in truth.items()]
        blocks = [[body[at : at + size] for at in range(0, len(body), size)] for body in streams]
        order = [number for number, some in enumerate(blocks) for _ in some]
        draw.shuffle(order)
        with warnings.catch_warnings(action="ignore"):
            records = list(streamtap.replay(b"".join(blocks[number].pop(0) for number in order)))
        for record in records:
            for choice in (choice for choice in record.choices if choice.verdict == "exact"):
                assert choice.token_ids == truth[record.response_id], seed


def test_a_programs_own_json_is_neither_a_count_nor_a_server_error():
    own = b'INFO:agent:done {"usage": {"completion_tokens": 1}}\nWARNING:db {"error": "timeout"}\n'
    (record,) = streamtap.replay(sse(*chat(1)[:-1]) + own)
    assert (record.status, record.choices[0].verdict) == ("complete", "unverified")


def test_events_that_cannot_be_unwrapped_are_not_skipped_in_silence():
    body = sse(*chat(1)) + DONE
    with pytest.warns(UserWarning, match="line 11: skipped a printed Python dict"):
        assert replayed(body + repr(chunk(1)).encode()) == live(body)


def test_one_huge_event_cuts_neither_its_response_nor_another():
    a, b = chat(1, id="a"), chat(2, id="b")
    a[1]["padding"] = "x" * 5000
    log = sse(a[0], b[0], *a[1:]) + DONE + sse(*b[1:]) + DONE
    assert replayed(log, silence_bytes=3200) == live(sse(*a) + DONE, sse(*b) + DONE)
