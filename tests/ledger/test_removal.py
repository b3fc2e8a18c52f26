"""Taking entries out, as `prune` does, beside a writer and a reader."""

import pytest

import streamtap
from streamtap._ledger.removal import pruner_of
from tests.records import chain

from .stores import compress, opened, size_of, write, write_to

pytestmark = pytest.mark.filterwarnings("error::streamtap.LedgerWarning")

OLD, KEPT = (list(chain(8, step=3000, rollout=name)) for name in ("old", "kept"))
MIXED = [call for pair in zip(OLD, KEPT, strict=True) for call in pair]


def remove(path, calls):
    with pruner_of(path) as pruner:
        pruner.remove({"old": {call.id for call in calls}})


def test_it_frees_the_space_and_keeps_the_rest(path):
    write(path, MIXED)
    before = size_of(path)
    remove(path, OLD)
    assert size_of(path) < 2 * before / 3 and list(streamtap.read(path)) == KEPT


def test_kept_and_later_calls_never_borrow_from_what_is_gone(path):
    with opened(path) as ledger:
        write_to(ledger, OLD[:6])
        remove(path, OLD[:4])
        write_to(ledger, OLD[6:])
    assert list(streamtap.read(path)) == list(streamtap.read(path, "old")) == OLD[4:]


@pytest.mark.parametrize("rollout", [None, "kept"])
def test_a_reader_beside_it_misses_nothing_that_is_kept(path, rollout):
    write(path, MIXED, **{} if path.suffix else {"max_file_bytes": 100_000})
    first = next(reading := streamtap.read(path, rollout))
    remove(path, OLD)
    assert [call for call in (first, *reading) if call.labels["rollout"] == "kept"] == KEPT


def test_it_takes_nothing_from_the_next_database_if_this_one_is_rotated(tmp_path):
    write(path := tmp_path / "runs.db", OLD[:2])
    with pruner_of(path) as pruner:
        path.rename(tmp_path / "step1.db")
        write(path, KEPT[:2])
        pruner.remove({"old": {call.id for call in OLD}})
    assert list(streamtap.read(path)) == KEPT[:2]


def test_a_compressed_file_stays_compressed(tmp_path):
    write(tmp_path, MIXED)
    file = compress(*tmp_path.glob("*.jsonl"))
    remove(tmp_path, OLD)
    assert file.read_bytes()[:2] == b"\x1f\x8b" and list(streamtap.read(tmp_path)) == KEPT


@pytest.mark.parametrize("steps", [0, 1], ids=["after the copy", "after its rename"])
def test_one_that_is_cut_off_loses_nothing_and_the_next_finishes(tmp_path, monkeypatch, steps):
    write(tmp_path, MIXED)
    left = iter(range(steps, -1, -1))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("os.fsync", lambda _: 1 / next(left))
        remove(tmp_path, OLD)
    assert list(streamtap.read(tmp_path, "kept")) == KEPT
    remove(tmp_path, OLD)
    assert list(streamtap.read(tmp_path)) == KEPT
