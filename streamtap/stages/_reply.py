"""The merged reply: all that the stream said, before anything in it is checked."""

from array import array
from typing import Any

from msgspec import Struct

from .._core.deltas import Count, Fault
from .._core.record import Alternative, Extra, ToolCall

NO_ID = -1


class Mismatch(Struct, frozen=True, gc=False):
    """A moment at which the server's running count and the ids received moved out of step."""

    counted_before: int
    counted: int
    received_before: int
    received: int


class TokenEvidence:
    """All that the wire said about one choice's tokens, with each witness kept apart."""

    __slots__ = (
        "count",
        "ids",
        "logprob_ids",
        "logprobs",
        "mismatches",
        "out_of_step",
        "tokens",
        "top_logprobs",
    )

    def __init__(self) -> None:
        self.ids: array[int] | None = None
        self.logprobs: array[float] | None = None
        # These three follow `logprobs` by position. The last two may stop short of its end.
        self.tokens: list[str] = []
        self.logprob_ids: array[int] = array("i")
        self.top_logprobs: list[tuple[Alternative, ...]] = []
        self.out_of_step = False  # some event had ids and logprobs in different numbers
        self.count: Count | None = None
        self.mismatches: list[Mismatch] = []


class ReplyChoice(Struct, frozen=True):
    """One choice of a `Reply`."""

    index: int
    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    extras: tuple[Extra, ...]
    finish_reason: str | None
    _tokens: TokenEvidence
    _snapshots: dict[str, Any]


class Reply(Struct, frozen=True):
    """A stream's merged content. Its token data is private until the reconciler has checked it."""

    dialect: str | None
    choices: tuple[ReplyChoice, ...]
    ended: bool
    """Whether the terminal event came."""
    _snapshots: dict[str, Any]
    _total: Count | None
    _faults: tuple[Fault, ...]
    _first_token_at: float | None
