"""What cannot be read is refused, with what was found and what can be read."""

import csv
import gzip
import html
import io
import json
import tarfile
import textwrap
import warnings
import zipfile

import pytest
import yaml

import streamtap
from tests.cli import run
from tests.corpus import codes
from tests.wire import DONE, chat, chunk, sse, usage

from .forms import logged
from .test_wrapped import BODY, OTHERS, PAYLOADS, WHOLE, docker, jsonl, lines


def outcome(log):
    """The records, and all that was said of the log."""
    records, said = [], []
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            records += streamtap.replay(log, strict=True)
        except streamtap.Error as error:
            said.append(str(error))
    return records, " ".join([*(str(warning.message) for warning in caught), *said])


def tar(form):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=form) as archive:
        member = tarfile.TarInfo("a.sse")
        member.size = len(BODY)
        archive.addfile(member, io.BytesIO(BODY))
    return file.getvalue()


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.sse", BODY)
    return file.getvalue()


def as_csv():
    csv.writer(file := io.StringIO()).writerows([1, line] for line in lines(BODY))
    return file.getvalue().encode()


QUOTE = "'"
LONG = sse(chunk(1, text="tea " * 40, finish="stop"))
REFUSED = {
    "tar": (tar(tarfile.PAX_FORMAT), "tar archive"),
    "tar.gz": (gzip.compress(tar(tarfile.GNU_FORMAT)), "tar archive"),
    "zip.gz": (gzip.compress(zipped()), "zip archive"),
    "lz4": (b"\x04\x22\x4d\x18" + BODY, "compressed in another way"),
    "parquet": (b"PAR1" + BODY, "Parquet"),
    "mitmproxy": (b"3264:9:websocket;0:~7:content;9:" + BODY, "mitmproxy"),
    "csv": (as_csv(), "CSV"),
    "curl trace": (b"<= Recv data, 211 bytes (0xd3)\n0000: " + BODY, "trace by curl"),
    "yaml": (
        yaml.dump({"body": BODY.decode()}, default_style="'").replace("'body'", "body"),
        "YAML",
    ),
    "yaml of a reply": (yaml.dump({"body": json.dumps(WHOLE)}), "YAML"),
    "dicts": ("\n".join(map(repr, PAYLOADS)) + "\n[DONE]\n", "Python"),
    "objects": ("Chunk(id='a', choices=[Choice(arguments='{\"a\": 1}')])", "Python"),
    "dicts in Docker": (docker(b"%r\n" % WHOLE), "Python"),
    "node's objects": ("{\n  id: 'a',\n  object: 'chat.completion.chunk'\n}", "unknown way"),
    "sql": (f"INSERT INTO t VALUES ('{lines(BODY)[2].replace(QUOTE, QUOTE * 2)}');", "doubled"),
    "escaped line ends": (BODY.replace(b"\n", b"\\n"), "line ends are written"),
    "a cut list": (repr(lines(BODY))[:300], "printed list"),
    "html": (html.escape(BODY.decode()), "nothing in it was understood"),
    "wrapped": ("\n".join(textwrap.fill(line, 48) for line in lines(LONG)), "broken over lines"),
    "unknown events": (sse({"token": {"text": "a"}}) + DONE, "nothing in it was understood"),
    "a chat log": (jsonl({"type": "message", "content": []}), "nothing in it was understood"),
    "an unknown batch": (jsonl({"custom_id": "a", "response": {"said": "a"}}), "nothing in it"),
    "a wrong type": (jsonl(WHOLE | {"usage": {"completion_tokens": "2"}}), "completion_tokens"),
    "other JSON": (b'{"a": 1}', "neither an event nor a reply"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_a_form_that_is_not_read_is_named(form):
    log, found = REFUSED[form]
    records, said = outcome(log.encode() if isinstance(log, str) else log)
    assert found in said and "HAR files" in said
    assert all(record.findings for record in records)
    assert all(record.choices for record in records if record.status == "complete")


def test_what_was_not_understood_is_status_2_beside_what_was(tmp_path):
    (tmp_path / "a.sse").write_bytes(BODY)
    (tmp_path / "notes.md").write_text("Read `choices[0]`, and then its finish_reason.")
    assert run("replay", tmp_path).returncode == 0
    (tmp_path / "b.log").write_text(repr(WHOLE))
    done = run("replay", "--json", tmp_path)
    assert (done.returncode, len(done.stdout.splitlines())) == (2, 1)
    assert "b.log, line 1: skipped a printed Python dict" in done.stderr


def test_a_response_with_a_skipped_event_is_doubted():
    first, second, *rest = (sse(chunk(text=text)) for text in "abc")
    log = first + b"x" * 600 + json.dumps(second.decode()).encode() + b"\n" + b"".join(rest) + DONE
    (record,), said = outcome(log)
    assert codes(record) == ["log_ambiguous"] and "line 3: skipped an event" in said


def ollama(*texts, second=0):
    def line(at, text):
        time = f"2026-03-04T05:06:{second + at:02}Z"
        return {"model": "m", "created_at": time, "response": text, "done": at == len(texts) - 1}

    return jsonl(*(line(*one) for one in enumerate(texts)))


def gemini(*texts):
    parts = [{"content": {"parts": [{"text": text}]}} for text in texts]
    parts[-1]["finishReason"] = "STOP"
    return sse(*({"candidates": [part], "responseId": "g"} for part in parts))


GREETING = [("a", None), ("b", None), ("", "stop"), ("", "stop")]  # a role on every chunk
STREAMS = [
    BODY,
    sse(chunk(text="a"), chunk(text="b", finish="stop")),
    sse(*(chunk(delta={"role": "assistant", "content": t}, finish=f) for t, f in GREETING)) + DONE,
    ollama("a", "b", ""),
    ollama("a", "b"),
    gemini("a", "b", "c"),
    *OTHERS,
]


def backwards(log):
    return b"".join(reversed(log.splitlines(keepends=True)))


@pytest.mark.parametrize("body", STREAMS, ids=range(len(STREAMS)))
@pytest.mark.parametrize("save", [bytes, logged, docker])
def test_a_log_that_is_newest_first_is_refused(body, save):
    records, said = outcome(backwards(save(body)))
    assert "reverse order" in said and not records


def test_a_reversed_part_of_a_log_costs_only_itself():
    others = backwards(sse(*chat(3, id="b")) + DONE)
    (sound, *rest), said = outcome(BODY + others)
    assert "reverse order" in said and not sound.findings
    assert rest and all(record.findings for record in rest)


@pytest.mark.parametrize("body", STREAMS, ids=range(len(STREAMS)))
def test_a_log_that_begins_at_the_end_of_a_response_is_not_backwards(body):
    events = body.split(b"\n\n")[:-1] or body.splitlines()
    later = ollama("a", "", second=9) if body.startswith(b"{") else body.replace(b'"g"', b'"h"')
    for kept in (1, 2, 3):
        records, said = outcome(b"\n\n".join([*events[-kept:], later]))
        assert "reverse order" not in said and records


def test_whole_replies_may_come_in_any_order():
    records, said = outcome(jsonl(*({"t": 9 - n, "reply": WHOLE | {"id": str(n)}} for n in (1, 2))))
    assert ([r.response_id for r in records], said) == (["1", "2"], "")


@pytest.mark.parametrize(
    ("log", "said"),
    [
        (sse({"type": "message-start"}, {"type": "content-delta"}) * 2 + DONE, "2 calls to Cohere"),
        (jsonl({"reply": {"output": {}, "stopReason": "end_turn"}}), "1 call to Bedrock Converse"),
        (jsonl({"recordId": "a", "modelOutput": {"output": {}, "stopReason": "x"}}), "Bedrock"),
    ],
)
def test_another_apis_replies_are_counted_in_any_log(log, said):
    records, found = outcome(log + sse(chunk(finish="stop"), usage(0)))
    assert said in found and [codes(record) for record in records] == [[]]


@pytest.mark.parametrize("start", [b"\x50\0\0\0\0\0\0\0", b"\0\0\0\x20ftyp", b"\1\0\2\0"])
def test_a_binary_file_that_begins_like_wide_text_does_not_fail_its_folder(tmp_path, start):
    (tmp_path / "a.sse").write_bytes(BODY)
    (tmp_path / "weights").write_bytes(start + bytes(range(256)) * 40)
    assert run("replay", tmp_path).returncode == 0
