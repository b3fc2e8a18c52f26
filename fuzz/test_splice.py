"""Whatever the template and the conversation, a prompt that is supplied is the right one."""

import pytest
from hypothesis import event, given, reject
from hypothesis import strategies as st

import streamtap
from tests.engines.templates import FAMILIES, Turn, Unrenderable, converse, template

ROLES = st.sampled_from([["user"], ["user"], ["user", "user"], ["user", "system"], ["system"]])
SHARED = {
    "reasons": st.booleans(),
    "drops_reasoning": st.booleans(),
    "opening": st.sampled_from(["", " ", "\n", "7", "<|im_end|>", "</s>", "{"]),
}
TEXT_TURNS = st.builds(
    Turn,
    cut=st.booleans(),
    ending=st.sampled_from([".", "", "7", "3", " ", "\n", ".\n\n", '"}', "é"]),
    stop=st.sampled_from([None, None, None, "</s>", "<|wrong|>"]),
    then=ROLES,
    **SHARED,
)
TOOL_TURNS = st.builds(Turn, calls=st.integers(1, 2), then=st.just([]) | ROLES, **SHARED)


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    with streamtap.Ledger(tmp_path_factory.mktemp("splice") / "runs", strict=True) as ledger:
        yield ledger


@given(
    name=st.sampled_from(FAMILIES),
    turns=st.lists(TEXT_TURNS | TOOL_TURNS, min_size=1, max_size=4),
    system=st.booleans(),
)
def test_a_supplied_prompt_is_the_parents_ids_and_the_rest_of_the_rendering(
    ledger, name, turns, system
):
    try:
        outcomes = converse(ledger, template(name), turns, system)
    except Unrenderable:
        reject()
    for outcome in outcomes:
        event(outcome)
