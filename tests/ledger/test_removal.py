"""Taking entries out, as `prune` does, beside a writer and a reader."""

import pytest

import streamtap
from streamtap._ledger.removal import remove
from tests.records import chain

from .stores import compress, opened, size_of, write, write_to

pytestmark = pytest.mark.filterwarnings("error::streamtap.LedgerWarning")

OLD, KEPT = (list(chain(8, step=3000, rollout=name)) for name in ("old", "kept"))
MIXED = [call for pair in zip(OLD, KEPT, strict=True) for call in pair]


def test_it_frees_the_space_and_keeps_the_rest(path):
    write(path, MIXED)
    before = size_of(path)
    assert remove(path, lambda head: head.rollout == "old") > before / 3
    assert size_of(path) < 2 * before / 3 and list(streamtap.read(path)) == KEPT


def test_kept_and_later_calls_never_borrow_from_what_is_gone(path):
    gone = {call.id for call in OLD[:4]}
    with opened(path) as ledger:
        write_to(ledger, OLD[:6])
        remove(path, lambda head: head.id in gone)
        write_to(ledger, OLD[6:])
    assert list(streamtap.read(path)) == list(streamtap.read(path, "old")) == OLD[4:]


@pytest.mark.parametrize("rollout", [None, "kept"])
def test_a_reader_beside_it_misses_nothing_that_is_kept(path, rollout):
    write(path, MIXED, **{} if path.suffix else {"max_file_bytes": 100_000})
    first = next(reading := streamtap.read(path, rollout))
    remove(path, lambda head: head.rollout == "old")
    assert [call for call in (first, *reading) if call.labels["rollout"] == "kept"] == KEPT


def test_it_takes_nothing_from_the_next_database_if_this_one_is_rotated(tmp_path):
    def rotate_at_the_last_entry(head):
        if (head.kind, head.id) == ("record", OLD[1].id):
            path.rename(tmp_path / "step1.db")
            write(path, KEPT[:2])
        return head.rollout == "old"

    write(path := tmp_path / "runs.db", OLD[:2])
    remove(path, rotate_at_the_last_entry)
    assert list(streamtap.read(path)) == KEPT[:2]


def test_a_compressed_file_stays_compressed(tmp_path):
    write(tmp_path, MIXED)
    file = compress(*tmp_path.glob("*.jsonl"))
    remove(tmp_path, lambda head: head.rollout == "old")
    assert file.read_bytes()[:2] == b"\x1f\x8b" and list(streamtap.read(tmp_path)) == KEPT


@pytest.mark.parametrize("step", ["os.fsync", "streamtap._ledger.removal.sync_folder"])
def test_one_that_is_cut_off_loses_nothing_and_the_next_finishes(tmp_path, monkeypatch, step):
    write(tmp_path, MIXED)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(step, lambda _: 1 / 0)
        remove(tmp_path, lambda head: head.rollout == "old")
    assert list(streamtap.read(tmp_path, "kept")) == KEPT
    remove(tmp_path, lambda head: head.rollout == "old")
    assert list(streamtap.read(tmp_path)) == KEPT
