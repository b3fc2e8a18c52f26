import pytest

import streamtap
from streamtap.testing import StubEngine, StubReply
from tests.corpus import CASES, capture
from tests.engines.calls import MESSAGES, RESPONSES
from tests.records import chain, record

from .agent import ask, called, links, looking, result, said, system, thinking, user

ROOT, EXTENDS = ("root", None, None), ("extends", 0, None)
HI, MORE = user("Hi"), user("More")
TOOLS = [{"type": "function", "function": {"name": "look"}}]


def recorded(prefix):
    cases = [case for name, case in CASES.items() if name.startswith(prefix)]
    (rollout,) = streamtap.rollouts(capture(case.body, request=case.request) for case in cases)
    return [(link.kind, link.diverges_at, link.cause) for link in rollout.links[1:]]


def test_recorded_conversations_link_as_their_notes_say():
    assert recorded("vllm-conv-extends") == [("extends", None, None)] * 2
    drifts = [("drifted", 28, "retokenised"), ("drifted", 69, "arguments_reserialised")]
    assert recorded("vllm-conv-drifts") == drifts
    assert recorded("llamacpp-conversation") == [("unproven", None, None)] * 2


class TestTheParentIsFoundAndDriftExplained:
    @pytest.mark.parametrize(
        ("reply", "echo", "cause"),
        [
            (thinking("Yes.", "Let me think"), [said("Yes."), MORE], "reasoning_dropped"),
            (thinking("Yes.", "a"), [said("Yes.", reasoning="b"), MORE], "reasoning_changed"),
            (
                looking('{"b":1.0,"a":2}'),
                [called('{"a": 2, "b": 1}'), result()],
                "arguments_reserialised",
            ),
            (" Yes.\n", [said("Yes."), MORE], "whitespace_changed"),
            (StubReply(token_ids=list(b"Hello")), [said("Hello"), MORE], "retokenised"),
        ],
    )
    def test_when_the_echo_differs(self, reply, echo, cause):
        assert links(ask([HI], reply), ask([HI, *echo])) == [ROOT, ("drifted", 0, cause)]

    def test_at_the_first_id_that_differs(self):
        first = ask([HI], StubReply(token_ids=[*StubEngine.encode("The"), *b" fox"]))
        (rollout,) = streamtap.rollouts([first, ask([HI, said("The fox"), MORE])])
        assert rollout.links[1].diverges_at == len(first.prompt_token_ids) + 1

    def test_when_the_setup_or_the_history_changes(self):
        first, echo = ask([system("a"), HI]), [said("Fine."), MORE]
        for second, cause in [
            (ask([system("b"), HI, *echo]), "system_prompt_changed"),
            (ask([system("a"), HI, *echo], tools=TOOLS), "tools_changed"),
            (ask([system("a"), user("Ho"), *echo]), "history_edited"),
        ]:
            assert links(first, second)[1] == ("drifted", 0, cause)

    def test_when_tool_call_ids_are_rewritten(self):
        first = ask([HI], looking('{"a": 1}'))
        assert links(first, ask([HI, called('{"a": 1}', "new"), result(id="new")]))[1] == EXTENDS

    def test_when_a_thinking_block_is_echoed_and_cache_markers_move(self):
        marked = [{"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}]
        first = ask([user(marked)], thinking("Yes.", "hm"), path=MESSAGES)
        block = {"type": "thinking", "thinking": "hm", "signature": "x"}
        second = ask(
            [HI, said([block, {"type": "text", "text": "Yes."}]), user(marked)], path=MESSAGES
        )
        assert links(first, second)[1] == ("unproven", 0, None)

    def test_when_the_only_turn_is_a_custom_tool_call(self):
        item = {"type": "custom_tool_call", "call_id": "c", "name": "sh", "input": "ls -l"}
        reply = b'{"status":"completed","output":[%b]}' % str(item).replace("'", '"').encode()
        output = {"type": "custom_tool_call_output", "call_id": "c", "output": "a"}
        first = capture(reply, request={"input": "Hi"})
        assert links(first, capture(reply, request={"input": [HI, item, output]}))[1][:2] == (
            "unproven",
            0,
        )

    def test_across_dialects(self):
        first = ask([HI], path=RESPONSES)
        second = ask([HI, said("Fine."), MORE], "Good.")
        third = ask([HI, said("Fine."), MORE, said("Good."), MORE], path=MESSAGES)
        assert links(first, second, third) == [ROOT, EXTENDS, ("unproven", 1, None)]


def test_few_shot_turns_do_not_orphan_a_first_call():
    shots = [user("1+1"), said("2"), user("2+2")]
    calls = ask(shots, "4"), ask([*shots, said("4"), MORE]), ask(shots, "four")
    assert links(*calls) == [ROOT, EXTENDS, ROOT]


def test_retries_that_differ_only_in_reasoning_are_told_apart_by_their_tokens():
    retries = [ask([HI], thinking("Yes.", reasoning)) for reasoning in ("one", "two")]
    kept = ask([HI, said("Yes.", reasoning="two"), MORE])
    dropped = ask([HI, said("Yes."), MORE])
    assert links(*retries, kept, dropped)[2:] == [
        ("extends", 1, None),
        ("unresolved", None, "parent_ambiguous"),
    ]


def test_a_turn_that_no_call_produced_is_unresolved():
    calls = ask([HI]), ask([HI, said("Never said."), MORE])
    assert links(*calls)[1] == ("unresolved", None, "parent_not_found")


def test_a_parent_that_lost_a_token_proves_nothing():
    calls = ask([HI], StubReply("Fine.", fault="drop")), ask([HI, said("Fine."), MORE])
    assert links(*calls)[1] == ("unproven", 0, None)


def test_forks_name_the_choice_that_they_continue():
    first = ask([HI], ["Left.", "Right."], n=2)
    forks = [ask([HI, said(text), MORE]) for text in ("Right.", "Left.")]
    (rollout,) = streamtap.rollouts([first, *forks])
    assert [(link.parent, link.parent_choice) for link in rollout.links[1:]] == [
        (first.id, 1),
        (first.id, 0),
    ]


def test_a_sub_agent_and_a_summary_are_roots_and_a_kept_turn_is_a_drift():
    text = "A reply that is long enough to know again."
    first, helper = ask([system("lead"), HI], text), ask([system("helper"), user("Look")])
    summary = ask([system("lead"), user("So far: greetings")])
    compacted = ask([system("lead"), user("Earlier: greetings"), said(text), MORE])
    expected = [ROOT, ROOT, ROOT, ("drifted", 0, "history_edited")]
    assert links(first, helper, summary, compacted) == expected


def test_previous_response_id_names_the_parent():
    first = record([1], [2], request={"input": "Hi"}, rollout="r")  # its response id is c1

    def second(prompt, parent):
        return record(
            prompt, [9], request={"input": "More", "previous_response_id": parent}, rollout="r"
        )

    assert links(first, second([1, 2, 3], "c1"))[1] == EXTENDS
    assert links(first, second([1, 3], "c1"))[1][:2] == ("drifted", 0)
    assert links(first, second([5], "gone"))[1] == ("unresolved", None, "parent_not_found")


def test_unlabelled_calls_are_grouped_by_their_links_in_any_order():
    a, b = list(chain(3, start=10)), list(chain(2, start=20))
    found = streamtap.rollouts([b[1], a[2], a[0], b[0], a[1], a[1]])
    assert [rollout.records for rollout in found] == [a, b]
    assert [len(rollout.samples()) for rollout in found] == [1, 1]


def test_labels_keep_rollouts_apart_whatever_their_tokens_say():
    assert links(record([1], [2], rollout="a"), record([1, 2, 3], [4], rollout="b")) == [ROOT] * 2


class TestThroughAProxy:
    def sides(self, conversation, served, sampled, exchange):
        """The proxy serves Messages, which has no ids."""
        labels = {"exchange": exchange}
        front = ask(conversation, served, path=MESSAGES, labels=labels | {"side": "served"})
        return front, ask(conversation, sampled, labels=labels | {"side": "upstream"})

    def test_content_is_the_served_sides_and_tokens_are_upstreams(self):
        served, upstream = self.sides([HI], "Shown.", " Shown.\n", "1")
        later = self.sides([HI, said("Shown."), MORE], "x", "x", "2")
        (rollout,) = streamtap.rollouts([*later, upstream, served])
        assert [link.call for link in rollout.links] == [served.id, later[0].id]
        assert (rollout.links[1].parent, rollout.links[1].kind) == (served.id, "drifted")
        assert rollout.records[0].choices[0].token_ids == upstream.choices[0].token_ids

    def test_a_reply_that_was_not_served_to_its_end_is_no_parent_and_is_not_trained(self):
        cut = self.sides([HI], StubReply("Fine.", fault="cut"), "Fine.", "1")
        (rollout,) = streamtap.rollouts([*cut, ask([HI, said("Fine."), MORE])])
        assert rollout.links[1].kind == "unresolved"
        assert [left.reason for left in rollout.left_out()] == ["aborted"]

    def test_a_clients_own_record_of_a_proxied_call_is_not_trained_again(self):
        served = ask([HI], labels={"exchange": "1", "side": "served"})
        (rollout,) = streamtap.rollouts([ask([HI]), served])
        assert [sample.calls for sample in rollout.samples()] == [[served.id]]
