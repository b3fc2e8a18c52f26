"""Gives each call its link.

The evidence is weighed in this order, and the first that speaks decides:
1. The request names a reply and all that led to it, or names it by `previous_response_id`.
2. The prompt starts with a reply's tokens, and the request shows no later turn in between.
3. The request names a reply that was broken off, as in 1.
4. The request echoes a reply after other messages than those that led to it.

Only `extends` merges tokens, and it is never given without comparing every one of them.
"""

from collections.abc import Sequence

from .._core.record import Record
from .calls import trusted_prompt
from .drift import Drift
from .hints import EarlierRequests, weak_clues, weak_keys
from .links import Kind, Link
from .replies import Clue, Reply, ReplyIndex, firm_clues, firm_keys, replies_of
from .trie import TokenTrie, shared_length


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
        self._broken_off = ReplyIndex()
        self._earlier = EarlierRequests(related=related)

    def add(self, record: Record) -> None:
        link, parent = self._firm_link(record) or self._weak_link(record)
        self._set(link, parent)
        self._earlier.add(record, is_root=link.kind == "root")
        for reply in replies_of(record):
            self._remember(reply)

    def reconsider(self, record: Record) -> None:
        """Look for a parent among the later calls too, unless an earlier one is as near."""
        link, parent = self._firm_link(record) or (None, None)
        if link is None or parent is None or self._descends(parent.record, record):
            return
        if self.links[record.id].kind != "extends" or (
            link.kind == "extends" and _length(parent) > _length(self._parents[record.id])
        ):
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
        if (asked := record.conversation) is None:
            return _link(record, "root"), None
        for clue in firm_clues(asked):
            if named := self._broken_off.named_by(clue):
                return self._link_to_named(record, named, clue)
        if asked.previous_response_id is not None:
            return _link(record, "unresolved", cause="parent_not_found"), None
        if asked.echo is None or self._earlier.has_examples_of(asked):
            return _link(record, "root"), None
        # If a call was asked for this very turn, no other call's reply can stand in for it.
        if not self._earlier.asked_for_echo_of(asked):
            for clue in weak_clues(asked, related=self._related):
                named = self._by_content.named_by(clue)
                if len(named) > 1 or (named and _may_be_direct(named[0], record)):
                    return self._link_to_named(record, named, clue)
        if self._earlier.could_precede(asked):
            return _link(record, "unresolved", cause="parent_not_found"), None
        return _link(record, "root"), None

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

    def _remember(self, reply: Reply) -> None:
        if not reply.whole:
            for key in firm_keys(reply):
                self._broken_off.add(key, reply)
            return
        for key in (*firm_keys(reply), *weak_keys(reply, related=self._related)):
            self._by_content.add(key, reply)
        if reply.exact and reply.choice.token_ids:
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
