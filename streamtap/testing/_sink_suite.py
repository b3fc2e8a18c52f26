"""The tests that every `Sink` has to pass, the two built-in ones included."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import closing
from math import inf, nan
from pathlib import Path

from .._core.errors import UsageError
from .._core.packed import Logprobs, TokenIds
from .._core.record import Alternative, Choice, Extra, Finding, Record, RoutedExperts, WeightSpan
from .._ledger import Ledger, Sink
from .._ledger.format.marks import mark_for
from .._ledger.sink import EpisodeSink
from .._training import follow


class SinkSuite(ABC):
    """Subclass this under a name that starts with `Test`, define `open`, and run pytest."""

    @abstractmethod
    def open(self, folder: Path) -> Sink:
        """A sink for this folder, which is new for each test. Twice gives the same storage."""

    def test_every_value_comes_back_after_reopening(self, tmp_path: Path) -> None:
        self._write(tmp_path, [], [_awkward()])
        _expect(self._read(tmp_path), [_awkward()])

    def test_a_mark_stands_for_a_call_until_its_record_comes(self, tmp_path: Path) -> None:
        first, second = _plain("a"), _plain("b")
        self._write(tmp_path, [mark_for(first), mark_for(second)], [])
        _expect(self._read(tmp_path), [mark_for(first), mark_for(second)])
        self._write(tmp_path, [], [second])
        _expect(self._read(tmp_path), [mark_for(first), second])

    def test_a_late_mark_does_not_hide_its_record(self, tmp_path: Path) -> None:
        self._write(tmp_path, [], [_plain("a")])
        self._write(tmp_path, [mark_for(_plain("a"))], [])
        _expect(self._read(tmp_path), [_plain("a")])

    def test_writing_again_makes_no_duplicate(self, tmp_path: Path) -> None:
        for _ in range(2):
            self._write(tmp_path, [mark_for(_plain("a"))], [_plain("a")])
        _expect(self._read(tmp_path), [_plain("a")])

    def test_one_rollout_can_be_read_alone(self, tmp_path: Path) -> None:
        ours, hole = _plain("a", rollout="7"), mark_for(_plain("b", rollout="7"))
        self._write(tmp_path, [hole], [ours, _plain("c", rollout="77"), _plain("d")])
        _expect(self._read(tmp_path, "7"), [ours, hole])
        _expect(self._read(tmp_path, "8"), [])

    def test_a_write_is_stored_before_the_sink_is_closed(self, tmp_path: Path) -> None:
        with closing(self.open(tmp_path)) as sink:
            sink.write([], [_plain("a")])
            _expect(sink.read(None), [_plain("a")])
            _expect(self._read(tmp_path), [_plain("a")])

    def test_a_ledger_can_write_on_its_thread_while_others_read(self, tmp_path: Path) -> None:
        records = [_plain(f"{number:03}") for number in range(50)]
        sink = self.open(tmp_path)
        with Ledger(sink, strict=True, commit_timeout=60) as ledger:
            writers = [threading.Thread(target=ledger.write, args=[record]) for record in records]
            for writer in writers:
                writer.start()
            while any(writer.is_alive() for writer in writers):
                ids = [record.id for record in sink.read(None)]
                assert len(ids) == len(set(ids)), "a call was read twice"
        _expect(self._read(tmp_path), records)

    def test_it_holds_episodes_or_episode_says_that_it_cannot(self, tmp_path: Path) -> None:
        sink = self.open(tmp_path)
        with Ledger(sink, strict=True, commit_timeout=60) as ledger:
            try:
                ledger.episode(rollout="open")
            except UsageError:
                assert not isinstance(sink, EpisodeSink), "it has the methods for episodes"
                return
            for name in ("b", "c", "a"):
                with ledger.episode(rollout=name, group="\ud83e'\"") as episode:
                    ledger.write(_plain(name, rollout=name))
                    episode.reward(0.5)
        with closing(self.open(tmp_path)) as sink:
            (group,) = follow(sink, group_size=3, timeout=0)
            found = [(one.id, one.reward, len(one.records)) for one in group.rollouts]
            assert found == [("b", 0.5, 1), ("c", 0.5, 1), ("a", 0.5, 1)], f"followed {found}"
            again = list(follow(sink, group_size=1, timeout=0, after=group.cursor))
            assert not again, "episodes must be read in the same order each time"

    def _write(self, folder: Path, marks: list[Record], records: list[Record]) -> None:
        with closing(self.open(folder)) as sink:
            sink.write(marks, records)

    def _read(self, folder: Path, rollout: str | None = None) -> list[Record]:
        with closing(self.open(folder)) as sink:
            return list(sink.read(rollout))


def _expect(found: Iterable[Record], expected: list[Record]) -> None:
    """In any order, and as text, since NaN equals nothing."""
    got, wanted = sorted(map(repr, found)), sorted(map(repr, expected))
    assert got == wanted, f"read {got}, but expected {wanted}"


def _plain(id: str, **labels: str) -> Record:
    choice = Choice(
        index=0,
        prompt_token_ids=TokenIds([3]),
        token_ids=TokenIds([4, 5]),
        verdict="exact",
        finish_reason="stop",
    )
    return Record(id=id, labels=labels, status="complete", choices=(choice,), started_at=1.5)


def _awkward() -> Record:
    choice = Choice(
        index=0,
        text='a lone \ud83e, a NUL \0, a line\u2028end\n and "quotes"',
        extras=(Extra("other", {"big": 2**80, "$key": [None, -inf]}),),
        token_ids=TokenIds([0, 2**31 - 1, 7, 8]),
        logprobs=Logprobs([nan, -inf, -0.0, -1.2345678901234567e-300]),
        tokens=("\udc00", "", "é", "x"),
        top_logprobs=((Alternative("a", nan, 1),), (), (), (Alternative(None, -inf),)),
        weight_versions=(WeightSpan("v1", 0, 4),),
        prompt_token_ids=TokenIds(range(300)),
        routed_experts=RoutedExperts(b"\0\xff", "uint8", (2,)),
    )
    return Record(
        id="awkward",
        labels={"rollout": "\ud83e'\""},
        choices=(choice,),
        findings=(Finding("code", "message", 0, 1, 2),),
        prompt_token_ids=choice.prompt_token_ids,
        sampling={"temperature": 1.0, "seed": 2**64},
        started_at=1798168326.123456,
    )
