"""Which endpoint a request is for. An endpoint goes by the name of the dialect that it speaks."""

import re
from collections.abc import Mapping
from typing import Any

from .._core.errors import UsageError
from .._wire.dialects import DIALECTS
from .._wire.paths import dialect_at

CHAT = "openai.chat"
COMPLETIONS = "openai.completions"
RESPONSES = "openai.responses"
MESSAGES = "anthropic.messages"
VLLM_GENERATE = "vllm.generate"
SGLANG_GENERATE = "sglang.generate"
LLAMACPP_COMPLETION = "llamacpp.completion"
OLLAMA = "ollama"
GEMINI = "gemini"

_ENDINGS = [ending for dialect in DIALECTS for ending in dialect.paths if isinstance(ending, str)]
_API_PATH = re.compile(f"(/v1)?({'|'.join(map(re.escape, _ENDINGS))})/*$")


def endpoint_at(path: str) -> str:
    """The endpoint that a path or a URL leads to. The `/v1` before it may be left out."""
    path = str(path).partition("?")[0]  # a query may hold a credential, which errors must not show
    last = path.strip("/").rpartition("/")[2]
    dialect = dialect_at(f"/{path.strip('/')}") or dialect_at(f"/v1/{last}")
    if dialect is None:
        raise UsageError(f"{path!r} is not a known endpoint; it must end in {', '.join(_ENDINGS)}")
    return dialect.name


def endpoint_of(body: Mapping[str, Any], engine: str) -> str:
    """The endpoint that a body's fields point to, or else Chat."""
    if "input" in body:
        return RESPONSES
    if "messages" in body:
        if engine == "ollama" and body.keys() & {"options", "think", "keep_alive", "format"}:
            return OLLAMA
        return MESSAGES if _is_anthropic(body) else CHAT
    if "token_ids" in body:
        return VLLM_GENERATE
    if body.keys() & {"text", "input_ids", "input_embeds"}:
        return SGLANG_GENERATE
    if "prompt" not in body:
        return CHAT
    if engine == "llamacpp" and body.keys() & {"n_predict", "n_probs", "return_tokens"}:
        return LLAMACPP_COMPLETION
    return OLLAMA if engine == "ollama" and "max_tokens" not in body else COMPLETIONS


def _is_anthropic(body: Mapping[str, Any]) -> bool:
    tools = body.get("tools")
    return bool(body.keys() & {"system", "stop_sequences"}) or (
        isinstance(tools, list | tuple)
        and any(isinstance(tool, Mapping) and "input_schema" in tool for tool in tools)
    )


def root_of(path: str) -> str:
    """What comes before the API's own part of a path, as `/llm` in `/llm/v1/messages`."""
    return _API_PATH.sub("", path, count=1)
