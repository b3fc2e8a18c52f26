"""Requests as coding agents send them: tools of every kind, and echoes with additions."""

import json

import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

import streamtap
from streamtap.testing import StubEngine, StubReply

from .calls import CHAT, MESSAGES, RESPONSES
from .steered import Host, events, stub, user

TASK, MORE = user("Mend it"), user("More")
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
SPAWN = {"type": "function", "name": "spawn", "parameters": SCHEMA}
PATCH = {"type": "custom", "name": "patch", "description": "Edits."}
CODEX_TOOLS = [
    {"type": "namespace", "name": "team", "description": "Others", "tools": [SPAWN, PATCH]},
    PATCH | {"format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}},
    {"type": "tool_search", "execution": "client"},
    {"type": "web_search"},
]


@pytest.fixture
def host(tmp_path):
    """An engine with no render route for Messages and Responses, which says `replies` in turn."""
    with streamtap.Ledger(tmp_path, strict=True) as ledger:

        def make(*replies, context=None, template=None):
            said = iter(replies)
            server = stub(lambda body: next(said, "Done"))

            def answer(path, body):
                if path in (f"{MESSAGES}/render", f"{RESPONSES}/render"):
                    return 404, b""
                if path == "/v1/models":
                    return 200, json.dumps(
                        {"data": [{"id": "m", "max_model_len": context}]}
                    ).encode()
                return (template and template(json.loads(body or "{}"))) or server(path, body)

            return Host(answer, ledger, supply=True)

        yield make


def calling(name, arguments):
    """Spelt as no template would, so that only `supply` can continue it."""
    spelt = json.dumps(arguments, separators=(" ,", " :"))
    return StubReply(reasoning="Go", tool_calls=[(name, spelt)])


def outcome(host):
    """What `supply` and the link say of the last call."""
    (rollout,) = streamtap.rollouts(call.record for call in host.calls)
    link = rollout.links[-1]
    return host.calls[-1].record.supply, link.cause or link.kind


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("name", "arguments", "item", "result"),
    [
        (
            "team__spawn",
            {"path": "a"},
            {"type": "function_call", "namespace": "team", "name": "spawn"},
            {"type": "function_call_output", "output": "ok"},
        ),
        (
            "patch",
            {"input": "  *** a\n"},
            {"type": "custom_tool_call", "name": "patch", "input": "  *** a\n"},
            {"type": "custom_tool_call_output", "output": "ok"},
        ),
        (
            "team__patch",
            {"input": "b"},
            {"type": "custom_tool_call", "namespace": "team", "name": "patch", "input": "b"},
            {"type": "custom_tool_call_output", "output": [{"type": "input_text", "text": "ok"}]},
        ),
        (
            "tool_search",
            {"query": "x"},
            {"type": "tool_search_call", "execution": "client", "arguments": {"query": "x"}},
            {"type": "tool_search_output", "execution": "client", "tools": [SPAWN]},
        ),
    ],
)
def test_a_call_comes_back_in_the_agents_form_and_is_continued(
    host, stream, name, arguments, item, result
):
    agent, request = host(calling(name, arguments)), {"tools": CODEX_TOOLS, "stream": stream}
    done = agent.post(RESPONSES, request | {"input": [TASK]})
    shown = [tool["function"]["name"] for tool in done.sent["tools"]]
    assert shown == ["team__spawn", "team__patch", "patch", "tool_search"]
    for event in events(done.body):
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    said = (events(done.body)[-1]["response"] if stream else json.loads(done.body))["output"]
    assert item.items() <= said[-1].items()
    answer = result | {"call_id": said[-1]["call_id"]}
    agent.post(RESPONSES, request | {"input": [TASK, *said, answer]})
    assert outcome(agent) == ("supplied", "extends")


def edit(**properties):
    return {"name": "Edit", "input_schema": {"type": "object", "properties": properties}}


def after_edit(agent, tools, echoed_input, result="ok", **fields):
    request = {"tools": tools, "max_tokens": 500} | fields
    *thought, call = json.loads(agent.post(MESSAGES, request | {"messages": [TASK]}).body)[
        "content"
    ]
    echo = {"role": "assistant", "content": [*thought, call | {"input": echoed_input}]}
    answer = user([{"type": "tool_result", "tool_use_id": call["id"], "content": result}])
    return agent.post(MESSAGES, request | {"messages": [TASK, echo, answer]})


ALL = {"type": "boolean", "default": False}
NESTED = edit(edits={"type": "array", "items": {"$ref": "#/$defs/One"}})
NESTED["input_schema"]["$defs"] = {"One": {"type": "object", "properties": {"all": ALL}}}


@pytest.mark.parametrize(
    ("tool", "said", "echoed", "is_same"),
    [
        (edit(all=ALL), {"path": "a"}, {"all": False, "path": "a"}, True),
        (edit(all=ALL, n={"default": 1}), {"n": 1}, {"n": 1, "all": False}, True),
        (NESTED, {"edits": [{}, {"all": True}]}, {"edits": [{"all": False}, {"all": True}]}, True),
        (edit(all=ALL), {"path": "a"}, {"all": True, "path": "a"}, False),
        (edit(all=ALL), {"path": "a"}, {"all": 0, "path": "a"}, False),
        (edit(all=ALL), {"all": True}, {"all": False}, False),
        (edit(all=ALL), {"path": "a", "all": False}, {"path": "a"}, False),
        (edit(all={"type": "boolean"}), {"path": "a"}, {"all": False, "path": "a"}, False),
        (edit(all=ALL), {"path": "a "}, {"all": False, "path": "a"}, False),
    ],
)
def test_only_a_schemas_own_default_may_be_filled_in(host, tool, said, echoed, is_same):
    after_edit(agent := host(calling("Edit", said)), [tool], echoed)
    assert outcome(agent) == (("supplied", "extends") if is_same else ("history_edited",) * 2)


def test_a_result_that_refers_to_a_tool_is_no_medium(host):
    found = [{"type": "tool_reference", "tool_name": "Edit"}]
    agent = host(calling("Edit", {}))
    done = after_edit(agent, [edit() | {"defer_loading": True}], {}, found)
    assert done.sent["messages"][-1]["content"] == [{"type": "tool_reference", "name": "Edit"}]
    assert done.sent["tools"][0]["function"]["defer_loading"] is True
    assert outcome(agent) == ("supplied", "extends")


def test_an_image_goes_through_chat_with_no_ids(host):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QQ"}}
    done = after_edit(host(calling("Edit", {})), [edit()], {}, [image])
    part = {"type": "image_url", "image_url": {"url": "data:image/png;base64,QQ"}}
    assert (done.sent["messages"][-1], done.record.supply) == (user([part]), "media")
    assert "kv_transfer_params" not in done.sent


def test_max_tokens_is_a_cap_and_reserves_no_room(host):
    def as_vllm_033(request):
        ids = request.get("kv_transfer_params", {}).get("prompt_token_ids")
        length = len(ids or StubEngine.render(request)) if request.get("messages") else 0
        return (400, b"{}") if length + request.get("max_tokens", 0) > 510 else None

    agent = host(calling("Edit", {}), context=510, template=as_vllm_033)
    after_edit(agent, [edit()], {})
    assert outcome(agent) == ("supplied", "extends")
    assert all(400 < call.sent["max_tokens"] < 500 for call in agent.calls)


def test_kept_reasoning_may_not_take_most_of_the_replys_room(host):
    agent = host(StubReply("Hello", reasoning="z" * 300), context=400)
    agent.chat(TASK)
    assert (
        agent.chat(TASK, {"role": "assistant", "content": "Hello"}, MORE).record.supply
        == "too_long"
    )


@pytest.mark.parametrize(
    ("content", "is_same"),
    [
        ("<think>One. Two.</think>\n\nHello world", True),
        ("<think>\nOne.\n</think>\n<think>Two.</think>Hello world", True),
        ("<think>One.</think>Hello <think> Two.</think>world", True),
        ("<thinking>One. Two.</thinking> Hello world", True),
        ("One. Two.</think>\nHello world", True),
        ([{"type": "text", "text": "One. Two."}, {"type": "text", "text": "Hello world"}], True),
        ("<think>One.</think><think>Three.</think>Hello world", False),
        ("<think>One.  Two.</think>Hello world", False),
        ("<think>One. Two.</think>Hello  world", False),
        ("<think>One.</think><think>Two.</think>Hello world!", False),
    ],
)
def test_reasoning_that_is_echoed_inline_finds_its_parent(host, content, is_same):
    agent = host(StubReply("Hello world", reasoning="One. Two."))
    agent.chat(TASK)
    done = agent.chat(TASK, {"role": "assistant", "content": content}, MORE)
    assert (done.record.supply == "supplied") is is_same


def test_a_rewritten_call_has_one_cause_even_after_turns_that_would_have_drifted(host):
    tools = [{"type": "function", "function": {"name": "shell"}}]
    agent, messages = host(calling("shell", {"a": 1}), calling("shell", {"a": 2})), [TASK]
    for _ in range(2):
        (call,) = agent.chat(*messages, tools=tools).message["tool_calls"]
        result = {"role": "tool", "tool_call_id": call["id"], "content": "ok"}
        messages += [{"role": "assistant", "tool_calls": [call]}, result]
    call["function"] = {"name": "invalid", "arguments": "{}"}
    agent.chat(*messages, tools=tools)
    assert outcome(agent) == ("history_edited", "history_edited")


def test_later_system_messages_move_to_the_top_only_if_the_template_needs_that(host):
    def system_first(request):
        roles = [message["role"] for message in request.get("messages", ())]
        return (400, b"{}") if "system" in roles[1:] else None

    request = {"system": "A.", "messages": [TASK, {"role": "system", "content": "B."}]}
    sent = host().post(MESSAGES, request | {"max_tokens": 9}).sent["messages"]
    assert [message["content"] for message in sent] == ["A.", "Mend it", "B."]
    sent = host(template=system_first).post(MESSAGES, request | {"max_tokens": 9}).sent["messages"]
    assert [message["content"] for message in sent] == ["A.B.", "Mend it"]


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
def test_a_setting_that_is_new_to_us_reaches_chat(host, path):
    own = {"messages" if path == MESSAGES else "input": [TASK], "max_tokens": 9}
    done = host().post(path, own | {"min_tokens": 3, "novel": 1, "n": 2, "metadata": {"a": "b"}})
    assert (done.sent["min_tokens"], done.sent["novel"]) == (3, 1)
    assert not done.sent.keys() & {"n", "metadata", "input"}


def test_an_unfinished_message_is_continued_and_not_closed(host):
    begun = {"type": "message", "role": "assistant", "status": "incomplete", "content": "It is"}
    done = (agent := host()).post(RESPONSES, {"input": [TASK, begun]})
    assert (done.sent["continue_final_message"], agent.generations) == (True, [CHAT])


def test_the_remains_of_a_broken_reply_fork_a_rollout_only_once(host):
    """Codex keeps the items that it got before a stream broke off, and asks again."""
    host = host(calling("spawn", {"path": "a"}))
    remains = {"type": "message", "role": "assistant", "content": "So"}
    request = {"model": "m", "input": [TASK, remains], "tools": [SPAWN]}
    output = json.loads(host.post(RESPONSES, request).body)["output"]
    result = {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": "ok"}
    host.post(RESPONSES, request | {"input": [TASK, remains, *output, result]})
    assert outcome(host) == ("supplied", "extends")
