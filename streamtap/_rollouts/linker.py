"""Gives each call its link.

Every reply is a candidate for every call, whichever began first. The evidence is weighed in this
order, and the first that speaks decides:
1. The request names a reply and all that led to it, or has the server look it up.
2. The prompt starts with a reply's tokens, and the request shows no later turn in between.
3. The request names a reply that was broken off, as in 1.
4. The request names the messages that a reply answered, and has that reply in another form.
5. The request echoes a reply after other messages than those that led to it.

The first two are firm, and are settled for all calls before any weak one is tried. With a call
`[Q1] -> A1` on record:

    [Q1, A1, Q2]            1, which tokens then make `extends` or `drifted`
    ids of Q1 A1 Q2         2: a token-in call has no messages
    [Q1, A1 edited, Q2]     4
    [summary, A1, Q2]       5, as after compaction

Only `extends` merges tokens. It is never given without comparing every one of them, and the media
that stand behind them.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from .._calls.call import Call, tokens_of
from .._calls.exchanges import gather_calls
from .._core.digests import Conversation, Digests
from .._core.labels import is_aside
from .._core.links import Kind, Link
from .._core.record import Record
from . import weak_evidence
from .drift import Drift
from .replies import (
    GivenReply,
    ParentEvidence,
    Replies,
    ReplyIndex,
    firm_evidence,
    firm_keys,
    replies_of,
)
from .tokens import TokenIndex, shared_length
from .twins import Twins


def calls_of(records: Iterable[Record]) -> list[Call]:
    """The calls that these records are of, in the order in which they began."""
    return gather_calls(records, partial(link_calls, related=True))


def link_calls(calls: Sequence[Call], *, related: bool) -> list[Link]:
    """A link for each call. `related`: they are known to be of one rollout."""
    return _Linker(calls, related).links()


class _Tie(NamedTuple):
    """A link before its drift is explained, which takes the links of all its ancestors."""

    kind: Kind
    parent: GivenReply | None = None
    echo: Digests | None = None
    cause: str | None = None
    named: Replies | None = None
    """All the replies that its content fits."""


_ROOT = _Tie("root")
_AMBIGUOUS = _Tie("unresolved", cause="parent_ambiguous")
_NOT_FOUND = _Tie("unresolved", cause="parent_not_found")


class _Linker:
    def __init__(self, calls: Sequence[Call], related: bool) -> None:
        self._calls, self._related = calls, related
        self._replies = [reply for call in calls for reply in replies_of(call)]
        self._whole = [reply for reply in self._replies if reply.whole]
        self._by_tokens = TokenIndex(self._whole)
        self._twins = Twins(related=related)
        self._narrowed: dict[Hashable, Replies] = {}
        self._ties: dict[Call, _Tie] = {}
        self._above: dict[Call, Call] = {}

    # Most rollouts need few of these, so each is made on first use.

    @cached_property
    def _by_content(self) -> ReplyIndex:
        return _index(self._whole, firm_keys)

    @cached_property
    def _broken_off(self) -> ReplyIndex:
        return _index((reply for reply in self._replies if not reply.whole), firm_keys)

    @cached_property
    def _by_part(self) -> ReplyIndex:
        return _index(self._whole, weak_evidence.edited_keys)

    @cached_property
    def _by_echo(self) -> ReplyIndex:
        return _index(
            self._whole, lambda reply: weak_evidence.moved_keys(reply, related=self._related)
        )

    @cached_property
    def _previous_in_thread(self) -> dict[Call, Replies]:
        return weak_evidence.previous_in_thread(self._calls, self._whole)

    @cached_property
    def _by_id(self) -> dict[str, Call]:
        return {call.record.id: call for call in self._calls}

    def links(self) -> list[Link]:
        firm = {call: tie for call in self._calls if (tie := self._firm_tie(call))}
        if not self._related:
            firm |= dict.fromkeys(_contested(firm), _AMBIGUOUS)
        for call, tie in firm.items():
            self._settle(call, tie)
        if len(self._ties) < len(self._calls):
            self._settle_the_rest()
        return [call.after or self._link(call, self._ties[call]) for call in self._calls]

    def _settle_the_rest(self) -> None:
        requests = weak_evidence.Requests(self._calls, related=self._related)
        for call in self._calls:
            if call not in self._ties:
                self._settle(call, self._weak_tie(call, requests))
            tie = self._ties.setdefault(call, _ROOT)  # if its parent would have made a ring
            requests.passed(call, is_root=tie.kind == "root")

    def _settle(self, call: Call, tie: _Tie) -> None:
        """Keep a tie, unless the parent descends from the call, which content alone can suggest."""
        if tie.parent is not None:
            if (top := self._top(tie.parent.call)) is call:
                return
            self._above[call] = top
        self._ties[call] = tie

    def _top(self, call: Call) -> Call:
        """Its first ancestor, as far as links are settled."""
        above = self._above
        while call in above:
            above[call] = above.get(above[call], above[call])
            call = above[call]
        return call

    # Firm evidence

    def _firm_tie(self, call: Call) -> _Tie | None:
        """`None` if only weak evidence is left."""
        if call.after is not None:
            return self._tie_to_step(call.after)
        named, echo = self._named(call)
        if named:
            return self._tie_to_named(call, named, echo)
        if tie := self._tie_by_tokens(call):
            return tie
        return _ROOT if call.asked is None or _is_opening(call.asked) else None

    def _tie_to_step(self, link: Link) -> _Tie:
        """For a call that a proxy continued itself. The join has settled that."""
        step = self._by_id[link.parent or ""]
        indexes = [choice.index for choice in step.record.choices]
        return _Tie(link.kind, GivenReply(step, indexes.index(link.parent_choice or 0)))

    def _named(self, call: Call) -> tuple[Replies, Digests | None]:
        """The replies that the call's request names firmly, and its own copy of that turn."""
        if (asked := call.asked) is None:
            return {}, None
        if asked.thread is not None and asked.previous_response_id is None:
            return self._previous_in_thread[call], None
        for evidence in firm_evidence(asked):
            named = self._by_content.named_by(evidence)
            if evidence.echo is not None and evidence.echo is asked.prefill:
                named = self._narrow(named, call, _wrote_the_prefill)
            # An aside may have been asked the same, and have said the same.
            if len(named) > 1 and not is_aside(call.record.labels):
                named = self._narrow(named, call, _is_no_aside) or named
            if named:
                return named, evidence.echo
        return {}, None

    def _tie_to_named(self, call: Call, named: Replies, echo: Digests | None) -> _Tie:
        """Tokens choose among the named. Two retries may both say "ls", each in its own pieces."""
        for twins in self._proven(call):
            own = self._both(twins, named) or self._within_turn(twins, call)
            if own:
                return self._tie(call, own, echo, named, proven=True)
        return self._tie(call, named, echo)

    def _tie_by_tokens(self, call: Call) -> _Tie | None:
        """The longest reply that the prompt starts with, unless the request shows a later one.

        With `[Q1, A1, Q2, A2, Q3]` and no record of A2, the prompt does start with A1's tokens.
        But A1 is not the parent, and to say so would hide that a call is missing.
        """
        longest = next(self._proven(call), {})
        if not (direct := self._narrow(longest, call, _may_be_direct)):
            return None
        own = self._narrow(direct, call, _saw_the_same) or direct
        return self._tie(call, own, call.asked.echo if call.asked else None, proven=True)

    def _proven(self, call: Call) -> Iterator[Replies]:
        """Each set of twins whose tokens the call's prompt starts with, longest first."""
        if call.prompt is not None:
            yield from self._by_tokens.prefixes_of(call.prompt)

    # Weak evidence

    def _weak_tie(self, call: Call, requests: weak_evidence.Requests) -> _Tie:
        if (asked := call.asked) is None:
            return _ROOT
        if tie := self._first_tie(call, self._broken_off, firm_evidence(asked)):
            return tie
        if asked.previous_response_id is not None:
            return _NOT_FOUND
        if asked.echo is None or requests.has_examples_of(asked):
            return _ROOT
        # If a call was asked for this very turn, no other call's reply can stand in for it.
        if requests.asked_for_echo_of(asked):
            edited = weak_evidence.edited_evidence(asked)
            return self._first_tie(call, self._by_part, edited) or _NOT_FOUND
        # The last model turn may be a filler that the client wrote, after the real reply.
        if asked.earlier_echoes:
            earlier = weak_evidence.earlier_evidence(asked)
            if tie := self._first_tie(call, self._by_part, earlier):
                return tie
        if tie := self._tie_to_moved(call, asked):
            return tie
        return _NOT_FOUND if requests.could_precede(asked) else _ROOT

    def _tie_to_moved(self, call: Call, asked: Conversation) -> _Tie | None:
        for evidence in weak_evidence.moved_evidence(asked, related=self._related):
            named = self._by_echo.named_by(evidence)
            if len(named) <= _FEW:
                named = {reply: None for reply in named if self._may_precede(reply, call, asked)}
            if named:
                return self._tie(call, named, evidence.echo)
        return None

    def _may_precede(self, reply: GivenReply, call: Call, asked: Conversation) -> bool:
        """A reply is not the origin of a few-shot example that its own conversation began with."""
        first = self._top(reply.call).asked
        if first is not None and weak_evidence.examples(first) == weak_evidence.examples(asked):
            return False
        return _may_be_direct(reply, call)

    def _first_tie(
        self, call: Call, index: ReplyIndex, best_first: Iterable[ParentEvidence]
    ) -> _Tie | None:
        for evidence in best_first:
            if named := index.named_by(evidence):
                return self._tie(call, named, evidence.echo)
        return None

    # From candidates to a link

    def _tie(
        self,
        call: Call,
        candidates: Replies,
        echo: Digests | None,
        named: Replies | None = None,
        *,
        proven: bool = False,
    ) -> _Tie:
        """Choose the parent, and see how much is proven. `proven`: the ids are compared already."""
        if (parent := self._twins.choose(candidates, call)) is None:
            return _AMBIGUOUS
        if call.prompt is None or not parent.exact:
            return _Tie("unproven", parent)
        if not proven and not call.prompt.tobytes().startswith(tokens_of(parent.sampled)):
            return _Tie("drifted", parent, echo)
        # A cat and a dog have the same placeholder ids, so equal ids are not yet equal context.
        if (same := _saw_the_same(parent, call)) is None:
            return _Tie("unproven", parent)
        if same:
            return _Tie("extends", parent, named=named)
        has_media = parent.sampled.media or call.media
        return _Tie("drifted", parent, cause="media_changed" if has_media else "history_edited")

    def _both(self, twins: Replies, named: Replies) -> Replies:
        """The replies that tokens prove and that content names."""
        if len(twins) == 1:
            return twins if next(iter(twins)) in named else {}
        if (key := (id(twins), id(named))) not in self._narrowed:
            few, many = sorted((twins, named), key=len)
            self._narrowed[key] = {reply: None for reply in few if reply in many}
        return self._narrowed[key]

    def _within_turn(self, twins: Replies, call: Call) -> Replies:
        """Replies that came after the one that the request names, and yet are no turn of it.

        Such is the second piece of a reply that was continued by a token-in call.
        """
        return self._narrow(self._narrow(twins, call, _is_within_turn), call, _saw_the_same)

    def _narrow(
        self, replies: Replies, call: Call, test: Callable[[GivenReply, Call], bool | None]
    ) -> Replies:
        """The replies that pass a test.

        Equal requests get the very same set back, so that `Twins` can deal its members out.
        """
        if len(replies) < 2:
            return replies if all(test(reply, call) for reply in replies) else {}
        if (key := (id(replies), test, call.media, _as_tested(call.asked))) not in self._narrowed:
            self._narrowed[key] = {reply: None for reply in replies if test(reply, call)}
        return self._narrowed[key]

    def _link(self, call: Call, tie: _Tie) -> Link:
        if (parent := tie.parent) is None:
            return Link(call=call.record.id, kind=tie.kind, cause=tie.cause)
        at, cause = None, tie.cause
        if tie.kind == "drifted" and cause is None and call.prompt is not None:
            at = shared_length(tokens_of(parent.sampled), call.prompt.tobytes())
            cause = Drift(call, tie.echo, at).cause(parent, self._lineage(parent))
        return Link(
            call=call.record.id,
            kind=tie.kind,
            parent=parent.call.record.id,
            parent_choice=parent.choice.index,
            diverges_at=at,
            cause=cause,
        )

    def _lineage(self, reply: GivenReply | None) -> Iterator[GivenReply]:
        """A reply, and then each earlier one whose tokens are in its prompt."""
        while reply is not None:
            yield reply
            tie = self._ties[reply.call]
            reply = tie.parent if tie.kind == "extends" else None


_FEW = 64
"""An echo that fits more replies than this is ambiguous, without a look at each."""


def _index(
    replies: Iterable[GivenReply], keys: Callable[[GivenReply], Iterable[Hashable]]
) -> ReplyIndex:
    return ReplyIndex((key, reply) for reply in replies for key in keys(reply))


def _contested(ties: dict[Call, _Tie]) -> Iterator[Call]:
    """Calls that extend a reply which may only look like their own parent.

    Two episodes say "ls", and one of them samples it in other pieces. Its next prompt is tokenised
    afresh, and so starts with the other episode's tokens. That leaves its own reply with no child.
    """
    parents = {tie.parent for tie in ties.values()}
    has_childless: dict[int, bool] = {}
    for call, tie in ties.items():
        if (named := tie.named) is None:
            continue
        if id(named) not in has_childless:  # thousands of calls may share one set
            of_several_calls = len({reply.call for reply in named}) > 1
            has_childless[id(named)] = of_several_calls and not parents.issuperset(named)
        if has_childless[id(named)]:
            yield call


def _is_opening(asked: Conversation) -> bool:
    return asked.echo is None and asked.prefill is None and asked.previous_response_id is None


def _as_tested(asked: Conversation | None) -> Hashable:
    """All that the tests below read of a request."""
    if asked is None:
        return None
    contents = (asked.before_echo, asked.history if asked.prefill else None, asked.prefill)
    state = asked.previous_response_id, asked.thread
    return asked.turns, asked.opening, state, *(part and part.content for part in contents)


def _turns_between(reply: GivenReply, call: Call) -> int | None:
    """How many more model turns the call's request has than the reply's had, if both show."""
    earlier, later = reply.answers, call.asked
    if earlier is None or later is None:
        return None
    if earlier.is_stateful or later.is_stateful:
        return None  # the server holds turns that the request does not show
    return later.turns - earlier.turns


def _may_be_direct(reply: GivenReply, call: Call) -> bool:
    """False if the request shows a later turn than this reply, or names another by an id."""
    earlier, later = reply.answers, call.asked
    if earlier is None or later is None:
        return True
    named, own = later.previous_response_id, reply.call.record.response_id
    if named and own not in (None, named):
        return False
    if later.thread and later.thread != earlier.thread:
        return False
    turns = _turns_between(reply, call)
    return turns is None or turns <= 1


def _is_no_aside(reply: GivenReply, call: Call) -> bool:
    return not is_aside(reply.call.record.labels)


def _is_within_turn(reply: GivenReply, call: Call) -> bool:
    return reply.answers is None or _turns_between(reply, call) == 0


def _wrote_the_prefill(reply: GivenReply, call: Call) -> bool:
    """A reply that adds no text to a prefill has that prefill's digest, and did not write it."""
    prefill = reply.answers and reply.answers.prefill
    return not prefill or prefill.content != reply.digests.content


def _saw_the_same(parent: GivenReply, call: Call) -> bool | None:
    """Whether equal ids stand for equal media in the two prompts. `None` if that cannot be told."""
    earlier, later = parent.sampled.media, call.media
    if call.asked is not None and call.asked.is_stateful:
        return True  # the server holds the earlier media, and the request has only the new
    if earlier is not None and later is not None:
        return later[: len(earlier)] == earlier
    # From here on, the media of at least one are unknown.
    if earlier == () or later == ():
        return True  # with no placeholders in one, there are none in the ids that they share
    if parent.answers is None or call.asked is None:
        return None if earlier or later else True
    return _has_the_same_messages(parent.answers, call.asked, _turns_between(parent, call))


def _has_the_same_messages(earlier: Conversation, later: Conversation, turns: int | None) -> bool:
    """A record with no digests of media still has them as a part of its digests of messages."""
    before = None
    if turns == 1:
        before = later.before_echo
    elif turns == 0 and later.prefill:
        before = later.history
    if before is None:
        return later.opening == earlier.opening  # the most that both digests cover
    return before.content == earlier.history.content
