"""Reads a request or a reply as a transcript.

Chat, Responses, Messages and Gemini name their parts differently but never clash, so one reader
takes them all and needs no dialect. It reads only what reaches the model: item ids, statuses,
signatures and cache markers are passed over. A value of the wrong type counts as missing.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ..._core.record import Choice
from .transcript import Input, Invocation, ModelTurn, Transcript

Fields = Mapping[str, Any]

_MODEL_ROLES = ("assistant", "model")
_SYSTEM_ROLES = ("system", "developer")
_TEXT_PARTS = ("text", "input_text", "output_text", None)
_CALL_ITEMS = ("function_call", "custom_tool_call")
_OTHER_MODEL_ITEMS = ("reasoning", "item_reference", "mcp_list_tools", "mcp_approval_request")
_BOOKKEEPING = ("cache_control", "id", "call_id", "tool_use_id", "status")


def read_request(request: Fields) -> Transcript | None:
    """`None` for a request that is not a conversation, such as a text or token prompt."""
    items = _first(request, "messages", "input", "contents")
    previous = _string(request.get("previous_response_id")) or None
    if not isinstance(items, str | list | tuple) and previous is None:
        return None
    transcript = Transcript(_listed(items), previous)
    system = _first(request, "instructions", "system", "systemInstruction", "system_instruction")
    transcript.instructions = _text_of(_fields(system).get("parts", system))
    transcript.tools = [_tool(tool) for tool in _listed(_first(request, "tools", "functions"))]
    for position, item in enumerate(transcript.items):
        _read_item(transcript, _fields(item) or {"content": item}, position)
    return transcript


def read_reply(choice: Choice, prefill: ModelTurn | None = None) -> ModelTurn:
    turn = prefill.copy() if prefill else ModelTurn()
    turn.text.append(choice.text)
    turn.reasoning.append(choice.reasoning)
    turn.calls += (Invocation(call.id, call.name, call.arguments) for call in choice.tool_calls)
    turn.text += (_string(extra.data) for extra in choice.extras if extra.kind == "refusal")
    return turn


def _read_item(transcript: Transcript, item: Fields, position: int) -> None:
    role, kind, entries = _string(item.get("role")), _string(item.get("type")), transcript.entries
    if role in _MODEL_ROLES or kind.endswith("_call") or kind in _OTHER_MODEL_ITEMS:
        turn = entries[-1] if entries else None
        if not isinstance(turn, ModelTurn):
            entries.append(turn := ModelTurn())
        turn.end = position + 1
        _read_model_item(turn, item, kind)
    elif role in _SYSTEM_ROLES and not entries and transcript.previous_response_id is None:
        transcript.system += (part.content for part in _inputs(role, item.get("content")))
    else:
        entries += _read_input_item(item, role, kind)


def _read_model_item(turn: ModelTurn, item: Fields, kind: str) -> None:
    if kind in _CALL_ITEMS:
        turn.calls.append(_invocation(item))
    elif kind == "reasoning":
        turn.reasoning.append(_text_of(item.get("content")) or _text_of(item.get("summary")))
    elif "role" in item:
        for part in _listed(_first(item, "content", "parts")):
            _read_model_part(turn, _fields(part) or {"text": part})
        if not turn.reasoning and (reasoning := _reasoning_beside(item)):
            turn.reasoning.append(reasoning)
        turn.text.append(_string(item.get("refusal")))
        turn.calls += map(_invocation, _listed(item.get("tool_calls") or item.get("function_call")))


def _read_model_part(turn: ModelTurn, part: Fields) -> None:
    kind = part.get("type")
    if kind in ("thinking", "reasoning") or part.get("thought"):
        turn.reasoning.append(_text_of(_first(part, "thinking", "text")))
    elif kind == "tool_use":
        turn.calls.append(_invocation(part))
    elif call := _first(part, "functionCall", "function_call"):
        turn.calls.append(_invocation(call))
    elif kind in _TEXT_PARTS or kind == "refusal":
        turn.text.append(_string(_first(part, "text", "refusal")))


def _reasoning_beside(message: Fields) -> str:
    names = ("reasoning", "reasoning_content", "thinking", "reasoning_details", "thinking_blocks")
    for name in names:
        if (value := message.get(name)) and (text := _text_of(value)):
            return text
    return ""


def _invocation(value: Any) -> Invocation:
    outer = _fields(value)
    call = _fields(_first(outer, "function", "custom")) or outer
    arguments = _first(call, "arguments", "input", "args")
    return Invocation(_string(_first(outer, "call_id", "id")), _string(call.get("name")), arguments)


def _read_input_item(item: Fields, role: str, kind: str) -> list[Input]:
    if role in ("tool", "function"):
        return _inputs("tool", item.get("content"))
    if kind.endswith("_call_output") and "output" in item:
        return _inputs("tool", item["output"])
    if "content" in item or "parts" in item:
        speaker = f"{role or 'user'} {_string(item.get('name'))}"
        images = [Input("image", image) for image in _listed(item.get("images"))]  # Ollama
        return _inputs(speaker, _first(item, "content", "parts")) + images
    return [Input("item", _without_bookkeeping(item))]


def _inputs(role: str, content: Any) -> list[Input]:
    """Text parts that touch are one text, as a client may send a string in their place."""
    if isinstance(content, str):
        return [Input(role, content)]
    inputs: list[Input] = []
    run: list[str] = []
    for part in _listed(content):
        fields = _fields(part) or {"text": part}
        if fields.get("type") in _TEXT_PARTS and isinstance(text := fields.get("text"), str):
            run.append(text)
            continue
        if run:
            inputs.append(Input(role, "".join(run)))
            run = []
        inputs += _other_part(role, part, fields)
    return [*inputs, Input(role, "".join(run))] if run or not inputs else inputs


def _other_part(role: str, part: Any, fields: Fields) -> Iterator[Input]:
    if fields.get("type") == "tool_result":
        yield from _inputs(
            "failed tool" if fields.get("is_error") else "tool", fields.get("content")
        )
    else:
        yield Input(role, _without_bookkeeping(fields) if _fields(part) else part)


def _tool(value: Any) -> Any:
    outer = _fields(value)
    tool = _fields(_first(outer, "function", "custom")) or outer
    schema = _first(tool, "parameters", "input_schema")
    if schema is None and outer.get("type") != "function":
        return _without_bookkeeping(tool) or value
    return [tool.get("name"), tool.get("description") or "", schema]


def _text_of(value: Any) -> str:
    """The text in a string, a part, or a list of parts."""
    return "".join(
        part
        if isinstance(part, str)
        else _string(_first(_fields(part), "text", "thinking", "summary"))
        for part in _listed(value)
    )


def _without_bookkeeping(fields: Fields) -> dict[str, Any]:
    return {k: v for k, v in fields.items() if k not in _BOOKKEEPING and v is not None}


def _first(fields: Fields, *names: str) -> Any:
    for name in names:
        if (value := fields.get(name)) is not None:
            return value
    return None


def _fields(value: Any) -> Fields:
    if isinstance(value, dict | Mapping):
        return value
    # Agents append an SDK's own message objects to the request that they hand to a capture.
    return value.model_dump() if hasattr(value, "model_dump") else {}


def _listed(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


def _string(value: Any) -> str:
    return value if isinstance(value, str) else ""
