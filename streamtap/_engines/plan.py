"""What to send in place of a caller's request, and what to make of the answer."""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from .._core.deltas import Fault
from .._core.packed import TokenIds
from .._core.record import Record
from .._wire.request import Request
from .needs import Json
from .relay import ReplyFilter
from .supply import IGNORED, SUPPLIED
from .written_ids import encode_request


@dataclass(kw_only=True)
class Plan:
    """One attempt at a call. Record the engine's own bytes, and relay the filter's."""

    path: str
    original: bytes
    request: Request | Json | bytes
    """The caller's request, for the record. It never has the supplied ids, which prove nothing."""
    fields: Json | None = None
    """The request to send, unless that is the original."""
    faults: tuple[Fault, ...] = ()
    fallback: "Plan | None" = None
    """What to send instead, leaving this attempt unrecorded, if the engine refuses it."""

    strict: bool = False
    make_filter: Callable[[int, str], ReplyFilter | None] | None = None
    supplied_ids: TokenIds | None = None
    refusal: str | None = None
    rendered_ids: list[int] | None = None
    """The engine's own rendering, where its reply has no prompt ids."""
    reviews: tuple[Callable[[Record], Record], ...] = ()
    """Each learns from the record of this attempt, or adds what is known of the server to it."""

    @property
    def changed(self) -> bool:
        return self.fields is not None

    @property
    def body(self) -> bytes:
        """It is not kept: with its ids it is the largest thing that an open stream would hold."""
        return self.original if self.fields is None else encode_request(self.fields)

    def reply_filter(self, status: int, content_type: str) -> ReplyFilter | None:
        """`None` if the caller can have the engine's bytes as they are."""
        made = self.make_filter and self.make_filter(status, content_type.lower())
        if made is not None:
            made.strict = self.strict
        return made

    def finish(self, record: Record) -> Record:
        """The record with what steering knows of its call."""
        for review in self.reviews:
            record = review(record)
        if self.rendered_ids:
            record = _with_prompt(record, self.rendered_ids)
        outcome = self.refusal or self._outcome(record)
        return record if outcome is None else replace(record, supply=outcome)

    def _outcome(self, record: Record) -> str | None:
        """Routers drop the field in silence, so only the ids that come back are proof."""
        if self.supplied_ids is None:
            return None
        if record.prompt_token_ids is None:
            return IGNORED if record.status == "complete" else None
        return SUPPLIED if record.prompt_token_ids == self.supplied_ids else IGNORED


def _with_prompt(record: Record, ids: list[int]) -> Record:
    """The count is the witness that the engine used this rendering, and did not cut it."""
    counted = record.usage and record.usage.prompt_tokens
    if counted != len(ids) or any(c.prompt_token_ids is not None for c in record.choices):
        return record
    prompt = TokenIds(ids)
    choices = tuple(replace(choice, prompt_token_ids=prompt) for choice in record.choices)
    return replace(record, prompt_token_ids=prompt, choices=choices)
