"""Logs in which something else holds the stream: JSON records, a pod's log, a list, a quote."""

import base64
import gzip
import json
import pprint
import warnings

import pytest
import zstandard

import streamtap
from tests.corpus import CASES, codes
from tests.wire import DONE, chat, chunk, sse, usage

from .forms import FORMS, bare_payloads, logged, printed_chunks
from .test_forms import live, replayed

pytestmark = pytest.mark.filterwarnings("error")

SAID = 'It\'s "tea"\n\\n café / 🫖 data: {'
PAYLOADS = [
    chunk(delta={"role": "assistant"}),
    chunk(1, text=SAID),
    chunk(2, finish="stop"),
    usage(2),
]
BODY = sse(*PAYLOADS).replace(b"\\u00e9", "é".encode()) + DONE
WHOLE = {
    "id": "c1",
    "choices": [{"message": {"content": SAID}, "token_ids": [1, 2], "finish_reason": "stop"}],
    "usage": {"completion_tokens": 2},
}
REQUEST = {"messages": [{"role": "user", "content": BODY.decode()}], "temperature": 0.5}
TIME = "2026-03-04T05:06:07.000000000Z"
OTHERS = [
    next(case.body for name, case in CASES.items() if kind in name and case.path.suffix == ".sse")
    for kind in ("vllm-messages", "vllm-responses", "sglang-generate", "llamacpp-native")
]


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def lines(body):
    return body.decode().split("\n")[:-1]


def pieces(text, size):
    return [text[at : at + size] for at in range(0, len(text), size)] or [text]


def docker(body, size=16384):
    noise = {"log": "warming up\n", "stream": "stderr", "time": TIME}
    parts = (part for line in lines(body) for part in pieces(line + "\n", size))
    records = [{"log": part, "stream": "stdout", "time": TIME} for part in parts]
    return jsonl(*records[:3], noise, *records[3:])


def journald(body):
    def message(at, line):
        return list(f"\x1b[32m{line}\x1b[0m".encode()) if at % 3 == 2 else line

    return jsonl(*({"_PID": "7", "MESSAGE": message(*one)} for one in enumerate(lines(body))))


def cri(body, size=60):
    log = b""
    for line in body.split(b"\n")[:-1]:
        *parts, last = pieces(line, size)
        log += b"".join(b"%b stdout P %b\n" % (TIME.encode(), part) for part in parts)
        log += b"%b stderr F warming up\n" % TIME.encode() * bool(parts)
        log += b"%b stdout F %b\n" % (TIME.encode(), last)
    return log


def structured(body):
    failure = {"level": "error", "msg": "cache miss", "error": {"message": "timeout"}}
    records = [{"level": "info", "msg": f"got {line}"} for line in lines(body) if line]
    return jsonl(*records[:2], failure, *records[2:])


def payloads(body):
    return [json.loads(line) for line in lines(bare_payloads(body)) if line != "[DONE]"]


def nested(body):
    records = [{"event": "message", "data": payload} for payload in payloads(body)]
    return jsonl(*records, *[{"event": "message", "data": "[DONE]"}] * (b"[DONE]" in body))


def chunked(body):
    return jsonl(*({"level": "debug", "chunk": part} for part in pieces(body.decode(), 7)))


def logfmt(body):
    quoted = (json.dumps(line) for line in lines(bare_payloads(body)))
    return "".join(f"time={TIME} level=INFO msg=chunk body={text}\n" for text in quoted).encode()


def quoted(body, sign=b"> "):
    return b"Here it is:\n\n" + b"".join(sign + line + b"\n" for line in body.split(b"\n"))


WRAPPERS = {
    "docker": docker,
    "docker, split lines": lambda body: docker(body, 50),
    "docker, of a logger": lambda body: docker(logged(body), 100),
    "docker, of printed chunks": lambda body: docker(printed_chunks(body)),
    "docker, of a structured logger": lambda body: docker(structured(body), 90),
    "docker, of curl -i": lambda body: docker(FORMS["curl -i"](body)),
    "journald": journald,
    "kubernetes": cri,
    "kubernetes, of a structured logger": lambda body: cri(structured(body)),
    "structured": structured,
    "structured, after a prefix": lambda body: logged(structured(body)),
    "nested payloads": nested,
    "typed like its payload": lambda body: jsonl(
        *({"type": p.get("type"), "data": p} for p in payloads(body)),
        *[{"data": "[DONE]"}] * (b"[DONE]" in body),
    ),
    "raw beside parsed": lambda body: jsonl(
        *({"message": line, "event": {"original": line}} for line in lines(body))
    ),
    "chunks": chunked,
    "base64": lambda body: jsonl({"body": base64.b64encode(body).decode()}),
    "a cloud's export": lambda body: json.dumps(
        {"events": [{"timestamp": 1, "message": line} for line in lines(body)]}, indent=2
    ).encode(),
    "an array of records": lambda body: json.dumps(
        [{"textPayload": line} for line in lines(body)], indent=2
    ).encode(),
    "logfmt": logfmt,
    "an array of lines": lambda body: json.dumps(lines(body)).encode(),
    "an indented array of chunks": lambda body: json.dumps(
        pieces(body.decode(), 90), indent=1
    ).encode(),
    "a printed list": lambda body: b"INFO chunks: %r" % body.split(b"\n"),
    "a printed list of text": lambda body: repr(lines(body)).encode(),
    "a pretty list": lambda body: pprint.pformat(body.splitlines(keepends=True)).encode(),
    "printed payloads": lambda body: "".join(
        f"DEBUG chunk {line!r}\n" for line in lines(bare_payloads(body))
    ).encode(),
    "a quote": quoted,
    "a quote of a quote": lambda body: quoted(body, b"> > "),
    "a quote of curl -i": lambda body: quoted(FORMS["curl -i"](body)),
    "zstd": zstandard.compress,
    "zstd of gzip": lambda body: zstandard.compress(gzip.compress(docker(body))),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_log_gives_the_records_that_were_live(wrapper):
    for body in (BODY, *OTHERS):
        assert replayed(WRAPPERS[wrapper](body)) == live(body)
    assert replayed(WRAPPERS[wrapper](BODY * 2)) == live(BODY, BODY)


@pytest.mark.parametrize("saved", ["crlf", "cr", "bom", "powershell", "title", "no last newline"])
def test_records_saved_again(saved):
    for wrapper in (docker, cri):
        assert replayed(FORMS[saved](wrapper(BODY))) == live(BODY)
    assert_said(FORMS[saved](jsonl(BATCH_ROWS[0], BATCH_ROWS[0])), 2)


def assert_said(log, count=1, sampling=None):
    records = list(streamtap.replay(log, strict=True))
    said = [(c.text, c.token_ids, c.verdict) for record in records for c in record.choices]
    assert said == [(SAID, [1, 2], "exact")] * count and len(records) == count
    assert sampling is None or [record.sampling for record in records] == [sampling] * count


BATCH_ROWS = [
    {"custom_id": "a", "response": {"status_code": 200, "body": WHOLE}, "error": None},
    {"custom_id": "a", "result": {"type": "succeeded", "message": WHOLE}},
    {"recordId": "a", "modelInput": REQUEST, "modelOutput": WHOLE},
    {"key": "a", "response": WHOLE},
]


@pytest.mark.parametrize("row", BATCH_ROWS)
def test_each_row_of_a_batch_is_a_call(row):
    assert_said(jsonl(row, row), 2)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"custom_id": "b", "response": None, "error": {"message": "late"}}, "late"),
        ({"custom_id": "b", "response": {"status_code": 400, "body": {"error": "long"}}}, "long"),
        ({"custom_id": "b", "result": {"type": "expired"}}, "not run: expired"),
        ({"custom_id": "b", "result": {"error": {"error": {"message": "busy"}}}}, "busy"),
        ({"key": "b", "error": {"message": "quota"}}, "quota"),
        ({"request": REQUEST, "status": "Bad part", "processed_time": TIME}, "Bad part"),
        ({"request": REQUEST, "status": 503, "response": "down"}, "503"),
    ],
)
def test_a_failed_row_is_a_record_and_costs_no_other(row, message):
    before, failed, after = streamtap.replay(jsonl(BATCH_ROWS[0], row, BATCH_ROWS[0]))
    assert message in failed.error.message
    assert (codes(before), codes(after)) == ([], [])


def test_rows_that_sample_nothing_give_no_record():
    embedded = {"custom_id": "b", "response": {"status_code": 200, "body": {"data": [[0.5]]}}}
    assert_said(jsonl(embedded, BATCH_ROWS[0]))


@pytest.mark.parametrize(
    "exchange",
    [
        {"request": REQUEST, "response": BODY.decode()},
        {"request": REQUEST, "response": WHOLE, "status": 200},
        {"request": json.dumps(REQUEST), "response": json.dumps(WHOLE)},
        {"request": {"body": REQUEST}, "response": {"status": 200, "chunks": PAYLOADS}},
        {"input": REQUEST, "output": WHOLE},
        {"span": {"request_body": REQUEST, "response_body": lines(BODY)}},
        {
            "request": {"method": "POST", "url": "/v1/chat/completions", "body": REQUEST},
            "response": {"status": 200, "body": WHOLE},
        },
    ],
)
def test_an_exchange_keeps_its_request_and_a_stream_in_a_prompt_is_no_response(exchange):
    assert_said(jsonl(exchange, exchange), 2, {"temperature": 0.5})
    assert_said(json.dumps({"calls": [exchange]}, indent=2).encode(), 1, {"temperature": 0.5})


def test_a_logged_request_that_quotes_a_stream_is_no_response():
    assert_said(jsonl({"msg": "asking", "body": REQUEST}, REQUEST) + BODY)


def test_a_cut_exchange_does_not_take_the_next_ones_events():
    line = {"model": "m", "response": "a", "done": False}
    cut = {"request": {"prompt": "1"}, "response": [line]}
    whole = {"request": {"prompt": "2"}, "response": [line, line | {"done": True}]}
    found = [(r.status, r.choices[0].text) for r in streamtap.replay(jsonl(cut, whole))]
    assert found == [("truncated", "a"), ("complete", "aa")]


def test_the_halves_of_two_requests_events_are_not_joined():
    bodies = {name: sse(*chat(token, id=name)) + DONE for name, token in (("a", 800), ("b", 911))}
    parts = [
        [{"request_id": name, "chunk": part} for part in pieces(body.decode(), 33)]
        for name, body in bodies.items()
    ]
    log = jsonl(*(record for pair in zip(*parts, strict=True) for record in pair))
    assert replayed(log) == live(*bodies.values())


@pytest.mark.parametrize("wrapper", ["docker", "docker, split lines", "an array of records"])
def test_a_damaged_record_is_a_finding_of_the_response_around_it(wrapper):
    log = WRAPPERS[wrapper](BODY).replace(b"caf", b"caf\xe9")
    (record,) = streamtap.replay(log)
    assert "event_unreadable" in codes(record) and record.choices[0].verdict != "exact"


def test_json_between_plain_quotes_keeps_its_escapes():
    assert_said(b"body: '%b'" % json.dumps(WHOLE).replace("'", "\\u0027").encode())


def test_an_unknown_escape_neither_warns_nor_touches_the_filters(monkeypatch):
    monkeypatch.setattr(warnings, "catch_warnings", None)
    log = rb"""b'data: {"choices": [{"delta": {"content": "a\/b"}, "finish_reason": "stop"}]}'"""
    assert next(streamtap.replay(log)).choices[0].text == "a/b"


def test_turns_of_a_conversation_and_a_programs_own_fields_are_no_replies():
    turn = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "a"}]}
    own = [
        {"model": "m", "input": [turn]},
        {"msg": "ranked", "result": {"candidates": ["a"]}},
        {"level": "warn", "key": "k", "error": "miss"},
    ]
    assert_said(jsonl(*own) + BODY + jsonl(*own))


def test_chunks_that_a_structured_logger_printed():
    log = jsonl(*({"msg": f"got {part!r}"} for part in pieces(BODY, 40)))
    assert replayed(log) == live(BODY)


def test_a_label_on_each_chunk_never_gets_into_the_reply():
    body = sse(chunk(text="tea " * 30), chunk(finish="stop")).decode()
    log = jsonl(*({"msg": f"chunk {n}: {part}"} for n, part in enumerate(pieces(body, 100))))
    with warnings.catch_warnings(action="ignore"):
        (record,) = streamtap.replay(log)
    assert record.findings and not any("chunk" in choice.text for choice in record.choices)


def test_a_reply_deep_inside_a_record():
    assert_said(b'{"a":' * 40 + json.dumps(WHOLE).encode() + b"}" * 40)
    with pytest.warns(streamtap.LogWarning, match="nested too deep"):
        assert_said(b'{"a":' * 900 + json.dumps(WHOLE).encode() + b"}" * 900 + b"\n" + BODY)


def test_events_under_numbered_keys_keep_their_order():
    events = chat(*range(12))
    log = json.dumps({str(n): event for n, event in enumerate(events)}, sort_keys=True)
    assert replayed(log.encode()) == live(sse(*events))
