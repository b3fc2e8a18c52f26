"""What a payload shows of the response that it belongs to. Only a log with many needs this."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from ..._core.deltas import Delta, End, Snapshot, Step, ToolCallStep


class RoutingFacts(Struct, frozen=True, gc=False):
    id: str | None = None
    id_may_change: bool = False
    parts: tuple[str, ...] = ()
    """The ids of the response's items that the payload speaks of."""
    trait: str | int | None = None
    """Not unique, but the same throughout a response."""
    choices: tuple[int, ...] = ()
    finished: tuple[int, ...] = ()
    content: bool = False
    """It adds to what the model said."""
    opens: Literal["surely", "unless_repeated"] | None = None
    """`unless_repeated`: it looks like an opening, but some servers make every event look so."""
    ends: bool = False
    only_ends: bool = False
    """It has the shape of a whole reply, but says nothing, as the last line of a stream does."""
    position: int | None = None
    """Rises from one event to the next that has one."""
    numbered: bool = False
    """`position` counts every event."""
    most_events: int | None = None
    """How many events can have come before this one."""
    time: float | None = None
    began_at: float | None = None
    """When the request began, on the clock of `time`."""
    finish_is_last: bool = False
    """The dialect has no terminal event, so content after the finish is another response's."""
    may_finish_twice: bool = False
    """Unless the payload is tied to the finished one, which then goes on and finishes again."""
    count: int | None = None
    """The running count of tokens, in a dialect that may finish twice."""
    listed_as_choices: bool = False
    """A JSON array of such payloads is one response."""


def facts_in(deltas: Sequence[Delta]) -> RoutingFacts:
    """The routing facts of an event, going by what it was read as."""
    snapshots = [delta for delta in deltas if isinstance(delta, Snapshot)]
    steps = [delta for delta in deltas if isinstance(delta, Step | ToolCallStep)]
    finished = [s.choice for s in snapshots if s.field == "finish_reason" and s.choice is not None]
    return RoutingFacts(
        next((name(s.value) for s in snapshots if s.field == "response_id"), None),
        choices=tuple({*(step.choice for step in steps), *finished}),
        finished=tuple(finished),
        content=any(step != Step(step.choice) for step in steps),
        ends=any(isinstance(delta, End) for delta in deltas),
    )


# A log can hold anything in any field, and a value of the wrong type shows nothing.


def name(value: Any) -> str | None:
    return value if type(value) is str and value else None


def number(value: Any) -> int | None:
    value = int(value) if type(value) is float and value.is_integer() else value
    return value if type(value) is int and 0 <= value < 2**63 else None


def fields(value: Any) -> dict[str, Any]:
    return value if type(value) is dict else {}


def objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if type(item) is dict] if type(value) is list else []
