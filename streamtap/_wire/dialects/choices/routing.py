"""The routing facts of a payload with a `choices` list."""

from typing import Any

from ..routing import RoutingFacts, fields, name, number, objects

_SAID = ("content", "reasoning", "reasoning_content", "reasoning_details", "tool_calls")


def facts_of_choices(payload: dict[str, Any]) -> RoutingFacts:
    id = name(payload.get("id") or payload.get("request_id"))
    indexes, finished = [], []
    content = greets = whole = chat = False
    for choice in objects(payload.get("choices")):
        index, delta = number(choice.get("index")) or 0, fields(choice.get("delta"))
        indexes.append(index)
        chat = "delta" in choice
        # Azure leaves the message out of a reply that it filtered.
        unstreamed = "message" in choice or payload.get("object") == "chat.completion"
        whole = unstreamed and not (
            chat or str(payload.get("object")).endswith((".chunk", ".done"))
        )
        if whole or choice.get("finish_reason"):
            finished.append(index)
        content = content or whole or bool(choice.get("text") or choice.get("token_ids"))
        content = content or any(map((delta or fields(choice.get("message"))).get, _SAID))
        content = content or bool(choice.get("finish_reason") and choice.get("message"))
        # Chat opens with the role, and the others with the prompt if it was asked for.
        greets = greets or bool(delta.get("role") or choice.get("prompt_token_ids"))
    greets = greets or bool(indexes and payload.get("prompt_token_ids"))
    trailing = not content and bool(finished or payload.get("usage")) and id is None
    return RoutingFacts(
        id,
        id_may_change=chat,
        trait=name(payload.get("model")) if id else None,
        choices=tuple(indexes),
        finished=tuple(finished),
        content=content,
        opens="surely" if whole else "unless_repeated" if greets and not trailing else None,
        ends=whole,
    )
