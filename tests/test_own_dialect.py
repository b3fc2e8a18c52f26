"""A dialect from outside the package: the Cohere example, at every entry point."""

import ast
import json
import runpy
from pathlib import Path

import httpx
import pytest

import streamtap
from streamtap.stages import Count, Snapshot, Step, TokenLogprob
from tests.corpus import codes
from tests.wire import DONE, captured, chat, sse

EXAMPLE = Path(__file__).parent.parent / "examples/cohere_dialect.py"
CohereChat = runpy.run_path(EXAMPLE)["CohereChat"]

REQUEST = {"model": "command", "messages": [{"role": "user", "content": "Tea?"}], "p": 0.9}


def said(text, *ids):
    scores = {"text": text, "token_ids": ids, "logprobs": [-id / 8 for id in ids]}
    delta = {"message": {"content": {"text": text}}}
    return {"type": "content-delta", "index": 0, "delta": delta, "logprobs": scores}


def ending(count, reason="COMPLETE"):
    usage = {"tokens": {"input_tokens": 5.0, "output_tokens": float(count)}}
    return {"finish_reason": reason, "usage": usage}


def events(id="m1", first=1):
    return [
        {"type": "message-start", "id": id, "delta": {"message": {"role": "assistant"}}},
        {"type": "content-start", "index": 0, "delta": {"message": {"content": {"text": ""}}}},
        said("Yes", first),
        said(", please", 2, 3),
        {"type": "content-end", "index": 0},
        {"type": "message-end", "delta": ending(3)},
    ]


def stream(payloads):
    return b"".join(f"event: {payload['type']}\n".encode() + sse(payload) for payload in payloads)


def gist(record):
    (choice,) = record.choices
    ids = list(choice.token_ids)
    return record.dialect, record.response_id, choice.text, ids, choice.verdict, choice.aligned


def wanted(id="m1", first=1):
    return "cohere.chat", id, "Yes, please", [first, 2, 3], "exact", True


def test_the_example_uses_public_names_alone():
    nodes = list(ast.walk(ast.parse(EXAMPLE.read_text())))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    modules = {"streamtap": streamtap, "streamtap.stages": streamtap.stages}
    assert all(name.name in modules[i.module].__all__ for i in imports for name in i.names)
    assert not [node for node in nodes if getattr(node, "attr", "").startswith("_")]


def test_attach_records_its_path_and_still_detects_the_others(tmp_path):
    bodies = {"/v2/chat": stream(events()) + DONE, "/v1/chat/completions": sse(*chat(7)) + DONE}

    def serve(request):
        return httpx.Response(200, content=iter([bodies.get(request.url.path, b"{}")]))

    with streamtap.Ledger(tmp_path, strict=True) as ledger:
        client = httpx.Client(transport=httpx.MockTransport(serve), base_url="http://127.0.0.1")
        streamtap.attach(client, ledger, dialect=CohereChat)
        for path in (*bodies, "/v2/embed"):
            assert client.post(path, json=REQUEST).content == bodies.get(path, b"{}")
    cohere, other = streamtap.read(tmp_path)
    assert gist(cohere) == wanted() and not cohere.findings
    assert (cohere.model, cohere.sampling) == ("command", {"top_p": 0.9})
    assert (other.dialect, other.choices[0].token_ids) == ("openai.chat", [7])


def lines(payloads):
    return "".join(json.dumps(payload) + "\n" for payload in payloads).encode()


@pytest.mark.parametrize("form", [stream, lines])
def test_replay_tells_its_responses_apart(form):
    log = form(events()) + form(events("m2", 8)[:3]) + form(events("m3", 9))
    first, cut, last = streamtap.replay(log, dialect=CohereChat)
    assert (gist(first), gist(last)) == (wanted(), wanted("m3", 9))
    assert (cut.status, cut.choices[0].token_ids) == ("truncated", [8])


def test_replay_calls_no_mixture_exact_where_two_responses_overlap():
    one, other = events(), events("m2", 8)
    log = stream([one[0], other[0], *other[1:3], *one[1:], *other[3:]])
    records = list(streamtap.replay(log, dialect=CohereChat))
    assert records and "exact" not in [c.verdict for record in records for c in record.choices]


def test_a_whole_reply_with_a_tool_call():
    call = {"id": "t1", "type": "function", "function": {"name": "brew", "arguments": "{}"}}
    message = {"role": "assistant", "tool_plan": "I will brew.", "tool_calls": [call]}
    reply = {"id": "m1", "message": message, **ending(9, "TOOL_CALL")}
    record = captured(json.dumps(reply).encode(), dialect=CohereChat)
    (choice,) = record.choices
    assert (record.status, record.usage) == ("complete", streamtap.Usage(5, 9))
    assert choice.reasoning == "I will brew."
    assert choice.tool_calls == (streamtap.ToolCall("t1", "brew", "{}"),)


def test_a_refusal_is_an_error():
    record = captured(b'{"id": "e", "message": "no such model"}', dialect=CohereChat)
    assert (record.status, record.error.message) == ("error", "no such model")


def test_it_gets_the_checks_that_every_dialect_gets():
    whole, other = events(), events("m2", 8)
    lost = captured(stream(whole[:2] + whole[3:]), dialect=CohereChat)
    broken = captured(stream(whole[:3]), b"data: {\n\n", stream(whole[3:]), dialect=CohereChat)
    mixed = captured(stream([*whole[:3], other[0], *other[3:]]), dialect=CohereChat)
    assert list(map(codes, (lost, broken, mixed))) == [
        ["tokens_missing"],
        ["event_unreadable"],
        ["responses_mixed"],
    ]


def saying(*deltas):
    class Says(streamtap.stages.Dialect):
        name = "says"

        def read(self, event):
            yield from deltas

    return captured(b"data: {}\n\n", dialect=Says, strict=False)


TOKEN, ENDING = Step(0, token_ids=[1]), (Snapshot("finish_reason", "stop", 0), Count(0, 1))


def test_a_snapshot_of_none_says_nothing():
    blank = Snapshot("finish_reason", None, 0), Snapshot("error", None)
    assert saying(*blank, TOKEN, *ENDING).choices[0].verdict == "exact"
    assert saying(*blank, TOKEN, Snapshot("error", streamtap.ServerError("No"))).status == "error"


def test_an_error_in_a_choice_is_the_calls():
    record = saying(TOKEN, Snapshot("error", streamtap.ServerError("No"), 0), *ENDING)
    assert (record.status, record.choices[0].verdict) == ("error", "partial")


@pytest.mark.parametrize(
    ("delta", "message"),
    [
        (Step(0, token_ids=[-1]), "cannot be negative"),
        (Step(0, logprobs=[-0.5]), "`$.logprobs[0]`"),
        (Step(0, logprobs=[TokenLogprob(7, -0.5)]), "`$.logprobs[0].token`"),
        (Step(None, "x"), "`$.choice`"),
        (Step(-1, "x"), "an integer from 0"),
        (Count(0, "1"), "`$.completion_tokens`"),
        (Snapshot("response_id", 3), "the Snapshot of response_id is malformed"),
        (Snapshot("prompt_token_ids", [-4]), "the Snapshot of prompt_token_ids is malformed"),
        (Snapshot("token_ids", [1]), "a Snapshot with no choice sets"),
        ("text", "must return deltas, not str"),
    ],
)
def test_a_malformed_delta_is_named_and_the_record_can_still_be_stored(delta, message):
    record = saying(delta, TOKEN, *ENDING)
    assert any(message in f.message for f in record.findings if f.code == "stage_failed")
    assert not record.choices and streamtap.Record.from_json(record.to_json()) == record
