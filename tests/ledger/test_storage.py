import sqlite3
from contextlib import closing

import pytest

import streamtap
from tests.corpus import CASES, capture, codes
from tests.records import chain, record

from .stores import damage, size_of, write


@pytest.mark.parametrize("fsync", [False, True])
def test_every_recorded_stream_comes_back_as_it_was(path, fsync):
    records = [capture(case.body, request=case.request) for case in CASES.values()]
    write(path, records, fsync=fsync)
    assert list(map(repr, streamtap.read(path))) == list(map(repr, records))


def test_a_long_rollout_does_not_cost_the_square_of_its_length(path):
    records = list(chain(200, step=498, start=50_000, rollout="7"))
    write(path, records)
    assert len(records[-1].prompt_token_ids) == 99_998
    assert size_of(path) < 0.05 * sum(4 * len(r.prompt_token_ids) for r in records)
    assert list(streamtap.read(path, rollout="7")) == records


@pytest.mark.parametrize("at", [0, 1, 4, 9])
def test_one_damaged_line_costs_only_its_own_call(path, at):
    records = list(chain(10, step=200, rollout="7"))
    write(path, records)
    damage(path, lost := records.pop(at))
    with pytest.warns(UserWarning, match="checksum"):
        *rest, hole = streamtap.read(path)
    assert rest == records
    assert (hole.id, hole.status, codes(hole)) == (lost.id, "truncated", ["record_missing"])
    assert not streamtap.rollouts([*rest, hole])[0].complete


def test_a_prompt_that_cannot_be_rebuilt_is_missing_and_never_wrong(path):
    records = {record.id: record for record in chain(10, step=200)}
    write(path, records.values())
    for lost in list(records.values())[2:6]:
        damage(path, lost)
    with pytest.warns(UserWarning):
        found = [record for record in streamtap.read(path) if record.choices]
    assert any("prompt_lost" in codes(record) for record in found)
    for got in found:
        expected = None if "prompt_lost" in codes(got) else records[got.id].prompt_token_ids
        assert got.prompt_token_ids == got.choices[0].prompt_token_ids == expected


def test_a_torn_tail_is_reported_and_other_files_are_left_alone(tmp_path):
    first, second = chain(2)
    write(tmp_path, [first, second])
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-40])
    (tmp_path / "rewards.jsonl").write_text('{"reward": 1}\n')
    with pytest.warns(UserWarning, match="torn tail"):
        assert [codes(r) for r in streamtap.read(tmp_path)] == [[], ["record_missing"]]


def test_a_ledger_that_windows_saved_again_still_opens(tmp_path):
    records = list(chain(4, step=200))
    write(tmp_path, records)
    (file,) = tmp_path.iterdir()
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n").rstrip())
    assert list(streamtap.read(tmp_path)) == list(streamtap.read(file)) == records


def test_a_newer_format_is_refused_by_name(path):
    write(path, chain(1))
    if path.is_dir():
        (file,) = path.iterdir()
        file.write_text(file.read_text().replace('"version":1}', '"version":2}', 1))
    else:
        with closing(sqlite3.connect(path)) as database:
            database.execute("PRAGMA user_version = 2")
    for use in (streamtap.read, streamtap.Ledger):
        with pytest.raises(streamtap.Error, match="format version 2"):
            use(path)


def test_what_is_not_a_ledger_is_refused_and_left_unchanged(path):
    with pytest.raises(streamtap.Error, match="no ledger at"):
        streamtap.read(path)
    path.write_text("precious notes, and long enough to be no empty database" * 9)
    before = path.read_bytes()
    for use in (streamtap.read, streamtap.Ledger):
        with pytest.raises(streamtap.Error, match=path.name):
            use(path)
    assert path.read_bytes() == before


def test_an_empty_ledger_has_no_records(path):
    write(path, [])
    assert list(streamtap.read(path)) == []


def test_a_request_is_stored_only_as_digests(path):
    request = {"messages": [{"role": "user", "content": "my-secret"}], "user": "my-secret"}
    write(path, [record([1], [2], request=request)])
    assert not any(b"my-secret" in f.read_bytes() for f in path.parent.rglob("*") if f.is_file())
