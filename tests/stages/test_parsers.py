import json
from base64 import b64decode

import pytest

from streamtap.stages import BodyParser, SSEParser
from tests.corpus import DATA

VECTORS = {vector["name"]: vector for vector in json.loads((DATA / "sse-vectors.json").read_text())}
JSON, OVERSIZED, NOISE = "streamtap.json", "streamtap.oversized", "streamtap.noise"


def cuts(body):
    """Whole, a byte at a time, and in two at every position."""
    yield [body]
    yield [body[at : at + 1] for at in range(len(body))]
    for at in range(min(len(body), 300)):
        yield [body[:at], b"", body[at:]]


def parse(parser, chunks):
    events = [event for chunk in chunks for event in parser.feed(chunk)] + parser.close()
    return [(event.event, event.data, event.id) for event in events]


def assert_parses(kind, body, expected):
    for chunks in cuts(body):
        assert [event[:2] for event in parse(kind(), chunks)] == expected, chunks


@pytest.mark.parametrize("name", VECTORS)
def test_the_parser_follows_the_standard(name):
    expected = [(e["event"], e["data"], e["id"]) for e in VECTORS[name]["events"]]
    for chunks in cuts(b64decode(VECTORS[name]["input_b64"])):
        events = parse(SSEParser(), chunks)
        assert [(kind, data.decode(errors="replace"), id) for kind, data, id in events] == expected


def test_names_and_ids_hold_when_each_read_is_one_event():
    reads = [
        b"id: 7\xff\nevent: a\xff\ndata: 1\n\n",
        b"event: a\xff\ndata: 2\n\n",
        b"data: 3 data: 4\n\n",
        b"event:\ndata: 5\n\n",
        b"event:\ndata: 6\n\n",
        b"data: 7\ndata: 8\n\n",
        b"data: 9\n\ndata: 10 data: x\n\nevent: a\xff\ndata: 11 data: y\n\ndata: 12\n\n",
    ]
    named = "a\ufffd"
    expected = [(named, b"1"), (named, b"2"), ("message", b"3 data: 4"), ("message", b"5")]
    expected += [("message", data) for data in (b"6", b"7\n8", b"9", b"10 data: x")]
    expected += [(named, b"11 data: y"), ("message", b"12")]
    for chunks in (reads, [b"".join(reads)]):
        assert parse(SSEParser(), chunks) == [(*event, "7\ufffd") for event in expected]


@pytest.fixture
def limit_of_20(monkeypatch):
    for module in ("_sse", "_json_body"):
        monkeypatch.setattr(f"streamtap.stages.{module}.MAX_EVENT_BYTES", 20)


def test_an_event_over_the_limit_costs_only_itself(limit_of_20):
    fits, too_long = b"x" * 14, b"x" * 15
    body = b"id: 1\ndata: a\n\ndata: %b\n\ndata: %b\n\ndata: %b\ndata: y\n\ndata: b\n\n"
    body %= (fits, too_long, fits)
    expected = [("message", b"a"), ("message", fits), *[(OVERSIZED, b"")] * 2, ("message", b"b")]
    for chunks in cuts(body):
        assert parse(SSEParser(), chunks) == [(*event, "1") for event in expected]


def test_a_json_value_over_the_limit_costs_only_itself(limit_of_20):
    fits, too_long = b'{"a":"%b"}' % (b"x" * 12), b'{"a":"%b"}' % (b"x" * 13)
    assert_parses(BodyParser, fits, [(JSON, fits)])
    lines = b"\n".join([too_long, b"{}"])
    assert_parses(BodyParser, lines, [(OVERSIZED, b""), (JSON, b"{}")])
    assert_parses(BodyParser, b"{\n" + b" 1,\n" * 5 + b"}", [(OVERSIZED, b"")])
    assert_parses(BodyParser, b"[%b{}]" % (b" " * 16), [(JSON, b"{}")])
    assert_parses(BodyParser, b"[%b{}]" % (b" " * 17), [(OVERSIZED, b"")])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"", []),
        (b" \n", []),
        (b"data: last", [("message", b"last")]),
        (b"\xef\xbb\xbf \n{} ", [(JSON, b"{}")]),
        (
            b'{"a":1}\r\n{"b":2}\n\n{"c":',
            [(JSON, b'{"a":1}'), (JSON, b'{"b":2}'), (JSON, b'{"c":')],
        ),
        (b'{\n "a": {\n }\n}\n{\n}', [(JSON, b'{\n "a": {\n }\n}'), (JSON, b"{\n}")]),
        (b'[{"a":"\xc3\xa9["},\n {"b":[]}]\n', [(JSON, b'{"a":"\xc3\xa9["}'), (JSON, b'{"b":[]}')]),
        (b'[{"a":1},', [(JSON, b'{"a":1}'), (JSON, b"[")]),
        (b'[{"a":1},{"b', [(JSON, b'{"a":1}'), (JSON, b'[{"b')]),
        (b"[1, 2]", [(JSON, b"[1, 2]")]),
        (b"<html>" + b"x" * 99, [(NOISE, b"<html>" + b"x" * 74)]),
        (b'data: 1\n\n{\n "error": 2\n}', [("message", b"1"), ("message", b'{\n "error": 2\n}\n')]),
        (b"data: 1\nretry: 2\n: 3\n\n", [("message", b"1")]),
        (b"event: error\n:why\n\nevent: error\n\n", [("error", b"why"), ("error", b"")]),
        (b"data: 1\nxata: 2\ndata: 3\n\n", [("message", b"1\n3\nxata: 2")]),
        (b"x\ndata: 1\n\ndata: 2\nretry: 5\ndata: 3", [("message", b"1"), ("message", b"2\n3")]),
        (b"event: error\n:why\ndata: 1\n\n", [("error", b"1")]),
    ],
)
def test_any_body_becomes_events(body, expected):
    assert_parses(BodyParser, body, expected)


def test_a_line_of_json_comes_out_as_soon_as_it_ends():
    parser = BodyParser()
    for line in (b'{"a":1}\n', b'{"b":2}\r\n'):
        assert [event.data for event in parser.feed(line)] == [line.strip()]
    assert parser.close() == parser.close() == []
