"""Evidence that falls short of naming a parent together with all that led to it.

Each kind has two halves that must match: what a request shows (`..._evidence`), and the keys under
which a reply is filed (`..._keys`). With a call `[Q1] -> A1` on record:

    edited      [Q1, A1's tool call alone, result]      the same messages, another form of A1
    earlier     [Q1, A1, result, "Done.", Q2]           the last model turn is the client's own
    moved       [summary, A1, Q2]                       the same A1, after other messages
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence

from .._calls.call import Call
from .._calls.wording import DISTINCTIVE
from .._core.digests import Conversation
from .._wire.conversation.hashing import digest_turn
from .._wire.conversation.reading import read_reply
from .._wire.conversation.transcript import ModelTurn
from .replies import SILENCE, GivenReply, ParentEvidence, Replies


def edited_evidence(asked: Conversation) -> Iterator[ParentEvidence]:
    """Evidence that names the messages that a reply answered, and a reply that a client altered."""
    if (echo := asked.echo) is None or asked.before_echo is None:
        return
    before = asked.before_echo.content
    if asked.prefill is None:  # or the cuts are of that
        yield from (ParentEvidence(("part", before, content), echo) for content in asked.cuts)
    yield ParentEvidence(("part", before, echo.content), echo)
    if echo.call_ids is not None:
        yield ParentEvidence(("call ids", before, echo.call_ids), echo)


def earlier_evidence(asked: Conversation) -> Iterator[ParentEvidence]:
    """Evidence that names a reply which begins before the last model turn."""
    return (
        ParentEvidence(("part", before, content), None) for before, content in asked.earlier_echoes
    )


def edited_keys(reply: GivenReply) -> Iterator[Hashable]:
    """The keys of both those kinds. A client may keep only the calls, one, or the text."""
    if reply.answers is None:
        return
    history, turn = reply.answers.history.content, read_reply(reply.choice)
    yield "part", history, reply.digests.content
    if turn.calls:
        parts = [
            ModelTurn(calls=turn.calls),
            ModelTurn(turn.text, calls=turn.calls[:1]),
            ModelTurn(turn.text),
        ]
        contents = {digest_turn(part).content for part in parts} - {SILENCE}
        yield from (("part", history, content) for content in contents)
        yield "call ids", history, reply.digests.call_ids


def moved_evidence(asked: Conversation, *, related: bool) -> Iterator[ParentEvidence]:
    """Evidence that names a reply after other messages than those it answered, best first."""
    if asked.echo is not None and asked.echo.content != SILENCE:
        yield ParentEvidence(_agent(asked, asked.echo.content, related), asked.echo)
        yield ParentEvidence(("anywhere", asked.echo.content), asked.echo)


def moved_keys(reply: GivenReply, *, related: bool) -> Iterator[Hashable]:
    """The keys of the `moved_evidence` that names this reply."""
    asked, choice, content = reply.answers, reply.choice, reply.digests.content
    if content == SILENCE:
        return
    if asked is not None:
        yield _agent(asked, content, related)
    size = len(choice.text) + sum(len(c.name) + len(c.arguments) for c in choice.tool_calls)
    if size >= DISTINCTIVE or (related and asked is None):
        yield "anywhere", content


def _agent(asked: Conversation, content: str, related: bool) -> Hashable:
    """In one rollout the system prompt tells its agents apart; across many, the opening does."""
    return "agent", asked.system if related else asked.opening, content


def previous_in_thread(calls: Iterable[Call], whole: Iterable[GivenReply]) -> dict[Call, Replies]:
    """For each call in a conversation that the server keeps, the replies of the call before it."""
    threads: dict[str, list[Call]] = {}
    for call in calls:
        if call.asked is not None and call.asked.thread is not None:
            threads.setdefault(call.asked.thread, []).append(call)
    previous = {}
    replies_of: dict[Call, Replies] = {}
    for reply in whole:
        replies_of.setdefault(reply.call, {})[reply] = None
    for thread in threads.values():
        # Each call adds to the prompt, so its size orders them better than a clock does.
        sizes = {call: len(call.prompt or ()) or _counted(call) for call in thread}
        if all(sizes[call] for call in thread if call.sampled_choices):
            thread.sort(key=sizes.__getitem__)
        replies: Replies = {}
        for call in thread:
            previous[call] = replies
            replies = replies_of.get(call, replies)  # a call that failed added nothing
    return previous


def _counted(call: Call) -> int:
    return (call.record.usage and call.record.usage.prompt_tokens) or 0


class Requests:
    """Tells a call whose model turns are few-shot examples from one whose parent is missing.

    Neither has a parent, so nothing that is trained on rests on this, and it may go by order.
    """

    def __init__(self, calls: Sequence[Call], *, related: bool) -> None:
        self._related = related
        self._histories = {call.asked.history.content for call in calls if call.asked}
        self._systems: set[str | None] = set()
        self._examples: set[Hashable] = set()
        self._some_unseen = False

    def passed(self, call: Call, *, is_root: bool) -> None:
        """Be told of each call, in the order in which they began."""
        if (asked := call.asked) is None:
            self._some_unseen |= call.record.status != "error"
            return
        self._systems.add(asked.system)
        if is_root:
            self._examples.add(examples(asked))

    def has_examples_of(self, asked: Conversation) -> bool:
        """Whether a root had the same messages, up to and with the last model turn."""
        return examples(asked) in self._examples

    def asked_for_echo_of(self, asked: Conversation) -> bool:
        """Whether a call was asked just what the last model turn answers."""
        return asked.before_echo is not None and asked.before_echo.content in self._histories

    def could_precede(self, asked: Conversation) -> bool:
        """Whether any of them could be of the same conversation."""
        if asked.opening in self._histories or self.asked_for_echo_of(asked):
            return True
        return self._related and (self._some_unseen or asked.system in self._systems)


def examples(asked: Conversation) -> Hashable:
    return asked.before_echo and asked.before_echo.content, asked.echo and asked.echo.content
