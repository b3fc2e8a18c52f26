"""The labels of known agents' calls. An unknown agent's get none.

`agent` is `main`, or a sub-agent's id. `purpose` is `compaction` for a summary of the history, or
`title`. Sub-agents and summaries are the policy's own work. A title is not, so it is an aside.
"""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from .._core.json import Unreadable, loads
from .._core.labels import ASIDE
from .._live.asgi import Headers, header

_MAX_ID_LENGTH = 128


class Asked(NamedTuple):
    """What is known of a call."""

    headers: Headers
    request: dict[str, Any]
    is_first_call: Callable[[], Awaitable[bool]]
    """Of its rollout. This reads the ledger."""

    def header(self, name: str) -> str:
        return header(self.headers, name.encode())


class _Agent(NamedTuple):
    user_agents: tuple[str, ...]
    own_header: str
    """Either this or the `User-Agent` shows who is calling."""
    sub_agent: Callable[[Asked], str | None]
    purpose: Callable[[Asked], Awaitable[str | None]]


def _codex_turn(asked: Asked) -> dict[str, Any]:
    try:
        turn = loads(asked.header("x-codex-turn-metadata"))
    except Unreadable:
        return {}
    return turn if isinstance(turn, dict) else {}


def _codex_sub_agent(asked: Asked) -> str | None:
    turn = _codex_turn(asked)
    if turn.get("thread_source") != "subagent" and not asked.header("x-openai-subagent"):
        return None
    return asked.header("thread-id") or str(turn.get("thread_id") or "subagent")


async def _codex_purpose(asked: Asked) -> str | None:
    return "compaction" if _codex_turn(asked).get("request_kind") == "compaction" else None


def _claude_code_sub_agent(asked: Asked) -> str | None:
    return asked.header("x-claude-code-agent-id")


async def _claude_code_purpose(asked: Asked) -> str | None:
    """It sends this header only with `CLAUDE_CODE_GATEWAY_HINT_HEADERS=1`."""
    return "compaction" if asked.header("x-claude-code-request-class") == "compaction" else None


def _opencode_sub_agent(asked: Asked) -> str | None:
    return asked.header("x-opencode-parent-session-id") and asked.header("x-opencode-session-id")


async def _opencode_purpose(asked: Asked) -> str | None:
    """No header marks a title or a summary. Each has no tools, and no turn of the model's.

    The title is asked for beside the first turn, so it need not be the first to arrive.
    """
    messages = asked.request.get("messages")
    said = [m for m in messages if isinstance(m, dict)] if isinstance(messages, list) else []
    if asked.request.get("tools") or not said or any(m.get("role") == "assistant" for m in said):
        return None
    opening = str(said[0].get("content"))[:100].lower()
    if "you are opencode" in opening:
        return None  # a turn of an agent that was given no tools
    return "title" if "title generator" in opening or await asked.is_first_call() else "compaction"


_AGENTS = (
    _Agent(("codex_", "codex-"), "x-codex-turn-metadata", _codex_sub_agent, _codex_purpose),
    _Agent(
        ("claude-cli/",), "x-claude-code-session-id", _claude_code_sub_agent, _claude_code_purpose
    ),
    _Agent(("opencode/",), "x-opencode-session-id", _opencode_sub_agent, _opencode_purpose),
)


async def labels_of(asked: Asked) -> dict[str, str]:
    user_agent = asked.header("user-agent")
    for agent in _AGENTS:
        if user_agent.startswith(agent.user_agents) or asked.header(agent.own_header):
            labels = {"agent": (agent.sub_agent(asked) or "main")[:_MAX_ID_LENGTH]}
            if purpose := await agent.purpose(asked):
                labels["purpose"] = purpose
            if purpose == "title":
                labels[ASIDE] = "true"
            return labels
    return {}
