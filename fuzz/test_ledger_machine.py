"""Property 6: through writes, crashes, torn tails and reopening, no committed record is lost.

A crash is a copy of the files as they lie while the ledger is open, which is what a kill leaves.
"""

import os
import shutil
import tempfile
import warnings
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import streamtap
from tests.records import record


class LedgerMachine(RuleBasedStateMachine):
    name = "runs"

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.folder = self.root / "0"
        self.committed = []
        self.open()

    def open(self):
        self.ledger = streamtap.Ledger(self.folder / self.name, strict=True, commit_timeout=60)

    @rule(
        rollout=st.sampled_from("ab"),
        parent=st.integers(0, 5),
        keep=st.sampled_from([1, 1, 0.5, 0]),
        added=st.integers(1, 200),
    )
    def write(self, rollout, parent, keep, added):
        """Its prompt shares some of an earlier one, so that prompts come to borrow from others."""
        earlier = [r for r in self.committed if r.labels["rollout"] == rollout][-1 - parent :]
        ids = [*earlier[0].prompt_token_ids, *earlier[0].choices[0].token_ids] if earlier else []
        prompt = ids[: int(len(ids) * keep)] + [len(self.committed)] * added
        self.ledger.write(new := record(prompt, [7, added], rollout=rollout))
        self.committed.append(new)

    @rule()
    def reopen(self):
        self.ledger.close()
        self.open()

    @rule(torn=st.integers(0, 400))
    def crash(self, torn):
        crashed = self.root / str(int(self.folder.name) + 1)
        shutil.copytree(self.folder, crashed)
        self.ledger.close()
        self.folder = crashed
        # The write that the kill interrupted: the start of one more line, or of one more frame.
        for file in [*sorted(crashed.rglob("*.jsonl"))[-1:], *crashed.glob("*-wal")]:
            content = file.read_bytes()
            last = content.splitlines()[-1:] if file.suffix == ".jsonl" else [content[32:]]
            file.write_bytes(content + b"".join(last)[: min(torn, len(b"".join(last)) // 2)])
            os.utime(file, (0, 0))  # or each read would wait for that write to finish
        self.open()

    @invariant()
    def every_committed_record_is_read_once_and_unchanged(self):
        with warnings.catch_warnings(action="ignore"):  # of torn tails
            assert list(streamtap.read(self.folder / self.name)) == self.committed
            only_a = [r for r in self.committed if r.labels["rollout"] == "a"]
            assert list(streamtap.read(self.folder / self.name, rollout="a")) == only_a

    def teardown(self):
        self.ledger.close()
        shutil.rmtree(self.root)


class SqliteMachine(LedgerMachine):
    name = "runs.db"


TestJsonLines, TestSqlite = LedgerMachine.TestCase, SqliteMachine.TestCase
TestJsonLines.settings = TestSqlite.settings = settings(
    max_examples=settings().max_examples // 4, stateful_step_count=20
)
