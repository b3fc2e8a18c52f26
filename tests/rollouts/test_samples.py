import pytest

import streamtap
from tests.corpus import capture
from tests.records import record
from tests.wire import DONE, chunk, sse


def rollout_of(*records):
    (rollout,) = streamtap.rollouts(records)
    return rollout


def test_calls_merge_along_extends_with_a_version_for_each_token():
    first, second = record([1], [8, 16], version="v3"), record([1, 8, 16, 4], [24], version="v5")
    (sample,) = rollout_of(first, second).samples()
    assert (sample.calls, sample.token_ids) == ([first.id, second.id], [1, 8, 16, 4, 24])
    assert (sample.loss_mask, sample.logprobs) == ([0, 1, 1, 0, 1], [0, -1, -2, 0, -3])
    assert sample.weight_versions == [None, "v3", "v3", None, "v5"]
    assert sample.policy_age("v6") == sample.policy_age(6) == [None, 3, 3, None, 1]


def test_a_version_with_no_number_needs_a_step():
    (sample,) = rollout_of(record([1], [2], version="default")).samples()
    assert sample.policy_age(4, steps={"default": 0}) == [None, 4]
    with pytest.raises(streamtap.Error, match="'default' has no step number"):
        sample.policy_age(4)


def test_branches_train_their_shared_tokens_once():
    records = record([1], [2]), record([1, 2, 3], [4]), record([1, 2, 5], [6])
    masks = [sample.loss_mask for sample in rollout_of(*records).samples()]
    assert masks == [[0, 1, 0, 1], [0, 0, 0, 1]]


def test_what_cannot_be_trusted_is_left_out_with_its_reason():
    unverified = sse(chunk(9, finish="stop") | {"prompt_token_ids": [7]}) + DONE
    rollout = rollout_of(
        record([1], [2], count=2, rollout="r"),
        record([3], [4], finish="abort", rollout="r"),
        record([5], [99999 * 8], rollout="r"),
        capture(unverified, labels={"rollout": "r"}),
    )
    assert rollout.samples() == []
    reasons = ["partial", "aborted", "misaligned", "unverified"]
    assert [left.reason for left in rollout.left_out()] == reasons
    also = rollout.samples(include_aborted=True, include_unverified=True)
    assert [sample.token_ids for sample in also] == [[3, 4], [7, 9]]
