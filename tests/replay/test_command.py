import json
import math

import pytest

import streamtap
from tests.cli import run
from tests.wire import DONE, chat, chunk, sse, usage

EXACT = sse(*chat(1, 2)) + DONE
SHORT = sse(*chat(1)[:-1], usage(2)) + DONE


def test_text_output_names_verdicts_and_findings():
    done = run("replay", "-", stdin=EXACT + SHORT)
    assert "exact: 2 ids, logprobs aligned" in done.stdout and "tokens_missing" in done.stdout
    assert (done.returncode, done.stderr) == (0, "2 responses: 1 exact, 1 partial\n")


@pytest.mark.parametrize("text", ["é", "\ud83e"])
def test_json_output_is_strict_and_has_the_records_names(text):
    odd = chunk(7, text=text, logprobs={"content": [{"logprob": -math.inf}]})
    done = run("replay", "--json", "-", stdin=sse(odd) + DONE, PYTHONIOENCODING="ascii")
    (choice,) = json.loads(done.stdout, parse_constant=pytest.fail)["choices"]
    assert (choice["text"], choice["token_ids"], choice["logprobs"]) == (text, [7], [None])


def test_control_characters_never_reach_the_terminal():
    done = run("replay", "-", stdin=sse(chunk(text="\x1b[2J\x9bé")), PYTHONIOENCODING="ascii")
    assert r"\x1b[2J\x9b\xe9" in done.stdout


@pytest.mark.parametrize(
    ("body", "require", "status"),
    [
        (EXACT, "aligned", 0),
        (EXACT + SHORT, "exact", 1),
        (sse({"error": {"message": "no choice at all"}}), "exact", 1),
        (sse(chunk(token_ids=[1], finish="stop"), usage(1)), "exact", 0),
        (sse(chunk(token_ids=[1], finish="stop"), usage(1)), "aligned", 1),
    ],
    ids=range(5),
)
def test_require(body, require, status):
    assert run("replay", "-", "--require", require, stdin=body).returncode == status


def test_a_missing_file_gets_one_line_and_costs_no_other(tmp_path):
    done = run("replay", tmp_path / "gone")
    assert done.returncode == 2
    assert done.stderr == f"streamtap: cannot read {tmp_path}/gone: No such file or directory\n"
    done = run("replay", "--json", tmp_path / "gone", "-", stdin=EXACT)
    assert (done.returncode, len(done.stdout.splitlines())) == (2, 1)


def test_records_are_stored_with_their_request_and_labels(tmp_path):
    (tmp_path / "request").write_text('{"seed": 4}', "utf-16")
    options = ["--request", tmp_path / "request", "--label", "a=b=c", "--ledger", tmp_path / "r.db"]
    assert run("replay", "-q", "-", *options, stdin=EXACT).stdout == ""
    (record,) = streamtap.read(tmp_path / "r.db")
    assert (record.sampling, record.labels) == ({"seed": 4}, {"a": "b=c"})
    (tmp_path / "request").write_text("{")
    assert "not valid JSON" in run("replay", "-", *options, stdin=EXACT).stderr
