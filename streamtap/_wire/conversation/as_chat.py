"""A request's messages and tools in Chat's form, whatever its API, for people and for SFT.

    Messages    a `tool_result` block          ->  a `tool` message
    Responses   reasoning, text and two calls  ->  one `assistant` message
    Gemini      `inlineData`                   ->  an `image_url` part

Content is a string unless it has a part that is not text. Such a part is kept as it came if Chat
has no form for it. Nothing here refuses a request, and no result shares an object with it.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from typing import Any

from ..._core.record import Choice, Message
from ..dialects import REQUEST_FIELDS
from .fields import Fields, fields_of, first, listed, string, text_of
from .reading import MODEL_ROLES, TEXT_PARTS, is_conversation, reasoning_beside
from .tools import CALL_ITEMS, call_as_shown, found_tools_as_text, item_as_call, shown_tools

Part = dict[str, Any]

_REFERENCE = "item_reference"


def messages_as_chat(request: Fields) -> tuple[Message, ...] | None:
    """`None` for a request that is not a conversation, such as a text or token prompt."""
    if not is_conversation(request):
        return None
    messages: list[Message] = []
    if name := _stored_opening(request):
        messages.append(_said("system", [{"type": _REFERENCE, "id": name}]))
    if system := first(request, *REQUEST_FIELDS.system):
        messages.append(_said("system", _parts(fields_of(system).get("parts", system))))
    for item in listed(first(request, *REQUEST_FIELDS.conversation)):
        _add_item(messages, fields_of(item) or {"content": item})
    if messages and messages[-1]["role"] == "assistant" and _asks_to_continue(request):
        messages[-1]["prefix"] = True
    return tuple(messages)


def tools_as_chat(request: Fields) -> tuple[dict[str, Any], ...]:
    """Those that the model is shown, which a hosted tool is not."""
    tools: list[Any] = []
    for tool in map(fields_of, listed(first(request, "tools", "functions"))):
        gemini = first(tool, "functionDeclarations", "function_declarations")
        if gemini is not None:
            tools += map(_gemini_function, map(fields_of, listed(gemini)))
        else:  # Chat nests a custom tool's fields, and Responses does not
            tools.append({**tool, **fields_of(tool.get("custom"))})
    functions = (tool.as_function() for tool in shown_tools(tools).values())
    return tuple({"type": "function", "function": deepcopy(it)} for it in functions)


def reply_as_chat(choice: Choice, tools: Sequence[Fields] = ()) -> Message:
    """With its request's `tools_as_chat`, each call has the form that they and an echo give it."""
    refusals = (string(extra.data) for extra in choice.extras if extra.kind == "refusal")
    message = {"role": "assistant", "content": choice.text + "".join(refusals)}
    _add_reasoning(message, choice.reasoning)
    for call in choice.tool_calls:
        _add_call(message, call.id, *call_as_shown(call.name, call.arguments, tools))
    for extra in choice.extras:
        _add_built_in_call(message, fields_of(extra.data))
    return message


def joined_to_prefill(
    asked: Sequence[Message], reply: Message, dialect: str | None
) -> list[Message]:
    """The messages and then the reply, which is the rest of the last one if that was a prefill."""
    ends_in_a_turn = bool(asked) and asked[-1].get("role") == "assistant"
    if not ends_in_a_turn or not (asked[-1].get("prefix") or dialect == "anthropic.messages"):
        return [*asked, reply]
    turn = {name: value for name, value in asked[-1].items() if name != "prefix"}
    for name in ("content", "reasoning_content", "tool_calls"):
        if name in reply:
            turn[name] = turn[name] + reply[name] if turn.get(name) else reply[name]
    return [*asked[:-1], turn]


def media_of(messages: Iterable[Message]) -> list[Part]:
    """The parts that are not text, in order."""
    return [
        part for part in _listed_parts(messages) if part.get("type") not in ("text", _REFERENCE)
    ]


def has_references(messages: Iterable[Message]) -> bool:
    """Whether some of them are only names for what the server holds."""
    return any(part.get("type") == _REFERENCE for part in _listed_parts(messages))


def _listed_parts(messages: Iterable[Message]) -> Iterator[Part]:
    for message in messages:
        if isinstance(content := message.get("content"), list):
            yield from (part for part in content if isinstance(part, dict))


def _stored_opening(request: Fields) -> str:
    """The name of messages that the server puts first: OpenAI's stored prompt, Gemini's cache."""
    stored_prompt = fields_of(request.get("prompt")).get("id")
    return string(stored_prompt or first(request, "cachedContent", "cached_content"))


def _asks_to_continue(request: Fields) -> bool:
    """By vLLM's and SGLang's option, or by DeepSeek's and Mistral's flag on the message."""
    last = listed(first(request, *REQUEST_FIELDS.conversation))[-1]
    return bool(request.get("continue_final_message") or fields_of(last).get("prefix"))


def _gemini_function(declared: Fields) -> Fields:
    schema = first(declared, "parameters", "parametersJsonSchema", "parameters_json_schema")
    return {**declared, "parameters": schema}


def _add_item(messages: list[Message], item: Fields) -> None:
    role, kind = string(item.get("role")), string(item.get("type"))
    if role in MODEL_ROLES:
        # Only Responses gives its messages a type, and only it makes several items of one reply.
        _add_model_message(_open_turn(messages) if kind else _new_turn(messages), item)
    elif kind == "reasoning":
        thought = text_of(item.get("content")) or text_of(item.get("summary"))
        _add_reasoning(_open_turn(messages), thought)
    elif kind in CALL_ITEMS:
        name, arguments = item_as_call({"name": "", "arguments": "", **item})
        _add_call(_open_turn(messages), first(item, "call_id", "id"), name, arguments)
    elif kind.endswith("_call"):
        _add_built_in_call(_open_turn(messages), item)
    elif kind == "tool_search_output":
        messages.append(_result(item, found_tools_as_text(item.get("tools"))))
    elif kind.endswith("_output"):
        messages.append(_result(item, item.get("output")))
    elif role in ("tool", "function"):
        messages.append(_result(item, item.get("content")))
    else:
        messages += _input_messages(role or "user", item)


# The model's turns


def _new_turn(messages: list[Message]) -> Message:
    messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _open_turn(messages: list[Message]) -> Message:
    is_open = bool(messages) and messages[-1]["role"] == "assistant"
    return messages[-1] if is_open else _new_turn(messages)


def _add_model_message(turn: Message, item: Fields) -> None:
    for value in listed(first(item, "content", "parts")):
        part = fields_of(value) or {"text": value}
        kind, gemini_call = part.get("type"), first(part, "functionCall", "function_call")
        if kind in ("thinking", "reasoning") or part.get("thought"):
            _add_reasoning(turn, text_of(first(part, "thinking", "text")))
        elif kind == "tool_use" or gemini_call:
            _add_any_call(turn, gemini_call or part)
        else:
            turn["content"] += string(first(part, "text", "refusal"))
    turn["content"] += string(item.get("refusal"))
    if "reasoning_content" not in turn:
        _add_reasoning(turn, reasoning_beside(item))
    for call in listed(item.get("tool_calls") or item.get("function_call")):
        _add_any_call(turn, call)


def _add_reasoning(turn: Message, text: str) -> None:
    if text:
        turn["reasoning_content"] = turn.get("reasoning_content", "") + text


def _add_any_call(turn: Message, value: object) -> None:
    outer = fields_of(value)
    call = fields_of(first(outer, "function", "custom")) or outer
    arguments = first(call, "arguments", "input", "args")
    if outer.get("custom"):
        arguments = {"input": arguments}
    _add_call(turn, outer.get("id"), call.get("name"), arguments)


def _add_built_in_call(turn: Message, item: Fields) -> None:
    """Such as a `local_shell_call`. One with no `call_id` ran on the server, and gets no result."""
    kind = string(item.get("type"))
    if kind.endswith("_call") and item.get("call_id"):
        arguments = first(item, "action", "operation", "arguments")
        _add_call(turn, item["call_id"], kind.removesuffix("_call"), arguments)


def _add_call(turn: Message, id: object, name: object, arguments: object) -> None:
    text = arguments if isinstance(arguments, str) else _as_json(arguments or {})
    function = {"name": string(name), "arguments": text}
    call = {"id": string(id), "type": "function", "function": function}
    turn.setdefault("tool_calls", []).append(call)


# What the model is told


def _input_messages(role: str, item: Fields) -> Iterator[Message]:
    """Each tool result in it is a message of its own, and comes before the rest."""
    content = first(item, "content", "parts")
    rest, has_results = [], False
    for value in listed(item if content is None and "role" not in item else content):
        part = fields_of(value)
        gemini_result = fields_of(first(part, "functionResponse", "function_response"))
        if part.get("type") == "tool_result":
            yield _result(part, part.get("content"))
        elif gemini_result:
            yield _result(gemini_result, _as_json(gemini_result.get("response")))
        else:
            rest.append(value)
            continue
        has_results = True
    ollama_images = [_image(f"data:image/*;base64,{data}") for data in listed(item.get("images"))]
    if rest or ollama_images or not has_results:
        name = {"name": item["name"]} if string(item.get("name")) else {}
        yield _said(role, _parts(rest) + ollama_images) | name


def _result(item: Fields, content: object) -> Message:
    call = string(first(item, "tool_call_id", "call_id", "tool_use_id", "id"))
    return _said("tool", _parts(content)) | {"tool_call_id": call}


def _said(role: str, parts: list[Part]) -> Message:
    """Engines put a line break between text parts."""
    if all(part.get("type") == "text" for part in parts):
        return {"role": role, "content": "\n".join(part["text"] for part in parts)}
    return {"role": role, "content": parts}


def _parts(content: object) -> list[Part]:
    return [_part(value) for value in listed(content)]


def _part(value: object) -> Part:
    part = fields_of(value)
    if not part:
        return _text(value if isinstance(value, str) else _as_json(value))
    kind = part.get("type")
    if kind in TEXT_PARTS and isinstance(part.get("text"), str):
        return _text(part["text"])
    if kind == "tool_reference":
        return _text(string(first(part, "tool_name", "name")))
    if url := _image_url(part):
        return _image(url)
    kept = {name: deepcopy(it) for name, it in part.items() if name != "cache_control"}
    return kept | {"type": "other"} if kind in TEXT_PARTS else kept


def _image_url(part: Fields) -> str:
    if part.get("type") == "input_image":
        return string(part.get("image_url"))
    source = fields_of(first(part, "source", "inlineData", "inline_data", "fileData", "file_data"))
    media_type = string(first(source, "media_type", "mimeType", "mime_type"))
    if part.get("type") != "image" and not media_type.startswith("image/"):
        return ""
    if data := string(source.get("data")):
        return f"data:{media_type};base64,{data}"
    return string(first(source, "url", "fileUri", "file_uri"))


def _text(text: str) -> Part:
    return {"type": "text", "text": text}


def _image(url: str) -> Part:
    return {"type": "image_url", "image_url": {"url": url}}


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=repr)
