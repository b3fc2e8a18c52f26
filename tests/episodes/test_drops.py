"""An episode is yielded only if it is whole and its reward is its own, and no drop is silent."""

import json
import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

import streamtap
from tests.records import record
from tests.training.calls import exported, main

from .playing import call, groups, play, running_call, trained
from .test_sinks import FullDisk


def dropped(path, **options):
    return {id: why for group in groups(path, **options) for id, why in group.dropped.items()}


def test_an_episode_that_no_option_could_train_on_is_dropped(ledger, path):
    made = {
        "no calls": [],
        "no ids": [record([1], [], text="Hi", count=2)],
        "ids are missing": [record([1], [5], count=2)],
        "an option takes it": [record([1], [5], request={"temperature": 0})],
    }
    for name, records in made.items():
        with ledger.episode(rollout=name):
            for one in records:
                ledger.write(replace(one, labels={"rollout": name}))
    assert dropped(path) == dict.fromkeys(list(made)[:3], "no_tokens")


@pytest.mark.parametrize(
    ("names", "lacking"),
    [([None, ""], ["1"]), ([None, "style"], ["1"]), (["style", ""], ["1"]), (["", ""], [])],
)
def test_an_episode_with_no_reward_is_dropped_if_others_have_one(
    ledger, path, capsys, names, lacking
):
    for number, name in enumerate(names):
        with ledger.episode(rollout=str(number), group="g") as episode:
            call(ledger, 5)
            if name != "":
                episode.reward(0, name=name)
    assert dropped(path, group_size=2) == dict.fromkeys(lacking, "no_reward")
    assert len(main(capsys, "export", path, "--group-size", 2).lines) == 2 - len(lacking)


def test_a_call_that_lost_its_labels_drops_each_episode_that_was_open(ledger, path):
    call(ledger, 4)
    with ThreadPoolExecutor(1) as pool:
        with ledger.episode(rollout="outer"), ledger.episode(rollout="inner"):
            call(ledger, 5), call(ledger, 5, rollout="outer")
            pool.submit(call, ledger, 6).result()
        with ledger.episode(rollout="bound"):
            pool.submit(streamtap.bind(call), ledger, 7).result()
            pool.submit(call, ledger, 8, **{"streamtap.aside": "true"}).result()
    assert dropped(path) == dict.fromkeys(["inner", "outer"], "unlabelled_call")
    assert exported(path)[1].left_out == {"unlabelled_call": 2, "aside": 1}
    assert exported(path, include_incomplete=True)[1].left_out == {"aside": 1}


def test_so_does_one_in_a_block_that_another_writer_ends(ledger, other, path):
    unlabelled = record([1], [6])
    with ledger.episode(rollout="r"):
        call(ledger, 5), ledger.write(unlabelled)
        other.episode(rollout="r").finish()
    assert dropped(path) == {"r": "unlabelled_call"}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_so_does_one_in_a_forked_worker(ledger, path):
    unlabelled = record([1], [6])
    with ledger.episode(rollout="r"):
        call(ledger, 5)
        worker = multiprocessing.get_context("fork").Process(target=ledger.write, args=[unlabelled])
        worker.start()
        worker.join()
    assert dropped(path) == {"r": "unlabelled_call"}


@pytest.mark.parametrize("client_is_tapped", [True, False])
def test_a_proxys_unlabelled_sides_are_strays_only_if_no_rollout_has_the_call(
    ledger, path, client_is_tapped
):
    reply = replace(record([1], [6]), response_id="chatcmpl-9f8e7d6c5b4a39281706")
    with ledger.episode(rollout="r"):
        call(ledger, 5)
        for side in ("upstream", "served"):
            ledger.write(replace(reply, id=side, labels={"exchange": "x", "side": side}))
        if client_is_tapped:
            ledger.write(replace(reply, labels={"rollout": "r"}))
    assert dropped(path) == ({} if client_is_tapped else {"r": "unlabelled_call"})


ABORTED = ([1, 2, 3], [4], "abort")


@pytest.mark.parametrize(
    ("turns", "is_interrupted"),
    [
        ([ABORTED], True),
        ([ABORTED, ([1, 2, 3], [5], "stop")], False),
        ([ABORTED, ([1, 2, 3], [5], "abort")], True),
        ([ABORTED, ([1, 2, 3, 4], [5], "stop")], False),
        ([ABORTED, ([1, 2, 3, 4, 9], [5], "stop")], True),
        ([([1, 2, 3], [5], "stop"), ABORTED], True),
        ([([1, 2, 3], [4], "length")], False),
    ],
    ids=["kept", "asked again", "twice", "continued", "built on", "a second vote", "too long"],
)
def test_an_abort_spoils_the_reward_unless_it_was_mended(ledger, path, turns, is_interrupted):
    with ledger.episode(rollout="r") as episode:
        for prompt, ids, finish in [([1], [2], "stop"), *turns]:
            ledger.write(record(prompt, ids, finish=finish))
        episode.reward(0)
    assert dropped(path) == ({"r": "interrupted"} if is_interrupted else {})
    assert bool(exported(path)[0]) != is_interrupted
    assert exported(path, include_aborted=True)[0]


@pytest.mark.parametrize("change", [{"status": "error"}, {}], ids=["an error", "no reason"])
def test_so_does_an_abort_that_the_api_has_no_word_for(ledger, path, change):
    with ledger.episode(rollout="r"):
        call(ledger, 5)
        ledger.write(replace(record([7], [8], finish=None), **{"status": "complete"} | change))
    assert dropped(path) == {"r": "interrupted"}


def test_an_agent_whose_request_was_refused_keeps_its_reward(ledger, path):
    with ledger.episode():
        call(ledger, 5)
        ledger.write(replace(record([7], [], finish=None), status="error"))
    assert dropped(path) == {}


@pytest.mark.parametrize("closes", ["before the end", "after the end"])
def test_an_agent_that_timed_out_keeps_its_low_reward(ledger, path, closes):
    following = streamtap.follow(path, timeout=0)
    with ledger.episode() as episode:
        call(ledger, 5)
        stream = streamtap.tap(
            [b'data: {"choices":[{"index":0,"delta":{"content":"a"}}]}\n\n'] * 2, ledger
        )
        next(stream)
        episode.reward(0)
        if closes == "before the end":
            stream.close()
    early = list(following)
    stream.close()
    for (group,) in ([*early, *following], groups(path)):
        assert [(one.reward, trained(one)) for one in group.rollouts] == [(0, [5])]


def test_a_turn_that_was_served_in_time_and_stored_after_the_end_drops_its_episode(
    ledger, other, path
):
    episode = ledger.episode(rollout="r")
    call(other, 5, rollout="r")
    served = record([1, 2, 5, 6], [7], rollout="r")
    episode.finish()
    other.write(served)
    assert dropped(path) == {"r": "incomplete_rollout"}


def test_nobody_waits_for_a_running_call_whose_record_is_known_to_be_lost():
    ledger = streamtap.Ledger(sink := FullDisk(), commit_timeout=60)
    with ledger.episode(rollout="r"):
        stream = running_call(ledger, 5)
        call(ledger, 6)
        sink.is_full = True
        list(stream)
        sink.is_full = False
    with pytest.raises(streamtap.Error, match="1 record was lost"):
        ledger.close()
    assert dropped(sink) == {"r": "incomplete_rollout"}


def test_each_reason_is_logged_once_with_its_remedy(ledger, path, caplog):
    for _ in range(2):
        ledger.episode().finish(), play(ledger, failed=True)
    assert len(groups(path)) == 4
    first, second = caplog.messages
    assert "no_tokens" in first and "ask=" in first
    assert "episode_failed" in second and "retry=True" in second


def test_a_long_wait_is_logged_once_and_after_an_hour_the_killed_are_given_up(
    ledger, path, caplog, monkeypatch
):
    play(ledger, "done", "g"), ledger.episode(rollout="killed", group="g")
    following = streamtap.follow(path, group_size=2, timeout=0)
    wall, steady = time.time, time.monotonic

    def after(minutes):
        monkeypatch.setattr(time, "time", lambda: wall() + 60 * minutes)
        monkeypatch.setattr(time, "monotonic", lambda: steady() + 60 * minutes)
        return [group.dropped for group in following], len(caplog.messages)

    assert [after(minutes) for minutes in (0, 9, 11, 59)] == [([], 0), ([], 0), ([], 1), ([], 1)]
    assert "'g' has waited 11 min" in caplog.text and "1 of 2" in caplog.text
    assert after(61)[0] == [{"killed": "episode_abandoned"}]


def test_a_group_size_that_no_group_reaches_is_explained(ledger, path, caplog, capsys):
    for group in "aabbcc":
        play(ledger, group=group)
    assert groups(path, group_size=4) == []
    done = main(capsys, "export", path, "--group-size", 4, "--after", "")
    assert done.status == 0
    for said in (caplog.text, done.err):
        assert "groups: 3, with 6 ended episodes; the fullest has 2 of 4" in said


def test_audit_says_how_the_run_is_going(ledger, path, capsys):
    for group in ["old", "old", "equal", "equal", "mixed", "lost", "half"]:
        play(ledger, group=group)
    with ledger.episode(group="mixed") as episode:
        call(ledger, 5), episode.reward(0)
    play(ledger, group="lost", failed=True), ledger.episode(group="half")
    flags = "--group-size", 2, "--after", groups(path, group_size=2)[0].cursor
    figures = json.loads(main(capsys, "audit", path, "--json", *flags).out)
    assert figures["dropped"] == {"episode_failed": 1}
    assert figures["feed"] == {
        "open_episodes": 1,
        "waiting_episodes": 1,
        "waiting_groups": 1,
        "ready_groups": 3,
        "ready_episodes": 5,
        "equal_reward_groups": 1,
    }
    assert "3  groups are ready" in main(capsys, "audit", path, *flags).out
