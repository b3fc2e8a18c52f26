"""Rebuilds function arguments that Vertex streams as values at JSON paths."""

import re
from typing import Any

from msgspec import Struct

from ...._core.json import Unreadable, shallow
from ...._core.limits import MAX_NESTING

_STEP = re.compile(r"""\.([^.\[]+)|\[([0-9]{1,9})\]|\[["']([^\]]*)["']\]""")


class PartialArgument(Struct, rename="camel"):
    json_path: str
    string_value: str | None = None
    number_value: int | float | None = None
    bool_value: bool | None = None


class PartialArguments:
    def __init__(self, start: Any) -> None:
        self.value = {} if start is None else shallow(start)

    def add(self, parts: list[PartialArgument]) -> None:
        for part in parts:
            steps = _steps(part.json_path)
            try:
                self._set(steps, part)
            except (LookupError, TypeError, AttributeError):
                raise Unreadable(f"its path {part.json_path!r:.60} fits no earlier one") from None

    def _set(self, steps: list[str | int], part: PartialArgument) -> None:
        holder: Any = self.value
        for step, following in zip(steps, [*steps[1:], None], strict=True):
            if isinstance(step, str):
                holder.setdefault(step, None)
            elif step == len(holder):
                holder.append(None)
            if following is None:
                holder[step] = _extended(holder[step], part)
            elif holder[step] is None:
                holder[step] = [] if isinstance(following, int) else {}
            holder = holder[step]


def _steps(path: str) -> list[str | int]:
    steps = [int(at) if at else name or quoted for name, at, quoted in _STEP.findall(path)]
    if not 0 < len(steps) < MAX_NESTING:
        raise Unreadable(f"its path {path!r:.60} is empty or too deep")
    return steps


def _extended(value: Any, part: PartialArgument) -> Any:
    """A string comes in pieces; any other value comes whole."""
    if part.string_value is not None:
        return (value or "") + part.string_value
    return part.bool_value if part.number_value is None else part.number_value
