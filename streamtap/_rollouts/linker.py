"""Gives each call its link.

The evidence is weighed in this order, and the first that speaks decides:
1. The request names a reply and all that led to it, or names it by `previous_response_id`.
2. The prompt starts with a reply's tokens, and the request shows no later turn in between.
3. The request echoes a reply after other messages than those that led to it.

Only `extends` merges tokens, and it is never given without comparing every one of them.
"""

from collections.abc import Hashable, Iterator, Sequence

from .._conversation.digests import Conversation
from .._record import Record
from .calls import trusted_prompt
from .drift import Drift
from .links import Kind, Link
from .replies import SILENCE, Clue, Reply, ReplyIndex, firm_clues, firm_keys, replies_of
from .trie import TokenTrie, shared_length

# Characters. A shorter reply, such as "Yes.", turns up in conversations that are not related.
_DISTINCTIVE = 20


def link_calls(records: Sequence[Record], *, related: bool) -> list[Link]:
    """Link calls given in the order in which they began. `related`: they are of one rollout."""
    linker = _Linker(related)
    for record in records:
        linker.add(record)
    # A replayed call began when its file was read, which says little of when it was made.
    for record in records:
        if record.source is not None:
            linker.reconsider(record)
    return list(linker.links.values())


class _Linker:
    def __init__(self, related: bool) -> None:
        self.links: dict[str, Link] = {}
        self._related = related
        self._parents: dict[str, Reply] = {}
        self._by_content = ReplyIndex()
        self._by_tokens: TokenTrie[Reply] = TokenTrie()
        self._histories: set[str] = set()
        self._systems: set[str | None] = set()
        self._examples: set[Hashable] = set()
        self._unseen_requests = False

    def add(self, record: Record) -> None:
        link, parent = self._firm_link(record) or self._weak_link(record)
        self._set(link, parent)
        self._remember_request(record, link)
        for reply in replies_of(record):
            self._remember_reply(reply)

    def reconsider(self, record: Record) -> None:
        """Look for a parent among the later calls too, if the earlier ones gave none as near."""
        link, parent = self._firm_link(record) or (None, None)
        if link is None or parent is None or self._descends(parent.record, record):
            return
        known = self._parents.get(record.id)
        if known is None or (link.kind == "extends" and _length(parent) > _length(known)):
            self._set(link, parent)

    def _set(self, link: Link, parent: Reply | None) -> None:
        self.links[link.call] = link
        if parent is not None:
            self._parents[link.call] = parent

    def _descends(self, record: Record, ancestor: Record) -> bool:
        while record is not ancestor and record.id in self._parents:
            record = self._parents[record.id].record
        return record is ancestor

    def _firm_link(self, record: Record) -> tuple[Link, Reply | None] | None:
        asked, proven = record.conversation, self._proven(record)
        for clue in firm_clues(asked) if asked else ():
            if named := self._by_content.named_by(clue):
                for reply in proven:
                    if clue.key in firm_keys(reply) or _turns_between(reply, record) == 0:
                        return _link(record, "extends", reply), reply
                return self._link_to_named(record, named, clue)
        if proven and _may_be_direct(proven[0], record):
            return _link(record, "extends", proven[0]), proven[0]
        return None

    def _weak_link(self, record: Record) -> tuple[Link, Reply | None]:
        asked = record.conversation
        if asked is not None and asked.previous_response_id is not None:
            return _link(record, "unresolved", cause="parent_not_found"), None
        if asked is None or asked.echo is None or _example(asked) in self._examples:
            return _link(record, "root"), None
        # If a call was asked just this, its reply belongs here, and no other call's does.
        if asked.before_echo and asked.before_echo.content not in self._histories:
            for key in self._weak_keys(asked, asked.echo.content, distinctive=True):
                named = self._by_content.named_by(clue := Clue(key, asked.echo))
                if len(named) > 1 or (named and _may_be_direct(named[0], record)):
                    return self._link_to_named(record, named, clue)
        if self._is_first(asked):
            return _link(record, "root"), None
        return _link(record, "unresolved", cause="parent_not_found"), None

    def _link_to_named(
        self, record: Record, named: tuple[Reply, ...], clue: Clue
    ) -> tuple[Link, Reply | None]:
        if len(named) > 1:
            return _link(record, "unresolved", cause="parent_ambiguous"), None
        parent, prompt = named[0], trusted_prompt(record)
        if prompt is None or not parent.exact:
            return _link(record, "unproven", parent), parent
        at = shared_length(parent.tokens(), prompt.tobytes())
        if at == _length(parent):
            return _link(record, "extends", parent), parent
        cause = Drift(record, clue.echo, at).cause(self._lineage(parent))
        return _link(record, "drifted", parent, at, cause), parent

    def _proven(self, record: Record) -> list[Reply]:
        """The replies whose tokens the prompt starts with, longest first."""
        prompt, asked = trusted_prompt(record), record.conversation
        if prompt is None:
            return []
        response_id = asked and asked.previous_response_id
        call_ids = asked and asked.echo and asked.echo.call_ids
        return [
            twins.get(response_id or call_ids) or twins[None]
            for twins in self._by_tokens.prefixes_of(prompt.tobytes())
        ]

    def _lineage(self, reply: Reply) -> list[Reply]:
        """A reply, and then each earlier one whose tokens are in its prompt."""
        lineage = [reply]
        while self.links[call := lineage[-1].record.id].kind == "extends":
            lineage.append(self._parents[call])
        return lineage

    def _is_first(self, asked: Conversation) -> bool:
        """Whether no earlier call belongs with this one, whose model turns are then examples."""
        before = asked.before_echo and asked.before_echo.content
        if asked.opening in self._histories or before in self._histories:
            return False
        return not self._related or not (self._unseen_requests or asked.system in self._systems)

    def _weak_keys(
        self, asked: Conversation | None, content: str, *, distinctive: bool
    ) -> Iterator[Hashable]:
        if content == SILENCE:
            return
        if asked is not None:
            yield "thread", asked.system if self._related else asked.opening, content
        if distinctive:
            yield "anywhere", content

    def _remember_request(self, record: Record, link: Link) -> None:
        if (asked := record.conversation) is None:
            self._unseen_requests |= record.status != "error"
            return
        self._histories.add(asked.history.content)
        self._systems.add(asked.system)
        if link.kind == "root" and asked.echo is not None:
            self._examples.add(_example(asked))

    def _remember_reply(self, reply: Reply) -> None:
        asked, choice = reply.record.conversation, reply.choice
        size = len(choice.text) + sum(len(c.name) + len(c.arguments) for c in choice.tool_calls)
        distinctive = size >= _DISTINCTIVE or (self._related and asked is None)
        weak_keys = self._weak_keys(asked, reply.digests.content, distinctive=distinctive)
        for key in (*firm_keys(reply), *weak_keys):
            self._by_content.add(key, reply)
        if reply.exact and choice.token_ids:
            # Of replies with the very same tokens the first is taken, unless an id names another.
            twins = self._by_tokens.values_at(reply.tokens())
            for name in (None, reply.record.response_id, reply.digests.call_ids):
                twins.setdefault(name, reply)


def _link(
    record: Record,
    kind: Kind,
    parent: Reply | None = None,
    diverges_at: int | None = None,
    cause: str | None = None,
) -> Link:
    return Link(
        call=record.id,
        kind=kind,
        parent=parent.record.id if parent else None,
        parent_choice=parent.choice.index if parent else None,
        diverges_at=diverges_at,
        cause=cause,
    )


def _length(reply: Reply) -> int:
    return len(reply.prompt or ()) + len(reply.choice.token_ids or ())


def _example(asked: Conversation) -> Hashable:
    """The same for all requests that share their messages up to and with the last model turn."""
    return asked.before_echo and asked.before_echo.content, asked.echo and asked.echo.content


def _turns_between(reply: Reply, record: Record) -> int | None:
    """How many more model turns the call's request has than the reply's had, if both show."""
    earlier, later = reply.record.conversation, record.conversation
    if not earlier or not later or earlier.previous_response_id or later.previous_response_id:
        return None
    return later.turns - earlier.turns


def _may_be_direct(reply: Reply, record: Record) -> bool:
    """False if the request shows a later turn than this reply, or names another by its id."""
    named = record.conversation and record.conversation.previous_response_id
    if named and reply.record.conversation and reply.record.response_id not in (None, named):
        return False
    return (_turns_between(reply, record) or 0) <= 1
