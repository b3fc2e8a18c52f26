"""The dialects. Each is one module, and one line in `DIALECTS`."""

from typing import Any

from ..._core.errors import UsageError
from .anthropic_messages import AnthropicMessages
from .base import Dialect
from .gemini import Gemini
from .llamacpp_completion import LlamaCppCompletion
from .ollama import Ollama
from .openai_chat import OpenAIChat
from .openai_completions import OpenAICompletions
from .openai_responses import OpenAIResponses
from .sglang_generate import SGLangGenerate
from .vllm_generate import VLLMGenerate

# The first that recognises a payload wins, so the more particular ones come first.
DIALECTS: tuple[type[Dialect], ...] = (
    VLLMGenerate,
    OpenAIChat,
    OpenAICompletions,
    OpenAIResponses,
    AnthropicMessages,
    SGLangGenerate,
    LlamaCppCompletion,
    Ollama,
    Gemini,
)


def recognise(payload: dict[str, Any]) -> type[Dialect] | None:
    return next((dialect for dialect in DIALECTS if dialect.recognises(payload)), None)


def dialect_named(name: str) -> type[Dialect]:
    for dialect in DIALECTS:
        if dialect.name == name:
            return dialect
    names = ", ".join(sorted(dialect.name for dialect in DIALECTS))
    raise UsageError(f"Unknown dialect {name!r}; the dialects are {names}")
