"""A Messages or Responses request, as a Chat request.

The prompt comes from the ids that go with it, so what matters here is the settings, and the tools
for the parser. The messages are converted all the same: a router that drops the ids must leave the
model with the caller's conversation, and not with a placeholder.
"""

import json
from collections.abc import Iterator
from typing import Any

from ..endpoints import MESSAGES, RESPONSES
from ..items import TEXT_PARTS, is_models, is_text_only, items_of, parts_of
from ..needs import Json
from ..prompt_ids import prompt_ids_field

# Fields that vLLM reads alike in Chat.
_SHARED = (
    *("model", "stream", "cache_salt", "chat_template_kwargs", "vllm_xargs", "watermarking"),
    *("temperature", "top_p", "top_k", "kv_transfer_params", "ec_transfer_params"),
)
_SHARED_BY_RESPONSES = (
    *("min_p", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias"),
    *("stop", "stop_token_ids", "ignore_eos", "include_stop_str_in_output", "structured_outputs"),
    *("skip_special_tokens", "spaces_between_special_tokens", "parallel_tool_calls"),
    *("priority", "user", "request_id", "session_id"),
)
# What only the Responses route can do: keep state, and send its own form of the ids.
_NEEDS_RESPONSES = (
    *("store", "background", "previous_response_id", "conversation"),
    *("prompt", "enable_response_messages"),
)
_BILLING_HEADER = "x-anthropic-billing-header"  # Claude Code's, which vLLM strips too
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
LOGPROBS = "message.output_text.logprobs"


def can_serve(endpoint: str, request: Json) -> bool:
    if endpoint not in (MESSAGES, RESPONSES) or prompt_ids_field(request):
        return False
    if not is_text_only(request):  # vLLM ignores the ids when there is media
        return False
    if endpoint == MESSAGES:
        return True
    tools, choice = request.get("tools") or [], request.get("tool_choice")
    return (
        not any(request.get(name) for name in _NEEDS_RESPONSES)
        and isinstance(tools, list)
        and all(isinstance(tool, dict) and tool.get("type") == "function" for tool in tools)
        and (not isinstance(choice, dict) or choice.get("type") == "function")
    )


def chat_request(endpoint: str, request: Json, template_options: Json) -> Json:
    """Only for a request that the server has rendered, and so has found to be well formed."""
    own = _from_messages(request) if endpoint == MESSAGES else _from_responses(request)
    chat = _present({name: request.get(name) for name in _SHARED} | own)
    if not chat.get("tools"):  # Chat refuses an empty list, and a choice among no tools
        chat = {k: v for k, v in chat.items() if k not in ("tools", "tool_choice")}
    if "enable_thinking" in template_options:  # it tells the reasoning parser where it starts
        thinking = {"enable_thinking": template_options["enable_thinking"]}
        chat["chat_template_kwargs"] = chat.get("chat_template_kwargs", {}) | thinking
    return chat


def _from_messages(request: Json) -> Json:
    thinking, output = request.get("thinking") or {}, request.get("output_config") or {}
    choice = request.get("tool_choice") or {}
    schema = (output.get("format") or {}).get("schema")
    system = [{"role": "system", "content": request.get("system")}]
    return {
        "messages": [m for item in system + items_of(request) for m in _anthropic_message(item)],
        "max_tokens": request.get("max_tokens"),
        "stop": request.get("stop_sequences"),
        "tools": [_tool(tool, tool.get("input_schema")) for tool in request.get("tools") or ()],
        "tool_choice": _named(choice) or _TOOL_CHOICES.get(choice.get("type", "")),
        "parallel_tool_calls": False if choice.get("disable_parallel_tool_use") else None,
        "reasoning_effort": "none" if thinking.get("type") == "disabled" else output.get("effort"),
        "thinking_token_budget": thinking.get("budget_tokens"),
        "response_format": schema and _json_schema({"name": "json_schema", "schema": schema}),
    }


def _anthropic_message(item: Json) -> Iterator[Json]:
    parts = parts_of(item.get("content"))
    if item["role"] == "system":
        parts = [part for part in parts if not part.get("text", "").startswith(_BILLING_HEADER)]
        if text := _text(parts, ""):
            yield {"role": "system", "content": text}
        return
    results = [part for part in parts if part["type"] == "tool_result"]
    for result in results:
        yield _tool_result(result.get("tool_use_id"), result.get("content"))
    if len(results) < len(parts) or not parts:
        uses = (part for part in parts if part["type"] == "tool_use")
        calls = [_call(u.get("id"), u.get("name"), json.dumps(u.get("input") or {})) for u in uses]
        reasoning = "".join(part.get("thinking") or "" for part in parts)
        extras = _present({"reasoning": reasoning or None, "tool_calls": calls or None})
        yield {"role": item["role"], "content": _text(parts), **extras}


def _from_responses(request: Json) -> Json:
    choice, form = request.get("tool_choice"), (request.get("text") or {}).get("format") or {}
    wants_logprobs = LOGPROBS in (request.get("include") or ())
    return {name: request.get(name) for name in _SHARED_BY_RESPONSES} | {
        "messages": _responses_messages(request),
        "max_tokens": request.get("max_output_tokens"),
        "tools": [_tool(tool, tool.get("parameters")) for tool in request.get("tools") or ()],
        "tool_choice": _named(choice) if isinstance(choice, dict) else choice,
        "reasoning_effort": (request.get("reasoning") or {}).get("effort"),
        "top_logprobs": request.get("top_logprobs") if wants_logprobs else None,
        "response_format": _json_schema(form)
        if form.get("type") == "json_schema"
        else form or None,
    }


def _responses_messages(request: Json) -> list[Json]:
    """Items of the model's that follow each other are one message."""
    instructions = request.get("instructions")
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in items_of(request):
        if item.get("type") == "function_call_output":
            messages.append(_tool_result(item.get("call_id"), item.get("output")))
        elif not is_models(item):
            messages.append({"role": item.get("role"), "content": _text(item.get("content"))})
        else:
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            _add_to_turn(messages[-1], item)
    return messages


def _add_to_turn(turn: Json, item: Json) -> None:
    if item.get("type") == "function_call":
        call = _call(item.get("call_id"), item.get("name"), item.get("arguments"))
        turn.setdefault("tool_calls", []).append(call)
    elif item.get("type") == "reasoning":
        parts = parts_of(item.get("content") or item.get("summary"))
        turn["reasoning"] = turn.get("reasoning", "") + "".join(p.get("text", "") for p in parts)
    else:
        turn["content"] += _text(item.get("content"))


def _text(content: Any, between: str = "\n") -> str:
    """vLLM puts a line break between text parts, for a template that takes a string."""
    parts = parts_of(content)
    return between.join(part.get("text") or "" for part in parts if part["type"] in TEXT_PARTS)


def _tool(tool: Json, schema: object) -> Json:
    kept = {name: tool.get(name) for name in ("name", "description", "strict")}
    return {"type": "function", "function": _present(kept | {"parameters": schema})}


def _call(id: object, name: object, arguments: object) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _tool_result(id: object, content: object) -> Json:
    return {"role": "tool", "tool_call_id": id, "content": _text(content)}


def _named(choice: Json) -> Json | None:
    return (
        {"type": "function", "function": {"name": choice["name"]}} if choice.get("name") else None
    )


def _json_schema(form: Json) -> Json:
    return {"type": "json_schema", "json_schema": {k: v for k, v in form.items() if k != "type"}}


def _present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}
