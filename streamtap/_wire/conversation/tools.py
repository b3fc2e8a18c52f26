"""Tools as the model is shown them.

A chat template knows only functions. So an engine shows every other tool of Responses as one:

    namespace `team` with `spawn`   ->  the function `team__spawn`
    custom tool `patch`             ->  the function `patch`, with one string argument, `input`
    `tool_search` run by a client   ->  the function `tool_search`
    a hosted tool, like web search  ->  nothing

The names and descriptions are vLLM 0.36's, to the letter, as they are part of the prompt.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from ..._core.json import Unreadable, loads
from .fields import Fields

CALL_ITEMS = ("function_call", "custom_tool_call", "tool_search_call")
"""The types of the Responses items that `item_as_call` takes."""

_SEARCH = "tool_search"
_SEARCH_DESCRIPTION = "Search for tools that are not loaded yet and load the matching ones."
_QUERY = {"type": "string", "description": "What to search the available tools for."}
_SEARCH_SCHEMA = {"type": "object", "properties": {"query": _QUERY}, "required": ["query"]}
_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The text payload for this tool."}},
    "required": ["input"],
    "additionalProperties": False,
}


class ShownTool(NamedTuple):
    kind: Literal["function", "custom", "tool_search"]
    name: str
    """As the agent knows it, without its namespace."""
    namespace: str | None
    definition: Fields

    @property
    def schema(self) -> Any:
        own = self.definition.get("parameters", self.definition.get("input_schema"))
        if self.kind == "custom":
            return _CUSTOM_SCHEMA
        return own or _SEARCH_SCHEMA if self.kind == _SEARCH else own

    def as_function(self) -> dict[str, Any]:
        """Its `function` object in a Chat request."""
        function = {
            "name": shown_name(self.namespace, self.name),
            "description": self._description(),
            "parameters": self.schema,
            "strict": self.definition.get("strict"),
            "defer_loading": self.definition.get("defer_loading"),
        }
        return {name: value for name, value in function.items() if value is not None}

    def _description(self) -> Any:
        own, form = self.definition.get("description"), self.definition.get("format")
        if self.kind == _SEARCH:
            return own or _SEARCH_DESCRIPTION
        if self.kind == "custom" and isinstance(form, Mapping) and form.get("type") == "grammar":
            rule = f"The `input` argument must match this {form.get('syntax')} grammar:"
            return "\n\n".join(filter(None, [own, f"{rule}\n{form.get('definition')}"]))
        return own


ShownTools = Mapping[str, ShownTool]


def shown_tools(tools: object) -> ShownTools:
    """A request's tools, in any dialect, by the name that the model calls each."""
    return {shown_name(tool.namespace, tool.name): tool for tool in _shown(tools, None)}


def _shown(tools: object, namespace: str | None) -> Iterator[ShownTool]:
    for tool in tools if isinstance(tools, list | tuple) else ():
        if not isinstance(tool, Mapping):
            continue
        kind = tool.get("type")
        definition = tool["function"] if isinstance(tool.get("function"), Mapping) else tool
        name = definition.get("name")
        if kind == _SEARCH and tool.get("execution") == "client":
            yield ShownTool("tool_search", _SEARCH, None, tool)
        elif not isinstance(name, str):
            continue
        elif kind == "namespace":
            yield from _shown(tool.get("tools"), name)
        elif kind in ("function", None) or "input_schema" in tool:
            yield ShownTool("function", name, namespace, definition)
        elif kind == "custom":
            yield ShownTool("custom", name, namespace, definition)


def shown_name(namespace: object, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def call_as_item(tools: ShownTools, call_id: str, name: str, arguments: str) -> dict[str, Any]:
    """The Responses item for a call that the model made to a function."""
    tool = tools.get(name) or ShownTool("function", name, None, {})
    if tool.kind == _SEARCH:
        parsed = _parsed(arguments or "{}", otherwise=arguments)
        search = {"type": "tool_search_call", "execution": "client", "arguments": parsed}
        return {**search, "call_id": call_id}
    item = {"call_id": call_id, "name": tool.name}
    if tool.namespace:
        item["namespace"] = tool.namespace
    if tool.kind == "function":
        return {"type": "function_call", **item, "arguments": arguments}
    wrapped = _parsed(arguments, otherwise=None)
    text = wrapped.get("input") if isinstance(wrapped, dict) else None
    return {"type": "custom_tool_call", **item, "input": text if type(text) is str else arguments}


def item_as_call(item: Fields) -> tuple[str, str]:
    """The reverse: the function's name and arguments."""
    if item["type"] == "tool_search_call":
        arguments = item.get("arguments") or {}
        return _SEARCH, arguments if isinstance(arguments, str) else _dumps(arguments)
    name = shown_name(item.get("namespace"), item["name"])
    if item["type"] == "custom_tool_call":
        return name, _dumps({"input": item.get("input") or ""})
    return name, item["arguments"]


def call_as_shown(name: str, arguments: str, tools: Iterable[Fields]) -> tuple[str, str]:
    """A reply's call as one of these Chat tools takes it.

    A record of Responses has no namespace for a call, and has a custom tool's input bare.
    """
    schemas = {shown: tool.schema for shown, tool in shown_tools(list(tools)).items()}
    in_namespaces = [shown for shown in schemas if shown.endswith(f"__{name}")]
    if name not in schemas and len(in_namespaces) == 1:
        name = in_namespaces[0]
    if schemas.get(name) == _CUSTOM_SCHEMA:
        parsed = _parsed(arguments, otherwise=None)
        if not (isinstance(parsed, dict) and "input" in parsed):
            arguments = _dumps({"input": arguments})
    return name, arguments


def found_tools_as_text(tools: object) -> str:
    """What the model reads as the result of a tool search: one function on each line."""
    lines = []
    for tool in shown_tools(tools).values():
        function = tool.as_function()
        shown = {name: function.get(name) for name in ("name", "parameters")}
        shown |= {"type": "function", "description": function.get("description")}
        lines.append(_dumps({name: value for name, value in shown.items() if value is not None}))
    return "\n".join(lines)


def _parsed(text: str, *, otherwise: object) -> Any:
    try:
        return loads(text)
    except Unreadable:
        return otherwise


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)  # with the spaces that an engine writes
