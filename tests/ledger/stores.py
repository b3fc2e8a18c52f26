"""Writes and damages ledgers of both kinds."""

import sqlite3
from contextlib import closing

import streamtap


def write(path, records, **options):
    with streamtap.Ledger(path, strict=True, commit_timeout=60, **options) as ledger:
        for record in records:
            ledger.write(record)


def size_of(path):
    return sum(file.stat().st_size for file in (path.iterdir() if path.is_dir() else [path]))


def damage(path, record):
    """Change one character of a record's own line, and leave it valid JSON."""
    old = f'"kind":"record","id":"{record.id}"'
    new = old.replace('"id":"', '"id":"x')
    if path.is_dir():
        for file in path.iterdir():
            file.write_text(file.read_text().replace(old, new))
    else:
        with closing(sqlite3.connect(path)) as database, database:
            database.execute("UPDATE entries SET line = replace(line, ?, ?)", (old, new))
