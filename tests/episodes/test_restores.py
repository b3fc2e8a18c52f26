"""A ledger that goes back in time: a saved cursor gives the new episodes, or raises."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import streamtap

from .playing import groups, members, play

FROZEN = Path(__file__).parents[1] / "compatibility" / "v1-episodes"
AHEAD = "restored from a backup"


def copy(source, target):
    if source.is_dir():
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target)
        return
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


def played(path, *ids, group=None):
    with streamtap.Ledger(path) as ledger:
        for id in ids:
            play(ledger, id, group)


@pytest.mark.parametrize("writer", ["goes on", "is new"])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_after_a_restore(path, writer, count):
    new, backup = [f"new {n}" for n in range(count)], path.with_name(f"backup{path.suffix}")
    with streamtap.Ledger(path) as ledger:
        play(ledger, "old")
        copy(path, backup)
        play(ledger, "lost 1"), play(ledger, "lost 2")
        first, *_, last = live = streamtap.follow(path, timeout=0)
        if writer == "is new":
            ledger.close()
        copy(backup, path)
        for id in new:
            played(path, id) if writer == "is new" else play(ledger, id)
    resumes = [lambda: list(live), lambda: groups(path, after=last.cursor)]
    if path.is_dir():
        assert [members(resume()) for resume in resumes] == [[[id] for id in new]] * 2
        assert streamtap.prune(path, before=last.cursor)
    else:
        for resume in (*resumes, lambda: streamtap.prune(path, before=last.cursor)):
            with pytest.raises(streamtap.Error, match=AHEAD):
                resume()
    assert {rollout.id for rollout in streamtap.rollouts(path)} >= set(new)
    if not path.is_dir():
        assert members(groups(path, after=first.cursor)) == [[id] for id in new]


def test_a_sink_that_loses_its_last_entries():
    class Memory:
        def __init__(self):
            self.entries, self.write, self.close = [], lambda *_: None, lambda: None
            self.read, self.read_episodes = lambda _: [], lambda: list(self.entries)
            self.write_episodes = self.entries.extend

    with streamtap.Ledger(sink := Memory()) as ledger:
        ledger.episode().finish()
        kept = len(sink.entries)
        ledger.episode().finish()
        cursor = groups(sink)[-1].cursor
        del sink.entries[kept:]
        ledger.episode().finish(), ledger.episode().finish()
    with pytest.raises(streamtap.Error, match=AHEAD):
        groups(sink, after=cursor)


@pytest.mark.parametrize("pruned", ["neither", "the copy", "both"])
def test_a_copy_that_has_gone_its_own_way(path, pruned):
    played(path, "old")
    copy(path, other := path.with_name(f"other{path.suffix}"))
    played(path, "here"), played(other, "there")
    if pruned == "both":
        streamtap.prune(path, before=groups(path)[-1].cursor)
        played(path, "later")
        cursor = groups(path)[-1].cursor
    else:
        cursor = groups(path)[-1].cursor
    if pruned != "neither":
        streamtap.prune(other, before=groups(other)[-1].cursor)
    if path.is_dir() and pruned == "neither":
        assert members(groups(other, after=cursor)) == [["there"]]
    else:
        with pytest.raises(streamtap.Error, match=f"{AHEAD}|older than a prune"):
            groups(other, after=cursor)


def test_a_lost_member_of_a_half_filled_group_is_yielded_once_if_it_is_run_again(tmp_path):
    played(path := tmp_path / "runs", "old")
    copy(path, backup := tmp_path / "backup")
    played(path, "a", group="g"), played(path, "solo")
    cursor = groups(path, group_size=2)[-1].cursor
    copy(backup, path)
    played(path, "a", "b", group="g")
    assert members(groups(path, group_size=2, after=cursor)) == [["a", "b"]]


def test_a_live_follower_is_told_of_a_rotated_database(tmp_path):
    played(path := tmp_path / "runs.db", "first", "unread")
    next(live := streamtap.follow(path, timeout=0))
    path.rename(tmp_path / "old.db")
    played(path, "new")
    with pytest.raises(streamtap.Error, match="rotated"):
        next(live)


def test_a_cursor_that_names_no_entry_skips_nothing_either(tmp_path):
    path = Path(shutil.copy(FROZEN / "runs.db", tmp_path))
    # Saved at that ledger's end, with only the numbers of what it has passed.
    cursor = (
        "stc1.eAFVjMEOwiAQRP9lz8SUdK2RXzE9rLAQdAOktPHQ9N8F9eJx5s2bxw7CLvBSwdxAj9NkB4eeR4RZQaFa"
        "2YHZ_8jJD3e8aqIzXj5QqK5gNCoIVPrRfBxNXrbELWkFL4prTKEf5cIJTNpE2sRHkW_fAklO3GUFVrJ9_lZvu"
        "FUzRA39358c41"
    )
    assert groups(path, after=cursor, group_size=1) == []
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("DELETE FROM entries WHERE rollout = 'empty'")
        database.execute("UPDATE counters SET value = value - 2 WHERE name = 'last_note'")
    played(path, *map(str, range(20)))
    with pytest.raises(streamtap.Error, match=AHEAD):
        groups(path, after=cursor, group_size=2)


def test_a_live_follower_forgets_what_it_had_read_ahead_of_a_restore(path):
    played(path, "old")
    copy(path, backup := path.with_name(f"backup{path.suffix}"))
    played(path, "lost")
    assert next(live := streamtap.follow(path, timeout=0)).id == "old"
    copy(backup, path)
    played(path, "new 1", "new 2")
    assert members(live) == [["new 1"], ["new 2"]]
