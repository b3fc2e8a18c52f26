"""A prompt that this process has just sent is not decoded again. The record must be the same."""

import json

from hypothesis import given
from hypothesis import strategies as st

import streamtap
from streamtap._wire.long_prompts import write_prompt
from tests.corpus import timeless

PLACES = ("top", "choice", "sglext", "nvext")
ENDINGS = st.lists(st.integers(0, 200_000), max_size=2)


def record_of(body):
    capture = streamtap.Capture(labels={})
    capture.feed(body)
    return timeless(capture.close())


@given(ENDINGS, st.dictionaries(st.sampled_from(PLACES), st.none() | ENDINGS, min_size=1))
def test_knowing_a_prompt_changes_no_record(sent, endings):
    """A prompt is long and has one of these endings, or for `None` is only its first id."""
    long = list(range(1000, 1600))
    choice = {"index": 0, "message": {"content": "Hi"}, "token_ids": [7], "finish_reason": "stop"}
    reply = {"object": "chat.completion", "choices": [choice]}
    for place, ending in endings.items():
        holder = {"top": reply, "choice": choice}.get(place) or reply.setdefault(place, {})
        key = "input_ids" if place == "sglext" else "prompt_token_ids"
        holder[key] = long[:1] if ending is None else long + ending
    body = json.dumps(reply, separators=(",", ":")).encode()

    plain = record_of(body)
    held = [streamtap.TokenIds(long + ending) for ending in (sent, *filter(None, endings.values()))]
    for ids in held:
        write_prompt(ids)
    assert record_of(body) == plain
