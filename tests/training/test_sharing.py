"""Prompts that share a buffer behave as if each had its own."""

import copy
import pickle

from hypothesis import given, settings
from hypothesis import strategies as st

from streamtap import TokenIds
from streamtap._core.sharing import SharedPrompts

edits = st.tuples(st.integers(0, 20), st.integers(0, 1500), st.integers(0, 1500), st.integers(0, 2))


@settings(max_examples=40, deadline=None)
@given(st.lists(edits, max_size=10))
def test_no_later_prompt_changes_an_earlier_one(edits):
    shared, prompts, views = SharedPrompts(), [list(range(1100))], []
    for parent, cut, added, token in edits:
        before = prompts[parent % len(prompts)]
        prompts.append(before[: len(before) - cut * (cut % 2)] + [token] * added)
        views.append(shared.share(TokenIds(prompts[-1]).tobytes()))
    assert [view.tolist() for view in views] == prompts[1:]


def test_a_view_does_all_that_other_ids_do():
    plain = TokenIds(range(2000))
    view = SharedPrompts().share(plain.tobytes())
    uses = [
        *(len, list, hash, repr, TokenIds, TokenIds.tobytes, pickle.dumps, copy.deepcopy),
        lambda ids: (ids[5], ids[-1], ids[3:9], ids[::-7], ids.index(7), 7 in ids),
        lambda ids: (ids + [1], [1] + ids, ids + ids, ids * 2),  # noqa: RUF005
        lambda ids: (ids == plain, plain == ids, ids == list(plain), ids == plain[1:]),
    ]
    assert [use(view) for use in uses] == [use(plain) for use in uses]
