"""A Messages or Responses request as the Chat request that the engine would make of it.

Both engines serve those APIs by converting to Chat, and this follows their conversions, so that the
model reads the same prompt. Where vLLM renders the caller's own request, its ids go along too.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..._wire.conversation.tools import (
    CALL_ITEMS,
    found_tools_as_text,
    item_as_call,
    shown_name,
    shown_tools,
)
from ..endpoints import MESSAGES
from ..needs import Json
from ..prompt_ids import prompt_ids_field

LOGPROBS = "message.output_text.logprobs"

# Any other field goes on to Chat as it is, so that no setting is dropped for being new to us.
_CONVERTED = frozenset(
    {
        *("messages", "system", "input", "instructions", "tools", "tool_choice", "text"),
        *("max_output_tokens", "stop_sequences", "thinking", "reasoning", "output_config"),
        *("include", "include_reasoning", "top_logprobs", "truncation", "stream_options"),
    }
)
_BOOKKEEPING = frozenset(
    {
        *("metadata", "client_metadata", "store", "background", "service_tier", "betas"),
        *("prompt_cache_key", "prompt_cache_retention", "context_management", "max_tool_calls"),
    }
)
# Messages and Responses ignore these, and Chat would change the prompt or the reply's form.
_CHATS_OWN = frozenset(
    {
        *("n", "echo", "logprobs", "documents", "chat_template", "add_special_tokens"),
        *("add_generation_prompt", "continue_final_message", "max_completion_tokens"),
    }
)
# What only the Responses route can do: keep state, and send its own form of the ids.
_NEEDS_RESPONSES = (
    *("store", "background", "previous_response_id", "conversation"),
    *("prompt", "enable_response_messages"),
)
_BILLING_HEADER = "x-anthropic-billing-header"  # Claude Code's, which can change on every call
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class StaysOffChat(Exception):
    """Chat cannot stand for this request. The argument completes "it has ...", with no content."""


def has_later_system(request: Json) -> bool:
    """Whether a Messages request has system messages among its turns, as Claude Code's do."""
    messages = request.get("messages")
    listed = messages if isinstance(messages, list) else ()
    return any(isinstance(item, dict) and item.get("role") == "system" for item in listed)


@dataclass(frozen=True)
class ChatConversion:
    engine: str
    endpoint: str
    takes_later_system: bool = True
    """Whether the template allows a system message after the first."""

    def __call__(self, request: Json) -> Json:
        """Raises `StaysOffChat`."""
        if field := prompt_ids_field(request):
            raise StaysOffChat(f"`{field}`")
        convert = self._from_messages if self.endpoint == MESSAGES else self._from_responses
        try:
            converted = convert(request)
        except (LookupError, TypeError, AttributeError) as error:
            raise StaysOffChat("a field that is missing or of the wrong type") from error
        dropped = _CONVERTED | _BOOKKEEPING | _CHATS_OWN
        passed = {name: value for name, value in request.items() if name not in dropped}
        chat = _present(passed) | _present(converted)
        if not chat.get("tools"):  # Chat refuses an empty list, and a choice among no tools
            return {k: v for k, v in chat.items() if k not in ("tools", "tool_choice")}
        return chat

    @property
    def _reasoning_field(self) -> str:
        return "reasoning" if self.engine == "vllm" else "reasoning_content"

    # Messages

    def _from_messages(self, request: Json) -> Json:
        output, choice = request.get("output_config") or {}, request.get("tool_choice") or {}
        schema = (output.get("format") or {}).get("schema")
        return {
            "messages": self._anthropic_messages(request),
            "stop": request.get("stop_sequences"),
            "tools": _functions(request),
            "tool_choice": _named(choice) or _TOOL_CHOICES.get(choice.get("type", "")),
            "parallel_tool_calls": False if choice.get("disable_parallel_tool_use") else None,
            "response_format": schema and _json_schema({"name": "json_schema", "schema": schema}),
            **self._thinking(request, output.get("effort")),
        }

    def _thinking(self, request: Json, effort: object) -> Json:
        thinking = request.get("thinking") or {}
        if thinking.get("type") in ("disabled", "between_tools"):
            return {"reasoning_effort": "none"}
        if self.engine == "vllm":
            budget = thinking.get("budget_tokens")
            return {"reasoning_effort": effort, "thinking_token_budget": budget}
        # SGLang enforces no budget, and its templates have two names for the switch.
        switches = {"enable_thinking": True, "thinking": True} if thinking else {}
        return {
            "reasoning_effort": "max" if effort == "xhigh" else effort,
            "chat_template_kwargs": switches | (request.get("chat_template_kwargs") or {}) or None,
        }

    def _anthropic_messages(self, request: Json) -> list[Json]:
        opening = [self._system_text(request.get("system"))]
        messages: list[Json] = []
        for item in request["messages"]:
            if item["role"] != "system":
                messages += self._anthropic_message(item)
            elif not (text := self._system_text(item["content"])):
                continue
            elif self.takes_later_system:
                messages.append({"role": "system", "content": text})
            elif self.engine == "vllm" or not messages:
                opening.append(text)
            else:
                _attach_as_sglang_does(messages, f"<system>{text}</system>")
        system = self._system_text([_text_part(text) for text in opening])
        return [{"role": "system", "content": system}, *messages] if system else messages

    def _system_text(self, content: Any) -> str:
        texts = (part.get("text") for part in _parts(content))
        kept = (text for text in texts if text and not text.startswith(_BILLING_HEADER))
        return ("" if self.engine == "vllm" else "\n").join(kept)

    def _anthropic_message(self, item: Json) -> Iterator[Json]:
        """Each tool result is a message of its own, and comes before the rest."""
        if isinstance(item["content"], str):
            yield {"role": item["role"], "content": item["content"]}
            return
        content, calls, thoughts = [], [], []
        for block in item["content"]:
            match block["type"]:
                case "tool_result" if item["role"] == "user":
                    yield from _anthropic_result(block)
                case "tool_use":
                    arguments = json.dumps(block.get("input") or {})
                    calls.append(_call(block["id"], block["name"], arguments))
                case "thinking":
                    thoughts.append(block.get("thinking") or "")
                case "redacted_thinking" | "tool_reference":
                    pass  # the model is shown neither
                case _ if block["type"] != "text" or block.get("text"):
                    content.append(_chat_part(block))
        said = {"tool_calls": calls or None, self._reasoning_field: "".join(thoughts) or None}
        if content or item["role"] != "user":
            yield {"role": item["role"], "content": _simplest(content), **_present(said)}

    # Responses

    def _from_responses(self, request: Json) -> Json:
        if name := next((name for name in _NEEDS_RESPONSES if request.get(name)), None):
            raise StaysOffChat(f"`{name}`")
        form = (request.get("text") or {}).get("format") or {}
        wants_logprobs = LOGPROBS in (request.get("include") or ())
        items = _items(request["input"])
        return {
            "messages": self._responses_messages(request.get("instructions"), items),
            "max_tokens": request.get("max_output_tokens"),
            "tools": _functions(request),
            "tool_choice": _responses_choice(request.get("tool_choice")),
            "reasoning_effort": (request.get("reasoning") or {}).get("effort"),
            "top_logprobs": request.get("top_logprobs") if wants_logprobs else None,
            "response_format": _json_schema(form) if "schema" in form else form or None,
            "truncate_prompt_tokens": -1 if request.get("truncation") == "auto" else None,
            **_continuation(items),
        }

    def _responses_messages(self, instructions: object, items: list[Json]) -> list[Json]:
        messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
        for item in items:
            kind = item.get("type") or "message"
            if kind in CALL_ITEMS:
                call = _call(item.get("call_id") or item["id"], *item_as_call(item))
                _open_turn(messages, "").setdefault("tool_calls", []).append(call)
            elif kind == "reasoning":
                thought = _text_of(item.get("content") or item.get("summary"))
                _open_turn(messages, self._reasoning_field)[self._reasoning_field] = thought
            elif kind == "message" and item["role"] == "assistant":
                _open_turn(messages, "content")["content"] = _text_of(item.get("content"))
            elif kind == "message":
                messages.append({"role": self._role(item), "content": _content(item["content"])})
            elif kind in ("function_call_output", "custom_tool_call_output"):
                messages.append(_result(item["call_id"], _content(item["output"])))
            elif kind == "tool_search_output":
                messages.append(_result(item["call_id"], found_tools_as_text(item.get("tools"))))
            else:
                raise StaysOffChat("an item of a kind that Chat has no form for")
        return messages

    def _role(self, item: Json) -> str:
        """vLLM's Chat turns `developer` into `system` where the template needs that."""
        is_renamed = self.engine == "sglang" and item["role"] == "developer"
        return "system" if is_renamed else str(item["role"])


def _attach_as_sglang_does(messages: list[Json], note: str) -> None:
    last = messages[-1]
    if last["role"] == "assistant":
        messages.append({"role": "user", "content": note})
    elif isinstance(last["content"], list):
        last["content"] = [*last["content"], _text_part(note)]
    else:
        last["content"] = f"{last['content']}\n\n{note}" if last["content"] else note


def _anthropic_result(block: Json) -> Iterator[Json]:
    """Templates look for references at the start of a result, and take images only from a user."""
    parts = [_chat_part(part) for part in _parts(block.get("content"))]
    text = "\n".join(part["text"] for part in parts if part["type"] == "text")
    references = [part for part in parts if part["type"] == "tool_reference"]
    with_references = [*references, _text_part(text)] if text else references
    yield _result(block["tool_use_id"], with_references if references else text)
    if images := [part for part in parts if part["type"] == "image_url"]:
        yield {"role": "user", "content": images}


def _open_turn(messages: list[Json], field: str) -> Json:
    """The model's message that an item of the model's joins: the last, unless that has `field`."""
    if not messages or messages[-1]["role"] != "assistant" or field in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _continuation(items: list[Json]) -> Json:
    """An unfinished message at the end is one for the model to go on with."""
    last = items[-1] if items else {}
    is_prose = last.get("type", "message") in ("message", "reasoning")
    if is_prose and last.get("status") in ("in_progress", "incomplete"):
        return {"continue_final_message": True, "add_generation_prompt": False}
    return {}


def _responses_choice(choice: Any) -> Any:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") not in ("function", "custom"):
        raise StaysOffChat("a `tool_choice` that Chat has no form for")
    return _named(choice)


def _chat_part(part: Json) -> Json:
    match part["type"]:
        case "text" | "input_text" | "output_text":
            return _text_part(part["text"])
        case "tool_reference":
            return {"type": "tool_reference", "name": part.get("tool_name") or part["name"]}
        case "input_image" if part.get("image_url"):
            return {"type": "image_url", "image_url": {"url": part["image_url"]}}
        case "image":
            source = part["source"]
            url = source.get("url") or f"data:{source['media_type']};base64,{source['data']}"
            return {"type": "image_url", "image_url": {"url": url}}
    raise StaysOffChat("a part of a kind that Chat has no form for")


def _items(input: Any) -> list[Json]:
    return [{"role": "user", "content": input}] if isinstance(input, str) else input


def _parts(content: Any) -> list[Json]:
    return [_text_part(content)] if isinstance(content, str) else content or []


def _content(content: Any) -> str | list[Json]:
    return content if isinstance(content, str) else [_chat_part(part) for part in content]


def _simplest(parts: list[Json]) -> Any:
    is_one_text = [part["type"] for part in parts] == ["text"]
    return parts[0]["text"] if is_one_text else parts or ""


def _text_of(content: Any) -> str:
    return "".join(part.get("text") or part.get("refusal") or "" for part in _parts(content))


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _functions(request: Json) -> list[Json]:
    tools = shown_tools(request.get("tools")).values()
    return [{"type": "function", "function": tool.as_function()} for tool in tools]


def _call(id: object, name: object, arguments: object) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _result(id: object, content: object) -> Json:
    return {"role": "tool", "tool_call_id": id, "content": content}


def _named(choice: Json) -> Json | None:
    if not choice.get("name"):
        return None
    name = shown_name(choice.get("namespace"), choice["name"])
    return {"type": "function", "function": {"name": name}}


def _json_schema(form: Json) -> Json:
    return {"type": "json_schema", "json_schema": {k: v for k, v in form.items() if k != "type"}}


def _present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
