"""What `rows`, `export` and `collate` leave out or refuse until the user decides."""

import json

import numpy
import pyarrow.parquet
import pytest
from msgspec.structs import replace

import streamtap
from tests.ledger.stores import write
from tests.rollouts.scenes import chat, encode, picture, said

from .calls import call, exported, main


def rows(*records, **options):
    return streamtap.rows(streamtap.rollouts(records), **options)


def trained(found):
    pairs = (zip(row["token_ids"], row["loss_mask"], strict=True) for row in found)
    return [id for row in pairs for id, on in row if on]


def judge():
    return call([7], [8], model="judge", rollout="r")


NO_IDS = {"token_ids": None, "logprobs": None}


@pytest.mark.parametrize(
    "policy",
    [{}, {"request": {"temperature": 0.5}}, {"finish_reason": "abort"}, {"logprobs": None}, NO_IDS],
    ids=["trained", "raw", "aborted", "misaligned", "no ids"],
)
def test_a_judge_is_not_trained_on_whatever_became_of_the_policys_tokens(tmp_path, capsys, policy):
    write(ledger := tmp_path / "runs", records := [call([1], [2], rollout="r", **policy), judge()])
    with pytest.raises(streamtap.Error, match=r"'judge', 'm'.*models="):
        rows(*records)
    done = main(capsys, "export", ledger)
    assert (done.status, done.out) == (2, "") and "--model" in done.err
    assert streamtap.audit(ledger).warnings == {"several_models": 2}
    assert trained(rows(*records, models=["judge"])) == [8]


def test_a_hosted_judge_has_no_ids_and_needs_no_decision():
    policy = call([1], [2], rollout="r")
    assert trained(rows(policy, call([7], [8], model="judge", rollout="r", **NO_IDS))) == [2]


def test_a_group_in_which_only_a_judge_spoke_does_not_pass_for_the_policys(path):
    with streamtap.Ledger(path) as ledger:
        for model in ("m", "judge"):
            with ledger.episode():
                ledger.write(call([1], [2], model=model))
    first, second = streamtap.follow(path, timeout=0)
    assert len(streamtap.rows(first.rollouts)) == 1
    with pytest.raises(streamtap.Error, match="several models"):
        streamtap.rows(second.rollouts)
    assert streamtap.rows(second.rollouts, models=["m"]) == []


@pytest.mark.parametrize("settings", [{"temperature": 0.7}, {"temperature": 0}, {"top_p": 0.9}])
def test_raw_logprobs_are_left_out_and_raise_if_nothing_else_is_left(tmp_path, capsys, settings):
    write(ledger := tmp_path / "runs", [raw := call([1], [2], request=settings)])
    assert trained(rows(raw, call([3], [4]))) == [4]
    assert streamtap.audit(ledger).left_out == {"raw_logprobs": 1}
    for shape in ("sample", "trl"):
        with pytest.raises(streamtap.Error, match="include_raw_logprobs=True"):
            rows(raw, shape=shape)
    with pytest.raises(streamtap.Error, match="processed_logprobs"):
        streamtap.export(ledger, tmp_path / "out.jsonl")
    assert not (tmp_path / "out.jsonl").exists()
    assert len(main(capsys, "export", ledger, "--include-raw-logprobs").lines) == 1


def test_rows_tell_of_choices_that_need_an_option_though_others_are_left(caplog):
    main_turn = call([1], [2], request={"temperature": 0.7}, rollout="r")
    side_call = call([3], [4], rollout="r")
    assert trained(rows(main_turn, side_call, include_raw_logprobs=True)) == [2, 4]
    assert not caplog.messages
    assert trained(rows(main_turn, side_call)) == [4]
    (message,) = caplog.messages
    assert "raw_logprobs (1)" in message and "processed_logprobs" in message


def test_media_alone_raises_and_has_its_flag(tmp_path, capsys):
    write(tmp_path, [chat([picture("QQ==")], "A", prompt=[300, 300])])
    with pytest.raises(streamtap.Error, match="include_media=True"):
        exported(tmp_path)
    (line,) = main(capsys, "export", tmp_path, "--include-media").lines
    assert len(json.loads(line)["media"]) == 1


def test_a_sample_ends_before_the_first_placeholder_id():
    hello = {"role": "user", "content": "Hi"}
    first = chat([hello], "A", prompt=encode("Hi"))
    before = [*encode("Hi"), *first.choices[0].token_ids]
    second = chat([hello, said("A"), picture("QQ==")], "B", prompt=[*before, 300, 300])
    (row,) = rows(first, second)
    assert (row["token_ids"], row["media"]) == (before, [])


def test_media_that_only_an_earlier_request_shows_still_counts():
    first = chat([picture("QQ==")], "A", prompt=[300, 300])
    asked = {"model": "m", "input": "And?", "previous_response_id": first.response_id}
    second = chat(asked, "B", prompt=[300, 300, *first.choices[0].token_ids, 5])
    (rollout,) = streamtap.rollouts([first, second])
    assert [it.reason for it in rollout.left_out()] == ["media", "media"]


def test_the_branches_that_last_branch_leaves_are_counted(tmp_path, capsys):
    turns = ([1], [2]), ([1, 2, 3], [4, 4]), ([1, 2, 5], [6])
    write(tmp_path, [call(*turn, rollout="r") for turn in turns])
    found, summary = exported(tmp_path, last_branch=True)
    assert (trained(found), summary.left_out_tokens) == ([2, 6], {"other_branch": 2})
    assert len(main(capsys, "export", tmp_path, "--shape", "trl", "--last-branch").lines) == 1


def test_rows_that_train_nothing_are_explained_in_the_log(caplog):
    assert rows(call([1], [2], logprobs=None)) == []
    assert "misaligned" in caplog.text and "--include-unaligned" in caplog.text


def rewarded(path, *rewards):
    with streamtap.Ledger(path) as ledger:
        for named in rewards:
            with ledger.episode() as episode:
                ledger.write(call([1], [2]))
                for name, value in named.items():
                    episode.reward(value, name=name)
    return streamtap.rollouts(path)


@pytest.mark.parametrize("shape", ["sample", "trl", "verl", "slime"])
@pytest.mark.parametrize(
    ("rewards", "said"), [([{None: 1}, {}], "Only 1 of 2"), ([{"style": 1}] * 2, "only named")]
)
def test_collate_puts_no_nan_beside_a_reward(tmp_path, shape, rewards, said):
    with pytest.raises(streamtap.Error, match=said):
        streamtap.collate(streamtap.rows(rewarded(tmp_path, *rewards), shape=shape))


def test_a_reward_that_a_data_frame_made_nan_is_a_missing_one(tmp_path):
    first, second = streamtap.rows(rewarded(tmp_path, {None: 1}, {None: 0}))
    with pytest.raises(streamtap.Error, match="Only 1 of 2"):
        streamtap.collate([first, second | {"reward": numpy.nan, "rewards": {}}])


@pytest.mark.parametrize("shape", ["sample", "trl", "verl", "slime"])
def test_a_batch_says_how_each_token_was_drawn_also_from_parquet(tmp_path, shape):
    versions = [{"version": "v3", "start": 0, "end": 1}, {"version": "v4", "start": 1, "end": 2}]
    warm = call([1], [2, 3], request={"temperature": 0.5}, weight_versions=versions, rollout="a")
    later = call([1, 2, 3, 4], [5], version="default", rollout="a")
    other = call([6], [7], version="0", rollout="b")
    write(ledger := tmp_path / "runs", [replace(warm, logprobs_mode="processed"), later, other])
    streamtap.export(ledger, file := tmp_path / "rows.parquet", shape=shape)
    in_memory = streamtap.rows(streamtap.rollouts(ledger), shape=shape)
    for first, second in (in_memory, pyarrow.parquet.read_table(file).to_pylist()):
        batch = streamtap.collate([first, second, first])
        assert batch["weight_step"][:2].tolist() == [[-1, 3, 4, -1, -1], [-1, 0, -1, -1, -1]]
        assert batch["temperature"][:2].tolist() == [[1, 0.5, 0.5, 1, 1], [1] * 5]
        assert batch["rollout_index"].tolist() == [0, 1, 0]


def test_a_batch_of_prime_rl_rows_has_each_temperature_at_its_own_token():
    warm = replace(call([1], [2, 3], request={"temperature": 0.5}), logprobs_mode="processed")
    batch = streamtap.collate(rows(warm, shape="prime-rl"))
    assert batch["temperature"].tolist() == [[1, 0.5, 0.5]]


def test_collate_keeps_the_callers_numbers_and_refuses_a_gap_in_them():
    first, second = rows(call([1], [2, 3]), call([4], [5]), shape="trl")
    first |= {"advantage": numpy.float32(0.5), "task": 7, "note": "x", "weights": [0.5, 2]}
    with pytest.raises(streamtap.Error, match="'advantage'"):
        streamtap.collate([first, second])
    second |= {"advantage": -1, "task": 8, "note": "y", "weights": numpy.array([3])}
    batch = streamtap.collate([first, second])
    assert (batch["advantage"].tolist(), batch["task"].tolist()) == ([0.5, -1], [7, 8])
    assert batch["weights"].tolist() == [[0, 0.5, 2], [0, 3, 0]] and "note" not in batch
