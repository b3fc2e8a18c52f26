"""Whatever the bytes are, they pass through, a finding names the cause, and nothing is exact."""

import random
import tracemalloc

import pytest

import streamtap
from tests.corpus import capture
from tests.wire import DONE, chat, chunk, sse, usage


def tapped(chunks):
    with streamtap.tap(chunks, strict=True) as stream:
        assert all(got is sent for got, sent in zip(stream, chunks, strict=True))
    assert all(choice.verdict != "exact" for choice in stream.record.choices)
    return " ".join(finding.message for finding in stream.record.findings)


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        (b'data: {"choices": [{"delta"\n\n', "not valid JSON"),
        (b'data: {"choices": [{"delta": {"content": "\xff"}}]}\n\n', "not UTF-8"),
        (b"data: " + b"[" * 300_000 + b"\n\n", "nests deeper than 128"),
        (sse({"choices": "none"}), "wrong type"),
        (sse(chunk(token_ids=["7"])), "wrong type"),
        (sse(chunk(token_ids=[-1])), "token_ids"),
        (sse(chunk(token_ids=[2**31])), "token_ids"),
        (sse(chunk(index=10**9)), "index"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_event_in_a_good_stream(event, cause):
    opening, *rest = map(sse, chat(1, 2))
    assert cause in tapped([opening, event, *rest, DONE])


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [
        ([], "body is empty"),
        ([b"<html><h1>502 Bad Gateway</h1></html>"], "HTML"),
        ([b"\x1f\x8b\x08\x00"], "still compressed"),
        ([b"noise " + random.Random(0).randbytes(9).hex().encode()], "no event and no JSON"),
        ([sse({"hello": "world"})], "No known dialect"),
    ],
)
def test_a_body_that_is_no_stream(chunks, cause):
    assert cause in tapped(chunks)


@pytest.mark.parametrize("start", [b"data: ", b"{", b"["])
def test_an_endless_line_is_held_only_up_to_the_limit(start):
    tracemalloc.start()
    try:
        assert "larger than 64 MiB" in tapped([start, *[b"x" * 2**20] * 200])
        assert tracemalloc.get_traced_memory()[1] < 100 * 2**20
    finally:
        tracemalloc.stop()


def test_a_million_prompt_ids_are_within_the_limits():
    ids = list(range(1_000_000))
    body = sse(chunk(1, finish="stop") | {"prompt_token_ids": ids}, usage(1, len(ids))) + DONE
    for record in (capture(body), *streamtap.replay(body)):
        assert record.prompt_token_ids == ids and not record.findings


@pytest.mark.parametrize(
    "options", [{"request": 7}, {"labels": {"rollout": 7}}, {"labels": "7"}, {"http_status": "200"}]
)
def test_a_bad_argument_is_refused_at_once(options):
    with pytest.raises(streamtap.Error, match=next(iter(options))):
        streamtap.Capture(**options)
