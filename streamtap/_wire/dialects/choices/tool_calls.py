"""Decides which call a chat tool-call fragment belongs to.

The `index` is meant to, but providers omit it, reuse it, and start it at 1. Others give each
fragment a new `id`, or repeat the name. So a fragment continues a call unless it plainly opens one.

Both mistakes are costly. Two calls that are joined give `{"a":1}{"b":2}`, which is no JSON, and
one that is split gives a call with no name. Each rule below says which it avoids.
"""

from typing import Any

from msgspec import Struct

from ...._core.deltas import ToolCallStep
from ...._core.json import as_text, is_json
from ..base import Index


class WireFunction(Struct, gc=False):
    name: str | None = None
    arguments: Any = None
    input: Any = None  # a custom tool's free text


class WireToolCall(Struct, gc=False):
    index: Index | None = None
    id: str | None = None
    function: WireFunction | None = None
    custom: WireFunction | None = None
    extra_content: Any = None  # Gemini's signature


class _Call(Struct):
    slot: int
    id: str = ""
    name: str = ""
    fragments: list[str] = []


class ToolCallRouter:
    """Routes one choice's fragments."""

    def __init__(self, choice: int) -> None:
        self._choice = choice
        self._by_index: dict[int | None, _Call] = {}
        self._by_id: dict[str, _Call] = {}
        self._latest: _Call | None = None
        self._opened = 0

    def route(self, wire: WireToolCall, *, whole: bool) -> ToolCallStep:
        """`whole` is for an unstreamed message, in which each item is a call of its own."""
        function = wire.function or wire.custom or WireFunction()
        # Most fragments are only more of a known call's arguments.
        if (
            not (whole or wire.id or function.name)
            and type(arguments := function.arguments) is str
            and (call := self._by_index.get(wire.index)) is not None
        ):
            self._latest = call
            if arguments:
                call.fragments.append(arguments)
            return ToolCallStep(self._choice, call.slot, "", "", arguments)
        arguments = as_text(function.input if function.arguments is None else function.arguments)
        id, name = wire.id or "", function.name or ""
        call = None if whole else self._continued(wire.index, id, name, arguments)
        if call is None:
            call = self._open(wire.index)
        self._latest = call
        if wire.index is not None:
            self._by_index[wire.index] = call
        if id and not call.id:
            call.id = id
            self._by_id[id] = call
        if arguments:
            call.fragments.append(arguments)
        name = name.removeprefix(call.name)  # a name that comes again is not more of the name
        call.name += name
        return ToolCallStep(self._choice, call.slot, id, name, arguments)

    def _open(self, index: int | None) -> _Call:
        """A new call, whose slot sorts by index and then by arrival.

        By index, as parallel calls need not begin in order. Then by arrival, as Gemini gives every
        call the index 0. The index is the slot's high bits, and a call with none takes the last's.
        """
        self._opened += 1
        position = index if index is not None else self._latest.slot >> 32 if self._latest else 0
        return _Call((position << 32) + self._opened)

    def _continued(self, index: int | None, id: str, name: str, arguments: str) -> _Call | None:
        """The call that this fragment goes on with, or `None` if it opens one.

        The index points at a call, and with no index, the latest is meant. The id can overrule it:

        - A known id wins, as some providers give all calls one index and go back and forth.
        - A new id with a name is a new call: `(0, "a", "ls")`, then `(0, "b", "cat")`.
        - A new id with no name is not, as some providers make one up for every fragment.
        - A new index with a name is a new call even under a known id, as mocks reuse one id.
        """
        call = self._latest if index is None else self._by_index.get(index)
        if call is not None and id and id == call.id:
            return call
        if call is None:
            return None if name else self._by_id.get(id)
        if id in self._by_id:
            return self._by_id[id]
        if name and ((id and call.id) or _starts_over(call, name, arguments)):
            return None
        return call


def _starts_over(call: _Call, name: str, arguments: str) -> bool:
    """With no id to go by, a name opens a new call if the last one's arguments are whole.

    After `ls` with `{"a":1}`, both `cat` and `ls` with `{` open a call. But `ls` with nothing is
    only a provider that repeats the name on each fragment, the last included. And after `{"a":`,
    anything goes on with the same call.
    """
    if not call.fragments or not call.fragments[-1].rstrip().endswith("}"):
        return False
    opens = name != call.name or arguments.lstrip().startswith("{")
    return opens and is_json("".join(call.fragments))
