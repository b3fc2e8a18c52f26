"""The exact tokens that a request continues, for a proxy to put before the new messages.

No tokens prove the parent yet, so content alone must leave no doubt: anything that differs in what
the model is to see gives no prefix. A client may only have left out or reworded what an echo loses.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from .._core.digests import Conversation
from .._core.packed import TokenIds
from .._core.record import Record
from .._wire.conversation.fingerprint import fingerprint
from .._wire.conversation.reading import read_request
from .._wire.conversation.transcript import ModelTurn, Transcript
from .._wire.request import Request
from .calls import calls_of
from .drift import changed_setup
from .replies import SILENCE, Clue, Reply, ReplyIndex, firm_clues, firm_keys, replies_of


class Prefix(Struct, frozen=True, kw_only=True):
    """The tokens that a request continues. False, with a `reason`, if there are none to supply."""

    token_ids: TokenIds | None = None
    """The parent's prompt ids, and then its completion ids."""
    prompt_length: int = 0
    """How many of `token_ids` are the parent's prompt."""
    new_items: list[Any] = []
    """The request's messages or input items after the parent's turn: what is left to render."""
    parent: str | None = None
    parent_choice: int | None = None
    reason: str | None = None
    """Why there is no prefix. A stable code."""

    def __bool__(self) -> bool:
        return self.token_ids is not None


def find_prefix(request: Mapping[str, Any] | bytes | str, records: Iterable[Record]) -> Prefix:
    """Look for the request's parent among `records`, which hold both sides of each exchange."""
    body = Request(request).body
    asked = fingerprint(body, ())
    if body is None or asked is None or (transcript := read_request(body)) is None:
        return Prefix(reason="no_conversation")
    replies = [r for call in calls_of(records) for r in replies_of(call.record) if r.whole]
    index = ReplyIndex()
    for reply in replies:
        for key in firm_keys(reply):
            index.add(key, reply)
    for clue in firm_clues(asked):
        if named := index.named_by(clue):
            if reason := _objection(named, clue, asked):
                return Prefix(reason=reason)
            return _prefix(named[0], transcript.items[_turn_end(transcript, clue, asked) :])
    return Prefix(reason=_why_none(asked, replies))


def _objection(named: tuple[Reply, ...], clue: Clue, asked: Conversation) -> str | None:
    if len(named) > 1:
        return "parent_ambiguous"
    (parent,) = named
    if (earlier := parent.record.conversation) is None:
        return "parent_request_missing"
    if changed := changed_setup(earlier, asked):
        return changed
    if clue.echo and clue.echo.reasoning not in (None, parent.digests.reasoning):
        return "reasoning_changed"
    return None if parent.exact else "parent_not_exact"


def _turn_end(transcript: Transcript, clue: Clue, asked: Conversation) -> int:
    """The index of the first request item after the turn that the clue is of."""
    if clue.echo is None:
        return 0
    ends = [entry.end for entry in transcript.entries if isinstance(entry, ModelTurn)]
    return ends[-1] if clue.echo is asked.prefill else ends[asked.turns - 1]


def _prefix(parent: Reply, new_items: list[Any]) -> Prefix:
    return Prefix(
        token_ids=TokenIds.frombytes(parent.tokens()),
        prompt_length=len(parent.prompt or ()),
        new_items=new_items,
        parent=parent.record.id,
        parent_choice=parent.choice.index,
    )


def _why_none(asked: Conversation, replies: list[Reply]) -> str:
    if asked.echo is None:
        return "parent_not_found" if asked.previous_response_id else "first_turn"
    for reply in replies:
        if reply.digests.content == asked.echo.content != SILENCE:
            return "history_edited" if reply.record.conversation else "parent_request_missing"
    return "parent_not_found"
