"""A second reply in the same body is not lost."""

import pytest

import streamtap
from tests.corpus import CASES

from .streams import BODY, EVENTS, REQUEST, TOKEN_IDS, assert_exact

STREAMS = {
    case.expected["record"]["dialect"]: case
    for case in CASES.values()
    if case.body.startswith(b"event:")
    and case.expected["record"]["status"] == "complete"
    and case.expected["record"]["choices"][0]["text"]
} | {"openai.chat": CASES["vllm-chat-basic"]}


@pytest.mark.parametrize("size", [61, 1 << 30])
@pytest.mark.parametrize("dialect", ["openai.chat", "openai.responses", "anthropic.messages"])
def test_a_second_reply_has_a_record_that_is_not_trained_on(store, dialect, size):
    case = STREAMS[dialect]
    body = case.body * 2
    chunks = [body[start : start + size] for start in range(0, len(body), size)]
    assert b"".join(streamtap.tap(chunks, store.ledger, request=case.request)) == body
    first, second = sorted(store.records(), key=lambda record: record.started_at)
    assert first.choices[0].text == second.choices[0].text != ""
    assert "responses_mixed" not in [finding.code for finding in first.findings]
    assert "responses_mixed" in [finding.code for finding in second.findings]
    assert second.choices[0].verdict != "exact"


def test_one_that_is_cut_short_too(store):
    list(streamtap.tap([BODY, *EVENTS[:3]], store.ledger, request=REQUEST))
    second = max(store.records(), key=lambda record: record.started_at)
    assert (second.status, list(second.choices[0].token_ids)) == ("truncated", TOKEN_IDS[:2])


def test_a_trailer_is_no_reply(store):
    list(streamtap.tap([BODY, b": bye\n\n", *EVENTS[-2:]], store.ledger, request=REQUEST))
    assert_exact(store.only())
