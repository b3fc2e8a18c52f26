"""Fills a small disk, prunes, and checks what is left. It runs where that disk is mounted."""

import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import streamtap
from tests.episodes.playing import groups, members, play, trained


def fill(disk):
    with suppress(OSError), (disk / "filler").open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    assert shutil.disk_usage(disk).free == 0


def check(path, ledger, names, size):
    """Prune a third. The rest is whole, and the writer goes on."""
    found, third = groups(path, abandon_after=None), len(names) // 3
    assert [group.id for group in found][: len(names)] == names
    assert streamtap.prune(path, before=found[third - 1].cursor) == third
    if size < 100:  # such episodes free too little for a database's log
        (path.parent / "filler").unlink()
    play(ledger, "after")
    rest = groups(path, after=found[third - 1].cursor, abandon_after=None)
    assert [group.id for group in rest if group.id in names] == names[third:]
    assert all(trained(group.rollouts[0]) == [7, 8] for group in rest if group.id in names)
    assert members(rest)[-1] == ["after"]
    assert not {rollout.id for rollout in streamtap.rollouts(path)} & set(names[:third])


def filled_by_its_writer(disk, path, size):
    ledger, names = streamtap.Ledger(path, commit_timeout=60), []
    with suppress(streamtap.Error):
        while not ledger.lost:
            names.append(play(ledger, str(len(names)), size=size))
    fill(disk)
    check(path, ledger, names[:-1], size)


def filled_by_another(disk, path, size):
    """It was written where there was room, so nothing was set aside."""
    roomy = Path(os.environ["ROOMY"]) / f"{path.name}-{size}" / path.name
    with streamtap.Ledger(roomy) as ledger:
        names = [play(ledger, str(n), size=size) for n in range(60)]
    (shutil.copytree if roomy.is_dir() else shutil.copy)(roomy, path)
    fill(disk)
    tempfile.tempdir = str(disk)  # the cache has no room either
    check(path, streamtap.Ledger(path), names, size)


if __name__ == "__main__":
    disk, name, case, size = Path(sys.argv[1]), *sys.argv[2:]
    {"its writer": filled_by_its_writer, "another": filled_by_another}[case](
        disk, disk / name, int(size)
    )
    os._exit(0)
