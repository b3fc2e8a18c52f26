"""The exact tokens that a request continues, for a proxy to put before the new messages.

No tokens prove the parent yet, so content alone must leave no doubt. A client may have left out
reasoning or put it inline, trimmed a reply's ends, respelt a tool call's JSON, filled in its
schema's defaults, or renamed call ids throughout. Any other difference gives no prefix, as the old
ids would hide it from the model.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from msgspec import Struct

from .._calls.call import SampledChoice, tokens_of
from .._core.digests import Conversation
from .._core.packed import TokenIds
from .._core.record import Record
from .._wire.conversation.echoes import stop_strings
from .._wire.conversation.fingerprint import UNDIGESTIBLE
from .._wire.conversation.forgiving import as_sampled
from .._wire.conversation.hashing import digest_turn
from .._wire.conversation.reading import read_reply
from .._wire.conversation.tools import shown_tools
from .._wire.conversation.transcript import ModelTurn, Transcript
from .._wire.finish_reasons import LEFT_OPEN
from .._wire.request import Request
from .changes import Echo, changed_rendering, hidden_change
from .drift import ended_on_stop_string
from .keys import asked_key, echo_key, needed_keys, offered_keys, response_key, turn_key
from .linker import calls_of
from .replies import (
    SILENCE,
    GivenReply,
    ParentEvidence,
    ReplyIndex,
    firm_keys,
    replies_of,
    turn_keys,
)
from .weak_evidence import edited_evidence, edited_keys

__all__ = ["Match", "Prefix", "PrefixSearch", "needed_keys", "offered_keys"]


class Prefix(Struct, frozen=True, kw_only=True):
    """The tokens that a request continues. False, with a `reason`, if there are none to supply."""

    token_ids: TokenIds | None = None
    """The parent's prompt ids, and then its completion ids."""
    prompt_length: int = 0
    """How many of `token_ids` are the parent's prompt."""
    new_items: list[Any] = []
    """The request's messages or input items after the parent's turn: what is left to render."""
    parent: str | None = None
    """The id of the parent's record."""
    parent_choice: int | None = None
    """The `index` of the choice that is continued."""
    reason: str | None = None
    """Why there is no prefix. A stable code."""

    def __bool__(self) -> bool:
        return self.token_ids is not None


class Match(NamedTuple):
    """A prefix, with what a splice must know of its parent."""

    prefix: Prefix
    sampled: SampledChoice | None = None
    call_ids_changed: bool = False
    """Whether the client renamed a call id, which some templates print."""


class _Candidate(NamedTuple):
    reply: GivenReply
    echo: Echo | None
    """That reply as the request has it, unless the server is to look it up."""


class PrefixSearch:
    """Reads a request once, and then decides its prefix from the records that may be its parent.

    Attributes:
        keys: Those records are the ones that offer any of these, and all that those need.
        wider_key: If none of those is the parent, it may be one that offers this: any reply to the
            same messages, which the client has added to or rewritten.
        echo_key: A record that offers this key only makes a `parent_not_found` more precise.
        previous_response_id: The response that the request names, if any.
    """

    def __init__(
        self,
        request: Mapping[str, Any] | bytes | str | Request,
        *,
        engine_strips_billing: bool = False,
    ) -> None:
        request = Request.of(request)
        self._body = request.body or {}
        self._strips_billing = engine_strips_billing
        self._read = request.conversation
        self._echoes = _echoes(*self._read) if self._read else []
        self.keys = tuple(turn_key(e.before.content, e.digests.content) for e in self._echoes)
        self.wider_key: str | None = None
        self.echo_key: str | None = None
        self.previous_response_id: str | None = None
        if self._read is not None:
            asked = self._read.digests
            if asked.echo and asked.before_echo:
                self.wider_key = asked_key(asked.before_echo.content)
                self.echo_key = echo_key(asked.echo.content)
            if asked.previous_response_id is not None:
                self.previous_response_id = asked.previous_response_id
                self.keys += (response_key(asked.previous_response_id),)

    def match(self, records: Iterable[Record]) -> Match:
        if self._read is None:
            return _refusal("no_conversation")
        transcript, asked = self._read
        if asked.thread is not None:
            return _refusal("server_holds_history")  # and anyone may have added to it
        replies = [reply for call in calls_of(records) for reply in replies_of(call) if reply.whole]
        if candidates := self._candidates(replies, asked):
            return self._decide(candidates, transcript, asked)
        return _refusal(_why_none(asked, replies))

    def _candidates(self, replies: list[GivenReply], asked: Conversation) -> list[_Candidate]:
        """The replies that the request names, by the firmest evidence that names any."""
        index = ReplyIndex((key, reply) for reply in replies for key in firm_keys(reply))
        for echo in self._echoes:
            for key in turn_keys(asked, echo.before.content, echo.digests.content):
                if named := index.named_by(ParentEvidence(key, echo.digests)):
                    return [_Candidate(reply, self._restored(echo, reply)) for reply in named]
        if named := index.named_by(ParentEvidence(("response", asked.previous_response_id), None)):
            return [_Candidate(reply, None) for reply in named]
        if asked.echo is None:
            return []
        return self._added_to(replies, self._echoes[-1])

    def _added_to(self, replies: list[GivenReply], echo: Echo) -> list[_Candidate]:
        """The replies to the same messages that are the echo, but for what a client may add.

        A client turns `ls {}` into `ls {"path": "."}`, its schema's default. No digest matches
        then, and only the reply itself can show that the model left the argument out.
        """
        found = []
        for reply in replies:
            if reply.answers is None or reply.answers.history.content != echo.before.content:
                continue
            restored = self._restored(echo, reply)
            if restored.digests.content == reply.digests.content:
                found.append(_Candidate(reply, restored))
        same_ids = [it for it in found if it.reply.digests.call_ids == echo.digests.call_ids]
        return same_ids or found

    def _restored(self, echo: Echo, reply: GivenReply) -> Echo:
        """The echo without what a client may add to this reply."""
        echoed, said = echo.digests, reply.digests
        is_as_said = (echoed.content, echoed.text) == (said.content, said.text)
        if is_as_said or reply.answers is None or reply.answers.prefill is not None:
            return echo
        try:
            tools = shown_tools(self._body.get("tools"))
            turn = as_sampled(echo.turn, read_reply(reply.choice, None, tools), tools)
            return echo._replace(turn=turn, digests=digest_turn(turn))
        except UNDIGESTIBLE:
            return echo

    def _decide(
        self, candidates: list[_Candidate], transcript: Transcript, asked: Conversation
    ) -> Match:
        changes = [self._change_since(reply, echo, asked) for reply, echo in candidates]
        unchanged = [it for it, change in zip(candidates, changes, strict=True) if change is None]
        if not unchanged:
            return _refusal(changes[0])
        (parent, echo), *rivals = unchanged
        if not all(rival.reply.same_as(parent) for rival in rivals):
            return _refusal("parent_ambiguous")
        if not parent.exact:
            return _refusal("parent_not_exact")
        if ended_on_stop_string(parent.sampled.choice) or self._may_hold_stop_string(parent):
            return _refusal("stop_string")
        new_items = transcript.items[echo.turn.end if echo else 0 :]
        # A request that ends in the reply asks for more of it, which cannot follow an end token.
        continues = echo is not None and not new_items and not _opens_new_turn(self._body)
        if continues and parent.sampled.choice.finish_reason not in LEFT_OPEN:
            return _refusal("parent_closed")
        prefix = Prefix(
            token_ids=TokenIds.frombytes(tokens_of(parent.sampled)),
            prompt_length=parent.start,
            new_items=new_items,
            parent=parent.call.record.id,
            parent_choice=parent.choice.index,
        )
        return Match(prefix, parent.sampled, echo is not None and echo.renames_calls_of(parent))

    def _may_hold_stop_string(self, parent: GivenReply) -> bool:
        """Where a record cannot say that one matched, an agent that uses them gets no prefix.

        One with no `verbatim` lacks it. Dynamo and llama.cpp say `stop`, as for any other end.
        """
        lacks_verbatim = parent.answers is not None and parent.answers.verbatim is None
        is_untold = lacks_verbatim or parent.sampled.record.engine in ("dynamo", "llamacpp")
        stopped = parent.sampled.choice.finish_reason == "stop"
        return is_untold and stopped and bool(stop_strings(self._body))

    def _change_since(
        self, parent: GivenReply, echo: Echo | None, asked: Conversation
    ) -> str | None:
        if (earlier := parent.answers) is None:
            return "parent_request_missing"
        changed = changed_rendering(earlier, asked, strips_billing=self._strips_billing)
        try:
            return changed or (hidden_change(parent, earlier, echo) if echo else None)
        except UNDIGESTIBLE:  # the parent's request was digested, so this is another
            return "history_edited"


def _echoes(transcript: Transcript, asked: Conversation) -> list[Echo]:
    """The turns of the request that may be its parent's reply, the later first."""
    echoes, history = [], transcript.history
    if transcript.prefill and asked.prefill and asked.prefill.content != SILENCE:
        echoes.append(Echo(transcript.prefill, asked.prefill, history, asked.history))
    turns = [(at, entry) for at, entry in enumerate(history) if isinstance(entry, ModelTurn)]
    if asked.echo and asked.before_echo:
        at, turn = turns[-1]
        echoes.append(Echo(turn, asked.echo, history[:at], asked.before_echo))
    return echoes


def _opens_new_turn(request: Mapping[str, Any]) -> bool:
    """Engines differ on a request that ends in the model's message, unless it says which."""
    continues = request.get("continue_final_message")
    return not continues and request.get("add_generation_prompt", continues is False) is True


def _refusal(reason: str | None) -> Match:
    return Match(Prefix(reason=reason))


def _why_none(asked: Conversation, replies: list[GivenReply]) -> str:
    if asked.echo is None:
        return "parent_not_found" if asked.previous_response_id else "first_turn"
    # The linker's evidence, so that a link and `supply` give one cause: an agent that replaces a
    # call which it cannot run still keeps that call's id.
    by_part = ReplyIndex((key, reply) for reply in replies for key in edited_keys(reply))
    if any(map(by_part.named_by, edited_evidence(asked))):
        return "history_edited"
    for reply in replies:
        if reply.digests.content == asked.echo.content != SILENCE:
            return "history_edited" if reply.answers else "parent_request_missing"
    return "parent_not_found"
