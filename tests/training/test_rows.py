"""What each trainer reads, in memory."""

import math
import sys

import numpy
import pytest
from msgspec.structs import replace

import streamtap
from streamtap._training.shapes import TOKEN_SHAPES
from tests.ledger.stores import write

from .calls import call, exported


def rows(*records, **options):
    return streamtap.rows(streamtap.rollouts(records), **options)


def play(ledger, *turns, reward=None, failed=False, **options):
    with streamtap.labels(rollout=(episode := ledger.episode(**options)).id):
        for turn in turns:
            ledger.write(call(*turn))
    if reward is not None:
        episode.reward(reward)
    episode.finish(failed=failed)
    return episode.id


@pytest.mark.parametrize("shape", TOKEN_SHAPES)
def test_rows_are_what_export_writes_and_follow_the_order_given(tmp_path, shape):
    write(tmp_path, [call([n], [8, n], rollout=str(n)) for n in (1, 2, 3)])
    written, _ = exported(tmp_path, shape=shape, temperature=1)
    backwards = streamtap.rollouts(tmp_path)[::-1]
    assert streamtap.rows(backwards, shape=shape, temperature=1) == written[::-1]


def test_rewards_and_groups_go_by_each_trainers_names(path):
    with streamtap.Ledger(path) as ledger:
        play(ledger, ([1], [2]), ([1], [3]), reward=0.5, group="a")  # two branches
        play(ledger, ([1], [4]), reward=0, group="a")
        play(ledger, ([1], [5]), group="b")
    rewards, groups = [0.5, 0.5, 0, None], ["a", "a", "a", "b"]

    def column(shape, name):
        return [row[name] for row in exported(path, shape=shape, temperature=1)[0]]

    for shape in ("sample", "trl", "prime-rl", "nemo-rl"):
        assert (column(shape, "reward"), column(shape, "group")) == (rewards, groups)
    assert column("verl", "reward_score") == column("slime", "reward") == rewards
    assert [extra["uid"] for extra in column("verl", "extra_fields")] == groups
    for name, same in {"rollout_id": [0, 0, 2, 3], "group_index": [0, 0, 0, 3]}.items():
        numbers = column("slime", name)
        assert [numbers.index(n) for n in numbers] == same and {*map(type, numbers)} == {int}


def test_a_sample_row_says_whose_tokens_they_are_and_how_they_were_drawn():
    first = call([1], [2], request={"temperature": 0.5}, rollout="r", role="policy")
    second = call([1, 2], [3], request={"logit_bias": {"3": 9}}, rollout="r", role="policy")
    judge = call([7], [8], model="judge", rollout="r", role="judge")
    policy, other = rows(first, second, judge, models=["*"], include_raw_logprobs=True)
    assert (policy["model"], policy["labels"]) == ("m", {"rollout": "r", "role": "policy"})
    assert policy["sampling"] == [{"temperature": 0.5}, {"logit_bias": True}]
    assert (other["model"], other["labels"]["role"], other["media"]) == ("judge", "judge", [])


@pytest.mark.parametrize(("asked", "divisor"), [(0.6, 0.6), (0, 1), (None, 0.9)])
def test_prime_rl_scales_the_logits_that_predict_each_token(asked, divisor):
    record = call([1, 2], [3, 4], request={"temperature": asked})
    (row,) = rows(record, shape="prime-rl", temperature=0.9, include_raw_logprobs=True)
    assert row["temperatures"] == [1, divisor, divisor, 1]


@pytest.mark.parametrize(
    ("versions", "steps"),
    [((None, None), (0, 0)), (("default", "v4"), (0, 4)), (("step-9", "10"), (9, 10))],
)
def test_verl_always_gets_its_steps(versions, steps):
    turns = call([1], [2], version=versions[0]), call([1, 2], [3], version=versions[1])
    extra = rows(*turns, shape="verl")[0]["extra_fields"]
    assert (extra["min_global_steps"], extra["max_global_steps"]) == steps


@pytest.mark.parametrize(
    ("finish", "status"), [("stop", "completed"), ("repetition", "truncated"), ("abort", "aborted")]
)
def test_slimes_status(finish, status):
    (row,) = rows(call([1], [2], finish_reason=finish), shape="slime", include_aborted=True)
    assert row["status"] == status


def trl(*records, **options):
    labelled = [replace(r, labels={**r.labels, "rollout": "r"}) for r in records]
    (row,) = rows(*labelled, shape="trl", **options)
    ids = row["prompt_ids"] + row["completion_ids"]
    trained = [id for id, on in zip(row["completion_ids"], row["env_mask"], strict=True) if on]
    assert [value for value in row["logprobs"] if value] == [-id / 8 for id in trained]
    return ids, trained


def test_trl_gets_the_whole_of_the_branch_that_ends_a_fork():
    records = call([1], [2]), call([1, 2, 3], [4]), call([1, 2, 5], [6])
    with pytest.raises(streamtap.Error, match="last_branch=True"):
        trl(*records)
    assert trl(*records, last_branch=True) == ([1, 2, 5, 6], [2, 6])


def test_trls_branch_follows_links_where_a_clock_is_wrong():
    child, parent = call([1, 2, 3], [4]), call([1], [2])
    assert trl(child, parent) == ([1, 2, 3, 4], [2, 4])


def test_a_judge_does_not_end_trls_branch():
    policy, judge = call([1], [2]), call([7], [8], model="judge")
    with streamtap.aside():
        aside = call([1, 2, 9], [10])
    assert trl(policy, judge, aside, models=["m"]) == ([1, 2], [2])


def test_a_judge_never_takes_trls_only_row():
    with pytest.raises(streamtap.Error, match="'judge', 'm'"):
        trl(call([1], [2]), call([7], [8], model="judge"), last_branch=True)


def test_trl_keeps_the_only_branch_though_a_call_that_is_left_out_comes_after_it():
    assert trl(call([1], [2]), call([5], [6], finish_reason="abort")) == ([1, 2], [2])


def test_a_last_call_that_is_left_out_gives_way_to_its_parent_and_to_no_other_branch():
    first, helper = call([1], [2]), call([7], [8])
    assert trl(first, helper, call([1, 2, 3], [4], finish_reason="abort"), last_branch=True) == (
        [1, 2],
        [2],
    )
    assert trl(helper, call([5], [6], finish_reason="abort"), last_branch=True)[1] == []


def test_every_episode_keeps_its_place_among_trls_rows(path):
    with streamtap.Ledger(path) as ledger:
        ids = [
            play(ledger, ([1], [2]), failed=True),
            play(ledger, reward=0.25),
            play(ledger, ([1], [3]), reward=1),
        ]
    by_id = {rollout.id: rollout for rollout in streamtap.rollouts(path)}
    found = streamtap.rows([by_id[id] for id in ids], shape="trl")
    assert [(row["rollout"], row["reward"]) for row in found] == [
        *zip(ids, [None, 0.25, 1], strict=True)
    ]
    assert [row["env_mask"] for row in found] == [[0], [0], [1]]
    assert all(row.keys() == found[2].keys() and row["prompt_ids"] for row in found)


@pytest.mark.parametrize("shape", sorted(TOKEN_SHAPES.keys() - {"nemo-rl"}))
def test_collate_pads_every_shape_alike(tmp_path, shape):
    with streamtap.Ledger(tmp_path) as ledger:
        play(ledger, ([1, 2], [8]), ([1, 2, 8, 3], [16]), reward=0.1)
        play(ledger, ([4], [24]), reward=0)
    found = streamtap.rows(streamtap.rollouts(tmp_path), shape=shape, temperature=1)
    expected = {
        "input_ids": [[1, 2, 8, 3, 16], [4, 24, 9, 9, 9]],
        "attention_mask": [[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]],
        "loss_mask": [[0, 0, 1, 0, 1], [0, 1, 0, 0, 0]],
        "logprobs": [[0, 0, -1, 0, -2], [0, -3, 0, 0, 0]],
        "reward": [0.1, 0],
        "rollout_index": [0, 1],
        "weight_step": [[-1] * 5] * 2,
        "temperature": [[1] * 5] * 2,
    }
    numpy.testing.assert_equal(streamtap.collate(found, pad_id=9), expected)


def test_a_group_with_no_rows_is_an_empty_batch():
    assert streamtap.collate([])["input_ids"].shape == (0, 0)


@pytest.mark.parametrize(
    ("use", "said"),
    [
        (lambda: streamtap.rows("runs/"), "takes rollouts"),
        (lambda: streamtap.rows([call([1], [2])]), "one is Record"),
        (lambda: streamtap.rows([], shape="trll"), "Unknown shape"),
        (lambda: streamtap.rows([], temperature=math.nan), "temperature"),
        (lambda: streamtap.collate(rows(call([1], [2]), shape="nemo-rl")), "Row 0"),
        (lambda: streamtap.collate([rows(call([1], [2]))[0] | {"token_ids": [1]}]), "length"),
        (lambda: streamtap.collate(streamtap.rollouts([call([1], [2])])), "not Rollout"),
    ],
)
def test_bad_input_is_named(use, said):
    with pytest.raises(streamtap.Error, match=said):
        use()


def test_a_missing_numpy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "numpy", None)
    with pytest.raises(streamtap.Error, match="`numpy` extra"):
        streamtap.collate([])
