"""Takes values out of a request, in which any field may be missing or of the wrong type."""

from collections.abc import Mapping
from typing import Any

Fields = Mapping[str, Any]


def first(fields: Fields, *names: str) -> Any:
    for name in names:
        if (value := fields.get(name)) is not None:
            return value
    return None


def fields_of(value: Any) -> Fields:
    if isinstance(value, dict | Mapping):
        return value
    # Agents append an SDK's own message objects to the request that they hand to a capture.
    return value.model_dump() if hasattr(value, "model_dump") else {}


def listed(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def string(value: Any) -> str:
    return value if isinstance(value, str) else ""


def text_of(value: Any) -> str:
    """The text in a string, a part, or a list of parts."""
    return "".join(
        part
        if isinstance(part, str)
        else string(first(fields_of(part), "text", "thinking", "summary"))
        for part in listed(value)
    )
