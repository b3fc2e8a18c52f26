import pytest

import streamtap
from streamtap.testing import StubReply
from tests.ledger.test_failures import StalledSink

from .agent import ask, said, system, thinking, user

HI, MORE = user("Hi"), user("More")
ECHO = [HI, said("Yes."), MORE]


@pytest.fixture
def ledger(path):
    with streamtap.Ledger(path, strict=True, commit_timeout=60) as ledger:
        ledger.path = path
        yield ledger


@pytest.mark.parametrize("key", ["messages", "input"])
def test_the_parents_ids_come_back_though_its_reasoning_was_left_out(ledger, key):
    parent = ask([HI], thinking("Yes.", "Let me think"))
    with streamtap.Ledger(ledger.path) as another_writer:
        assert ledger.prefix({key: ECHO}, rollout="r").reason == "parent_not_found"
        another_writer.write(parent)
    prefix = ledger.prefix({key: ECHO}, rollout="r")
    assert prefix.token_ids == [*parent.prompt_token_ids, *parent.choices[0].token_ids]
    assert (prefix.parent, prefix.new_items) == (parent.id, [MORE])
    assert not ledger.prefix({key: ECHO}, rollout="other")


def test_a_record_that_is_still_queued_counts():
    with streamtap.Ledger(sink := StalledSink(), commit_timeout=0) as ledger:
        ledger.write(ask([HI], "Yes."))
        with streamtap.labels(rollout="r"):
            found, stored = ledger.prefix({"messages": ECHO}), sink.read()
        sink.gate.set()
    assert found and not stored


def test_a_response_id_finds_its_own_rollout(ledger):
    ledger.write(parent := ask([HI]))
    request = {"previous_response_id": parent.response_id, "input": [MORE]}
    assert ledger.prefix(request).parent == parent.id


@pytest.mark.parametrize(
    ("replies", "messages", "reason"),
    [
        (["Yes."], [HI], "first_turn"),
        (["Yes."], [system("new"), *ECHO], "system_prompt_changed"),
        (["Yes."], [user("Ho"), *ECHO[1:]], "history_edited"),
        ([StubReply("Yes.", fault="drop")], ECHO, "parent_not_exact"),
        ([thinking("Yes.", "a"), thinking("Yes.", "b")], ECHO, "parent_ambiguous"),
    ],
)
def test_any_doubt_gives_nothing_but_the_reason(ledger, replies, messages, reason):
    for reply in replies:
        ledger.write(ask([HI], reply))
    prefix = ledger.prefix({"messages": messages}, rollout="r")
    assert (bool(prefix), prefix.token_ids, prefix.reason) == (False, None, reason)
