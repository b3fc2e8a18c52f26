"""Look-ups read what they ask for and no more, and an index never changes an answer.

The cost is counted in bytes read, which does not depend on the machine's speed.
"""

import os
import shutil
import sqlite3
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from msgspec.structs import replace

import streamtap
from tests.records import record

from .stores import bytes_read, caches_of, compress, opened, program, size_of, write, write_to


def messages(name, turns):
    said = [(f"{name} asks {turn}", f"{name} answers {turn}") for turn in range(turns)]
    texts = [*(text for pair in said for text in pair), f"{name} asks {turns}"]
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=False)]}


def conversation(name, turns, **labels):
    prompt = []
    for turn in range(turns):
        prompt += [name] * 100
        text, request = f"{name} answers {turn}", messages(name, turn)
        yield record(prompt, [turn, 2], text=text, request=request, **labels)
        prompt += [turn, 2]


ROLLOUTS = {n: list(conversation(n, 3, rollout=str(n))) for n in range(40)}
UNLABELLED = {n: list(conversation(n, 3)) for n in range(40, 60)}
CALLS = [calls[turn] for turn in range(3) for calls in (ROLLOUTS | UNLABELLED).values()]


@contextmanager
def reading_under(limit):
    before = bytes_read()
    yield
    assert bytes_read() - before < limit


@pytest.fixture(scope="module")
def written():
    return {}


@pytest.fixture
def fill(written, tmp_path_factory):
    """Puts a copy of one ledger of `CALLS` at a path."""

    def fill(path):
        if path.suffix not in written:
            written[path.suffix] = tmp_path_factory.mktemp("full") / path.name
            write(written[path.suffix], CALLS, commit_timeout=0)
        (shutil.copy if path.suffix else shutil.copytree)(written[path.suffix], path)
        return path

    return fill


def check_answers(path):
    assert list(streamtap.read(path, rollout="7")) == ROLLOUTS[7]
    with opened(path) as ledger:
        for name, label, calls in [(9, "9", ROLLOUTS[9]), (50, None, UNLABELLED[50])]:
            prefix = ledger.prefix(messages(name, 3), rollout=label)
            assert prefix.token_ids == [t for n in range(3) for t in (*[name] * 100, n, 2)]
            assert prefix.parent == calls[-1].id
        assert ledger.prefix(messages(9, 3)).reason == "parent_not_found"


NEW_PROCESS = """
from tests.ledger.stores import bytes_read
streamtap.read, streamtap.Ledger
before = bytes_read()
assert len(list(streamtap.read(path, "7"))) == 1
print(bytes_read() - before)
"""


def test_a_new_process_reads_only_what_it_asks_for(path):
    write(path, (record(range(n, n + 20_000), [2], rollout=str(n)) for n in range(60)))
    assert list(streamtap.read(path, "8"))
    assert int(program(NEW_PROCESS, path).stdout) < size_of(path) / 10


def test_the_next_turns_prefix_does_not_read_the_earlier_turns_again(tmp_path):
    *earlier, last = conversation(1, 60, rollout="r")
    with opened(tmp_path) as ledger:
        write_to(ledger, earlier)
        for turn in (58, 59):
            assert ledger.prefix(messages(1, turn), rollout="r").parent == earlier[turn - 1].id
        ledger.write(last)
        with reading_under(size_of(tmp_path) / 4):
            assert ledger.prefix(messages(1, 60), rollout="r").parent == last.id


def test_a_look_up_sees_what_another_writer_has_just_stored(path):
    with opened(path) as asking, opened(path) as other:
        for turn, call in enumerate(conversation(1, 20), 1):
            assert not asking.prefix(messages(1, turn))
            other.write(call)
            assert asking.prefix(messages(1, turn)).parent == call.id


@pytest.mark.parametrize("meddle", [shutil.copy, os.rename])
def test_a_copied_or_renamed_file_is_not_read_again_and_again(tmp_path, meddle):
    with opened(tmp_path) as ledger:
        write_to(ledger, [*CALLS[:60], record(range(100_000), [2])])
        meddle(*tmp_path.glob("*.jsonl"), tmp_path / "backup")
        assert ledger.prefix(messages(1, 1), rollout="1")
        for name in range(1, 5):
            ledger.write(ROLLOUTS[name][1])
            (tmp_path / f"backup{name - 1 or ''}").rename(tmp_path / f"backup{name}")
            with reading_under((tmp_path / f"backup{name}").stat().st_size / 4):
                assert ledger.prefix(messages(name, 2), rollout=str(name))


def test_look_ups_follow_a_ledger_that_was_removed(path):
    with opened(path.parent / "run" / path.name) as ledger:
        for name in (1, 2):
            assert not ledger.prefix(messages(name, 1), rollout=str(name))
            ledger.write(first := ROLLOUTS[name][0])
            assert ledger.prefix(messages(name, 1), rollout=str(name)).parent == first.id
            shutil.rmtree(path.parent / "run")


def test_a_reader_that_is_in_the_middle_of_a_rollout_holds_up_no_other(path, fill):
    next(slow := streamtap.read(fill(path), "1"))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(check_answers, path).result(60)
    assert list(slow) == ROLLOUTS[1][1:]


def scramble(cache):
    for file in cache.glob("index.db*"):
        if not file.name.endswith("-shm"):
            with file.open("r+b") as opened_file:
                opened_file.seek(min(4096, file.stat().st_size))
                opened_file.write(b"\xa5" * max(file.stat().st_size - 4096, 0))


def in_sql(statement):
    def run(cache):
        with closing(sqlite3.connect(cache / "index.db")) as database, database:
            database.execute(statement)

    return run


SPOILERS = {
    "scrambled": scramble,
    "no database": lambda cache: (cache / "index.db").write_bytes(b"x" * 5000),
    "cut": lambda cache: os.truncate(cache / "index.db", 5000),
    "removed": shutil.rmtree,
    "its log left": lambda cache: (cache / "index.db").unlink(),
    "wrong places": in_sql("UPDATE entries SET start = start + 1"),
    "no table": in_sql("DROP TABLE entries"),
    "bad state": in_sql("UPDATE files SET state = x'00'"),
}


@pytest.mark.filterwarnings("error::streamtap.LedgerWarning")
def test_a_spoilt_cache_changes_no_answer_and_is_made_again(tmp_path, fill):
    folders = {name: fill(tmp_path / name) for name in SPOILERS}
    program("import pathlib\nfor it in pathlib.Path(path).iterdir(): streamtap.audit(it)", tmp_path)
    for name, folder in folders.items():
        SPOILERS[name](*caches_of(folder))
        check_answers(folder)
        assert list(streamtap.read(folder)) == CALLS
        (cache,) = caches_of(folder)
        with closing(sqlite3.connect(cache / "index.db")) as database:
            assert database.execute("PRAGMA quick_check").fetchall() == [("ok",)]
            assert database.execute("SELECT count(*) FROM entries").fetchone() == (2 * len(CALLS),)


@pytest.mark.parametrize("spoil", ["removed", "its log left", "wrong places", "no table"])
def test_also_while_it_is_in_use(tmp_path, fill, spoil):
    first = next(reading := streamtap.read(folder := fill(tmp_path / "runs"), "7"))
    SPOILERS[spoil](*caches_of(folder))
    check_answers(folder)
    assert [first, *reading] == ROLLOUTS[7]


def test_a_cache_goes_when_its_ledger_has(tmp_path, fill):
    check_answers(gone := fill(tmp_path / "gone"))
    assert caches_of(gone)
    shutil.rmtree(gone)
    check_answers(kept := fill(tmp_path / "kept"))
    assert caches_of(kept) and not caches_of(gone)


@pytest.mark.parametrize("obstacle", ["a file", "an open folder"])
def test_a_host_that_can_keep_no_cache_reads_all_the_same(tmp_path, fill, monkeypatch, obstacle):
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    home = temporary / f"streamtap-{os.geteuid()}"
    home.touch() if obstacle == "a file" else home.mkdir()
    home.chmod(0o777)
    check_answers(fill(tmp_path / "runs"))
    assert list(temporary.rglob("*")) == [home]


def test_reading_puts_nothing_in_the_folder_and_ignores_an_index_that_is_there(tmp_path, fill):
    ((folder := fill(tmp_path / "runs")) / ".streamtap-index").mkdir()
    (folder / ".streamtap-index" / "0.v1k1").write_bytes(b"junk")
    before = sorted(folder.rglob("*"))
    assert streamtap.audit(folder).calls == len(CALLS) and not streamtap.audit(folder).damage
    assert list(streamtap.read(folder, "7")) == ROLLOUTS[7] and sorted(folder.rglob("*")) == before


RACE = """
import multiprocessing
def work(name):
    with streamtap.Ledger(path, commit_timeout=60, max_file_bytes=20_000) as ledger:
        for count, call in enumerate(chain(40, step=50, rollout=name), 1):
            ledger.write(call)
            assert len(list(streamtap.read(path, name))) == count
with multiprocessing.get_context("fork").Pool(4) as pool:
    pool.map(work, "abcd")
"""


def test_processes_share_one_cache_and_each_sees_what_it_has_written(tmp_path):
    program(RACE, tmp_path)
    assert len(caches_of(tmp_path)) == 1 and len(list(streamtap.read(tmp_path))) == 160


@pytest.mark.parametrize(
    "change", [compress, lambda f: f.write_bytes(f.read_bytes().replace(b"\n", b"\r\n"))]
)
def test_a_file_that_changes_after_it_was_indexed_is_indexed_again(tmp_path, fill, change):
    check_answers(folder := fill(tmp_path / "runs"))
    change(min(folder.glob("*.jsonl")))
    check_answers(folder)


def test_a_line_that_is_damaged_and_then_repaired(tmp_path, fill):
    (file,) = (folder := fill(tmp_path / "runs")).glob("*.jsonl")
    sound, lost = file.read_bytes(), ROLLOUTS[7][1].id.encode()
    check_answers(folder)
    file.write_bytes(sound.replace(b'record","id":"' + lost, b'recorx","id":"' + lost))
    for _ in range(2):
        with pytest.warns(streamtap.LedgerWarning, match="checksum"):
            assert [bool(r.choices) for r in streamtap.read(folder, "7")] == [True, True, False]
    file.write_bytes(sound)
    check_answers(folder)


def test_a_database_without_its_lookup_keys_gives_the_same_answers_and_regains_them(tmp_path, fill):
    def keys():
        query = "SELECT name FROM sqlite_master WHERE name LIKE 'lookup_keys%'"
        ((table,),) = database.execute(query).fetchall()
        return table, set(database.execute(f"SELECT * FROM {table}"))

    with closing(sqlite3.connect(path := fill(tmp_path / "runs.db"))) as database:
        table, before = keys()
        database.execute(f"DROP TABLE {table}")
    assert list(streamtap.read(path, rollout="7")) == ROLLOUTS[7]
    with opened(path) as ledger:
        assert ledger.prefix(messages(9, 3), rollout="9").parent == ROLLOUTS[9][-1].id
        ledger.write(record([1], [2]))
    check_answers(path)
    with closing(sqlite3.connect(path)) as database:
        assert keys()[1] > before


def test_a_response_id_that_two_rollouts_have_names_neither(path):
    request = {"input": "Go on", "previous_response_id": "same"}
    with opened(path) as ledger:
        for name, reason in [(1, None), (2, "parent_ambiguous")]:
            ledger.write(replace(ROLLOUTS[name][0], response_id="same"))
            assert ledger.prefix(request).reason == reason


def test_a_call_that_changes_its_rollout_leaves_no_hole_in_the_first(path):
    call = record([1], [2], rollout="new")
    with opened(path) as ledger:
        ledger._begin(replace(streamtap.Record(id=call.id), labels={"rollout": "old"}))
        ledger.write(call)
    assert list(streamtap.read(path, "old")) == []
    assert list(streamtap.read(path)) == [call] and streamtap.audit(path).calls == 1


def test_a_labelled_calls_ids_may_be_in_a_proxys_record_with_no_label(path):
    (inner,) = conversation(1, 1)
    (choice,) = inner.choices
    bare = replace(choice, token_ids=None, prompt_token_ids=None, logprobs=None, verdict="absent")
    outer = replace(inner, id="0", labels={"rollout": "7"}, prompt_token_ids=None, choices=(bare,))
    with opened(path) as ledger:
        write_to(ledger, [inner, outer])
        assert list(ledger.prefix(messages(1, 1), rollout="7").token_ids) == [1] * 100 + [0, 2]
        assert not ledger.prefix(messages(1, 1), rollout="8")


SLOW_FIRST_LOOK = """
import itertools, time
from streamtap._cli import main
sys.stderr.isatty = lambda: True
os.environ.update(TTY_COMPATIBLE="1", FORCE_COLOR="1", TERM="xterm")
time.monotonic = itertools.count(step=0.01).__next__
for _ in range(2):
    main(["audit", path])
    print("LOOKED", file=sys.stderr)
"""


def test_a_command_shows_the_progress_of_a_hosts_first_look_only(tmp_path, fill):
    first, second, _ = program(SLOW_FIRST_LOOK, fill(tmp_path / "runs")).stderr.split("LOOKED")
    assert "indexing the ledger" in first and "indexing" not in second


def test_a_process_that_holds_the_cache_for_a_while_delays_a_look_and_no_more(tmp_path, fill):
    check_answers(folder := fill(tmp_path / "runs"))
    write(folder, late := [record([1], [2], rollout="late")])
    (cache,) = caches_of(folder)
    with closing(sqlite3.connect(cache / "index.db", check_same_thread=False)) as other:
        other.execute("BEGIN IMMEDIATE")
        threading.Timer(0.7, other.rollback).start()
        assert list(streamtap.read(folder, "late")) == late


@pytest.mark.parametrize("tree", ["by_rollout", "entries"])
def test_an_audit_goes_past_a_damaged_page_of_a_database(tmp_path, fill, tree):
    with closing(sqlite3.connect(path := fill(tmp_path / "runs.db"))) as database:
        query = "SELECT rootpage FROM sqlite_master WHERE name = ?"
        (root,) = database.execute(query, [tree]).fetchone()
    data = bytearray(path.read_bytes())
    page = data.index(ROLLOUTS[7][1].id.encode()) // 4096 if tree == "entries" else root - 1
    data[page * 4096] = 0xFF  # no kind of page begins so
    path.write_bytes(data)
    summary = streamtap.audit(path)
    if tree == "entries":
        assert len(CALLS) - 10 < summary.calls <= len(CALLS) and summary.damage
    else:
        assert summary.calls == len(CALLS)
