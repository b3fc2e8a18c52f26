"""The dialects. Each is one module, and one line in `DIALECTS`."""

from inspect import isabstract
from typing import Any

from ..._core.deltas import Event
from ..._core.errors import UsageError
from .anthropic_messages import AnthropicMessages
from .base import BuiltinDialect, Dialect, RequestShape
from .gemini import Gemini
from .llamacpp_completion import LlamaCppCompletion
from .ollama import Ollama
from .openai_chat import OpenAIChat
from .openai_completions import OpenAICompletions
from .openai_responses import OpenAIResponses
from .routing import RoutingFacts, facts_in
from .sglang_generate import SGLangGenerate
from .vllm_generate import VLLMGenerate

# The first that recognises a payload wins, so the more particular ones come first.
DIALECTS: tuple[type[BuiltinDialect], ...] = (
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

REQUEST_FIELDS = RequestShape(
    *(
        tuple(dict.fromkeys(name for names in of_each for name in names))
        for of_each in zip(*(dialect.request for dialect in DIALECTS), strict=True)
    )
)
"""Every dialect's together. A request is read before the response shows its dialect, which is
safe because no two dialects give one name two meanings."""

DialectOption = str | type[Dialect] | None


def recognise(payload: dict[str, Any]) -> type[BuiltinDialect] | None:
    return next((dialect for dialect in DIALECTS if dialect.recognises(payload)), None)


def dialect_named(name: str | type[Dialect]) -> type[Dialect]:
    """The dialect that a `dialect=` option stands for."""
    if isinstance(name, type) and issubclass(name, Dialect):
        return _checked(name)
    if not isinstance(name, str):
        what = "an instance" if isinstance(name, Dialect) else f"{name!r:.60}"
        raise UsageError(f"dialect must be a name or a subclass of stages.Dialect, not {what}")
    for dialect in DIALECTS:
        if dialect.name == name:
            return dialect
    names = ", ".join(sorted(dialect.name for dialect in DIALECTS))
    raise UsageError(f"Unknown dialect {name!r}; the dialects are {names}")


def _checked(dialect: type[Dialect]) -> type[Dialect]:
    if isabstract(dialect):
        raise UsageError(f"The dialect {dialect.__name__} needs a method `read`")
    if not isinstance(getattr(dialect, "name", None), str):
        raise UsageError(f"The dialect {dialect.__name__} needs a `name`, which is a string")
    if not isinstance(dialect.paths, tuple | list):
        raise UsageError(f"The `paths` of {dialect.__name__} must be a tuple, even of one path")
    return dialect


def routing_facts_of(
    dialect: type[Dialect], payload: dict[str, Any], event: Event
) -> RoutingFacts | None:
    """What an event shows of its response, or `None` if it is not of this dialect.

    A user's dialect has no method for this. Its deltas tell enough, so a new instance reads the
    event alone. One that needs the earlier events may fail at that, and then shows nothing.
    """
    if issubclass(dialect, BuiltinDialect):
        return dialect.routing_facts(payload) if dialect.recognises(payload) else None
    try:
        deltas = list(dialect().read(event))
    except Exception:
        return None
    return facts_in(deltas) if deltas else None
