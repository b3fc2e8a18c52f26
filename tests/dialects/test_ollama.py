"""Ollama's native endpoints."""

import json

import streamtap
from tests.corpus import codes

from .reading import calls, read, streamed

LAST = {"done": True, "done_reason": "stop", "prompt_eval_count": 3, "eval_count": 2}


def body(*lines):
    return "".join(
        json.dumps({"model": "m", "done": False} | line) + "\n" for line in lines
    ).encode()


def test_chat():
    tools = [{"function": {"name": "ls", "arguments": {"a": n}}} for n in (1, 2)]
    messages = [{"thinking": "Hm"}, {"content": "Tea"}, {"tool_calls": tools}]
    record = read(body(*({"message": message} for message in messages), LAST | {"message": {}}))
    (choice,) = record.choices
    assert (record.engine, record.model, record.status) == ("ollama", "m", "complete")
    assert (choice.reasoning, choice.text, choice.finish_reason) == ("Hm", "Tea", "stop")
    assert calls(choice) == [("", "ls", '{"a":1}'), ("", "ls", '{"a":2}')]
    assert (record.usage.prompt_tokens, record.usage.completion_tokens) == (3, 2)


def test_generate_whose_context_is_not_what_was_sampled():
    scores = [{"token": "Tea", "logprob": -0.5}]
    lines = {"response": "", "thinking": "Hm"}, {"response": "Tea", "logprobs": scores}
    (choice,) = read(body(*lines, LAST | {"response": "", "context": [1, 2]})).choices
    assert (choice.reasoning, choice.text, choice.logprobs) == ("Hm", "Tea", [-0.5])
    assert (choice.token_ids, choice.verdict) == (None, "absent")


def test_an_older_server_gives_no_reason():
    record = read(body({"response": "Tea", "done": True}))
    assert (record.status, record.choices[0].finish_reason) == ("complete", None)


def test_a_cut_and_an_error():
    assert read(body({"response": "T"})).status == "truncated"
    failed = read(body({"response": "T"}) + b'{"error": "no memory"}\n')
    assert (failed.error.message, failed.choices[0].text) == ("no memory", "T")


def test_its_chat_completions_are_known_by_their_fingerprint():
    chunk = {"system_fingerprint": "fp_ollama", "choices": [{"delta": {"content": "T"}}]}
    assert streamed(chunk).engine == "ollama"


def test_times_show_that_a_log_holds_two_responses():
    early = {"response": "a", "created_at": "2026-03-04T05:06:00Z"}
    last = LAST | {"response": "", "created_at": "2026-03-04T05:06:30Z", "total_duration": 10**9}
    assert [codes(record) for record in streamtap.replay(body(early, last))] == [["log_ambiguous"]]
