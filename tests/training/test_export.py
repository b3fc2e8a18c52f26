import io
import json
from unittest.mock import ANY

import pyarrow.parquet
import pytest
from msgspec.structs import replace

import streamtap
from streamtap._training.shapes import TOKEN_SHAPES
from tests.cli import run
from tests.ledger.stores import damage, write
from tests.records import chain, record
from tests.rollouts.agent import ask, user


@pytest.fixture
def two_turns(path):
    first = record([1], [8, 16], version="3", request={"temperature": 0.5}, rollout="r")
    second = record([1, 8, 16, 4], [24], version="5", finish="length", rollout="r")
    write(path, [replace(first, logprobs_mode="processed"), second])
    return {
        "rollout": "r",
        "labels": {"rollout": "r"},
        "calls": [first.id, second.id],
        "choices": [0, 0],
    }


def rows(path, **options):
    streamtap.export(path, output := io.StringIO(), **options)
    return [json.loads(line) for line in output.getvalue().splitlines()]


def test_each_trainers_shape(path, two_turns):
    ids, mask, logprobs = [1, 8, 16, 4, 24], [0, 1, 1, 0, 1], [0, -1, -2, 0, -3]
    versions = [None, "3", "3", None, "5"]
    key = {name: two_turns[name] for name in ("rollout", "calls", "choices")}
    origin, no_episode = two_turns | {"group": None}, {"reward": None, "group": None}
    spans = [
        {"start": 1, "end": 3, "temperature": 0.5, "weight_step": 3},
        {"start": 4, "end": 5, "temperature": 0.7, "weight_step": 5},
    ]
    expected = {
        "sample": {
            "token_ids": ids,
            "loss_mask": mask,
            "logprobs": logprobs,
            "media": [],
            "weight_versions": versions,
            "spans": spans,
            "model": ANY,
            "sampling": [{"temperature": 0.5}, {}],
            "reward": None,
            "rewards": {},
            **origin,
        },
        "trl": {
            "prompt_ids": [1],
            "completion_ids": ids[1:],
            "logprobs": logprobs[1:],
            "env_mask": mask[1:],
            "spans": spans,
            "rewards": {},
            **no_episode,
            **key,
        },
        "verl": {
            "prompt_ids": [1],
            "response_ids": ids[1:],
            "response_mask": mask[1:],
            "response_logprobs": logprobs[1:],
            "num_turns": 4,
            "metrics": {},
            "reward_score": None,
            "extra_fields": dict(
                origin, min_global_steps=3, max_global_steps=5, reward_extra_info={}, spans=spans
            ),
        },
        "slime": {
            "tokens": ids,
            "response_length": 4,
            "loss_mask": mask[1:],
            "rollout_log_probs": logprobs[1:],
            "weight_versions": ["3", "5"],
            "status": "truncated",
            "metadata": origin | {"spans": spans, "rewards": {}},
            "reward": None,
            "rollout_id": ANY,
            "group_index": None,
        },
        "prime-rl": {
            "token_ids": ids,
            "mask": mask,
            "logprobs": logprobs,
            "temperatures": [0.5, 0.5, 1, 0.7, 1],
            "env_name": "default",
            **key,
        },
    }
    for shape, row in expected.items():
        assert rows(path, shape=shape, temperature=0.7) == [row]
    (row,) = rows(path, shape="nemo-rl")
    assert row["responses_create_params"] == {"input": []}
    items = [list(item.values()) for item in row["response"]["output"]]
    assert items == [[[1], [8, 16], [-1, -2]], [ids[:4], [24], [-3]]]


@pytest.mark.parametrize("shape", TOKEN_SHAPES)
def test_parquet_holds_what_json_lines_does(path, two_turns, tmp_path, shape):
    streamtap.export(path, tmp_path / "out.parquet", shape=shape, temperature=1)
    (stored,) = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    (row,) = rows(path, shape=shape, temperature=1)
    nested = [
        name
        for name, value in row.items()
        if isinstance(value, dict) or name in ("sampling", "spans")
    ]
    assert stored | {name: json.loads(stored[name]) for name in nested} == row


def test_a_failed_export_leaves_the_old_file_and_no_temperature_is_guessed(path, two_turns):
    (output := path.parent / "out.jsonl").write_text("old")
    with pytest.raises(streamtap.Error, match="--temperature"):
        streamtap.export(path, output, shape="prime-rl")
    assert output.read_text() == "old"
    assert {file.name for file in path.parent.iterdir()} == {path.name, output.name}


def test_rows_of_one_call_differ_by_their_choice(path):
    write(path, [ask([user("Hi")], ["a", "b"], n=2)])
    assert [row["choices"] for row in rows(path)] == [[0], [1]]


def test_a_name_that_promises_another_format_is_refused(path, two_turns):
    with pytest.raises(streamtap.Error, match=r"\.csv"):
        streamtap.export(path, path.parent / "samples.csv")


def test_an_export_never_overwrites_a_ledger(path, two_turns):
    with pytest.raises(streamtap.Error, match="is a ledger"):
        streamtap.export(path, next(path.iterdir()) if path.is_dir() else path)
    assert len(rows(path)) == 1


@pytest.fixture
def troubled(path):
    holed = list(chain(2, rollout="holed"))
    others = [record([1], [2], count=3, rollout="a"), record([1], [2], finish="abort", rollout="b")]
    write(path, [*holed, *others, *chain(2, start=5)])
    damage(path, holed[1])


def test_the_command_says_what_it_left_out_and_why(path, troubled):
    done = run("export", path)
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 1)
    for said in (
        "damaged line",
        "1 incomplete rollout",
        "1 choice (2 tokens) as incomplete_rollout",
        "as partial",
        "as aborted",
    ):
        assert said in done.stderr
    everything = run("export", path, "--include-incomplete", "--include-aborted")
    assert len(everything.stdout.splitlines()) == 3


def test_an_audit_accounts_for_every_sampled_token(path, troubled):
    summary = streamtap.audit(path)
    assert (summary.calls, summary.rollouts, summary.incomplete_rollouts) == (6, 4, 1)
    assert (summary.sampled_tokens, summary.trainable_tokens) == (10, 4)
    lost = {"incomplete_rollout": 2, "not_recorded": 2, "aborted": 1, "partial": 1}
    assert summary.left_out_tokens == lost and len(summary.damage) == 1
    assert json.loads(run("audit", path, "--json").stdout)["verdicts"] == {"exact": 4, "partial": 1}
    assert "4 of 10 sampled tokens can be trained on (40%)" in run("audit", path).stdout


@pytest.mark.parametrize("labelled", ["served", "upstream", None])
def test_the_sides_of_an_exchange_are_joined_whichever_has_the_label(path, labelled):
    sides = [
        ask(
            [user("Hi")],
            rollout="r" if side == labelled else None,
            labels={"exchange": "1", "side": side},
        )
        for side in ("served", "upstream")
    ]
    write(path, sides)
    assert [row["calls"] for row in rows(path)] == [[sides[0].id]]


@pytest.mark.parametrize("command", ["export", "audit", "show"])
def test_a_missing_ledger_gets_one_line(tmp_path, command):
    done = run(command, tmp_path / "gone")
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert not (tmp_path / "gone").exists()
