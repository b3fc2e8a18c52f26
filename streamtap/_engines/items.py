"""The items of a Chat, Messages or Responses request, as far as steering has to tell them apart."""

from typing import Any

from .needs import Json

TEXT_PARTS = ("text", "input_text", "output_text")
SYSTEM_ROLES = ("system", "developer")

_PLAIN_ITEMS = (None, "message", "reasoning", "function_call", "function_call_output")
_PLAIN_PARTS = (
    *TEXT_PARTS,
    *("refusal", "reasoning_text", "thinking", "redacted_thinking", "tool_use", "tool_result"),
)
_MEDIA_BESIDE_CONTENT = ("audio", "images")


def items_key(request: Json) -> str:
    return "messages" if "messages" in request else "input"


def items_of(request: Json) -> list[Any]:
    items = request.get(items_key(request))
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    return items if isinstance(items, list) else []


def is_text_only(request: Json) -> bool:
    """Whether ids can stand for the whole conversation. An unknown kind of part may be media."""
    items = items_of(request)
    return bool(items) and all(map(_is_plain_item, items))


def _is_plain_item(item: object) -> bool:
    return (
        isinstance(item, dict)
        and item.get("type") in _PLAIN_ITEMS
        and not any(item.get(name) for name in _MEDIA_BESIDE_CONTENT)
        and _is_plain(item.get("content"))
        and _is_plain(item.get("output"))
    )


def _is_plain(content: object) -> bool:
    if not isinstance(content, list):
        return content is None or isinstance(content, str)
    return all(
        isinstance(part, dict)
        and part.get("type") in _PLAIN_PARTS
        and _is_plain(part.get("content"))
        for part in content
    )


def is_models(item: Json) -> bool:
    """Whether the model said it."""
    return item.get("role") == "assistant" or item.get("type") in ("reasoning", "function_call")


def parts_of(content: Any) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content or []


def makes_call(item: Json) -> bool:
    kinds = [item.get("type"), *(part["type"] for part in parts_of(item.get("content")))]
    return bool(item.get("tool_calls")) or "function_call" in kinds or "tool_use" in kinds
