"""The suite that users get, on both stores and on a sink that should fail it."""

import pytest

from streamtap.testing import SinkSuite

from .stores import limited


class TestJsonLines(SinkSuite):
    def open(self, folder):
        return limited(folder / "runs")


class TestSqlite(SinkSuite):
    def open(self, folder):
        return limited(folder / "runs.db")


def test_the_suite_fails_a_sink_in_which_the_last_write_wins(tmp_path):
    stored = {}

    class LastWins(SinkSuite):
        def open(self, folder):
            return self

        def write(self, marks, records):
            stored.update((record.id, record) for record in (*marks, *records))

        def read(self, rollout=None):
            return stored.values()

        def close(self):
            pass

    with pytest.raises(AssertionError, match="record_missing"):
        LastWins().test_a_late_mark_does_not_hide_its_record(tmp_path)
