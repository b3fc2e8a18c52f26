"""Reads a request or a reply as a transcript.

Chat, Responses, Messages and Gemini name their parts differently but never clash, so one reader
takes them all and needs no dialect. Item ids, statuses, signatures and cache markers do not reach
the model, and are passed over. Whatever else it does not know may, so that is kept beside the rest.
"""

from collections.abc import Mapping
from typing import Any

from ..._core.record import Choice
from ..dialects import REQUEST_FIELDS
from .fields import Fields, fields_of, first, listed, string, text_of
from .tools import ShownTools, call_as_item
from .transcript import Input, Invocation, ModelTurn, Transcript

MODEL_ROLES = ("assistant", "model")
_SYSTEM_ROLES = ("system", "developer")
TEXT_PARTS = ("text", "input_text", "output_text", None)
_CALL_ITEMS = ("function_call", "custom_tool_call")
_OTHER_MODEL_ITEMS = ("reasoning", "item_reference", "mcp_list_tools", "mcp_approval_request")
_BOOKKEEPING = ("cache_control", "id", "call_id", "tool_use_id", "status")
_REASONING_FIELDS = (
    *("reasoning", "reasoning_content", "thinking", "reasoning_details", "thinking_blocks"),
)

# For each kind of object, the fields that are read here or are known not to reach the model.
_UNSEEN = frozenset(
    {
        *_BOOKKEEPING,
        *("type", "index", "annotations", "citations", "logprobs", "parsed", "parsed_arguments"),
        *("phase", "caller", "provider_data", "provider_specific_fields", "extra_content"),
        *("thoughtSignature", "thought_signature", "parsed_output"),
    }
)
_OF_INPUT = _UNSEEN | {"role", "content", "parts", "name", "images"}
_OF_RESULT = _UNSEEN | {"role", "content", "output", "tool_call_id", "is_error"}
_OF_TEXT = _UNSEEN | {"text", "refusal"}
_OF_REPLY = _UNSEEN | {"role", "content", "parts", "refusal", "tool_calls", "function_call"}
_OF_REPLY |= set(_REASONING_FIELDS)
_OF_CALL = _UNSEEN | {"function", "custom", "name", "arguments", "input", "args"}
_OF_TOOL = _UNSEEN | {"function", "custom", "name", "description", "parameters", "input_schema"}


def is_conversation(request: Fields) -> bool:
    items = first(request, *REQUEST_FIELDS.conversation)
    return isinstance(items, str | list | tuple) or bool(
        string(request.get("previous_response_id"))
    )


def read_request(request: Fields) -> Transcript | None:
    """`None` for a request that is not a conversation, such as a text or token prompt."""
    if not is_conversation(request):
        return None
    items = first(request, *REQUEST_FIELDS.conversation)
    previous = string(request.get("previous_response_id")) or None
    transcript = Transcript(listed(items), previous)
    system = first(request, *REQUEST_FIELDS.system)
    transcript.instructions = text_of(fields_of(system).get("parts", system))
    for tool in listed(first(request, "tools", "functions")):
        _read_tool(transcript, tool)
    for position, item in enumerate(transcript.items):
        if not _read_plain_message(transcript, item, position):
            _read_item(transcript, fields_of(item) or {"content": item}, position)
    return transcript


def read_reply(
    choice: Choice, prefill: ModelTurn | None = None, tools: ShownTools | None = None
) -> ModelTurn:
    """As its agent got it: with `tools`, a call to `team__spawn` is one into a namespace."""
    turn = prefill.copy() if prefill else ModelTurn()
    turn.text.append(choice.text)
    turn.reasoning.append(choice.reasoning)
    for call in choice.tool_calls:
        item = call_as_item(tools or {}, call.id, call.name, call.arguments)
        _read_model_item(turn, item, item["type"])
    for extra in choice.extras:
        if extra.kind == "refusal":
            turn.text.append(string(extra.data))
        elif extra.kind in ("server_tool", "other"):
            turn.unknown.append(_unknown_item(extra.data))
    return turn


def _read_plain_message(transcript: Transcript, item: Any, position: int) -> bool:
    """Most messages are a role and a string. This reads them as `_read_item` would, but faster."""
    if type(item) is not dict or len(item) != 2 or type(text := item.get("content")) is not str:
        return False
    role, entries = item.get("role"), transcript.entries
    if role == "user":
        entries.append(Input("user ", text))
    elif role == "assistant" and entries and type(entries[-1]) is Input:
        entries.append(ModelTurn([text], [], [], [], [], 1, position, position + 1))
    else:
        return False
    return True


def _read_item(transcript: Transcript, item: Fields, position: int) -> None:
    role, kind, entries = string(item.get("role")), string(item.get("type")), transcript.entries
    if role in MODEL_ROLES or kind.endswith("_call") or kind in _OTHER_MODEL_ITEMS:
        turn = entries[-1] if entries else None
        if not isinstance(turn, ModelTurn):
            entries.append(turn := ModelTurn(start=position))
        turn.end = position + 1
        calls, unknown = len(turn.calls), len(turn.unknown)
        _read_model_item(turn, item, kind)
        for number in range(calls, len(turn.calls)):
            transcript.call_numbers[turn.calls[number].id] = number
        transcript.media += turn.unknown[unknown:]
        return
    if role in _SYSTEM_ROLES and not entries and transcript.previous_response_id is None:
        inputs = _inputs(transcript, role, item.get("content"))
        transcript.system += (part.content for part in inputs)
        layout = [item.get("name"), _other_fields(item, _OF_INPUT), *(i.layout for i in inputs)]
        if role != "system" or any(layout):
            transcript.system_layout.append([position, role, layout])
    else:
        inputs = _read_input_item(transcript, item, role, kind)
        entries += inputs
    for part in inputs:
        if part.role == "image" or not isinstance(part.content, str):
            transcript.media.append(
                {"image": part.content} if part.role == "image" else part.content
            )


def _read_model_item(turn: ModelTurn, item: Fields, kind: str) -> None:
    if kind in _CALL_ITEMS:
        _read_call(turn, item)
    elif kind == "reasoning":
        turn.reasoning.append(text_of(item.get("content")) or text_of(item.get("summary")))
        turn.encrypted += filter(None, [string(item.get("encrypted_content"))])
    elif "role" in item:
        for part in listed(first(item, "content", "parts")):
            _read_model_part(turn, fields_of(part) or {"text": part})
        if not turn.reasoning and (reasoning := reasoning_beside(item)):
            turn.reasoning.append(reasoning)
        turn.text.append(string(item.get("refusal")))
        for call in listed(item.get("tool_calls") or item.get("function_call")):
            _read_call(turn, call)
        # Responses makes several messages of one reply, so only those of Chat are counted.
        turn.messages += not kind
        if other := _other_fields(item, _OF_REPLY):
            turn.unknown.append(other)
    else:
        turn.unknown.append(_unknown_item(item))


def _read_model_part(turn: ModelTurn, part: Fields) -> None:
    kind = part.get("type")
    if kind in ("thinking", "reasoning") or part.get("thought"):
        turn.reasoning.append(text_of(first(part, "thinking", "text")))
    elif kind == "tool_use":
        _read_call(turn, part)
    elif call := first(part, "functionCall", "function_call"):
        _read_call(turn, call)
    elif kind in TEXT_PARTS or kind == "refusal":
        turn.text.append(string(text := first(part, "text", "refusal")))
        if not isinstance(text, str | None) or _other_fields(part, _OF_TEXT):
            turn.unknown.append(_unknown_item(part))
    elif kind == "redacted_thinking":
        turn.encrypted.append(string(part.get("data")))
    else:
        turn.unknown.append(_unknown_item(part))


def reasoning_beside(message: Fields) -> str:
    for name in _REASONING_FIELDS:
        if (value := message.get(name)) and (text := text_of(value)):
            return text
    return ""


def _read_call(turn: ModelTurn, value: Any) -> None:
    outer = fields_of(value)
    call = fields_of(first(outer, "function", "custom")) or outer
    id, arguments = (
        string(first(outer, "call_id", "id")),
        first(call, "arguments", "input", "args"),
    )
    turn.calls.append(Invocation(id, string(call.get("name")), arguments))
    if other := _other_fields(outer, _OF_CALL) | _other_fields(call, _OF_CALL):
        turn.unknown.append(other)


def _read_input_item(transcript: Transcript, item: Fields, role: str, kind: str) -> list[Input]:
    if role in ("tool", "function"):
        return _result(transcript, "tool", item, item.get("content"))
    if kind.endswith("_call_output") and "output" in item:
        inputs = _result(transcript, "tool", item, item["output"])
        if kind.removesuffix("_output") in _CALL_ITEMS:
            return inputs
        return [part._replace(layout=(kind, *part.layout), may_be_servers=True) for part in inputs]
    if "content" in item or "parts" in item:
        speaker = f"{role or 'user'} {string(item.get('name'))}"
        inputs = _inputs(transcript, speaker, first(item, "content", "parts"))
        inputs += (Input("image", image) for image in listed(item.get("images")))  # Ollama
        other = _other_fields(item, _OF_INPUT)
        return _laid_out(inputs, kind, other) if other or kind not in ("", "message") else inputs
    return [_other_input("item", item)._replace(may_be_servers=kind.endswith("_output"))]


def _other_input(role: str, fields: Fields) -> Input:
    """In a kind of input that we do not know, an id may well name what the model is shown."""
    layout = tuple(filter(None, [fields.get("id"), fields.get("status")]))
    return Input(role, _without_bookkeeping(fields), layout)


def _result(transcript: Transcript, role: str, item: Fields, content: Any) -> list[Input]:
    """Two results that swap their call ids are a change. An id renamed throughout is not."""
    id = string(first(item, "tool_call_id", "call_id", "tool_use_id"))
    answers = transcript.call_numbers.get(id, "unknown")
    other = _other_fields(item, _OF_RESULT)
    inputs = _inputs(transcript, role, content)
    return _laid_out(inputs, answers, other) if answers or other else inputs


def _laid_out(inputs: list[Input], *layout: Any) -> list[Input]:
    return [inputs[0]._replace(layout=(*inputs[0].layout, *layout)), *inputs[1:]]


def _inputs(transcript: Transcript, role: str, content: Any) -> list[Input]:
    """Text parts that touch are one text, as a client may send a string in their place."""
    if isinstance(content, str):
        return [Input(role, content)]
    inputs: list[Input] = []
    run: list[Fields] = []
    for part in listed(content):
        fields = fields_of(part) or {"text": part}
        if fields.get("type") in TEXT_PARTS and isinstance(fields.get("text"), str):
            run.append(fields)
            continue
        if run:
            inputs.append(_text_run(role, run))
            run = []
        if fields.get("type") == "tool_result":
            outcome = "failed tool" if fields.get("is_error") else "tool"
            inputs += _result(transcript, outcome, fields, fields.get("content"))
        else:
            inputs.append(_other_input(role, fields) if fields_of(part) else Input(role, part))
    if run or not inputs:
        inputs.append(_text_run(role, run))
    for at in range(1, len(inputs)):
        if inputs[at - 1].role == inputs[at].role == role:
            inputs[at] = inputs[at]._replace(layout=("same message", *inputs[at].layout))
    return inputs


def _text_run(role: str, parts: list[Fields]) -> Input:
    """Engines put a line break between parts, so where they meet is a part of the layout."""
    seams = [len(part["text"]) for part in parts[:-1]]
    other = [fields for part in parts if (fields := _other_fields(part, _OF_TEXT))]
    return Input(role, "".join([part["text"] for part in parts]), (*seams, *other))


def _read_tool(transcript: Transcript, value: Any) -> None:
    outer = fields_of(value)
    tool = fields_of(first(outer, "function", "custom")) or outer
    schema = first(tool, "parameters", "input_schema")
    if schema is None and outer.get("type") != "function":
        transcript.tools.append(_without_bookkeeping(tool) or value)
        return
    transcript.tools.append([tool.get("name"), tool.get("description") or "", schema])
    if other := _other_fields(outer, _OF_TOOL) | _other_fields(tool, _OF_TOOL):
        transcript.tool_options.append([len(transcript.tools), other])


def _other_fields(fields: Fields, known: frozenset[str]) -> dict[str, Any]:
    """An SDK echoes every field that it knows of, so an empty one is as good as none."""
    if known.issuperset(fields):
        return {}
    return {name: value for name, value in fields.items() if value and name not in known}


def _unknown_item(item: Any) -> Any:
    """The same for an item as the server sent it and as an SDK echoes it."""
    if not (fields := fields_of(item)):
        return item
    kept = _without_nulls(_without_bookkeeping(fields))
    # An item with nothing else refers to one that the server holds, and its id is its content.
    return kept if kept.keys() - {"type"} else kept | {"id": fields.get("id")}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list | tuple) else value


def _without_bookkeeping(fields: Fields) -> dict[str, Any]:
    return {k: v for k, v in fields.items() if k not in _BOOKKEEPING and v is not None}
