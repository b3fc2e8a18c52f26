"""Property 6: no committed record is lost, whatever happens to the process, the disk or the files.

A crash is a copy of the files as they lie while the ledger is open, which is what a kill leaves.
"""

import gzip
import os
import shutil
import tempfile
import threading
import warnings
from itertools import count
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import streamtap
from tests.ledger.stores import caches_of, limited
from tests.records import record

CALLS = st.tuples(
    st.sampled_from("ab"), st.integers(0, 5), st.sampled_from([1, 1, 0.5, 0]), st.integers(1, 200)
)


class LedgerMachine(RuleBasedStateMachine):
    """What both stores share. Each adds its own ways to meddle with files."""

    name: str

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.folder = self.root / "0"
        self.committed = []
        self.names = map(str, count())
        self.limits = {}
        self.ledger = None
        self.store = None

    @property
    def path(self):
        return self.folder / self.name

    def open(self):
        # These few records would overflow such a queue, if a healthy disk's had a bound.
        self.store = limited(self.path, queue_bytes=1, **self.limits)
        self.ledger = streamtap.Ledger(self.store, strict=True, commit_timeout=0)

    def queue(self, rollout, parent, keep, added):
        """Its prompt shares some of an earlier one, so that prompts come to borrow from others."""
        earlier = [r for r in self.committed if r.labels["rollout"] == rollout][-1 - parent :]
        ids = [*earlier[0].prompt_token_ids, *earlier[0].choices[0].token_ids] if earlier else []
        prompt = [*ids[: int(len(ids) * keep)], len(self.committed) + 1, *range(1, added)]
        self.ledger.write(new := record(prompt, [7, added], rollout=rollout))
        self.committed.append(new)

    @rule(calls=st.lists(CALLS, min_size=1, max_size=3))
    def write(self, calls):
        for call in calls:
            self.queue(*call)
        self.ledger._flush().wait_stored()

    @rule(calls=st.lists(CALLS, min_size=2, max_size=5), close=st.booleans())
    def write_to_a_slow_disk(self, calls, close):
        """No write ends until all have been queued, and then each takes a moment."""
        all_queued, write = threading.Event(), self.store.write

        def slowly(*arguments):
            all_queued.wait()
            threading.Event().wait(0.001)
            write(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.store, "write", slowly)
            for call in calls:
                self.queue(*call)
            all_queued.set()
            self.reopen() if close else self.ledger._flush().wait_stored()

    @rule()
    def reopen(self):
        self.ledger.close()
        self.open()

    @invariant()
    def every_committed_record_is_read_once_and_unchanged(self):
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert self.read(None) == self.committed
            assert self.read("a") == [r for r in self.committed if r.labels["rollout"] == "a"]
        ours = [str(w.message) for w in caught if w.category is streamtap.LedgerWarning]
        assert all("torn tail" in message for message in ours)
        assert self.ledger.lost == 0

    def crash_into_copy(self):
        crashed = self.root / str(int(self.folder.name) + 1)
        shutil.copytree(self.folder, crashed)
        self.ledger.close()
        self.folder = crashed

    def teardown(self):
        if self.ledger is not None:
            self.ledger.close()
        shutil.rmtree(self.root)


class JsonLinesMachine(LedgerMachine):
    name = "runs"

    @initialize(size=st.sampled_from([None, 1, 4000]))
    def start(self, size):
        self.limits = {"file_bytes": size} if size else {}
        self.open()

    def read(self, rollout):
        return list(streamtap.read(self.path, rollout))

    def plain_files(self):
        """The latest first, which is the one being written."""
        files = [file for file in self.path.iterdir() if file.is_file()]
        return sorted((file for file in files if file.read_bytes()[:1] == b"{"), reverse=True)

    @rule(torn=st.integers(0, 400))
    def crash(self, torn):
        self.crash_into_copy()
        for file in self.plain_files()[:1]:  # the write that the kill interrupted
            last = (content := file.read_bytes()).splitlines()[-1]
            file.write_bytes(content + last[: min(torn, len(last) // 2)])
            os.utime(file, (0, 0))  # or each read would wait for that write to finish
        self.open()

    @precondition(lambda self: self.plain_files())
    @rule(
        which=st.sampled_from([0, 0, 1, 2]),
        way=st.sampled_from(["rotate", "replace", "compress", "copytruncate"]),
        meanwhile=st.lists(CALLS, max_size=2),
    )
    def meddle(self, which, way, meanwhile):
        """Those that copy take time, in which the writer may go on."""
        file = (files := self.plain_files())[which % len(files)]
        content, other = file.read_bytes(), self.path / f"{file.name}.{next(self.names)}"
        if way == "rotate":
            file.rename(other)
            file.touch()
            return
        other.write_bytes(gzip.compress(content) if way == "compress" else content)
        if not self.limits:  # else the writer may close it, and watch no more
            self.write(meanwhile)
        os.utime(other, (0, 0))
        {"replace": other.replace, "compress": os.unlink}.get(way, lambda f: os.truncate(f, 0))(
            file
        )
        if meanwhile:
            self.write(meanwhile[:1])

    @rule()
    def remove_the_cache(self):
        for cache in caches_of(self.path):
            shutil.rmtree(cache)


class SqliteMachine(LedgerMachine):
    name = "runs.db"

    @initialize()
    def start(self):
        # A checkpoint during a copy would make it no copy of any one moment.
        self.limits = {"rest_seconds": 600}
        self.rotated = []
        self.open()

    def read(self, rollout):
        records = [call for call in self.rotated if rollout in (None, call.labels["rollout"])]
        return records + list(streamtap.read(self.path, rollout))

    @rule(torn=st.integers(0, 400))
    def crash(self, torn):
        self.crash_into_copy()
        for file in self.folder.glob("*-wal"):  # the start of one more frame
            file.write_bytes((content := file.read_bytes()) + content[32 : 32 + torn])
        self.open()

    @rule(way=st.sampled_from(["rotate", "replace", "compress"]), call=CALLS)
    def meddle(self, way, call):
        """None of them thinks of the log."""
        other = self.root / f"other-{next(self.names)}.db"
        if way == "rotate":
            self.path.rename(other)
        else:
            shutil.copy(self.path, other)
            other.replace(self.path) if way == "replace" else self.path.unlink()
        self.write([call])
        if way != "replace":
            self.rotated += streamtap.read(other)


TestJsonLines, TestSqlite = JsonLinesMachine.TestCase, SqliteMachine.TestCase
TestJsonLines.settings = TestSqlite.settings = settings(
    max_examples=settings().max_examples // 4, stateful_step_count=12
)
