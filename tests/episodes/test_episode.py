import asyncio
import copy
import math
import pickle
import threading
import time
from fractions import Fraction

import anyio
import pytest
from msgspec.structs import replace

import streamtap
from streamtap._ledger.episodes import episode as episode_module

from .playing import call, only, play, reasons, running_call, trained


def test_a_block_labels_its_calls_and_finishes(ledger, path):
    with ledger.episode(group="g", labels={"task": "7"}) as episode:
        made = call(ledger, 5, 6)
        episode.reward(0.5)
    assert made.labels == {"rollout": episode.id, "group": "g", "task": "7"}
    assert list(streamtap.read(path)) == [made]
    found = only(path)
    assert (found.id, found.status, found.group, found.reward) == (episode.id, "finished", "g", 0.5)
    assert (trained(found), call(ledger, 9).labels) == ([5, 6], {})


def test_an_open_episode_and_a_failed_one_are_left_out(ledger, path):
    def crash():
        call(ledger, 5)
        assert (only(path).status, reasons(only(path))) == ("open", ["episode_open"])
        raise KeyError

    with pytest.raises(KeyError), ledger.episode():
        crash()
    found = only(path)
    assert (found.status, reasons(found), trained(found)) == ("failed", ["episode_failed"], [])


def test_labels_alone_make_no_episode_and_no_group(ledger, path):
    call(ledger, 5, rollout="r", group="g")
    found = only(path)
    assert (found.status, found.group, found.reward, trained(found)) == (None, None, None, [5])


def test_an_episode_with_no_calls_and_no_reward_is_still_known(ledger, path):
    with ledger.episode(group="g"):
        pass
    for source in (path, str(path), streamtap.read(path)):
        found = only(source)
        assert (found.status, found.records, found.reward) == ("finished", [], None)


@pytest.mark.parametrize(
    "carry",
    [
        list,
        lambda records: (record for record in records if record.choices[0].token_ids == [5]),
        lambda records: pickle.loads(pickle.dumps(list(records))),
        lambda records: copy.deepcopy(list(records)),
        lambda records: [streamtap.Record.from_json(record.to_json()) for record in records],
        lambda records: [replace(record, labels={**record.labels, "a": "b"}) for record in records],
    ],
)
def test_records_know_their_episode_wherever_they_go(ledger, path, carry):
    episode = ledger.episode(rollout="r", group="g")
    call(ledger, 5, rollout="r"), call(ledger, 6, rollout="r")
    episode.finish(failed=True)
    found = only(carry(streamtap.read(path)))
    assert (found.status, found.group, found.complete, trained(found)) == ("failed", "g", True, [])


def test_each_step_can_come_from_another_writer(ledger, other, path):
    ledger.episode(rollout="r", group="g")
    other.episode(rollout="r").reward(2)
    with other.episode(rollout="r"):
        call(ledger, 5)
        assert call(ledger, 6).labels == {"rollout": "r", "group": "g"}
    found = only(path)
    assert (found.status, found.group, found.reward) == ("finished", "g", 2.0)
    assert sorted(trained(found)) == [5, 6]


def test_the_end_fixes_the_calls_whatever_the_clocks_say(ledger, other, path, monkeypatch):
    with ledger.episode(rollout="r"), monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 4e9)
        call(other, 5)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1.0)
        call(other, 6, rollout="r")
    other.episode(rollout="r").finish()
    found = only(path)
    assert (found.status, trained(found), reasons(found)) == ("finished", [5], ["after_end"])


def test_a_call_that_runs_past_the_end_is_never_trained_on(ledger, path):
    with ledger.episode():
        call(ledger, 5)
        straggler = running_call(ledger, 6)
    assert not only(path).complete
    list(straggler)
    found = only(path)
    assert (found.complete, trained(found), reasons(found)) == (True, [5], ["after_end"])


def test_a_call_that_is_still_queued_at_the_end_is_in_time(path):
    with streamtap.Ledger(path, commit_timeout=0) as ledger, ledger.episode():
        for token in range(20):
            call(ledger, token, prompt=[100 + token])
    assert sorted(trained(only(path))) == list(range(20))


@pytest.mark.parametrize("order", [(False, True), (True, False), (False, True, False)])
def test_ends_that_disagree_make_it_failed(ledger, other, path, order):
    handles = [writer.episode(rollout="r") for writer in (ledger, other, ledger)]
    call(ledger, 5, rollout="r")
    for handle, failed in zip(handles, order, strict=False):
        handle.finish(failed=failed)
    assert (only(path).status, reasons(only(path))) == ("failed", ["episode_failed"])


@pytest.mark.parametrize(
    ("calls", "reward", "expected"),
    [
        ("", None, ("finished", [5])),
        ("a", 1, ("finished", [5])),
        ("ab", None, ("finished", [5])),
        ("b", None, ("failed", [])),
        ("a", 2, ("failed", [])),
    ],
)
def test_ends_on_hosts_that_cannot_see_each_other(tmp_path, calls, reward, expected):
    with streamtap.Ledger(tmp_path / "here") as ledger, ledger.episode(rollout="r") as episode:
        first = call(ledger, 5)
        episode.reward(1)
    with streamtap.Ledger(tmp_path / "there") as ledger, ledger.episode(rollout="r") as episode:
        for name in calls:
            ledger.write(first) if name == "a" else call(ledger, 6)
        if reward:
            episode.reward(reward)
    for file in (tmp_path / "there").glob("*.jsonl"):
        file.rename(tmp_path / "here" / file.name)
    found = only(tmp_path / "here")
    assert (found.status, trained(found)) == expected


def test_rewards_have_names_and_calls_and_the_last_one_counts(ledger, other, path, monkeypatch):
    with ledger.episode() as episode:
        made = call(ledger, 5)
        episode.reward(Fraction(1, 4), name="format")
        assert only(path).reward is None
        episode.reward(1, call=made.id)
        episode.reward(2, call=made.response_id)
        for value in (3, 4):
            other.episode(rollout=episode.id).reward(value)
        monkeypatch.setattr(time, "time", lambda: 1.0)
        episode.reward(0)
    assert only(path).rewards == {"reward": 0.0, "format": 0.25, f"reward@{made.id}": 2.0}


@pytest.mark.parametrize(
    "value", [math.nan, -math.inf, 10**5000, "1", None, True, [1], 1j], ids=type
)
def test_a_reward_must_be_a_finite_number(tmp_path, value):
    with streamtap.Ledger(tmp_path) as ledger, pytest.raises(streamtap.Error, match="finite"):
        ledger.episode().reward(value)
    assert only(tmp_path).rewards == {}


def test_a_reward_for_a_call_of_another_episode_is_refused(ledger):
    stranger = call(ledger, 5, rollout="other")
    with pytest.raises(streamtap.Error, match="has no record or response"):
        ledger.episode().reward(1, call=stranger.id)


def test_a_reward_after_the_end_is_an_error_in_any_process(ledger, other, path):
    early = other.episode(rollout="r")
    with ledger.episode(rollout="r") as episode:
        episode.reward(1)
    for handle in (episode, early, other.episode(rollout="r")):
        with pytest.raises(streamtap.Error, match="has ended"):
            handle.reward(1)
    assert only(path).rewards == {"reward": 1.0}


def test_a_reward_that_an_end_has_just_missed_is_an_error(ledger, other, path, monkeypatch):
    ending, rewarding = ledger.episode(rollout="r"), other.episode(rollout="r")
    has_read, write = threading.Event(), ending._write

    def write_the_end_late(note):
        if isinstance(note, episode_module.EndEntry):
            has_read.set()
            time.sleep(0.1)
        return write(note)

    monkeypatch.setattr(ending, "_write", write_the_end_late)
    (thread := threading.Thread(target=ending.finish)).start()
    has_read.wait()
    with pytest.raises(streamtap.Error, match="has ended"):
        rewarding.reward(1)
    thread.join()
    assert only(path).reward is None


def test_an_episode_stays_in_its_group(ledger, other):
    ledger.episode(rollout="r", group="g")
    play(ledger, "alone")
    for name in ("r", "alone"):
        with pytest.raises(streamtap.Error, match="not in 'h'"):
            other.episode(rollout=name, group="h")


@pytest.mark.parametrize(
    "options",
    [{"group": 7}, {"rollout": ""}, {"labels": {"n": 1}}, {"labels": {"rollout": "r"}}],
)
def test_bad_arguments_open_nothing(tmp_path, options):
    with streamtap.Ledger(tmp_path) as ledger, pytest.raises(streamtap.Error):
        ledger.episode(**options)
    assert streamtap.rollouts(tmp_path) == []


def test_an_end_that_cannot_be_stored_raises_unless_the_block_did(path):
    ledger = streamtap.Ledger(path)
    failing = ledger.episode()
    raises_at_its_end = pytest.raises(streamtap.Error, match="closed")
    with raises_at_its_end, ledger.episode(), pytest.raises(KeyError), failing:
        {}[ledger.close()]
    assert [found.status for found in streamtap.rollouts(path)] == ["open", "open"]


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_tasks_keep_their_episodes_apart_and_a_cancelled_one_fails(ledger, path, backend):
    async def agent(number):
        with anyio.CancelScope() as scope:
            async with ledger.episode(rollout=str(number), group="g") as episode:
                await anyio.sleep(0.001)
                call(ledger, number)
                episode.reward(-1)
                episode.reward(number) if number % 2 else await episode.areward(number)
                if number == 3:
                    scope.cancel()
                    await anyio.sleep_forever()

    async def main():
        async with anyio.create_task_group() as tasks:
            for number in range(4):
                tasks.start_soon(agent, number)

    anyio.run(main, backend=backend)
    found = {one.id: (one.status, one.reward, trained(one)) for one in streamtap.rollouts(path)}
    assert found == {str(n): ("finished", n, [n]) for n in range(3)} | {"3": ("failed", 3, [])}


def test_a_task_that_is_cancelled_as_it_opens_leaves_no_open_episode(ledger, path):
    async def agent():
        async with ledger.episode():
            await asyncio.sleep(60)

    async def main():
        task = asyncio.create_task(agent())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    asyncio.run(main())
    assert only(path).status == "failed"


def test_an_async_block_says_at_its_end_that_a_reward_came_too_late(ledger, other, path):
    async def main():
        async with ledger.episode() as episode:
            await other.episode(rollout=episode.id).afinish()
            episode.reward(1)

    with pytest.raises(streamtap.Error, match="has ended"):
        asyncio.run(main())
    assert only(path).reward is None
