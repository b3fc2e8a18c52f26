"""The short cuts by which an export reads a ledger change nothing."""

import copy
import math
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamtap import Logprobs, Record, TokenIds
from streamtap._core.numbers import exceeds
from streamtap._core.sharing import SharedPrompts
from streamtap._core.values import decode_json

edits = st.tuples(st.integers(0, 20), st.integers(0, 1500), st.integers(0, 1500), st.integers(0, 2))


@settings(max_examples=40, deadline=None)
@given(st.lists(edits, max_size=10))
def test_no_later_prompt_changes_an_earlier_one(edits):
    shared, prompts, views = SharedPrompts(), [list(range(4200))], []
    for parent, cut, added, token in edits:
        before = prompts[parent % len(prompts)]
        prompts.append(before[: len(before) - cut * (cut % 2)] + [token] * added)
        views.append(shared.share(TokenIds(prompts[-1]).tobytes()))
    assert [view.tolist() for view in views] == prompts[1:]


def test_a_view_does_all_that_other_ids_do():
    plain = TokenIds(range(5000))
    view = SharedPrompts().share(plain.tobytes())
    uses = [
        *(len, list, hash, repr, TokenIds, TokenIds.tobytes, pickle.dumps, copy.deepcopy),
        lambda ids: (ids[5], ids[-1], ids[3:9], ids[::-7], ids.index(7), 7 in ids),
        lambda ids: (ids + [1], [1] + ids, ids + ids, ids * 2),  # noqa: RUF005
        lambda ids: (ids == plain, plain == ids, ids == list(plain), ids == plain[1:]),
    ]
    assert [use(view) for use in uses] == [use(plain) for use in uses]


@given(st.lists(st.floats(allow_nan=False) | st.sampled_from([0.0, -0.5, 1e-3]), max_size=4))
@settings(max_examples=50)
def test_exceeds_is_a_comparison_with_the_largest(values):
    assert exceeds(Logprobs(values), 1e-3) == any(value > 1e-3 for value in values)


@pytest.mark.parametrize(
    "value", [0.5, math.inf, 2**70, (1,), b"x", {"$u24": "AAAA"}, TokenIds([1])]
)
def test_a_tagged_value_in_a_field_of_any_type_is_not_taken_for_a_dict(value):
    record = Record(id="a", prompt_token_ids=TokenIds([7]), sampling={"x": value})
    assert repr(decode_json(record.to_json().encode(), Record)) == repr(record)
