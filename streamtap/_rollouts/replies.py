"""The replies that a call could continue, and the search for the one that it names by content."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from .._core.digests import Conversation, Digests
from .._core.packed import TokenIds
from .._core.record import Choice, Record
from .._wire.conversation.hashing import digest_turn
from .._wire.conversation.reading import read_reply
from .._wire.conversation.transcript import ModelTurn
from .calls import trusted_prompt

SILENCE = digest_turn(ModelTurn()).content
"""The content of a turn with no text and no tool call, such as one cut off while reasoning."""


@dataclass(frozen=True, slots=True, eq=False)
class Reply:
    """One choice, as a later call would continue it."""

    record: Record
    choice: Choice
    digests: Digests
    prompt: TokenIds | None

    @property
    def whole(self) -> bool:
        return self.record.status == "complete"

    @property
    def exact(self) -> bool:
        """Whether every token up to the end of this reply is known."""
        return self.prompt is not None and self.choice.verdict == "exact"

    def tokens(self) -> bytes:
        return b"".join(ids.tobytes() for ids in (self.prompt, self.choice.token_ids) if ids)

    def same_as(self, other: "Reply") -> bool:
        """Whether it makes no difference which of the two is taken for the parent."""
        a, b = self.choice, other.choice
        if self.exact != other.exact or a.token_ids != b.token_ids or self.prompt != other.prompt:
            return False
        return self.exact or self._as_written() == other._as_written()

    def _as_written(self) -> object:
        asked, said = self.record.conversation, self.digests
        context = asked and (asked.history.content, asked.system, asked.tools)
        return context, said.text, said.reasoning, said.arguments, self.choice.extras


def replies_of(record: Record) -> Iterator[Reply]:
    """Nothing for a reply that a proxy did not serve to its end: no client is known to have it."""
    if record.status != "complete" and record.labels.get("side") == "served":
        return
    stored = record.conversation.replies if record.conversation else ()
    for position, choice in enumerate(record.choices):
        digests = stored[position] if position < len(stored) else digest_turn(read_reply(choice))
        yield Reply(record, choice, digests, trusted_prompt(record, choice))


class Clue(NamedTuple):
    """One way in which a request names its parent."""

    key: Hashable
    echo: Digests | None
    """The parent's turn as the request has it, unless the server is to look it up."""


def firm_clues(asked: Conversation) -> Iterator[Clue]:
    """The clues that name a reply together with all the messages before it, best first."""
    if asked.prefill is not None and asked.prefill.content != SILENCE:
        yield from (Clue(key, asked.prefill) for key in _keys(asked, asked.history, asked.prefill))
    if asked.echo is not None and asked.before_echo is not None:
        yield from (Clue(key, asked.echo) for key in _keys(asked, asked.before_echo, asked.echo))
    if asked.previous_response_id is not None:
        yield Clue(("response", asked.previous_response_id), None)


def firm_keys(reply: Reply) -> Iterator[Hashable]:
    """The keys of the firm clues that name this reply."""
    if (asked := reply.record.conversation) is not None:
        yield from _keys(asked, asked.history, reply.digests)
    if reply.record.response_id is not None:
        yield "response", reply.record.response_id


def _keys(asked: Conversation, history: Digests, turn: Digests) -> Iterator[Hashable]:
    yield "context", asked.system, asked.tools, history.content, turn.content
    yield "history", history.content, turn.content


class ReplyIndex:
    """Replies by key. Each look-up takes constant time, however many retries share a key."""

    def __init__(self) -> None:
        self._rivals: dict[Hashable, tuple[Reply, ...]] = {}

    def add(self, key: Hashable, reply: Reply) -> None:
        for detail in _details(reply.digests):
            rivals = self._rivals.get((key, detail), ())
            # Two that differ are enough to show that there is doubt.
            if not rivals or (len(rivals) == 1 and not reply.same_as(rivals[0])):
                self._rivals[key, detail] = (*rivals, reply)

    def named_by(self, clue: Clue) -> tuple[Reply, ...]:
        """None, the one (the first of those that are the same), or two if the clue is ambiguous."""
        for detail in _details(clue.echo):
            if rivals := self._rivals.get((clue.key, detail)):
                return rivals
        return ()


def _details(turn: Digests | None) -> Iterator[tuple[str | None, str | None]]:
    """What can tell retries apart if the client kept it, from the most to the least telling."""
    call_ids, reasoning = (turn.call_ids, turn.reasoning) if turn else (None, None)
    pairs = [(call_ids, reasoning), (None, reasoning), (call_ids, None), (None, None)]
    return iter(dict.fromkeys(pairs) if reasoning else dict.fromkeys(pairs[2:]))
