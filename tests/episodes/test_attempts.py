"""An id is one attempt; evaluations and retries; the steps of a caller that has only an id."""

import asyncio

import pytest
from msgspec.structs import replace

import streamtap
from streamtap._ledger.episodes.attempts import (
    UnknownEpisode,
    episode_progress,
    episode_state,
    finish_attempt,
    start_attempt,
)
from tests.training.calls import exported

from .playing import call, groups, members, only, play, reasons, running_call, trained


def prune_all(path):
    return streamtap.prune(path, before=groups(path, group_size=1)[-1].cursor)


def enter(ledger, name):
    with ledger.episode(rollout=name):
        pass


def enter_async(ledger, name):
    async def main():
        async with ledger.episode(rollout=name):
            pass

    asyncio.run(main())


@pytest.mark.parametrize("begin", [enter, enter_async, start_attempt])
def test_an_id_that_has_calls_or_an_end_cannot_begin_again(ledger, other, path, begin):
    play(ledger, "pruned")
    prune_all(path)
    play(ledger, "ended")
    for name in ("called", "only begun", "only opened"):
        ledger.episode(rollout=name)
    call(ledger, 5, rollout="called")
    stream = running_call(other, 5, rollout="only begun")
    for name in ("pruned", "ended", "called", "only begun"):
        with pytest.raises(streamtap.Error, match="rollout id of its own"):
            begin(other, name)
    begin(other, "only opened")
    stream.close()
    statuses = {rollout.id: rollout.status for rollout in streamtap.rollouts(path)}
    assert [statuses[name] for name in ("ended", "called", "only begun")] == [
        "finished",
        "open",
        "open",
    ]


def test_a_task_that_is_cancelled_as_it_is_refused_does_not_fail_the_first_attempt(ledger, path):
    async def main():
        task = asyncio.create_task(ledger.episode(rollout="r").__aenter__())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    play(ledger, "r")
    asyncio.run(main())
    assert only(path).status == "finished"


@pytest.mark.parametrize("options", [{"group": "g"}, {"labels": {"a": "b"}}, {"train": False}])
def test_opening_an_ended_episode_on_an_event_loop_changes_nothing(ledger, path, options):
    async def main():
        ledger.episode(rollout="r", **options)

    play(ledger, "r")
    asyncio.run(main())
    ledger.close()
    (group,) = groups(path, group_size=2)
    assert (group.id, group.rollouts[0].labels) == ("r", {"rollout": "r"})


def test_what_an_episode_was_opened_with_on_an_event_loop_is_there_at_once(ledger, other):
    async def main():
        ledger.episode(rollout="r", group="g", sampling={"temperature": 0.5})
        return episode_state(ledger, "r")

    assert asyncio.run(main()).sampling == {"temperature": 0.5}
    other.episode(rollout="r").finish()
    assert (episode_state(other, "r").group, episode_state(other, "else")) == ("g", None)


def test_a_second_opening_cannot_change_the_sampling(ledger):
    ledger.episode(rollout="r", sampling={"top_p": 1})
    with pytest.raises(streamtap.Error, match="was opened with the sampling"):
        ledger.episode(rollout="r", sampling={"top_p": 0.5})


@pytest.mark.parametrize("name", ["copy", "copy.db"])
@pytest.mark.parametrize("label", ["r", "renamed"])
def test_a_failed_episode_stays_failed_in_another_ledger(ledger, path, name, label):
    play(ledger, "r", failed=True)
    with streamtap.Ledger(copied := path.with_name(name)) as second:
        for record in streamtap.read(path):
            second.write(replace(record, labels={"rollout": label}))
    assert reasons(only(copied)) == ["episode_failed"]
    assert exported(copied)[1].left_out == {"episode_failed": 1}


def test_an_episodes_labels_are_its_rollouts_and_its_rows(ledger, other, path):
    episode = ledger.episode(rollout="r", labels={"env": "math", "role": "any"})
    call(other, 5, rollout="r", role="policy")
    episode.finish()
    expected = {"rollout": "r", "env": "math", "role": "policy"}
    assert only(path).labels == exported(path)[0][0]["labels"] == expected


def test_an_evaluation_is_in_no_group_and_is_never_yielded_trained_on_or_pruned(
    ledger, other, path
):
    ledger.episode(rollout="test", group="g", train=False)
    ledger.episode(rollout="killed", train=False)
    with other.episode(rollout="test") as episode:
        call(other, 5)
        episode.reward(0.25)
    play(ledger, "a", "g"), play(ledger, "b", "g")
    assert members(found := groups(path, group_size=2, abandon_after=0)) == [["a", "b"]]
    summary = streamtap.audit(path)
    assert (summary.episodes, summary.evaluations) == ({"finished": 2}, {"finished": 1, "open": 1})
    assert (summary.rewards["reward"]["mean"], summary.evaluation_rewards["reward"]["mean"]) == (
        1,
        0.25,
    )
    assert streamtap.prune(path, before=found[0].cursor) == 2
    (kept,) = (rollout for rollout in streamtap.rollouts(path) if rollout.records)
    assert (kept.train, kept.group, kept.reward, reasons(kept)) == (
        False,
        None,
        0.25,
        ["evaluation"],
    )


@pytest.mark.parametrize("first_seen_as", ["open", "abandoned", "failed"])
def test_an_attempt_that_is_retried_gives_up_its_place(ledger, path, first_seen_as):
    attempt = ledger.episode(rollout="a", group="g")
    if first_seen_as == "failed":
        attempt.finish(failed=True)
    patience = 0 if first_seen_as == "abandoned" else 60
    following = streamtap.follow(path, group_size=2, timeout=0, abandon_after=patience)
    assert list(following) == []
    attempt.finish(failed=True, retry=True)
    play(ledger, "b", "g"), play(ledger, "a again", "g")
    assert (
        members(found := list(following))
        == members(groups(path, group_size=2))
        == [["a again", "b"]]
    )
    assert streamtap.prune(path, before=found[0].cursor) == 3


def test_only_a_failed_attempt_can_be_retried(ledger):
    with pytest.raises(streamtap.Error, match="needs failed"):
        ledger.episode().finish(retry=True)


def test_a_finish_can_be_repeated_but_not_changed_also_after_a_prune(ledger, other, path):
    ending = {"reward": 1, "rewards": {"style": 0.5}}
    call(ledger, 5, rollout="r")
    assert finish_attempt(ledger, "r", **ending)
    for is_pruned in (False, True):
        assert not finish_attempt(other, "r", **ending)
        for changed in ({"reward": 0}, {"rewards": {"new": 1}}, {"reward": 0, "failed": True}):
            with pytest.raises(streamtap.Error, match="has ended"):
                finish_attempt(other, "r", **changed)
        assert episode_state(other, "r").status == "finished"
        if not is_pruned:
            assert (only(path).rewards, trained(only(path))) == ({"reward": 1, "style": 0.5}, [5])
            prune_all(path)


@pytest.mark.parametrize(
    "bad", [{"rewards": {"a": "1"}}, {"rewards": [1]}, {"rewards": {"reward": 2}}, {"retry": True}]
)
def test_a_finish_with_a_bad_field_changes_nothing(ledger, path, bad):
    start_attempt(ledger, "r")
    with pytest.raises(streamtap.Error):
        finish_attempt(ledger, "r", reward=1, **bad)
    assert (only(path).status, only(path).rewards) == ("open", {})


def test_an_id_that_nobody_started_or_called_is_told_apart(ledger, path):
    for step in (finish_attempt, episode_progress):
        with pytest.raises(UnknownEpisode):
            step(ledger, "typo")
    assert streamtap.rollouts(path) == []
    for side in ("served", "upstream"):
        call(ledger, 5, rollout="r", exchange="x", side=side)
    state, calls = episode_progress(ledger, "r")
    assert (state.status, calls) == ("open", 1)
