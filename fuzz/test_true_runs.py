"""In any run, a token is trained on only as it truly came about, and is if the records show that.

The truth is what `runs` noted while it played the run out. It shares no code with the linker.
"""

import io
import json
import tempfile
from collections import Counter
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamtap

from .runs import PICTURE, Token, play


@st.composite
def runs(draw):
    run = play(lambda options: options[draw(st.integers(0, len(options) - 1))])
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
