import os
import shutil
import sqlite3
import warnings
from contextlib import ExitStack, suppress

import pytest

import streamtap
from streamtap._cli import main
from tests.ledger.stores import bytes_read, compress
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


@pytest.mark.parametrize("queries", range(0, 16, 3))
def test_a_prune_in_the_middle_of_a_step_hides_no_group_and_spoils_no_cursor(
    tmp_path, monkeypatch, queries
):
    def prune_at_that_query(_):
        if next(countdown, None) == 0:
            countdown.close()
            streamtap.prune(path, before=first.cursor)

    def connect(name, **options):
        (connection := real_connect(name, **options)).set_trace_callback(prune_at_that_query)
        return connection

    real_connect = sqlite3.connect
    with streamtap.Ledger(original := tmp_path / "runs.db") as ledger:
        play(ledger, "a"), play(ledger, "b")
    first, _ = groups(original)
    for after in (None, first.cursor):
        path = shutil.copy(original, tmp_path / f"{bool(after)}.db")
        with streamtap.Ledger(path) as ledger, monkeypatch.context() as patch:
            play(ledger, "c")
            following = streamtap.follow(path, after=after, timeout=0)
            countdown = (n for n in range(queries, -1, -1))
            patch.setattr(sqlite3, "connect", connect)
            if after:
                assert members(following) == [["b"], ["c"]]
            else:
                with pytest.raises(streamtap.Error, match="older than a prune"):
                    list(following)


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


def test_many_prunes_leave_few_files_and_forget_no_episode(tmp_path):
    with streamtap.Ledger(tmp_path) as ledger:
        for step in range(6):
            streamtap.Ledger(tmp_path).close()  # a writer that stores nothing
            play(ledger, str(step), failed=step == 4)
            (group,) = groups(tmp_path)
            assert streamtap.prune(tmp_path, before=group.cursor) == 1
            assert len(list(tmp_path.iterdir())) == 2  # the tombstones, and the prune's mark
        for step in range(6):
            call(ledger, 5, rollout=str(step))
            ledger.episode(rollout=str(step)).finish()
    assert groups(tmp_path) == []
    assert left_in(tmp_path) == {str(n): "failed" if n == 4 else "finished" for n in range(6)}


def test_tombstones_that_were_compressed_or_torn_are_left_as_they_are(tmp_path):
    def tear(file):
        file.write_bytes(file.read_bytes() + b'{"crc32":"12')
        os.utime(file, (0, 0))

    for name, meddle in {"a": compress, "b": tear, "c": bool}.items():
        with streamtap.Ledger(tmp_path) as ledger:
            play(ledger, name)
        with warnings.catch_warnings(action="ignore"):
            streamtap.prune(tmp_path, before=groups(tmp_path)[-1].cursor)
        meddle(max(tmp_path.glob("tombstones*.jsonl")))
    with streamtap.Ledger(tmp_path) as ledger:
        for name in "abc":
            with pytest.raises(streamtap.Error, match="has ended"):
                ledger.episode(rollout=name).reward(5)


def test_a_prune_that_is_cut_short_anywhere_is_safe_and_can_be_finished(tmp_path, monkeypatch):
    with streamtap.Ledger(original := tmp_path / "runs", max_file_bytes=1) as ledger:
        play(ledger, "r", failed=True), play(ledger, "kept")
    cursor, rename = groups(original)[0].cursor, os.rename
    for steps in range(5):
        path, left = shutil.copytree(original, tmp_path / str(steps)), iter(range(steps, -1, -1))
        with monkeypatch.context() as patch, suppress(ZeroDivisionError):
            patch.setattr(os, "rename", lambda *names, left=left: (rename(*names), 1 / next(left)))
            streamtap.prune(path, before=cursor)
        assert [trained(r) for r in streamtap.rollouts(path) if r.id == "r"] in ([], [[]])
        assert members(groups(path)) == [["kept"]]
        streamtap.prune(path, before=cursor)
        assert left_in(path) == {"kept": "finished"}


def test_it_reads_only_the_files_that_it_changes(tmp_path):
    with streamtap.Ledger(tmp_path, max_file_bytes=400_000) as ledger:
        for number in range(40):
            play(ledger, str(number), size=20_000)
    cursor, size, before = groups(tmp_path)[0].cursor, size_of(tmp_path / "any"), bytes_read()
    assert streamtap.prune(tmp_path, before=cursor) == 1
    assert bytes_read() - before < 0.3 * size


def test_what_each_look_reads_does_not_grow_with_the_writers_that_were_pruned(tmp_path):
    sizes, cursors = [], []
    for _ in range(12):
        with ExitStack() as stack:
            for _ in range(3):
                stack.enter_context(streamtap.Ledger(tmp_path)).episode().finish()
        cursors.append(groups(tmp_path)[-1].cursor)
        streamtap.prune(tmp_path, before=cursors[-1])
        sizes.append(sum(file.stat().st_size for file in tmp_path.glob("ledger*")))
    assert sizes[-1] < 1.2 * sizes[2] and len(cursors[-1]) < 1.2 * len(cursors[2])
    for old in cursors[:-1]:
        with pytest.raises(streamtap.Error, match="older than a prune"):
            groups(tmp_path, after=old)


def test_a_cursor_that_is_ahead_works_after_prunes_that_it_never_saw(ledger, other, path):
    play(other, "early")
    for name in "abcd":
        play(ledger, name)
    ahead = groups(path)[-1].cursor
    for _ in range(4):
        streamtap.prune(path, before=groups(path)[0].cursor)
    play(other, "back")
    for cursor, expected in [(ahead, [["back"]]), (None, [["d"], ["back"]])]:
        assert members(found := groups(path, after=cursor)) == expected
    assert streamtap.prune(path, before=found[-1].cursor) == 2
    play(other, "last")
    assert members(groups(path, after=found[-1].cursor)) == [["last"]]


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
