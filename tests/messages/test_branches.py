"""Where a dialogue ends, and what its last message is, for agents that do more than append."""

import json

import pytest

import streamtap
from streamtap.testing import StubEngine

from .apis import APIS, Model, User, chat, gemini, in_chat_form, messages, record_of, responses

Q1, Q2, Q3 = User("First?"), User("A long page"), User("Third?")
A1, A2, A3 = Model("One"), Model("Two"), Model("Three")
STATELESS = [chat, messages, responses, gemini]


def rows_of(*records, shape="messages"):
    return streamtap.rows(streamtap.rollouts(records), shape=shape)


def dialogues(*records):
    return [row["messages"] for row in rows_of(*records)]


def call(api, turns, reply, system=None, parent=None, **more):
    request, body = api(system, turns, reply, reply.text, parent=parent)
    return record_of(request | more, body)


@pytest.mark.parametrize("api", STATELESS)
@pytest.mark.parametrize("later", [[Q2, A2, Q3], [Q1, A1, User("(elided)"), A2, Q3]])
def test_a_history_that_is_trimmed_or_masked_ends_a_branch(api, later):
    records = [call(api, [Q1], A1), call(api, [Q1, A1, Q2], A2), call(api, later, A3)]
    rows = rows_of(*records)
    assert [row["messages"] for row in rows] == [
        in_chat_form(None, [Q1, A1, Q2, A2]),
        in_chat_form(None, [*later, A3]),
    ]
    assert [row["calls"] for row in rows] == [[records[0].id, records[1].id], [records[2].id]]


@pytest.mark.parametrize("api", APIS)
def test_a_handoff_to_another_system_prompt_ends_a_branch(api):
    found = dialogues(call(api, [Q1], A1, "Triage"), call(api, [Q1, A1, Q2], A2, "Refund", "One"))
    assert found == [in_chat_form("Triage", [Q1, A1]), in_chat_form("Refund", [Q1, A1, Q2, A2])]


def test_a_reply_keeps_the_tools_that_it_was_given():
    rows = rows_of(call(chat, [Q1], A1), call(chat, [Q1, A1, Q2], A2, tools=[]))
    assert [len(row["tools"]) for row in rows] == [1, 0]


def test_a_call_that_the_agent_rewrote_stays_in_a_row_as_it_was_sampled():
    said, ran = (Model("One", calls=(("c", {"path": it}),)) for it in ("./a", "a"))
    records = []
    for turns, reply in [([Q1], said), ([Q1, ran, Q2], A2)]:
        request, body = chat(None, turns, reply, reply.text)
        prompt = StubEngine.render(request)
        body["choices"][0]["token_ids"] = [7]
        usage = {"prompt_tokens": len(prompt), "completion_tokens": 1}
        records.append(record_of(request, body | {"prompt_token_ids": prompt, "usage": usage}))
    expected = [in_chat_form(None, [Q1, said]), in_chat_form(None, [Q1, ran, Q2, A2])]
    assert dialogues(*records) == expected


def test_what_a_client_may_change_ends_no_branch():
    def system(number):
        texts = [f"x-anthropic-billing-header: cch={number};", "Be brief."]
        return [{"type": "text", "text": text} for text in texts]

    said = Model("One", "Hm", (("c", {"path": "a"}),))
    echoed = Model("One", "", (("c", {"path": "a", "all": False}),))
    first, second = call(messages, [Q1], said, system(1)), [Q1, echoed, Q2]
    (row,) = rows_of(first, call(messages, second, A2, system(2)))
    assert len(row["calls"]) == 2


@pytest.mark.parametrize(
    ("api", "options", "expected"),
    [
        (messages, {}, ["It is four"]),
        (chat, {"continue_final_message": True}, ["It is four"]),
        (chat, {}, ["It is", " four"]),
    ],
)
def test_a_prefill_and_its_reply_are_one_message(api, options, expected):
    found = dialogues(call(api, [Q1, Model("It is")], Model(" four"), **options))
    assert found == [in_chat_form(None, [Q1, *map(Model, expected)])]


@pytest.mark.parametrize(
    ("api", "held"),
    [
        (responses, {"input": [{"type": "item_reference", "id": "msg_1"}]}),
        (responses, {"prompt": {"id": "pmpt_1"}}),
        (gemini, {"cachedContent": "cachedContents/1"}),
    ],
)
def test_messages_that_only_the_server_has_give_no_row(api, held, caplog):
    found = dialogues(call(api, [Q1], A1), call(api, [Q2], A2, **held))
    assert found == [in_chat_form(None, [Q1, A1])]
    assert "messages_lost" in caplog.text


@pytest.mark.parametrize(
    ("item", "name", "arguments"),
    [
        ({"type": "custom_tool_call", "name": "patch", "input": "+a"}, "patch", {"input": "+a"}),
        (
            {"type": "function_call", "namespace": "team", "name": "spawn", "arguments": "{}"},
            "team__spawn",
            {},
        ),
        ({"type": "shell_call", "action": {"commands": ["ls"]}}, "shell", {"commands": ["ls"]}),
        ({"type": "apply_patch_call", "operation": {"path": "a"}}, "apply_patch", {"path": "a"}),
    ],
)
def test_a_call_is_the_same_as_a_reply_and_as_an_echo(item, name, arguments):
    team = {"type": "namespace", "name": "team", "tools": [{"type": "function", "name": "spawn"}]}
    request, body = responses(None, [Q1], A1, "1")
    request["tools"] = [{"type": "custom", "name": "patch"}, team]
    output = [{"type": "web_search_call", "id": "ws", "action": {}}, item | {"call_id": "c"}]
    (said,) = dialogues(record_of(request, body | {"output": output}))
    echoed = record_of(request | {"input": request["input"] + output}, body).messages
    function = {"name": name, "arguments": json.dumps(arguments)}
    expected = [{"id": "c", "type": "function", "function": function}]
    assert said[-1]["tool_calls"] == echoed[-1]["tool_calls"] == expected


def test_tools_keep_their_schemas():
    declared = {"name": "read", "parametersJsonSchema": {"type": "object"}}
    (tool,) = call(gemini, [Q1], A1, tools=[{"functionDeclarations": [declared]}]).tools
    assert tool["function"] == {"name": "read", "parameters": {"type": "object"}}
    (tool,) = call(chat, [Q1], A1, tools=[{"type": "custom", "custom": {"name": "patch"}}]).tools
    assert tool["function"]["parameters"]["required"] == ["input"]


@pytest.mark.parametrize("shape", ["messages", "episodes"])
def test_a_row_shows_that_the_policy_ran_out_of_tokens_though_a_judge_spoke_last(shape):
    request, body = chat(None, [Q1], A1, "1")
    body["choices"][0]["finish_reason"] = "length"
    policy = record_of(request, body)
    with streamtap.aside():
        judge = call(chat, [Q2], A2)
    assert [row["finish_reason"] for row in rows_of(policy, judge, shape=shape)] == ["length"]
