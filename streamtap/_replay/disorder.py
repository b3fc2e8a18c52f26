"""Notices a log whose events are not as they were sent: in reverse order, or each of them twice.

Log viewers export newest first. Read as it stands, such a log gives the right count of tokens in
the wrong order. It is not turned round, as lines with one timestamp often keep their order while
the rest are reversed.

Two handlers, or a program that logs raw and then parsed, write each event twice. With no ids,
nothing would show the doubled words. The copies are not dropped, as a model may well say "ha"
twice. But no server also ends twice in the same words.
"""

from collections.abc import Sequence
from itertools import dropwhile, islice, pairwise

from .._core.json import Unreadable, loads
from .._wire.dialects.routing import RoutingFacts
from .._wire.dialects.sglang_generate import SGLangGenerate
from .items import Item
from .lookahead import Lookahead
from .response import LoggedResponse

_NEARBY_ITEMS = 64
_NEXT_ITEMS = 6
_ITEMS_TO_A_COPY = 8


def runs_backwards(response: LoggedResponse, item: Item, ahead: Lookahead) -> bool:
    """Whether this payload, which the response is about to take, shows that the log does."""
    return _ends_too_soon(response, item, ahead) or _lacks_its_start(response, item, ahead)


def _lacks_its_start(response: LoggedResponse, item: Item, ahead: Lookahead) -> bool:
    """Whether a response with no opening runs towards one. It need not have an ending."""
    facts = item.facts
    if response.first.facts.opens or facts.ends:
        return False
    if response.events:  # Messages: the first block starts after its text, and then the message
        starts = facts.position == 0 and response.spoke and not (facts.choices or facts.numbered)
        return starts and [c.opens for c in _next_alike(item, ahead)[:1]] == ["surely"]
    if facts.id is not None and facts.id_may_change and not facts.numbered:  # Chat greets last
        later = [other.facts for other in ahead.naming(facts.id)]
        if later and facts.content and not any(c.finished for c in later):
            return [c.opens is not None for c in later] == [False] * (len(later) - 1) + [True]
    if facts.position is None and facts.time is None and facts.count is None:
        return False
    # One step back can be the start of the next response, so it takes two.
    following = _next_alike(item, ahead)[:2]
    if len(following) < 2 or any(c.finished or c.ends for c in following):
        return False
    return all(_steps_back(*step) for step in pairwise([facts, *following]))


def _next_alike(item: Item, ahead: Lookahead) -> list[RoutingFacts]:
    nearby = islice(ahead.upcoming(_NEXT_ITEMS), _NEXT_ITEMS)
    return [o.facts for o in nearby if (o.dialect, o.process) == (item.dialect, item.process)]


def _steps_back(one: RoutingFacts, then: RoutingFacts) -> bool:
    if one.trait != then.trait or (one.id != then.id and not one.numbered):
        return False
    if one.position is not None:
        return then.position == one.position - 1
    before, after = one.time or one.count, then.time or then.count
    return before is not None and after is not None and after < before


def _ends_too_soon(response: LoggedResponse, item: Item, ahead: Lookahead) -> bool:
    """Whether this item ends what the log has yet to begin.

    A log that was only cut at its head also starts with an ending. But there the next event is of
    another response, and here it is an earlier one of the same.
    """
    facts = item.facts
    if not (facts.ends or facts.finished) or "surely" in (facts.opens, response.first.facts.opens):
        return False
    # After tokens, only a missing greeting is a reason to look ahead, and only Chat always greets.
    if response.spoke and (response.first.facts.opens or not facts.id_may_change):
        return False
    if facts.id is not None and not facts.numbered:
        return _begins_later(item, ahead.naming(facts.id), spoke=response.spoke)
    nearby = islice(ahead.upcoming(_NEARBY_ITEMS), _NEARBY_ITEMS)
    alike = (other.facts for other in nearby if other.dialect == item.dialect)
    following, third = next(alike, None), next(alike, None)
    if response.spoke or response.first.facts.opens or following is None:
        return False
    if following.opens or following.ends:
        return False
    if facts.time is not None and following.time not in (None, facts.time):
        return following.time < facts.time
    if facts.numbered:
        return facts.position is None or following.position == facts.position - 1
    if following.position is not None and third is not None and third.position is not None:
        return third.position < following.position
    return facts.only_ends or not facts.content


def _begins_later(ending: Item, later: Sequence[Item], *, spoke: bool) -> bool:
    """Whether the later events under an ending's id are the start of what it ends."""
    finished, count = set(ending.facts.finished), ending.facts.count
    own = [item.facts for item in later if finished.intersection(item.facts.choices)]
    own = list(dropwhile(lambda facts: facts.finished and not facts.content, own))  # said twice
    # If it finishes again or counts on, this was Gemini's early finish, or a mock's last reply.
    if any(finished.intersection(facts.finished) for facts in own):
        return False
    if not own or (count and (own[-1].count or 0) >= count):
        return False
    # A token that only strayed past the finish is for the verdict to judge.
    strayed = spoke or any(item.counts and not item.facts.choices for item in later)
    return any(facts.opens or (facts.content and not strayed) for facts in own)


class Repeats:
    """Follows one response's payloads for as long as they come in pairs."""

    def __init__(self) -> None:
        self.possible = True
        self._single: Item | None = None
        self._paired: Item | None = None
        self._varies = False
        """Not all the pairs are the same, as they are in a mock's `a a a a`."""

    def shown_by(self, item: Item, ahead: Lookahead) -> bool:
        """Whether this payload is an ending that comes twice, as all before it did."""
        is_numbered = item.facts.numbered and item.facts.position is not None
        if is_numbered or item.dialect == SGLangGenerate.name:
            self.possible = False  # these count their events, so their readers know a copy
            return False
        single, self._single = self._single, None
        if single is not None:
            self.possible = _are_alike(single, item)
            self._varies |= self._paired is not None and not _are_alike(self._paired, item)
            self._paired = item
            return False
        self._single = item
        if not (self._varies and (item.facts.finished or item.facts.ends)):
            return False
        nearby = islice(ahead.upcoming(_ITEMS_TO_A_COPY), _ITEMS_TO_A_COPY)
        return any(_are_alike(item, other) for other in nearby)


def _are_alike(one: Item, other: Item) -> bool:
    try:
        return one.facts == other.facts and loads(one.event.data) == loads(other.event.data)
    except Unreadable:
        return False
