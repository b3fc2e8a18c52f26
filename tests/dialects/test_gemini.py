"""Gemini, on its own API and on Vertex."""

import json

import pytest

import streamtap
from tests.corpus import capture, codes
from tests.wire import sse

from .reading import calls, extras, read, whole

CODE, RESULT = {"executableCode": {"code": "1"}}, {"codeExecutionResult": {"output": "1"}}


def said(*parts, finish=None, id="g", count=None, **more):
    parts = [{"text": part} if isinstance(part, str) else part for part in parts]
    candidate = {"content": {"parts": parts}, "finishReason": finish, **more}
    counts = {"usageMetadata": {"candidatesTokenCount": count}} if count else {}
    return {"candidates": [candidate], "responseId": id, **counts}


def call(name=None, **fields):
    return {"functionCall": {"name": name, **fields}}


def test_text_thoughts_and_the_rest():
    thought = {"text": "Hm", "thought": True, "thoughtSignature": "s"}
    image, sources = {"inlineData": {}}, {"citations": [1]}
    last = said("Tea", image, {"thought": True}, finish=1, citationMetadata=sources)
    record = read(sse(said(thought, finish="FINISH_REASON_UNSPECIFIED"), last))
    (choice,) = record.choices
    assert (record.status, record.response_id, choice.finish_reason) == ("complete", "g", "STOP")
    assert (choice.reasoning, choice.text) == ("Hm", "Tea")
    assert extras(choice) == [("signature", "s"), ("other", image), ("citation", sources)]


@pytest.mark.parametrize("id", ["g", None])
@pytest.mark.parametrize("frame", [sse, lambda *all: json.dumps(all).encode()])
def test_a_stream_that_finishes_twice_is_one_response(id, frame):
    events = [said(CODE, finish="STOP", id=id, count=4), said(RESULT, id=id, count=4)]
    record = read(frame(*events, said("Two", finish="STOP", id=id, count=6)))
    (choice,) = record.choices
    assert (record.status, choice.text, record.usage.completion_tokens) == ("complete", "Two", 6)
    assert extras(choice) == [("server_tool", CODE), ("server_tool", RESULT)]
    assert read(frame(*events)).status == "truncated"


def test_a_finish_on_every_chunk_and_an_empty_chunk_after_the_last():
    signed = {"text": "", "thoughtSignature": "s"}
    record = read(sse(said("T", finish="STOP"), said("ea", finish="STOP"), said(signed)))
    assert (record.status, record.choices[0].text) == ("complete", "Tea")


def test_replies_that_share_an_id_are_still_apart():
    def texts(log):
        return [record.choices[0].text for record in streamtap.replay(log)]

    first = said("a", count=1), said("b", finish="STOP", count=2)
    assert texts(sse(*first, said("c", count=1), said("d", finish="STOP", count=2))) == ["ab", "cd"]
    assert texts("\n".join(json.dumps(said(t, finish="STOP")) for t in "ab").encode()) == ["a", "b"]


def test_thoughts_are_counted_with_the_reply():
    def sampled(*counts):
        events = [{"usageMetadata": count} for count in counts]
        return read(sse(said("T", finish="STOP"), *events)).usage.completion_tokens

    assert sampled({"thoughtsTokenCount": 5}, {"candidatesTokenCount": 2}) == 7
    assert sampled({"thoughtsTokenCount": 5}) == 5
    assert sampled({"promptTokenCount": 5}) is None


@pytest.mark.parametrize("rows", [2, 1])
def test_ids_come_with_the_logprobs(rows):
    tokens = [{"token": "a", "tokenId": id, "logProbability": -id} for id in (1, 2)]
    scores = {"chosenCandidates": tokens, "topCandidates": [{"candidates": tokens}] * rows}
    (choice,) = whole(said("aa", finish="STOP", count=2, logprobsResult=scores)).choices
    assert (choice.token_ids, choice.logprobs, choice.verdict) == ([1, 2], [-1, -2], "exact")
    assert bool(choice.top_logprobs) == (rows == 2)  # rows that cannot be matched are left out


def test_whole_calls():
    payload = said(call("ls", id="a", args={"é": 1}), call("pwd"), call(), finish="STOP")
    assert calls(whole(payload).choices[0]) == [("a", "ls", '{"é":1}'), ("", "pwd", "{}")]


def partial(path, **value):
    return said(call(partialArgs=[{"jsonPath": path, **value}], willContinue=True))


def test_arguments_that_are_streamed_by_path():
    events = [
        said(call("ls", willContinue=True)),
        partial("$.a[0].b", stringValue="T"),
        partial("$.a[0].b", stringValue="ea"),
        partial("$.a[1]", numberValue=0),
        partial("$['c.d'].e", boolValue=False),
        partial("$.f", nullValue=None),
    ]
    for end in ([said(call(), finish="STOP")], []):
        (found,) = read(sse(*events, *end)).choices[0].tool_calls
        assert json.loads(found.arguments) == {
            "a": [{"b": "Tea"}, 0],
            "c.d": {"e": False},
            "f": None,
        }


@pytest.mark.parametrize("path", ["$", "$.a[5]", "$.n.b", "$" + ".a" * 200])
def test_a_path_that_fits_nothing(path):
    opening = said(call("ls", args={"n": 1}, willContinue=True))
    assert "event_unreadable" in codes(read(sse(opening, partial(path, stringValue="x"))))


def test_a_blocked_prompt_and_an_error():
    blocked = whole({"promptFeedback": {"blockReason": "SAFETY"}})
    assert (blocked.status, blocked.error.code) == ("error", "SAFETY")
    error = json.dumps({"error": {"message": "busy", "status": "UNAVAILABLE"}}, indent=2)
    failed = read(sse(said("T")) + error.encode())  # it comes with no `data:`
    assert (failed.error.type, failed.choices[0].text) == ("UNAVAILABLE", "T")


def test_several_candidates():
    events = said("a"), said("b", index=1, finish=99), said("c", finish="MAX_TOKENS")
    found = [(c.text, c.finish_reason) for c in capture(sse(*events)).choices]
    assert found == [("ac", "MAX_TOKENS"), ("b", "99")]
