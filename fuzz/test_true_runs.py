"""In any run, a token is trained on only as it truly came about, and is if the records show that.

The truth is what `runs` noted while it played the run out. It shares no code with the linker.
"""

import io
import json
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

import streamtap

from .runs import PICTURE, Token, play


@st.composite
def runs(draw, **options):
    run = play(lambda items: items[draw(st.integers(0, len(items) - 1))], **options)
    run.records = draw(st.permutations(run.records))
    return run


EVERYTHING = {"models": ["*"], "include_aborted": True, "include_media": True}


def _check_tokens(run, rows):
    trained = Counter()
    for row in rows:
        ids, rollout = row["token_ids"], row["rollout"] if run.labelled else None
        for at in (at for at, on in enumerate(row["loss_mask"]) if on):
            # Each picture is two placeholders, and a row lists those of its whole prompt.
            media = tuple(row["media"][: ids[:at].count(PICTURE) // 2])
            context = tuple(ids[:at])
            trained[Token(rollout, row["model"], media, context, ids[at], row["logprobs"][at])] += 1
        assert len({run.episode_of[call] for call in row["calls"]}) == 1
    assert not trained - Counter(run.may_train), "trained, but not so sampled and delivered"
    assert not Counter(run.must_train) - trained, "lost, though the records show it"


def _check_links(run, rollouts):
    """A turn extends its true parent, whatever the clocks say, unless that has a twin."""
    by_call = {link.call: link for rollout in rollouts for link in rollout.links}

    def words(turn):
        return json.dumps([run.labelled and turn.episode, turn.messages, turn.text])

    said = Counter(map(words, run.turns))
    for turn in run.turns:
        parent = turn.parent
        if parent and parent.plain and turn.plain and said[words(parent)] == 1:
            links = [by_call[id] for id in turn.records & by_call.keys()]
            (entering,) = [link for link in links if link.parent not in turn.records]
            assert entering.kind == "extends" and entering.parent in parent.records


@pytest.mark.filterwarnings("ignore:The samples train more than one model")
@settings(max_examples=settings().max_examples * 2)
@given(runs())
def test_each_trained_token_is_true_and_none_that_is_shown_is_lost(run):
    rollouts = streamtap.rollouts(run.records)
    _check_tokens(run, streamtap.rows(rollouts, **EVERYTHING))
    _check_links(run, rollouts)


@settings(max_examples=settings().max_examples // 2)
@given(runs(), st.sampled_from(["runs", "runs.db"]), st.randoms())
def test_the_same_holds_for_an_export_of_what_several_writers_stored(run, name, random):
    with tempfile.TemporaryDirectory() as folder:
        path, output = f"{folder}/{name}", io.StringIO()
        with ExitStack() as stack:
            options = {"strict": True, "commit_timeout": 60}
            writers = [stack.enter_context(streamtap.Ledger(path, **options)) for _ in range(2)]
            for record in run.records:
                random.choice(writers).write(record)
        streamtap.export(path, output, **EVERYTHING)
    _check_tokens(run, map(json.loads, output.getvalue().splitlines()))


ENDS = ["finished", "finished", "finished", "early", "failed", "never"]


def _store(ledger, id, calls, end):
    """Returns the calls that are the episode's. An early end comes before the last."""
    episode, own = ledger.episode(rollout=id), calls[:-1] if end == "early" else calls
    episode.reward(int(id[1:]))
    for record in (record for call in own for record in call.records):
        ledger.write(record)
    if end != "never":
        episode.finish(failed=end == "failed")
    for record in (record for call in calls[len(own) :] for record in call.records):
        ledger.write(structs.replace(record, ended_at=time.time() + 1))
    return own


def _is_spoilt(calls):
    """Its agent was left with half a reply."""
    answered = [call.question for call in calls if call.fate in ("used", "beam search")]
    return any(call.fate == "aborted" and call.question not in answered for call in calls)


def _may_seem_spoilt(calls):
    """Clocks may put an abort after the call that made it good."""
    return any(call.fate == "aborted" for call in calls)


@pytest.mark.filterwarnings("ignore:The samples train more than one model")
@given(runs(labelled=[True]), st.sampled_from(["runs", "runs.db"]), st.data())
def test_a_follower_trains_only_on_what_came_before_an_end_whose_reward_is_fair(run, name, data):
    due = {}
    with tempfile.TemporaryDirectory() as folder:
        with streamtap.Ledger(path := f"{folder}/{name}", strict=True, commit_timeout=60) as ledger:
            for number, calls in enumerate(run.episodes):
                end = data.draw(st.sampled_from(ENDS))
                own = _store(ledger, f"r{number}", calls, end)
                if end not in ("failed", "never") and not _is_spoilt(own):
                    due[f"r{number}"] = own
        groups = list(streamtap.follow(path, timeout=0, abandon_after=None))
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    assert {rollout.id for rollout in rollouts} <= due.keys()
    assert all(rollout.id == f"r{rollout.reward:g}" for rollout in rollouts)
    for group in groups:
        if group.dropped.get(group.id) == "interrupted" and _may_seem_spoilt(due.get(group.id, ())):
            del due[group.id]
    calls = [call for own in due.values() for call in own]
    may_train = [token for call in calls for token in call.tokens]
    must_train = [token for call in calls if call.provable for token in call.tokens]
    rows = streamtap.rows(rollouts, **EVERYTHING)
    _check_tokens(replace(run, may_train=may_train, must_train=must_train), rows)
