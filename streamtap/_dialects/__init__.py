"""The dialects. Each is one module, and one line in `DIALECTS`."""

from typing import Any

from .._errors import UsageError
from .base import Dialect
from .openai_chat import OpenAIChat
from .openai_completions import OpenAICompletions
from .vllm_generate import VLLMGenerate

# The first that recognises a payload wins, so the more particular ones come first.
DIALECTS: tuple[type[Dialect], ...] = (
    VLLMGenerate,
    OpenAIChat,
    OpenAICompletions,
)


def recognise(payload: dict[str, Any]) -> type[Dialect] | None:
    return next((dialect for dialect in DIALECTS if dialect.recognises(payload)), None)


def dialect_named(name: str) -> type[Dialect]:
    for dialect in DIALECTS:
        if dialect.name == name:
            return dialect
    names = ", ".join(sorted(dialect.name for dialect in DIALECTS))
    raise UsageError(f"Unknown dialect {name!r}; the dialects are {names}")
