import shutil

import pytest

import streamtap
from streamtap._cli import main
from streamtap._feed import follower, pruning, tombstones
from tests.records import chain

from .playing import call, groups, members, only, play, reasons, trained


def size_of(path):
    return sum(file.stat().st_size for file in path.parent.rglob("*") if file.is_file())


def left_in(path):
    return {rollout.id: rollout.status for rollout in streamtap.rollouts(path)}


def test_it_frees_the_space_of_what_was_passed(path):
    with streamtap.Ledger(path) as ledger:
        for number in range(10):
            play(ledger, str(number), size=20_000)
    cursor, before = groups(path)[8].cursor, size_of(path)
    assert streamtap.prune(path, before=cursor) == 9
    assert size_of(path) < before / 3
    assert left_in(path) == {"9": "finished"}
    assert members(groups(path, after=cursor)) == members(groups(path)) == [["9"]]
    assert streamtap.prune(path, before=cursor) == 0


def test_it_takes_nothing_else_and_writers_go_on(ledger, other, path):
    unlabelled = call(ledger, 4)
    call(ledger, 5, rollout="labelled", group="done")
    still_open = ledger.episode(rollout="open", group="half")
    call(other, 6, rollout="open")
    play(ledger, "waits", "half"), play(ledger, "a", "done"), play(other, "b", "done", failed=True)
    (group,) = groups(path, group_size=2)
    assert streamtap.prune(path, before=group.cursor) == 2
    kept = {unlabelled.id: None, "labelled": None, "open": "open", "waits": "finished"}
    assert left_in(path) == kept
    call(other, 9, prompt=[3], rollout="open")
    still_open.reward(0)
    still_open.finish()
    for cursor in (group.cursor, None):
        (rest,) = groups(path, group_size=2, after=cursor)
        assert [(r.id, trained(r)) for r in rest.rollouts] == [("waits", [7, 8]), ("open", [6, 9])]


def test_an_abandoned_episode_stays_until_it_is_ended(ledger, path):
    episode = ledger.episode(rollout="r")
    call(ledger, 5, rollout="r")
    (group,) = groups(path, abandon_after=0)
    assert (streamtap.prune(path, before=group.cursor), left_in(path)) == (0, {"r": "open"})
    episode.finish(failed=True)
    play(ledger, "next")
    (group,) = groups(path, after=group.cursor)
    assert (streamtap.prune(path, before=group.cursor), left_in(path)) == (2, {})


@pytest.mark.parametrize("late_calls_before_the_prune", [0, 1])
def test_a_late_call_keeps_its_prompt_and_is_not_trained_on(
    ledger, path, late_calls_before_the_prune
):
    calls = list(chain(6, step=200, rollout="r"))
    with ledger.episode(rollout="r"):
        for made in calls[:4]:
            ledger.write(made)
    (group,) = groups(path)
    for number, made in enumerate(calls[4:]):
        if number == late_calls_before_the_prune:
            streamtap.prune(path, before=group.cursor)
        ledger.write(made)
    assert list(streamtap.read(path)) == calls[4:]
    assert reasons(only(path)) == ["after_end", "after_end"]


def test_late_calls_go_with_the_next_prune(ledger, path):
    play(ledger, "r")
    call(ledger, 9, rollout="r")
    for expected in ({"r": "finished"}, {}):
        play(ledger)
        streamtap.prune(path, before=groups(path)[-1].cursor)
        assert left_in(path) == expected


def test_a_pruned_episode_does_not_come_back(ledger, other, path):
    early = other.episode(rollout="r")
    play(ledger, "r")
    (group,) = groups(path)
    streamtap.prune(path, before=group.cursor)
    early.finish(failed=True)
    other.episode(rollout="r").finish()
    with pytest.raises(streamtap.Error, match="has ended"):
        other.episode(rollout="r").reward(1)
    assert groups(path, after=group.cursor) == groups(path) == streamtap.rollouts(path) == []


def test_a_cursor_that_is_older_than_a_prune_is_refused(ledger, path):
    for name in "abc":
        play(ledger, name)
    first, second, _ = groups(path)
    running = streamtap.follow(path, after=first.cursor, timeout=0)
    streamtap.prune(path, before=second.cursor)
    for use in (
        lambda: next(running),
        lambda: streamtap.follow(path, after=first.cursor),
        lambda: streamtap.prune(path, before=first.cursor),
    ):
        with pytest.raises(streamtap.Error, match="older than a prune"):
            use()


def test_so_is_one_whose_half_filled_group_was_pruned(ledger, path):
    play(ledger, "a", "g"), play(ledger, "solo")
    (by_twos,) = groups(path, group_size=2)
    streamtap.prune(path, before=groups(path, group_size=1)[-1].cursor)
    with pytest.raises(streamtap.Error, match="older than a prune"):
        streamtap.follow(path, group_size=2, after=by_twos.cursor)


def test_a_prune_in_the_middle_of_a_step_hides_no_group(ledger, path, monkeypatch):
    play(ledger, "a"), play(ledger, "b")
    cursors, look_again = [groups(path)[0].cursor], follower.Merge.look_again

    def prune_first(*arguments):
        if cursors:
            streamtap.prune(path, before=cursors.pop())
        look_again(*arguments)

    monkeypatch.setattr(follower.Merge, "look_again", prune_first)
    with pytest.raises(streamtap.Error, match="older than a prune"):
        groups(path)


def test_cursors_forget_the_writers_that_were_pruned(tmp_path):
    for _ in range(20):
        with streamtap.Ledger(tmp_path) as ledger:
            ledger.episode().finish()
    cursor = groups(tmp_path)[-1].cursor
    for _ in range(2):
        streamtap.prune(tmp_path, before=cursor)
        with streamtap.Ledger(tmp_path) as ledger:
            ledger.episode().finish()
        (cursor,) = (group.cursor for group in groups(tmp_path, after=cursor))
        assert len(cursor) < 250


def test_writers_that_began_at_once_are_one_ledger_after_a_prune(tmp_path):
    for name in "ab":  # neither sees the other, so each makes up an id for the ledger
        with streamtap.Ledger(tmp_path / name) as ledger:
            play(ledger, name)
    for first, second in "ab", "ba":
        (group,) = groups(path := shutil.copytree(tmp_path / first, tmp_path / (first + second)))
        shutil.copytree(tmp_path / second, path, dirs_exist_ok=True)
        assert streamtap.prune(path, before=group.cursor) == 1
        assert members(groups(path, after=group.cursor)) == [[second]]


def test_many_prunes_leave_few_files_and_forget_no_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(tombstones, "_PRUNES_BETWEEN_GATHERINGS", 2)
    monkeypatch.setattr(tombstones, "_ENOUGH_FOR_A_FILE", 4)
    with streamtap.Ledger(tmp_path) as ledger:
        for step in range(6):
            play(ledger, str(step), failed=step == 4)
            (group,) = groups(tmp_path)
            assert streamtap.prune(tmp_path, before=group.cursor) == 1
        assert len(list(tmp_path.glob("*.jsonl*"))) == 2  # of four tombstones, and of two
        for step in range(6):
            call(ledger, 5, rollout=str(step))
            ledger.episode(rollout=str(step)).finish()
    assert groups(tmp_path) == []
    assert left_in(tmp_path) == {str(n): "failed" if n == 4 else "finished" for n in range(6)}


def test_a_prune_that_was_cut_short_is_safe_and_can_be_finished(ledger, path, monkeypatch):
    play(ledger, "r", failed=True)
    (group,) = groups(path)
    remove = pruning.remove

    def remove_only_the_notes(path, doomed):
        remove(path, lambda head: doomed(head) and head.kind == "episode" and not head.number)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(pruning, "remove", remove_only_the_notes)
        streamtap.prune(path, before=group.cursor)
    assert (trained(only(path)), groups(path)) == ([], [])
    streamtap.prune(path, before=group.cursor)
    assert list(streamtap.read(path)) == []


def test_a_bad_cursor_takes_nothing(ledger, path):
    play(ledger, "r")
    with streamtap.Ledger(elsewhere := path.with_name("elsewhere")) as second:
        play(second, "r")
    for cursor, message in [
        (None, "needs a cursor"),
        (groups(path)[0].cursor[:-1], "is damaged"),
        (groups(elsewhere)[0].cursor, "from another ledger"),
    ]:
        with pytest.raises(streamtap.Error, match=message):
            streamtap.prune(path, before=cursor)
    assert left_in(path) == {"r": "finished"}


def test_the_command(ledger, path, capsys):
    play(ledger), play(ledger)
    first, second = (group.cursor for group in groups(path))
    for arguments in (["--before", first], [second]):
        assert main(["prune", str(path), *arguments]) == 0
        assert capsys.readouterr().out.startswith("Pruned 1 episode: ")
    assert main(["prune", str(path), "--before", first]) == 2
    assert "older than a prune" in capsys.readouterr().err
