"""However a body was saved, it replays to the record that it gave live."""

import bz2
import gzip
import io
import json
import lzma
import os
import random

import pytest
from msgspec.structs import replace

import streamtap
from tests.corpus import CASES, capture, codes, timeless
from tests.wire import DONE, chat, sse

from .forms import FORMS, Trickle, replay_within

BODY = sse(*chat(1, 2)) + DONE
DEEP = os.environ.get("HYPOTHESIS_PROFILE") == "deep"


def replayed(log, **limits):
    records = replay_within(log, **limits) if limits else streamtap.replay(log, strict=True)
    return [repr(timeless(replace(record, http_status=None))) for record in records]


def live(*bodies):
    return [repr(timeless(capture(body))) for body in bodies]


@pytest.mark.parametrize("form", FORMS)
def test_recorded_streams_in_every_form(form):
    """The forms take turns at the streams, unless the run is deep."""
    step = 1 if DEEP else 4
    for name, case in list(CASES.items())[list(FORMS).index(form) % step :: step]:
        assert replayed(FORMS[form](case.body)) == live(case.body), name


@pytest.mark.parametrize("form", ["crlf", "logged", "printed lines", "curl -i", "title"])
def test_indented_json(form):
    for name in ("llamacpp-native-emoji-json", "vllm-chat-real-model"):
        body = CASES[name].body
        if body.startswith(b"{"):
            log = json.dumps(json.loads(body), indent=2).encode()
        else:
            payloads = [line[6:] for line in body.splitlines() if line.startswith(b"data: {")]
            spread = (json.dumps(json.loads(payload), indent=1) for payload in payloads)
            events = ("data: " + text.replace("\n", "\ndata: ") + "\n\n" for text in spread)
            log = "".join(events).encode() + DONE
        assert replayed(FORMS[form](log)) == live(body)


def test_printed_chunks_of_text():
    chunks = (BODY.decode()[at : at + 50] for at in range(0, len(BODY), 50))
    assert replayed("\n".join(map(repr, chunks)).encode()) == live(BODY)


def test_a_json_array_is_a_stream_or_a_batch():
    parts = [{"candidates": [{"content": {"parts": [{"text": text}]}}]} for text in "ab"]
    parts[-1]["candidates"][0]["finishReason"] = "STOP"
    meta = {"finish_reason": {"type": "stop"}, "completion_tokens": 1}
    batch = [{"output_ids": [n], "meta_info": meta | {"id": str(n)}} for n in (1, 2)]
    bodies = [json.dumps(items, indent=n).encode() for items in (parts, batch) for n in (None, 2)]
    assert replayed(b"\n".join(bodies)) == live(*bodies)
    (cut,) = streamtap.replay(bodies[0][:-1])
    assert codes(cut) == ["event_unreadable"]


def test_an_http_error_keeps_its_status_whatever_its_body():
    log = b'HTTP/2 429\r\n\r\n{"error": {"message": "slow down"}}'
    log += b"HTTP/1.1 502 Bad Gateway\r\n\r\n<html>\r\n</html>\r\nHTTP/1.1 200 OK\r\n\r\n" + BODY
    first, second, third = streamtap.replay(log)
    assert (first.http_status, first.error.message) == (429, "slow down")
    assert (second.http_status, second.status) == (502, "error")
    assert "HTML" in second.findings[-1].message
    assert (third.http_status, third.choices[0].verdict) == (200, "exact")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "line 1: there is no stream"),
        (b"\n\n<html>", "line 3: there is no stream here: '<html>' is an HTML"),
        (b'{"model": "m", "messages": []}', "line 1: there is no stream"),
        (b"ChatCompletionChunk(id='a')\n{'id': 'a'}", "line 1: there is no stream"),
        pytest.param(random.Random(0).randbytes(500_000), "binary data", id="noise"),
        (b"PK\x03\x04....", "zip archive"),
        (b'{"format":"streamtap.ledger","version":1}\n', "streamtap show"),
    ],
)
def test_a_file_with_no_stream_is_named(tmp_path, content, said):
    (tmp_path / "saved").write_bytes(content)
    with pytest.raises(streamtap.Error, match=f"saved.*{said}"):
        list(streamtap.replay(tmp_path / "saved"))


def test_a_cut_archive_gives_what_it_has_and_then_says_so():
    records = streamtap.replay(gzip.compress(BODY)[:-6])
    assert next(records).choices[0].verdict == "exact"
    with pytest.raises(streamtap.Error, match="gzip data is cut"):
        next(records)


def test_a_line_that_is_too_long_costs_only_its_response():
    opening, *rest = map(sse, chat(1, id="long"))
    log = b"".join([opening, b"x" * 2000, b"\n", *rest, DONE, BODY])
    long, good = replay_within(Trickle(log, 100), event_bytes=1000)
    assert (codes(long), codes(good)) == (["event_unreadable"], [])


def test_a_record_comes_before_the_rest_of_the_file_is_read():
    file = io.BytesIO(BODY * 10_000)
    next(streamtap.replay(file))
    assert file.tell() < len(file.getvalue()) / 10


def test_a_folder_is_read_by_name_and_other_files_are_passed_over(tmp_path):
    (tmp_path / "a").mkdir()
    for name, id in (("b.txt", 2), ("a/z", 1), (".hidden", 3)):
        (tmp_path / name).write_bytes(sse(*chat(id)))
    (tmp_path / "notes.md").write_text("# Notes")
    with pytest.warns(UserWarning, match="notes.md, line 1"):
        records = list(streamtap.replay(tmp_path, labels={"run": "1"}))
    assert [record.choices[0].token_ids for record in records] == [[1], [2]]
    assert records[0].id < records[1].id and records[1].source == f"{tmp_path}/b.txt:1"
    assert records[0].labels == {"run": "1"}


@pytest.mark.parametrize(
    ("source", "said"),
    [("missing.sse", "No such file"), (io.StringIO(), '"rb"'), (7, "int"), ("data: 1\n", "bytes")],
)
def test_a_bad_source_is_refused_at_once(source, said):
    with pytest.raises(streamtap.Error, match=said):
        streamtap.replay(source)


def test_a_bad_byte_in_a_field_that_no_dialect_reads():
    *steps, last, stop, count = chat(*range(6))
    body = sse(*steps, last | {"pad": "X"}, stop, count).replace(b"X", b"\xff") + DONE
    assert replayed(body) == live(body)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
@pytest.mark.parametrize("padding", [0, 4, 10240])
def test_zeros_that_fill_a_compressed_files_last_block_are_no_damage(compress, padding):
    for token in range(40):  # some of these end in zeros of their own
        (record,) = streamtap.replay(compress(sse(*chat(token)) + DONE) + bytes(padding))
        assert record.choices[0].token_ids == [token]
