"""The fields in which engines take a prompt as ids, or as embeddings, and not as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from .needs import Json
from .written_ids import WrittenIds

_FIELDS = (
    *("input_ids", "token_ids", "prompt_token_ids", "prompt_token_ids_b64"),
    *("input_embeds", "prompt_embeds", "previous_input_messages"),
)
_NESTED = (("kv_transfer_params", "prompt_token_ids"), ("nvext", "token_data"))
# Lists that hold either texts or ids. Ollama's `context` is the ids of the turns so far.
_TEXT_OR_IDS = ("prompt", "context", "input_prefix", "input_suffix")


def prompt_ids_field(request: Mapping[str, Any]) -> str | None:
    """The name of a field by which a request brings such a prompt, if it does."""
    for name in _FIELDS:
        if request.get(name) is not None:
            return name
    for outer, name in _NESTED:
        if isinstance(section := request.get(outer), Mapping) and section.get(name) is not None:
            return f"{outer}.{name}"
    return next((name for name in _TEXT_OR_IDS if _has_number(request.get(name))), None)


def with_prompt_ids(request: Json, engine: str, ids: Sequence[int] | WrittenIds) -> Json:
    """The request with ids that vLLM or SGLang is to use in place of rendering its messages."""
    if engine == "sglang":
        return {**request, "input_ids": ids}
    transfer = request.get("kv_transfer_params") or {}
    return {**request, "kv_transfer_params": {**transfer, "prompt_token_ids": ids}}


def _has_number(value: object) -> bool:
    """At any depth. Validators turn `[["5"]]` into ids too, so a nested list always counts."""
    if isinstance(value, Mapping):  # llama.cpp's form of a prompt with media
        return _has_number(value.get("prompt_string"))
    if isinstance(value, list):
        return any(isinstance(item, list) or _has_number(item) for item in value)
    return isinstance(value, int | float)
