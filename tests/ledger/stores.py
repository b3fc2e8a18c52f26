"""Writes and damages ledgers of both kinds."""

import gzip
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

import streamtap
from streamtap._ledger.ledger import store_at
from streamtap._ledger.sink_store import SinkStore
from streamtap._ledger.store import Limits


def limited(where, **limits):
    """The store of a path or a sink, with other limits. A `Ledger` takes it in their place."""
    if isinstance(where, Path):
        return store_at(where, Limits(**limits))
    return SinkStore(where, Limits(**limits))


def opened(path, **options):
    return streamtap.Ledger(path, **{"strict": True, "commit_timeout": 60} | options)


def write(path, records, **options):
    with opened(path, **options) as ledger:
        write_to(ledger, records)


def write_to(ledger, records):
    for record in records:
        ledger.write(record)


def compress(file, coding=gzip):
    """As the `gzip` command does: the file is replaced by one with a longer name."""
    packed = file.with_name(f"{file.name}.packed")
    packed.write_bytes(coding.compress(file.read_bytes()))
    file.unlink()
    return packed


def size_of(path):
    return sum(file.stat().st_size for file in (path.rglob("*") if path.is_dir() else [path]))


def damage(path, record):
    """Change one character of a record's own line, and leave it valid JSON."""
    old = f'"kind":"record","id":"{record.id}"'
    new = old.replace('"id":"', '"id":"x')
    if path.is_dir():
        for file in path.glob("*.jsonl"):
            file.write_text(file.read_text().replace(old, new))
    else:
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE entries SET line = replace(line, ?, ?)", (old, new))


ROOT = Path(__file__).parents[2]


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done


def program(text, path):
    opening = (
        "import os, sys, streamtap\nfrom tests.records import chain, record\npath = sys.argv[1]"
    )
    return python("-c", f"{opening}\n{text}", path)


def bytes_read():
    """By this process, so far."""
    if not (counters := Path("/proc/self/io")).exists():
        pytest.skip("this system does not count what a process reads")
    return int(counters.read_text().split()[1])


def caches_of(folder):
    links = Path(tempfile.gettempdir()).glob("streamtap-*/*/ledger")
    return [link.parent for link in links if link.readlink() == folder]
