"""The replies that a call could continue, and the search for the one that it names by content."""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from .._calls.call import Call, messages_of, side_of
from .._core.digests import Conversation, Digests
from .._wire.conversation.hashing import digest_turn
from .._wire.conversation.reading import read_reply
from .._wire.conversation.transcript import ModelTurn

SILENCE = digest_turn(ModelTurn()).content
"""The content of a turn with no text and no tool call, such as one cut off while reasoning."""


class GivenReply:
    """One choice, as a later call would continue it."""

    __slots__ = ("_digests", "answers", "call", "choice", "exact", "length", "position", "sampled")

    def __init__(self, call: Call, position: int) -> None:
        self.call, self.position = call, position
        self.choice = choice = call.record.choices[position]
        self.sampled = sampled = call.sampled_choices[position]
        self.answers = asked = messages_of(call.record)
        """The request that it answers, if that has messages."""
        self.exact = sampled.prompt is not None and choice.verdict == "exact"
        """Whether every token up to the end of this reply is known."""
        self.length = len(sampled.prompt or ()) + len(choice.token_ids or ())
        self._digests = asked.replies[position] if asked and position < len(asked.replies) else None

    @property
    def digests(self) -> Digests:
        if self._digests is None:
            self._digests = digest_turn(read_reply(self.choice))
        return self._digests

    @property
    def whole(self) -> bool:
        return self.call.record.status == "complete"

    @property
    def start(self) -> int:
        return len(self.sampled.prompt or ())

    def same_as(self, other: "GivenReply") -> bool:
        """Whether a prompt that continues one of the two continues the other just as well."""
        a, b = self.sampled, other.sampled
        if self.exact != other.exact or a.choice.token_ids != b.choice.token_ids:
            return False
        if a.prompt != b.prompt or (a.media or ()) != (b.media or ()):
            return False
        return self.exact or self._as_written() == other._as_written()

    def _as_written(self) -> object:
        asked, said = self.answers, self.digests
        context = asked and (asked.history.content, asked.system, asked.tools)
        return context, said.text, said.reasoning, said.arguments, self.choice.extras


Replies = dict[GivenReply, None]
"""A set that keeps its order."""


def replies_of(call: Call) -> list[GivenReply]:
    """Those that a client is known to have. One that a proxy served only in part is not."""
    if call.is_step or (call.record.status != "complete" and side_of(call.record) == "served"):
        return []
    return [
        GivenReply(call, at) for at, sampled in enumerate(call.sampled_choices) if sampled.delivered
    ]


class ParentEvidence(NamedTuple):
    """One way in which a request names its parent."""

    key: Hashable
    echo: Digests | None
    """The parent's turn as the request has it, unless the server is to look it up."""


def firm_evidence(asked: Conversation) -> Iterator[ParentEvidence]:
    """Evidence that names a reply together with all the messages before it, best first."""
    if (prefill := asked.prefill) is not None and prefill.content != SILENCE:
        for content in (prefill.content, *asked.cuts):
            yield from (
                ParentEvidence(key, prefill)
                for key in turn_keys(asked, asked.history.content, content)
            )
    if asked.echo is not None and asked.before_echo is not None:
        for key in turn_keys(asked, asked.before_echo.content, asked.echo.content):
            yield ParentEvidence(key, asked.echo)
    if asked.previous_response_id is not None:
        yield ParentEvidence(("response", asked.previous_response_id), None)


def firm_keys(reply: GivenReply) -> list[Hashable]:
    """The keys of the firm evidence that names this reply."""
    asked, response_id = reply.answers, reply.call.record.response_id
    keys = [] if asked is None else turn_keys(asked, asked.history.content, reply.digests.content)
    # A mock gives one id to all its responses, and a call is not its own parent.
    names_itself = asked is not None and asked.previous_response_id == response_id
    if response_id is not None and not names_itself:
        keys.append(("response", response_id))
    return keys


def turn_keys(asked: Conversation, history: str, turn: str) -> list[Hashable]:
    """With the system prompt and tools, to tell two agents apart, and then without them."""
    return [("context", asked.system, asked.tools, history, turn), ("history", history, turn)]


class ReplyIndex:
    """Replies by key. Each look-up takes constant time, however many retries share a key."""

    def __init__(self, entries: Iterable[tuple[Hashable, GivenReply]]) -> None:
        self._by_key: dict[Hashable, Replies] = {}
        self._by_detail: dict[Hashable, dict[Hashable, Replies]] = {}
        for key, reply in entries:
            self._by_key.setdefault(key, {})[reply] = None

    def named_by(self, evidence: ParentEvidence) -> Replies:
        named = self._by_key.get(evidence.key, {})
        if len(named) < 2 or evidence.echo is None:
            return named
        if evidence.key not in self._by_detail:
            by_detail = self._by_detail.setdefault(evidence.key, {})
            for reply in named:
                for detail in _details(reply.digests):
                    by_detail.setdefault(detail, {})[reply] = None
        found = map(self._by_detail[evidence.key].get, _details(evidence.echo))
        return next(filter(None, found), named)


def _details(turn: Digests) -> list[Hashable]:
    """What can tell retries apart if the client kept it, from the most to the least telling."""
    pairs = [(turn.call_ids, turn.reasoning), (None, turn.reasoning), (turn.call_ids, None)]
    return [pair for pair in pairs if any(pair)]
