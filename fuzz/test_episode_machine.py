"""Through ends, rewards, kills, rotation and pruning, a trainer gets each episode exactly once.

It never gets an evaluation, nor an attempt that gave up its place in time.

The model is a dict of what was done to each episode. The trainer has a checkpoint, and forgets
whatever it was given after that when it is killed.
"""

import gzip
import os
import shutil
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from msgspec.structs import replace

import streamtap
from streamtap._ledger.format.marks import mark_for
from tests.episodes.playing import trained
from tests.records import record

GROUP_SIZE = 2
writers = st.integers(0, 2)
recent = st.integers(1, 4)
groups = st.sampled_from([None, "a", "a", "b"])
is_playing = precondition(lambda self: self.episodes)


@dataclass
class Model:
    group: str | None
    status: str = "open"
    tokens: list[int] = field(default_factory=list)
    context: list[int] = field(default_factory=list)
    reward: float | None = None
    has_hole: bool = False
    is_aborted: bool = False
    has_stray: bool = False
    train: bool = True
    retry: bool = False

    @property
    def takes_a_place(self):
        return self.train and not self.retry

    def flaw(self):
        flaws = {
            "episode_abandoned": self.status == "open",
            "episode_failed": self.status == "failed",
            "incomplete_rollout": self.has_hole,
            "unlabelled_call": self.has_stray,
            "interrupted": self.is_aborted,
            "no_tokens": not self.tokens,
        }
        return next((reason for reason, holds in flaws.items() if holds), None)


class EpisodeMachine(RuleBasedStateMachine):
    name = "runs"

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.path = self.root / self.name
        self.quiet = warnings.catch_warnings(action="ignore")  # of torn tails
        self.quiet.__enter__()
        self.ledgers = [self.open() for _ in range(3)]
        self.episodes, self.bystanders, self.numbers = {}, [], iter(range(1000, 10**6))
        self.checkpoint, self.has_abandoned = (None, []), False
        self.kill_the_trainer()

    def open(self):
        rotation = {} if self.path.suffix else {"max_file_bytes": 3000}
        return streamtap.Ledger(self.path, strict=True, commit_timeout=60, **rotation)

    def pick(self, age):
        return list(self.episodes.items())[-age:][0]

    # Writers

    @initialize(first=st.lists(st.tuples(writers, groups), min_size=2, max_size=4))
    def begin(self, first):
        for writer, group in first:
            self.play(writer, group)

    @rule(writer=writers, group=groups, train=st.sampled_from([True, True, False]))
    def start(self, writer, group, train):
        episode = self.ledgers[writer].episode(group=group, train=train)
        self.episodes[episode.id] = Model(group, train=train)

    @rule(writer=writers, group=groups)
    def play(self, writer, group):
        self.start(writer, group, train=True)
        self.call(writer, 1, fate="stored")
        self.end(writer, 1, failed=False)

    @is_playing
    @rule(writer=writers, age=recent, stray=st.booleans())
    def enter_a_block(self, writer, age, stray):
        name, model = self.pick(age)
        episode = self.ledgers[writer].episode(rollout=name)
        if model.status != "open" or model.context:
            with pytest.raises(streamtap.Error, match="id of its own"), episode:
                pass
            return
        with episode:
            self.call(writer, age, fate="stored")
            if stray:
                self.ledgers[writer].write(replace(record([1], [next(self.numbers)]), labels={}))
        model.status, model.has_stray = "finished", stray

    @is_playing
    @rule(writer=writers, age=recent, fate=st.sampled_from(["stored"] * 5 + ["lost", "abort"]))
    def call(self, writer, age, fate):
        """Its prompt is long and extends the last one, so that it borrows from earlier calls."""
        name, model = self.pick(age)
        token = next(self.numbers)
        prompt, finish = model.context + [token] * 70, "abort" if fate == "abort" else "stop"
        made = record(prompt, [token], finish=finish, rollout=name)
        self.ledgers[writer].write(mark_for(made) if fate == "lost" else made)
        model.context = [*prompt, token]
        if model.status == "open":
            model.has_hole |= fate == "lost"
            model.is_aborted |= fate == "abort"
            model.tokens.append(token)

    @rule(writer=writers, labels=st.sampled_from([{}, {"rollout": "labelled", "group": "a"}]))
    def call_outside_any_episode(self, writer, labels):
        self.ledgers[writer].write(made := record(range(200), [next(self.numbers)], **labels))
        self.bystanders.append(made)

    @is_playing
    @rule(writer=writers, age=recent, value=st.integers(-2, 2))
    def reward(self, writer, age, value):
        name, model = self.pick(age)
        episode = self.ledgers[writer].episode(rollout=name)
        if model.status == "open":
            episode.reward(value)
            model.reward = value
        else:
            with pytest.raises(streamtap.Error, match="has ended"):
                episode.reward(value)

    @is_playing
    @rule(writer=writers, age=recent, failed=st.sampled_from([False, False, True]))
    def end(self, writer, age, failed):
        name, model = self.pick(age)
        self.ledgers[writer].episode(rollout=name).finish(failed=failed)
        model.status = "failed" if failed or model.status == "failed" else "finished"

    @is_playing
    @rule(writer=writers, age=recent)
    def give_up_the_place(self, writer, age):
        """Only an open one: a follower may be half a step from yielding one that is over."""
        name, model = self.pick(age)
        if model.status == "open" and not self.has_abandoned:
            self.ledgers[writer].episode(rollout=name).finish(failed=True, retry=True)
            model.status, model.retry = "failed", True

    @rule(torn=st.integers(0, 200), compress=st.booleans())
    def kill_the_writers(self, torn, compress):
        """Episodes stay open, and a file ends in half a line. Then logrotate may come."""
        for ledger in self.ledgers:
            ledger.close()
        for file in sorted(self.root.glob("runs/*.jsonl"))[-1:]:
            content = file.read_bytes()
            last = content.splitlines()[-1]
            file.write_bytes(content + last[: min(torn, len(last) // 2)])
            os.utime(file, (0, 0))  # or each read would wait for that write to finish
            if compress:
                file.with_suffix(".gz").write_bytes(gzip.compress(file.read_bytes()))
                file.unlink()
        self.ledgers = [self.open() for _ in self.ledgers]

    @rule(age=recent)
    def rename_a_file(self, age):
        for file in sorted(self.root.glob("runs/*.jsonl"))[-age:][:1]:
            file.rename(file.with_name(f"{file.name}.1"))

    # The trainer

    @rule(abandon=st.sampled_from([False, False, True]))
    def kill_the_trainer(self, abandon=False):
        self.cursor, self.given = self.checkpoint[0], list(self.checkpoint[1])
        self.abandons = abandon
        self.has_abandoned |= abandon
        self.following = self.follow(GROUP_SIZE)

    def follow(self, size):
        patience = 0 if self.abandons else None
        return streamtap.follow(
            self.path, group_size=size, after=self.cursor, timeout=0, abandon_after=patience
        )

    @rule(steps=st.integers(1, 3), save=st.booleans(), prune=st.booleans())
    def train(self, steps, save, prune):
        for _ in range(steps):
            if (group := next(self.following, None)) is None:
                assert not self.due(), "a full group was not yielded"
            else:
                self.check(group, GROUP_SIZE)
        if save:
            self.checkpoint = (self.cursor, list(self.given))
        if prune and self.checkpoint[0] is not None:
            streamtap.prune(self.path, before=self.checkpoint[0])

    def due(self):
        ended = Counter(
            model.group
            for name, model in self.episodes.items()
            if model.status != "open" and name not in self.given and model.takes_a_place
            # A lost call may only be running, so its episode is waited for.
            if self.abandons or not model.has_hole
        )
        return [group for group, count in ended.items() if group is None or count >= GROUP_SIZE]

    def check(self, group, size):
        names = [*(rollout.id for rollout in group.rollouts), *group.dropped]
        assert not set(names) & set(self.given), "an episode was yielded twice"
        (shared,) = {self.episodes[name].group for name in names}
        assert (group.id, len(set(names))) == ((shared, size) if shared else (names[0], 1))
        models = {name: self.episodes[name] for name in names}
        assert all(model.takes_a_place for model in models.values())
        is_rewarded = any(model.reward is not None for model in models.values())
        for name, model in models.items():
            lacks_reward = is_rewarded and model.reward is None
            assert group.dropped.get(name) == (
                model.flaw() or ("no_reward" if lacks_reward else None)
            )
        for rollout in group.rollouts:
            model = models[rollout.id]
            assert (sorted(trained(rollout)), rollout.reward) == (model.tokens, model.reward)
        self.cursor, self.given = group.cursor, self.given + names

    def teardown(self):
        try:
            self.kill_the_trainer(abandon=True)
            for group in self.follow(1):
                self.check(group, 1)
            assert sorted(self.given) == sorted(
                name for name, model in self.episodes.items() if model.takes_a_place
            )
            if self.cursor is not None:
                streamtap.prune(self.path, before=self.cursor)
            kept = list(streamtap.read(self.path))
            assert all(made in kept for made in self.bystanders)
            assert not any(f.code == "prompt_lost" for made in kept for f in made.findings)
            left = {rollout.id: rollout for rollout in streamtap.rollouts(self.path)}
            for name, model in self.episodes.items():
                if model.status == "open":
                    assert len(left[name].records) == len(model.tokens)
                elif not model.train:
                    assert (left[name].reward, trained(left[name])) == (model.reward, [])
                elif name in left:
                    assert trained(left[name]) == []
        finally:
            for ledger in self.ledgers:
                ledger.close()
            self.quiet.__exit__(None, None, None)
            shutil.rmtree(self.root)


class SqliteMachine(EpisodeMachine):
    name = "runs.db"


TestJsonLines, TestSqlite = EpisodeMachine.TestCase, SqliteMachine.TestCase
TestJsonLines.settings = TestSqlite.settings = settings(
    max_examples=settings().max_examples // 6, stateful_step_count=25
)
