"""What passes between the stages: wire events, and the neutral deltas that dialects make of them.

A delta's type says what it means, so nothing downstream infers it from the value: `Step`,
`ToolCallStep` and `ExtraStep` append, `Count` is a running total, and `Snapshot` is a whole value.
"""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from .record import Alternative, Extra, Finding, TokenId, ToolCall


class Event(Struct, frozen=True, gc=False):
    """One server-sent event, or one JSON value of a body that is not an event stream."""

    data: bytes
    event: str = "message"
    id: str = ""


KEEP_ALIVES = frozenset({"ping", "keepalive", "keep-alive", "heartbeat"})

# Event names that the parsers give, which no server uses.
JSON_EVENT = "streamtap.json"  # a value from a body that is not an event stream
OVERSIZED_EVENT = "streamtap.oversized"  # stands in for an event that was too large to keep
NOISE_EVENT = "streamtap.noise"  # the start of a body that held no event at all
NOT_PAYLOADS = frozenset({"error", OVERSIZED_EVENT, NOISE_EVENT})


class TokenLogprob(Struct, frozen=True, gc=False):
    """A sampled token's logprob, with whatever the server said beside it."""

    token: str | None = None
    logprob: float | None = None
    id: TokenId | None = None
    top_logprobs: tuple[Alternative, ...] | None = None


class Step(Struct, frozen=True, gc=False):
    """Appends to a choice. Any of text, ids and logprobs may come without the others."""

    choice: int
    text: str | None = None
    reasoning: str | None = None
    token_ids: list[int] | None = None
    logprobs: Sequence[TokenLogprob] | None = None
    sampling_mask: Sequence[Sequence[int] | None] | None = None
    """For each token, the ids that it was drawn from."""


class ToolCallStep(Struct, frozen=True, gc=False):
    """Appends to a function call's name and arguments. The first `id` that is not empty counts."""

    choice: int
    slot: int
    """Tells a choice's calls apart, and orders them."""
    id: str = ""
    name: str = ""
    arguments: str = ""


class ExtraStep(Struct, frozen=True):
    """Appends an `Extra` to a choice. Neighbouring refusals join into one."""

    choice: int
    extra: Extra


class Count(Struct, frozen=True, gc=False):
    """The server's running total for one choice, or for all of them if `choice` is `None`."""

    choice: int | None
    completion_tokens: int | None = None
    prompt_tokens: int | None = None
    final: bool = False
    """The wire says that this is the last count. One on or after the finish is final anyway."""


class Snapshot(Struct, frozen=True):
    """The whole value of a field, named as in `Choice`, or as in `Record` if `choice` is `None`."""

    field: str
    value: Any
    choice: int | None = None


class Restated(Struct, frozen=True):
    """The value of the snapshot `restated`: all that a choice said, sent again at the end."""

    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]


class Fault(Struct, frozen=True):
    """A finding, and the best verdict left to its choice (to every choice, if it names none)."""

    finding: Finding
    verdict: Literal["partial", "conflict"] | None = None


class End(Struct, frozen=True):
    """The terminal event came. Nothing after it is recorded."""


Delta = Step | ToolCallStep | ExtraStep | Count | Snapshot | Fault | End
