"""Look-ups read what they ask for and no more, and an index never changes an answer.

The cost is counted in entries parsed, which does not depend on the machine.
"""

import shutil
import sqlite3
import sys
import threading
from contextlib import closing

import pytest
from msgspec.structs import replace

import streamtap
from streamtap._ledger import reader
from streamtap._ledger.folder import catalog as jsonl_catalog
from streamtap._ledger.format import entries
from streamtap._ledger.sqlite.schema import LOOKUP_KEYS
from tests.records import record

from .stores import compress, opened, write, write_to

INDEX = ".streamtap-index"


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


def forget():
    """As in a new process."""
    jsonl_catalog.catalog_of.cache_clear()
    reader._recent_pieces.__init__()


@pytest.fixture(autouse=True)
def small_index(monkeypatch):
    monkeypatch.setattr("streamtap._ledger.folder.output._WORTH_AN_INDEX", 0)
    monkeypatch.setattr("streamtap._ledger.folder.output._UNINDEXED_ENTRIES", 16)
    monkeypatch.setattr("streamtap._ledger.folder.catalog._UNSAVED_ENTRIES", 20)
    monkeypatch.setattr("streamtap._ledger.folder.catalog._ENTRIES_IN_MEMORY", 150)


@pytest.fixture
def parsed(monkeypatch):
    lines, parse = [], entries.parse_entry
    for name, module in list(sys.modules.items()):
        if name.startswith("streamtap._ledger") and hasattr(module, "parse_entry"):
            monkeypatch.setattr(module, "parse_entry", lambda *a: lines.append(1) or parse(*a))
    return lines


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
        forget()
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


def test_a_new_process_reads_only_what_it_asks_for(path, fill, parsed):
    fill(path)
    parsed.clear()
    check_answers(path)
    assert 0 < len(parsed) < 20 < len(CALLS)


def test_many_small_writers_leave_few_segments(tmp_path, parsed):
    for calls in (ROLLOUTS | UNLABELLED).values():
        write(tmp_path, calls, commit_timeout=0)
    forget()
    check_answers(tmp_path)
    assert len(parsed) < 20 and len(list((tmp_path / INDEX).iterdir())) < 8


def test_the_next_turns_prefix_does_not_read_the_earlier_turns_again(path, parsed):
    *earlier, last = conversation(1, 30, rollout="r")
    with opened(path) as ledger:
        write_to(ledger, earlier)
        assert ledger.prefix(messages(1, 29), rollout="r").parent == earlier[-1].id
        ledger.write(last)
        parsed.clear()
        assert ledger.prefix(messages(1, 30), rollout="r").parent == last.id
    assert len(parsed) < 20


def test_a_look_up_sees_what_another_writer_has_just_stored(path):
    with opened(path) as asking, opened(path) as other:
        for turn, call in enumerate(conversation(1, 20), 1):
            assert not asking.prefix(messages(1, turn))
            other.write(call)
            assert asking.prefix(messages(1, turn)).parent == call.id


def test_a_copy_beside_the_file_being_written_does_not_slow_look_ups(tmp_path, parsed, monkeypatch):
    monkeypatch.setattr("streamtap._ledger.folder.output._UNINDEXED_ENTRIES", 1000)
    with opened(tmp_path) as ledger:
        write_to(ledger, CALLS[:60])
        shutil.copy(*tmp_path.glob("*.jsonl"), tmp_path / "backup")
        for name in range(4):
            ledger.write(ROLLOUTS[name][1])
            parsed.clear()
            assert ledger.prefix(messages(name, 2), rollout=str(name))
    assert len(parsed) < 20


def test_look_ups_follow_a_ledger_that_was_removed(path):
    with opened(path.parent / "run" / path.name) as ledger:
        for name in (1, 2):
            assert not ledger.prefix(messages(name, 1), rollout=str(name))
            ledger.write(first := ROLLOUTS[name][0])
            assert ledger.prefix(messages(name, 1), rollout=str(name)).parent == first.id
            shutil.rmtree(path.parent / "run")


def test_no_rollout_waits_for_another(path, fill, monkeypatch):
    inside, go, rebuild = threading.Event(), threading.Event(), reader.PromptReader.rebuild

    def held_up(*arguments):
        if threading.current_thread() is slow:
            inside.set()
            go.wait(60)
        return rebuild(*arguments)

    with opened(fill(path)) as ledger:
        slow = threading.Thread(target=lambda: ledger.prefix(messages(1, 3), rollout="1"))
        monkeypatch.setattr(reader.PromptReader, "rebuild", held_up)
        slow.start()
        assert inside.wait(60) and ledger.prefix(messages(2, 3), rollout="2") and slow.is_alive()
        go.set()
        slow.join()


def flip_bytes(segment):
    data = bytearray(segment.read_bytes())
    for at in range(3, len(data) * 9 // 10, 24):
        data[at] ^= 1
    segment.write_bytes(data)


@pytest.mark.parametrize(
    "spoil",
    [flip_bytes, lambda s: s.unlink(), lambda s: s.write_bytes(s.read_bytes()[:5])],
    ids=["flipped", "removed", "cut"],
)
@pytest.mark.parametrize("warm", [False, True], ids=["new process", "in use"])
def test_a_spoilt_index_changes_no_answer_and_is_made_again(tmp_path, fill, parsed, spoil, warm):
    folder = fill(tmp_path / "runs")
    if warm:
        check_answers(folder)
    for segment in (folder / INDEX).iterdir():
        spoil(segment)
    check_answers(folder)
    assert list(streamtap.read(folder)) == CALLS
    forget()
    parsed.clear()
    check_answers(folder)
    assert len(parsed) < 40


def test_a_folder_that_cannot_hold_an_index_is_read_all_the_same(tmp_path, fill):
    shutil.rmtree((folder := fill(tmp_path / "runs")) / INDEX)
    (folder / INDEX).touch()
    check_answers(folder)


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
    file.write_bytes(sound.replace(b'record","id":"' + lost, b'recorx","id":"' + lost))
    for indexed in ("by the writer's index", "by a new one"):
        with pytest.warns(streamtap.LedgerWarning, match="checksum"):
            assert [bool(r.choices) for r in streamtap.read(folder, "7")] == [True, True, False]
        if indexed == "by the writer's index":
            shutil.rmtree(folder / INDEX)
    file.write_bytes(sound)
    check_answers(folder)


def test_a_database_without_its_clues_gives_the_same_answers_and_regains_them(
    tmp_path, fill, parsed
):
    with closing(sqlite3.connect(path := fill(tmp_path / "runs.db"))) as database:
        database.execute(f"DROP TABLE {LOOKUP_KEYS}")
    check_answers(path)
    write(path, [record([1], [2])])
    parsed.clear()
    check_answers(path)
    assert len(parsed) < 20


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
