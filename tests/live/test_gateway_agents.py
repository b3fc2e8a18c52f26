"""What an agent may send the gateway, and the labels that known agents' calls get."""

import json

import httpx
import pytest

import streamtap

from .apis import MESSAGES, QUESTIONS, RESPONSES
from .engine import ASK, CHAT

pytestmark = pytest.mark.anyio

TOOLS = [{"type": "function", "function": {"name": "ls"}}]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def post(engine, store):
    async def post(body, path=CHAT, headers=None, **options):
        app = streamtap.Gateway(engine.url, store.ledger, ask=None, supply=False, **options)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            return await http.post(f"http://gateway/rollouts/a{path}", json=body, headers=headers)

    return post


ORDERS = {
    "rid": "a",
    "request_id": "a",
    "priority": -100,
    "session_id": "s",
    "routed_dp_rank": 1,
    "cache_salt": "s",
    "of_a_later_release": True,
}


@pytest.mark.parametrize("path", [*QUESTIONS, "/v1/messages/count_tokens"])
async def test_orders_are_left_out(post, engine, caplog, path):
    question = QUESTIONS.get(path, ASK) | {"metadata": {"huge": 10**30}}
    hidden = {"vllm_xargs": {"kv_transfer_params": {"do_remote_prefill": True}}}
    assert (await post(question | ORDERS | hidden, path)).status_code == 200
    assert engine.bodies(path) == [question | {"vllm_xargs": {}}]
    assert "'vllm_xargs.kv_transfer_params' is left out" in caplog.text


@pytest.mark.parametrize(
    "order",
    [
        {"chat_template": "{{ messages[0].content }}"},
        {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
        {"chat_template_kwargs": {"my_switch": False}},
        {"lora_path": "teacher"},
        {"session_params": {"id": "another"}},
    ],
)
async def test_one_without_which_the_answer_would_change_is_refused(post, engine, order):
    reply = await post(ASK | order)
    assert (reply.status_code, engine.seen) == (400, [])
    assert next(iter(order)) in reply.json()["error"]["message"]


async def test_the_operator_can_allow_more(post, engine):
    more = {"priority": 1, "vllm_xargs": {"mine": 1, "other": 2}, "rid": "a"}
    await post(ASK | more, allow=["priority", "vllm_xargs.mine"])
    assert engine.bodies() == [ASK | {"priority": 1, "vllm_xargs": {"mine": 1}}]
    with pytest.raises(streamtap.Error, match="list of fields"):
        await post(ASK, allow="priority")


@pytest.mark.parametrize(
    ("path", "own"),
    [
        (CHAT, {"top_k": 5, "seed": 1, "chat_template_kwargs": {"enable_thinking": False}}),
        (MESSAGES, {"metadata": {"user_id": "u"}, "context_management": {"edits": []}}),
        (RESPONSES, {"include": [], "prompt_cache_key": "k", "client_metadata": {"a": "b"}}),
    ],
)
async def test_an_apis_own_fields_pass_unchanged(post, engine, path, own):
    await post(QUESTIONS[path] | own, path)
    assert engine.bodies(path) == [QUESTIONS[path] | own]


def codex(**turn):
    own = {"user-agent": "codex_exec/0.177.3", "thread-id": "t2"}
    return own | {"x-codex-turn-metadata": json.dumps(turn)}


CLAUDE = {"user-agent": "claude-cli/2.1.358 (external, sdk-cli)"}
OPENCODE = {"user-agent": "opencode/1.19.5", "x-opencode-session-id": "ses_2"}


@pytest.mark.parametrize(
    ("headers", "agent", "purpose"),
    [
        ({"user-agent": "litellm/1"}, None, None),
        (codex(request_kind="turn", thread_source="user"), "main", None),
        (codex(request_kind="compaction", thread_source="subagent"), "t2", "compaction"),
        (codex() | {"x-codex-turn-metadata": "[not JSON"}, "main", None),
        (CLAUDE, "main", None),
        (CLAUDE | {"x-claude-code-agent-id": "a1"}, "a1", None),
        (CLAUDE | {"x-claude-code-request-class": "compaction"}, "main", "compaction"),
        (OPENCODE, "main", None),
        (OPENCODE | {"x-opencode-parent-session-id": "ses_1"}, "ses_2", None),
    ],
)
async def test_known_agents_calls_get_labels(post, store, headers, agent, purpose):
    await post(ASK | {"tools": TOOLS}, headers=headers)
    labels = store.only().labels
    assert (labels.get("agent"), labels.get("purpose")) == (agent, purpose)


async def test_opencodes_title_is_an_aside_and_its_summary_is_trained_on(post, engine, store):
    def with_system(text):
        return ASK | {"messages": [{"role": "system", "content": text}, *ASK["messages"]]}

    for request in (
        with_system("Name this chat."),
        with_system("You write code.") | {"tools": TOOLS},
        with_system("You are a title generator."),
        with_system("Sum up."),
    ):
        await post(request, headers=OPENCODE)
    records = sorted(store.records(), key=lambda record: record.started_at)
    assert [r.labels.get("purpose") for r in records] == ["title", None, "title", "compaction"]
    assert streamtap.audit(store.path).left_out["aside"] == 2
