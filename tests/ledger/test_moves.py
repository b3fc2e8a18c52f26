"""Files that are rotated, copied, cut and removed under an open ledger."""

import gzip
import os
import shutil
import sqlite3
import time
from contextlib import closing

import pytest

import streamtap
from streamtap._ledger import load_rollouts, open_reader
from tests.records import chain

from .stores import compress, limited, write, write_to
from .stores import opened as opened_as_usual

pytestmark = pytest.mark.filterwarnings("error::streamtap.LedgerWarning")

CALLS = list(chain(15, step=200, rollout="7"))  # from the third on, prompts borrow
FIRST, SECOND, THIRD = CALLS[:5], CALLS[5:10], CALLS[10:]


def opened(path, **options):
    """A database's writers never rest, so the last commits are always in the log alone."""
    is_database = getattr(path, "suffix", None) == ".db"
    store = limited(path, rest_seconds=600, checkpoint_seconds=600) if is_database else path
    return opened_as_usual(store, **options)


def read(path):
    return list(streamtap.read(path))


def copy_and_rename(file):
    shutil.copy(file, file.with_name("new")).replace(file)


def logrotate(file):
    compress(file.rename(f"{file}.1"))
    file.touch()


def copytruncate(file):
    shutil.copy(file, f"{file}.1")
    os.truncate(file, 0)


MEDDLERS = [lambda file: file.rename(file.with_name("zz")), compress]
MEDDLERS += [copy_and_rename, logrotate, copytruncate]


@pytest.mark.parametrize("meddle", MEDDLERS)
def test_the_writer_goes_on_in_a_new_file_whose_prompts_are_whole(tmp_path, meddle):
    with opened(tmp_path) as ledger:
        write_to(ledger, FIRST)
        meddle(*tmp_path.iterdir())
        old = set(tmp_path.iterdir())
        write_to(ledger, SECOND)
    assert read(tmp_path) == list(streamtap.read(tmp_path, rollout="7")) == FIRST + SECOND
    assert read(*set(tmp_path.iterdir()) - old) == SECOND


@pytest.mark.parametrize("later", [THIRD, []], ids=["then writes", "then closes"])
@pytest.mark.parametrize("way", ["mv", "gzip", "truncate"])
def test_what_is_written_while_a_file_is_being_copied_is_stored_again(tmp_path, way, later):
    with opened(tmp_path) as ledger:
        write_to(ledger, FIRST)
        (file,), copy = tmp_path.iterdir(), tmp_path / "copy"
        content = file.read_bytes()
        copy.write_bytes(gzip.compress(content) if way == "gzip" else content)
        write_to(ledger, SECOND)
        {"mv": copy.replace, "gzip": os.unlink, "truncate": lambda f: os.truncate(f, 0)}[way](file)
        write_to(ledger, later)
    assert read(tmp_path) == FIRST + SECOND + later


@pytest.mark.parametrize("copy", ["runs/copy", "shipped"])
def test_a_write_that_lands_just_after_a_truncation_keeps_its_prompt(tmp_path, monkeypatch, copy):
    def truncate_then_write(descriptor, data):
        monkeypatch.undo()
        os.truncate(file, 0)
        return os.write(descriptor, data)

    with opened(folder := tmp_path / "runs") as ledger:
        write_to(ledger, FIRST)
        (file,) = folder.iterdir()
        if copy == "shipped":
            write_to(ledger, SECOND)
        shutil.copy(file, tmp_path / copy)
        if copy != "shipped":
            write_to(ledger, SECOND)
        monkeypatch.setattr("os.write", truncate_then_write)
        write_to(ledger, THIRD)
    assert read(folder) == (THIRD if copy == "shipped" else CALLS)


def test_what_a_truncation_destroys_for_good_is_counted_as_lost(tmp_path):
    write_to(ledger := opened(limited(tmp_path, recent_bytes=0)), FIRST)
    (file,) = tmp_path.iterdir()
    shutil.copy(file, tmp_path / "copy")
    write_to(ledger, SECOND)
    os.truncate(file, 0)
    write_to(ledger, THIRD)
    with pytest.raises(streamtap.Error, match=r"5 records were lost.*truncated"):
        ledger.close()
    assert read(tmp_path) == FIRST + THIRD and ledger.stats().lost == 5


def test_a_file_that_is_taken_away_in_the_middle_of_a_write_costs_nothing(tmp_path, monkeypatch):
    def remove_then_write(descriptor, data):
        monkeypatch.undo()
        os.unlink(*tmp_path.iterdir())
        return os.write(descriptor, data)

    with opened(tmp_path) as ledger:
        write_to(ledger, FIRST)
        monkeypatch.setattr("os.write", remove_then_write)
        write_to(ledger, SECOND)
    assert read(tmp_path) == SECOND


def test_a_shipped_file_is_not_brought_back(tmp_path):
    with opened(tmp_path / "runs") as ledger:
        write_to(ledger, FIRST)
        (file,) = (tmp_path / "runs").iterdir()
        shutil.copy(file, tmp_path / "shipped")
        file.unlink()
        write_to(ledger, SECOND)
    assert (read(tmp_path / "shipped"), read(tmp_path / "runs")) == (FIRST, SECOND)


def test_the_whole_folder_may_be_moved_or_removed(path):
    inside = path.parent / "now" / path.name
    with opened(inside) as ledger:
        write_to(ledger, FIRST)
        inside.parent.rename(path.parent / "before")
        write_to(ledger, SECOND)
        assert read(inside) == SECOND
        shutil.rmtree(inside.parent)
        write_to(ledger, THIRD)
    assert (read(path.parent / "before" / path.name), read(inside)) == (FIRST, THIRD)


@pytest.mark.parametrize("commit_timeout", [0, 60], ids=["in batches", "singly"])
def test_each_file_of_a_set_size_can_be_shipped_by_itself(tmp_path, commit_timeout):
    write(tmp_path, CALLS, max_file_bytes=20_000, commit_timeout=commit_timeout)
    *full, _ = files = sorted(tmp_path.iterdir())
    for file in full:
        lines = file.read_bytes().splitlines(keepends=True)
        before = [line for line in lines[:-1] if b'"kind":"begin"' not in line]
        assert sum(map(len, before)) < 20_000 <= file.stat().st_size
    assert len(full) > 2 and read(tmp_path) == CALLS
    assert [call for file in files for call in read(file) if call.choices] == CALLS


def test_a_file_of_a_set_size_does_not_end_between_a_mark_and_its_record(tmp_path):
    write(tmp_path, FIRST, max_file_bytes=1)
    assert [read(file) for file in sorted(tmp_path.iterdir())] == [[call] for call in FIRST]


@pytest.mark.parametrize(("name", "size"), [("a", 0), ("a", 1e6), ("a", True), ("a.db", 1000)])
def test_a_size_that_cannot_work_is_refused(tmp_path, name, size):
    with pytest.raises(streamtap.Error, match="max_file_bytes"):
        streamtap.Ledger(tmp_path / name, max_file_bytes=size)


@pytest.mark.parametrize("rollout", [None, "7"])
def test_a_reader_follows_files_that_are_compressed_under_it(tmp_path, rollout):
    write(tmp_path, CALLS, max_file_bytes=10_000)
    first = next(reading := streamtap.read(tmp_path, rollout))
    for file in list(tmp_path.iterdir()):
        compress(file)
    assert [first, *reading] == CALLS


@pytest.fixture
def database(tmp_path):
    return tmp_path / "runs.db"


@pytest.mark.parametrize("create", [False, True], ids=["mv", "logrotate"])
def test_an_open_database_is_renamed(database, create):
    with opened(database) as ledger:
        write_to(ledger, FIRST)
        old = database.rename(database.with_name("step1.db"))
        if create:
            database.touch()
        write_to(ledger, SECOND)
    assert set(database.parent.iterdir()) == {database, old}
    assert (read(old), read(database)) == (FIRST, SECOND)


def test_a_renamed_database_is_whole_after_a_close_with_no_more_writes(database):
    with opened(database) as ledger:
        write_to(ledger, FIRST)
        old = database.rename(database.with_name("step1.db"))
    assert list(database.parent.iterdir()) == [old] and read(old) == FIRST


def test_a_database_is_renamed_under_two_writers_and_a_third_comes_first(database):
    with opened(database) as one, opened(database) as two:
        write_to(one, CALLS[:3])
        write_to(two, CALLS[3:5])
        old = database.rename(database.with_name("step1.db"))
        write(database, SECOND)
        write_to(one, CALLS[10:12])
        write_to(two, CALLS[12:])
    assert (read(old), read(database)) == (FIRST, SECOND + THIRD)
    assert not list(database.parent.glob("*orphan*"))


def test_a_database_is_renamed_just_as_its_writer_connects(database, monkeypatch):
    def connect_then_rename(name, **options):
        connection = connect(name, **options)
        if name.endswith("mode=rw") and not old.exists():
            database.rename(old)
        return connection

    write(database, FIRST)
    old = database.with_name("step1.db")
    connect = sqlite3.connect
    monkeypatch.setattr(sqlite3, "connect", connect_then_rename)
    write(database, SECOND)
    assert (read(old), read(database)) == (FIRST, SECOND)


def test_a_database_is_replaced_by_a_copy_that_lacks_the_log(database):
    write(database, FIRST)
    with opened(database) as ledger:
        write_to(ledger, SECOND)
        copy_and_rename(database)
        write_to(ledger, THIRD)
    assert read(database) == CALLS


@pytest.mark.parametrize("destroy", [os.unlink, lambda file: os.truncate(file, 0)])
def test_a_database_is_copied_without_its_log_and_destroyed(database, destroy):
    write(database, FIRST)
    with opened(database) as ledger:
        write_to(ledger, SECOND)
        copy = shutil.copy(database, database.with_name("step1.db"))
        destroy(database)
        write_to(ledger, THIRD)
    assert (read(copy), read(database)) == (FIRST, SECOND + THIRD)


@pytest.mark.parametrize("joins", ["before", "after"])
def test_a_forgotten_log_is_saved_when_a_later_writer_notices_first(database, joins):
    write(database, CALLS[:1])
    with opened(database) as early, opened(database) as late:
        write_to(early, CALLS[1:5])
        write_to(late, SECOND if joins == "before" else [])
        copy = shutil.copy(database, database.with_name("step1.db"))
        database.unlink()
        write_to(late, THIRD if joins == "before" else SECOND + THIRD)
    assert sorted(read(copy) + read(database), key=CALLS.index) == CALLS
    assert not list(database.parent.glob("*orphan*"))


@pytest.mark.parametrize("without", ["", "DROP TABLE counters"], ids=["today's", "an older"])
def test_prompts_are_whole_after_a_backup_is_restored_into_an_open_database(database, without):
    with opened(database) as ledger:
        write_to(ledger, FIRST)
        with closing(sqlite3.connect(database)) as live, closing(sqlite3.connect("")) as backup:
            live.backup(backup)
            backup.execute(without)
            write_to(ledger, SECOND)
            backup.backup(live)
        write_to(ledger, THIRD)
    assert read(database) == FIRST + THIRD


def test_a_reader_never_takes_the_next_databases_rows_for_its_own(database):
    write(database, FIRST)
    next(reading := streamtap.read(database))
    database.rename(database.with_name("step1.db"))
    assert next(reading) == FIRST[1]
    with opened(database) as ledger:
        write_to(ledger, SECOND)
        with pytest.raises(streamtap.Error, match="replaced while it was being read"):
            next(reading)


def test_a_reader_beside_a_writer_goes_on_in_the_renamed_database(database):
    with opened(database) as ledger:
        write_to(ledger, FIRST)
        first = next(reading := streamtap.read(database))
        database.rename(database.with_name("step1.db"))
        write_to(ledger, SECOND)
        assert [first, *reading] == FIRST


def test_an_export_never_takes_the_next_databases_rows_for_its_own(database):
    write(database, FIRST)
    with open_reader(database) as reader:
        located = list(reader.by_rollout())
    database.rename(database.with_name("step1.db"))
    write(database, SECOND)
    with pytest.raises(streamtap.Error, match="replaced while it was being read"):
        list(load_rollouts(located))


def test_a_quiet_databases_one_file_has_all_of_it(tmp_path):
    def rows_without_the_log():
        with closing(sqlite3.connect(f"file:{path}?immutable=1", uri=True)) as database:
            return database.execute("SELECT count(*) FROM entries").fetchone()[0]

    with opened_as_usual(path := tmp_path / "runs.db") as ledger:
        write_to(ledger, FIRST)
        deadline = time.monotonic() + 30
        while rows_without_the_log() < 2 * len(FIRST):
            assert time.monotonic() < deadline
            time.sleep(0.1)


@pytest.mark.parametrize("create", [False, True], ids=["mv", "logrotate"])
def test_episodes_start_after_a_rotation(path, create):
    with opened(path) as ledger:
        ledger.episode(rollout="old").finish()
        old = path.rename(path.with_name(f"old-{path.name}"))
        if create:
            path.touch() if path.suffix else path.mkdir()
        with ledger.episode(rollout="new", group="g") as episode:
            episode.reward(1)
    assert [[r.id for r in streamtap.rollouts(at)] for at in (old, path)] == [["old"], ["new"]]
