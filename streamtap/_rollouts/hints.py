"""Evidence that falls short of naming a parent together with all that led to it."""

from collections.abc import Hashable, Iterator

from .._core.digests import Conversation
from .._core.record import Record
from .replies import SILENCE, Clue, Reply, firm_clues, firm_keys, replies_of

# Characters. A shorter reply, such as "Yes.", turns up in conversations that are not related.
_DISTINCTIVE = 20


def weak_clues(asked: Conversation, *, related: bool) -> Iterator[Clue]:
    """The clues that name a reply after other messages than those it answered, best first."""
    if asked.echo is not None and asked.echo.content != SILENCE:
        yield Clue(_thread(asked, asked.echo.content, related), asked.echo)
        yield Clue(("anywhere", asked.echo.content), asked.echo)


def weak_keys(reply: Reply, *, related: bool) -> Iterator[Hashable]:
    """The keys of the weak clues that name this reply."""
    asked, choice, content = reply.record.conversation, reply.choice, reply.digests.content
    if content == SILENCE:
        return
    if asked is not None:
        yield _thread(asked, content, related)
    size = len(choice.text) + sum(len(c.name) + len(c.arguments) for c in choice.tool_calls)
    if size >= _DISTINCTIVE or (related and asked is None):
        yield "anywhere", content


def _thread(asked: Conversation, content: str, related: bool) -> Hashable:
    """In one rollout the system prompt tells its agents apart; across many, the opening does."""
    return "thread", asked.system if related else asked.opening, content


class EarlierRequests:
    """Tells a call whose model turns are few-shot examples from one whose parent is missing."""

    def __init__(self, *, related: bool) -> None:
        self._related = related
        self._histories: set[str] = set()
        self._systems: set[str | None] = set()
        self._examples: set[Hashable] = set()
        self._some_unseen = False

    def add(self, record: Record, *, is_root: bool) -> None:
        if (asked := record.conversation) is None:
            self._some_unseen |= record.status != "error"
            return
        self._histories.add(asked.history.content)
        self._systems.add(asked.system)
        if is_root:
            self._examples.add(_examples(asked))

    def has_examples_of(self, asked: Conversation) -> bool:
        """Whether a root had the same messages, up to and with the last model turn."""
        return _examples(asked) in self._examples

    def asked_for_echo_of(self, asked: Conversation) -> bool:
        """Whether a call was asked just what the last model turn answers."""
        return asked.before_echo is not None and asked.before_echo.content in self._histories

    def could_precede(self, asked: Conversation) -> bool:
        """Whether any of them could be of the same conversation."""
        if asked.opening in self._histories or self.asked_for_echo_of(asked):
            return True
        return self._related and (self._some_unseen or asked.system in self._systems)


def _examples(asked: Conversation) -> Hashable:
    return asked.before_echo and asked.before_echo.content, asked.echo and asked.echo.content


def content_keys(record: Record) -> tuple[set[Hashable], set[Hashable]]:
    """What an unlabelled record offers and what it seeks, for splitting a ledger before linking.

    Apart from tokens and `exchange`, one call's link rests on another only if it seeks a key that
    the other offers.
    """
    offers: set[Hashable] = set()
    seeks: set[Hashable] = set()
    for reply in replies_of(record):
        offers.update(firm_keys(reply), weak_keys(reply, related=False))
    if (asked := record.conversation) is not None:
        offers.add(asked.history.content)
        seeks.update(clue.key for clue in (*firm_clues(asked), *weak_clues(asked, related=False)))
        if asked.before_echo is not None:
            seeks.update((asked.opening, asked.before_echo.content))
    return offers, seeks
