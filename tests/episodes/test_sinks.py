import asyncio
from contextlib import suppress

import pytest

import streamtap
from streamtap.testing import SinkSuite

from .playing import call, groups, only, play, trained


class PlainSink:
    """It has the three methods of `Sink`, and none for episodes."""

    def __init__(self):
        self.records = {}

    def write(self, marks, records):
        marks = {mark.id: mark for mark in marks}
        self.records = marks | self.records | {record.id: record for record in records}

    def read(self, rollout=None):
        return [r for r in self.records.values() if rollout in (None, r.labels.get("rollout"))]

    def close(self):
        pass


class SinkWithEpisodes(PlainSink):
    episodes = ()

    def write_episodes(self, entries):
        self.episodes += tuple(entries)

    def read_episodes(self):
        return self.episodes


class TestSinkWithEpisodes(SinkSuite):
    def setup_method(self):
        self.sink = SinkWithEpisodes()

    def open(self, folder):
        return self.sink


def test_a_plain_sink_keeps_working_and_episode_says_why_it_cannot():
    with streamtap.Ledger(sink := PlainSink()) as ledger:
        with pytest.raises(streamtap.Error, match="episodes"):
            ledger.episode()
        call(ledger, 5, rollout="r")
    assert (only(sink).status, trained(only(sink))) == (None, [5])
    with pytest.raises(streamtap.Error, match="cannot hold episodes"):
        streamtap.follow(sink)


def test_a_sink_with_episodes_is_read_and_followed_but_not_pruned():
    with streamtap.Ledger(sink := SinkWithEpisodes()) as ledger:
        play(ledger, "r", failed=True)
    assert only(sink).status == only(list(streamtap.read(sink))).status == "failed"
    (group,) = groups(sink)
    with pytest.raises(streamtap.Error, match="not on your own Sink"):
        streamtap.prune(sink, before=group.cursor)


class FullDisk(SinkWithEpisodes):
    is_full = False

    def write(self, marks, records):
        self._check()
        super().write(marks, records)

    def write_episodes(self, entries):
        self._check()
        super().write_episodes(entries)

    def _check(self):
        if self.is_full:
            raise OSError("no space left")


def test_a_call_that_was_lost_with_its_mark_makes_its_episode_incomplete():
    ledger = streamtap.Ledger(sink := FullDisk(), commit_timeout=60)
    with ledger.episode(rollout="r"):
        sink.is_full = True
        call(ledger, 5)
        sink.is_full = False
    with pytest.raises(streamtap.Error, match="1 record was lost"):
        ledger.close()
    assert groups(sink)[0].dropped == {"r": "incomplete_rollout"}


def test_an_end_that_failed_can_be_repeated_and_keeps_a_reward_that_was_not_waited_for():
    ledger = streamtap.Ledger(sink := FullDisk())
    episode = ledger.episode()

    async def main():
        async with episode:
            sink.is_full = True
            episode.reward(1)

    with pytest.raises(streamtap.Error, match="no space left"):
        asyncio.run(main())
    assert only(sink).status == "open"
    sink.is_full = False
    episode.finish()
    with suppress(streamtap.Error):
        ledger.close()
    assert (only(sink).status, only(sink).reward) == ("finished", 1)
