"""Our Chat form of a request renders to the very ids that a real vLLM makes of the request itself.

    STREAMTAP_LIVE_URL=http://127.0.0.1:8000 pytest tests/engines/test_real_conversion.py

It needs vLLM 0.36 with `--enable-scale-out`, and a template that shows tools and reasoning.
"""

import os

import httpx
import pytest

from streamtap._engines.endpoints import endpoint_at
from streamtap._engines.through_chat import ChatConversion

from .calls import CHAT, MESSAGES, RESPONSES
from .steered import user
from .test_real_agents import CODEX_TOOLS, SCHEMA, SPAWN

URL = os.environ.get("STREAMTAP_LIVE_URL", "").rstrip("/").removesuffix("/v1")

pytestmark = pytest.mark.skipif(not URL, reason="STREAMTAP_LIVE_URL is not set")


def texts(*said, kind="text"):
    return [{"type": kind, "text": text} for text in said]


def result(content, id="c1"):
    return {"type": "tool_result", "tool_use_id": id, "content": content}


def item(kind, **fields):
    return {"type": kind, "call_id": "c1", **fields}


USE = {"type": "tool_use", "id": "c1", "name": "read", "input": {"path": "é"}}
THOUGHT = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
CALLED = [user("Go"), {"role": "assistant", "content": [THOUGHT, *texts("So."), USE]}]
READ = {"name": "read", "description": "Reads.", "input_schema": SCHEMA}
REASONING = {"type": "reasoning", "id": "r", "summary": []}
REASONING["content"] = texts("Hm.", kind="reasoning_text")
SAID = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
SAID["content"] = [{"type": "output_text", "text": "So.", "annotations": []}]

OF_MESSAGES = [
    {"system": texts("x-anthropic-billing-header: 1", "A.", "B."), "messages": [user("Go")]},
    {"messages": [user(texts("One", "", "Two")), {"role": "system", "content": "Later."}]},
    {"messages": [*CALLED, user([result("ok"), *texts("And?")])], "tools": [READ]},
    {"messages": [*CALLED, user([result(texts("a", "b"))])], "tools": [READ | {"strict": False}]},
    {
        "messages": [*CALLED, user([result([{"type": "tool_reference", "tool_name": "read"}])])],
        "tools": [READ | {"defer_loading": True}],
    },
    {"messages": [user("Go")], "thinking": {"type": "disabled"}},
    {"messages": [user("Go"), {"role": "assistant", "content": "It is"}]},
]
OF_RESPONSES = [
    {"instructions": "A.", "input": "Go", "tools": CODEX_TOOLS},
    {"input": [{"role": "developer", "content": texts("A", "B", kind="input_text")}, user("Go")]},
    {"input": [user("Go"), SAID | {"status": "incomplete"}]},
    {"input": "Go", "reasoning": {"effort": "none"}},
    *(
        {"input": [user("Go"), REASONING, SAID, call, answer], "tools": CODEX_TOOLS}
        for call, answer in [
            (
                item("function_call", namespace="team", name="spawn", arguments='{"path":"é"}'),
                item("function_call_output", output=texts("a", "b", kind="input_text")),
            ),
            (
                item("custom_tool_call", name="patch", input="é\n"),
                item("custom_tool_call_output", output="ok"),
            ),
            (
                item("tool_search_call", execution="client", arguments={"query": "é"}),
                item("tool_search_output", execution="client", tools=[SPAWN, CODEX_TOOLS[0]]),
            ),
        ]
    ),
]


@pytest.mark.parametrize(
    ("path", "fields"),
    [(MESSAGES, fields | {"max_tokens": 9}) for fields in OF_MESSAGES]
    + [(RESPONSES, fields) for fields in OF_RESPONSES],
)
def test_the_prompt_is_the_one_that_the_engine_makes(path, fields):
    def text(route, body):
        rendered = httpx.post(f"{URL}{route}/render", json=body, timeout=60)
        assert rendered.status_code == 200, rendered.text
        ids = {"model": request["model"], "tokens": rendered.json()["token_ids"]}
        return httpx.post(f"{URL}/detokenize", json=ids, timeout=60).json()["prompt"]

    request = {"model": httpx.get(f"{URL}/v1/models").json()["data"][0]["id"], **fields}
    assert text(CHAT, ChatConversion("vllm", endpoint_at(path))(request)) == text(path, request)
