"""Logs from production: several containers, copies of each event, other messages in between."""

import base64
import gzip
import json
import urllib.parse

import pytest

from tests.corpus import codes
from tests.wire import DONE, chunk, sse

from .test_forms import live, replayed
from .test_refusals import backwards, ollama, outcome
from .test_wrapped import BODY, OTHERS, TIME, WHOLE, cri, jsonl, lines, payloads, pieces


def gemini(*texts):
    """With running counts, and no id."""
    parts = [{"content": {"parts": [{"text": text}]}} for text in texts]
    parts[-1]["finishReason"] = "STOP"
    counts = ({"candidatesTokenCount": n + 1} for n in range(len(texts)))
    pairs = zip(parts, counts, strict=True)
    return sse(*({"candidates": [part], "usageMetadata": count} for part, count in pairs))


def messages(*texts):
    said = ({"type": "text_delta", "text": text} for text in texts)
    return sse(
        {"type": "message_start", "message": {"id": "m", "role": "assistant", "content": []}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in said),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
        {"type": "message_stop"},
    )


def chat(*texts):
    said = (chunk(text=text) for text in texts)
    return sse(chunk(delta={"role": "assistant"}), *said, chunk(finish="stop")) + DONE


DIALECTS = [chat, messages, gemini, ollama]


def nginx(body):
    escaped = (chr(b) if 31 < b < 127 and b not in b'"\\' else f"\\x{b:02X}" for b in body)
    return f'10.0.0.1 "POST /v1" 200 "{"".join(escaped)}"\n'.encode()


WRAPPERS = {
    "a field of any name": lambda body: jsonl(*({"line": line} for line in lines(body))),
    "times beside lines": lambda body: jsonl({"values": [[1700000000.5, x] for x in lines(body)]}),
    "times beside payloads": lambda body: jsonl(
        {"chunks": [*enumerate(payloads(body))], "data": "data: [DONE]" * (DONE in body)}
    ),
    "times beside chunks": lambda body: jsonl(
        {"values": [[TIME, part] for part in pieces(body.decode(), 90)]}
    ),
    "a body beside its events": lambda body: jsonl(
        {"events": payloads(body), "raw": body.decode()}
    ),
    "a shipped pod's log": lambda body: jsonl(*({"log": line} for line in lines(cri(body, 999)))),
    "Node's buffer": lambda body: jsonl({"chunk": {"type": "Buffer", "data": list(body)}}),
    "base64 of gzip": lambda body: jsonl({"body": base64.b64encode(gzip.compress(body)).decode()}),
    "a named logger": lambda body: jsonl({"name": "app", "level": 30, "content": body.decode()}),
    "nginx": nginx,
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_any_dialect_in_a_wrapper(wrapper):
    for body in (BODY, *(dialect("a", "b", "c") for dialect in DIALECTS)):
        assert replayed(WRAPPERS[wrapper](body)) == live(body)


def test_the_heading_of_a_split_line_does_not_join_the_text():
    body = chat("tea " * 40)
    assert replayed(jsonl(*({"log": line} for line in lines(cri(body))))) == live(body)


CONTAINERS = {
    "compose": lambda name, line: f"{name}-1  | {line}",
    "kubectl": lambda name, line: f"[pod/{name}/app] {line}",
    "a shipper": lambda name, line: json.dumps({"log": line, "kubernetes": {"pod_name": name}}),
}


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("form", CONTAINERS)
def test_containers_are_kept_apart_with_no_id_or_the_same_one(form, dialect):
    bodies = dialect(*"abc"), dialect(*"xyz")
    pairs = zip(*map(lines, bodies), strict=True)
    log = [CONTAINERS[form](*one) for pair in pairs for one in zip("ab", pair, strict=True)]
    assert replayed("\n".join(log).encode()) == live(*bodies)


@pytest.mark.parametrize("body", [BODY, *OTHERS], ids=range(5))
def test_a_request_id_on_some_lines_only_splits_nothing(body):
    records = [{"pid": 1, "data": data} for data in payloads(body) + ["[DONE]"] * (DONE in body)]
    records[0]["request_id"] = "a"
    assert replayed(jsonl(*records)) == live(body)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_events_that_were_logged_twice_are_refused(dialect):
    body = dialect(*"abc")
    log = "".join(f"{TIME} INFO {line}\nINFO:app:{line}\n" for line in lines(body))
    records, said = outcome(log.encode())
    assert "logged twice" in said
    assert all("log_ambiguous" in codes(record) for record in records)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_model_may_say_everything_twice(dialect):
    (record,), said = outcome(dialect(*"aabbcc"))
    assert (record.choices[0].text, codes(record), said) == ("aabbcc", [], "")


def around(message, **fields):
    head, tail = chat("teapot").decode().split("pot")
    return jsonl({"msg": head}, {"msg": message, **fields}, {"msg": "pot" + tail})


def test_a_message_between_two_halves_does_not_join_the_text():
    assert replayed(around("health ok", level="info")) == live(chat("teapot"))
    (record,), said = outcome(around("health ok"))
    assert "other output in its middle" in said and "event_unreadable" in codes(record)
    assert "health" not in record.choices[0].text


@pytest.mark.parametrize("body", [*(d(*"abcdef") for d in DIALECTS), OTHERS[1]], ids=range(5))
def test_a_stream_that_is_cut_and_newest_first_is_refused(body):
    events = [line + "\n" for line in lines(body) if "{" in line][:5]
    records, said = outcome(backwards("".join(events).encode()))
    assert "reverse order" in said and not records
    assert not outcome("".join(events[1:]).encode())[1]


@pytest.mark.parametrize(
    ("log", "found"),
    [
        (BODY.replace(b"\n", b"#012"), "`#012`"),
        (base64.b64encode(BODY), "unknown way"),
        (BODY.hex().encode(), "unknown way"),
        (urllib.parse.quote(json.dumps(WHOLE)).encode(), "unknown way"),
        (repr({"line": lines(chat("a\nb"))[2]}).encode(), "Python"),
        (chat("a", *'"""""').replace(b"\\", b"\\\\"), "most events"),
    ],
    ids=range(6),
)
def test_a_form_that_is_not_read_is_named_beside_one_that_is(log, found):
    (sound, *rest), said = outcome(BODY + log)
    assert found in said and not sound.findings
    assert all(record.findings for record in rest)


ROW = {"custom_id": "a", "response": {"status_code": 200, "body": WHOLE}}
TITAN = {"inputTextTokenCount": 1, "results": [{"outputText": "a"}]}


@pytest.mark.parametrize(
    ("row", "found"),
    [
        ({"recordId": "b", "modelOutput": TITAN}, "1 call to Bedrock InvokeModel"),
        ({"messageStart": {"role": "assistant"}}, "1 call to Bedrock Converse"),
        ({"response": [{"generated_text": "a"}]}, "1 call to Hugging Face TGI"),
        ({"request": {"prompt": "a"}, "response": "Hello"}, "nothing in it was understood"),
    ],
)
def test_a_call_that_is_not_read_is_named_among_rows_that_are(row, found):
    (sound, *_), said = outcome(jsonl(ROW, row))
    assert found in said and not sound.findings


@pytest.mark.parametrize("rest", [{"error": "late"}, {"response": {"body": None}}])
def test_a_row_with_no_reply_is_a_record_in_a_list_too(rest):
    rows = [ROW, {"custom_id": "b", **rest}]
    for log in (jsonl(*rows), jsonl({"results": rows})):
        (sound, other), _ = outcome(log)
        assert other.findings and not sound.findings
