"""Writes and damages ledgers of both kinds."""

import gzip
import sqlite3
from contextlib import closing

import streamtap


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
