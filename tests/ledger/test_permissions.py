"""Prompt ids spell out every request, so what streamtap creates is closed to other users."""

import os
import shutil
import stat

import pytest

import streamtap
from tests.episodes.playing import groups, play

from .stores import caches_of, opened

pytestmark = pytest.mark.skipif(os.name != "posix", reason="modes are POSIX's")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def modes_in(folder):
    return {mode(file) for file in folder.rglob("*") if file.is_file() and file.stat().st_size}


def use(ledger, path):
    """Write, read and prune."""
    play(ledger), play(ledger)
    assert streamtap.prune(path, before=groups(path)[0].cursor) == 1
    play(ledger)


def test_all_of_a_new_ledger_is_closed_also_after_a_prune_and_a_rotation(path):
    with opened(path) as ledger:
        use(ledger, path)
        assert modes_in(path.parent) == {0o600}
        path.rename(path.with_name("rotated"))
        use(ledger, path)
        assert modes_in(path.parent) == {0o600}
    assert mode(path) == (0o700 if path.is_dir() else 0o600)


def test_one_that_the_user_made_keeps_its_mode_and_so_does_the_next_in_its_place(path):
    path.touch() if path.suffix else path.mkdir()
    path.chmod(made := 0o660 if path.suffix else 0o775)
    with opened(path) as ledger:
        for _ in range(2):
            use(ledger, path)
            assert mode(path) == made
            assert modes_in(path.parent) == {made if path.suffix else 0o644}
            path.rename(path.with_name("rotated")) if path.suffix else shutil.rmtree(path)


def test_a_prune_keeps_the_mode_of_each_file(tmp_path):
    with opened(tmp_path) as ledger:
        play(ledger), play(ledger)
    (file,) = tmp_path.iterdir()
    file.chmod(0o640)
    streamtap.prune(tmp_path, before=groups(tmp_path)[0].cursor)
    assert mode(file) == 0o640


def test_the_cache_of_an_open_folder_is_closed(tmp_path):
    tmp_path.chmod(0o755)
    with opened(tmp_path) as ledger:
        play(ledger)
    (cache,) = caches_of(tmp_path)
    assert (mode(cache.parent), mode(cache)) == (0o700, 0o700)
    assert {mode(file) for file in cache.glob("index.db*")} == {0o600}
