"""Which files of a folder are read, and that nothing else is skipped in silence."""

import bz2
import gzip
import lzma
import shutil
import tempfile
import warnings
from pathlib import Path

import pytest
import zstandard

import streamtap
from tests.records import chain, record

from .stores import compress, program, write

CALLS = list(chain(6, step=200, rollout="7"))


def read(path, rollout=None):
    """The records, and the warnings as one text."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        records = list(streamtap.read(path, rollout))
    assert all(warning.category is streamtap.LedgerWarning for warning in caught)
    return records, "\n".join(str(warning.message) for warning in caught)


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "runs", CALLS)
    return tmp_path / "runs"


@pytest.mark.parametrize("coding", [gzip, bz2, lzma, zstandard])
def test_a_compressed_file_is_known_by_its_content(folder, coding):
    file = compress(*folder.iterdir(), coding).rename(folder / "monday")
    assert read(folder) == read(folder, "7") == read(file) == (CALLS, "")
    assert streamtap.audit(folder).calls == 6


def test_files_are_read_in_the_order_they_were_written_whatever_their_names(tmp_path):
    write(tmp_path, CALLS, max_file_bytes=1)
    for age, file in enumerate(sorted(tmp_path.iterdir(), reverse=True)):
        file.rename(tmp_path / f"ledger.{age}")
    assert read(tmp_path) == read(tmp_path, "7") == (CALLS, "")


def test_a_file_and_its_copies_count_once(folder):
    (file,) = folder.iterdir()
    (folder / "a-part").write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:4]))
    compress(shutil.copy(file, folder / "backup"))
    shutil.copy(file, folder / "twin")
    assert read(folder) == read(folder, "7") == (CALLS, "")
    assert streamtap.audit(folder).calls == 6


def cut_short(folder, other):
    (folder / "odd").write_bytes(gzip.compress(next(other.iterdir()).read_bytes())[:40])


def in_a_subfolder(folder, other):
    shutil.copytree(other, folder / "odd" / "deeper")


def archived(kind):
    return lambda folder, other: shutil.make_archive(folder / "odd", kind, other)


def misnamed(folder, other):
    (folder / f"{next(other.iterdir()).name}.odd").write_bytes(b"\x85\x02 encrypted")


@pytest.mark.parametrize(
    "add",
    [
        *(cut_short, in_a_subfolder, archived("zip"), archived("gztar"), misnamed),
        lambda folder, other: write(folder / "odd.db", [record([1], [2])]),
        lambda folder, other: (folder / "odd").symlink_to(folder / "unmounted"),
    ],
)
def test_what_may_hold_records_and_is_not_read_is_reported(folder, add):
    write(other := folder.parent / "other", [record([1], [2], rollout="7")])
    add(folder, other)
    for records, said in (read(folder), read(folder, "7")):
        assert records == CALLS and said.count("odd") == 1
    summary = streamtap.audit(folder)
    assert summary.calls == 6 and "odd" in repr(summary)


FORBIDDEN = """
import os, pathlib, warnings
list(streamtap.read(path, "7"))
min(pathlib.Path(path).iterdir()).chmod(0)
if os.getuid() == 0:
    os.seteuid(1)
for rollout in (None, "7"):
    with warnings.catch_warnings(record=True, action="always") as caught:
        print(len(list(streamtap.read(path, rollout))))
    print(sum("Permission denied" in str(warning.message) for warning in caught))
"""


def test_a_file_that_is_indexed_but_forbidden_is_reported():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        write(folder, CALLS)
        write(folder, [record([1], [2], rollout="7")])
        assert program(FORBIDDEN, folder).stdout.split() == ["1"] * 4


def test_a_compressed_file_that_is_cut_gives_what_it_can(folder):
    file = compress(*folder.iterdir())
    file.write_bytes(file.read_bytes()[:-200])
    for records, said in (read(folder), read(folder, "7")):
        assert records[:4] == CALLS[:4] and "cut short" in said


def test_what_is_plainly_something_else_is_left_in_peace(folder):
    (folder / "checkpoints").mkdir()
    (folder / "checkpoints" / "model.pt").write_bytes(b"PK\3\4 weights")
    (folder / "train.log.gz").write_bytes(gzip.compress(b"step 1\n" * 100))
    (folder / "empty").touch()
    assert read(folder) == (CALLS, "")


def test_a_folder_of_runs_is_refused_with_their_names(folder):
    with pytest.raises(streamtap.Error, match=r"(?s)no ledger files.*runs: skipped"):
        streamtap.read(folder.parent)
