"""`prune` on a disk with no room, which is when people run it."""

import errno
import os
import shutil
import subprocess
import sys
import warnings
from contextlib import suppress
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamtap
from tests.episodes.playing import groups, play, trained

from .stores import ROOT

MOUNT = 'mount -t tmpfs -o size=2m none "$0" && exec "$@"'


@pytest.mark.parametrize(
    ("case", "size"), [("its writer", 3000), ("another", 3000), ("another", 2)]
)
def test_on_a_small_disk_of_its_own(path, case, size):
    (disk := path.with_name("disk")).mkdir()
    mounted = ["unshare", "-rm", "sh", "-c", MOUNT, disk]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"]).returncode:
        pytest.skip("this user cannot mount a small disk")
    command = [sys.executable, "-m", "tests.ledger.full_disk", disk, path.name, case, str(size)]
    environment = os.environ | {"ROOMY": str(path.parent)}
    done = subprocess.run(
        [*mounted, *command], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr


class Killed(BaseException):
    pass


@settings(max_examples=25, deadline=None)
@given(
    st.lists(st.tuples(st.booleans(), st.sampled_from([2, 300, 4000])), min_size=1, max_size=8),
    st.integers(0, 30),
)
def test_a_file_that_is_changed_in_place_loses_nothing_to_a_kill(tmp_path_factory, plan, steps):
    def no_room_for_a_copy(name, *arguments, **options):
        if str(name).endswith("draft"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(name, *arguments, **options)

    def rename(*names):
        real_rename(*names)
        if next(renames) == steps:
            raise Killed

    def kept():
        return {r.id: trained(r) for r in streamtap.rollouts(folder) if r.group}

    with streamtap.Ledger(folder := tmp_path_factory.mktemp("runs")) as ledger:
        for number, (stays, size) in enumerate([*plan, (False, 300)]):
            play(ledger, str(number), "half-filled" if stays else None, size=size)
    cursor, expected = groups(folder, group_size=99)[-1].cursor, kept()
    real_open, real_rename, renames = os.open, os.rename, count()
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("error", streamtap.LedgerWarning)
        patch.setattr(os, "open", no_room_for_a_copy)
        with pytest.MonkeyPatch.context() as killing, suppress(Killed):
            killing.setattr(os, "rename", rename)
            streamtap.prune(folder, before=cursor)
        assert kept() == expected
        streamtap.prune(folder, before=cursor)
        assert kept() == expected and len(streamtap.rollouts(folder)) == len(expected)
