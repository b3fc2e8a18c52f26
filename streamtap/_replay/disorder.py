"""Notices a log whose events are not as they were sent: in reverse order, or each of them twice.

Log viewers export newest first. Read as it stands, such a log gives the right count of tokens in
the wrong order. It is not turned round, as lines with one timestamp often keep their order while
the rest are reversed.

Two handlers, or a program that logs raw and then parsed, write each event twice. With no ids,
nothing would show the doubled words. The copies are not dropped, as a model may well say "ha"
twice. But no server also ends twice in the same words.
"""

from collections.abc import Sequence
from itertools import dropwhile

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


def _ends_too_soon(response: LoggedResponse, item: Item, ahead: Lookahead) -> bool:
    """Whether this item ends what the log has yet to begin.

    A log that was only cut at its head also starts with an ending. But there the next event is of
    another response, and here it is an earlier one of the same:

        a(finish) b(role) b(text)       cut at its head
        a(finish) a(text) a(role)       backwards
    """
    facts, first = item.facts, response.first.facts
    if not (facts.ends or facts.finished) or "surely" in (facts.opens, first.opens):
        return False
    # After tokens, only a missing greeting is a reason to look ahead, and only Chat always greets.
    if response.spoke and (first.opens or not facts.id_may_change):
        return False
    if facts.id is not None and not facts.numbered:
        return _begins_later(item, ahead.naming(facts.id), spoke=response.spoke)
    if response.spoke or first.opens:
        return False
    return _is_followed_by_its_past(item, ahead)


def _begins_later(ending: Item, later: Sequence[Item], *, spoke: bool) -> bool:
    """Whether the later events under an ending's id are the start of what it ends."""
    finished, count = set(ending.facts.finished), ending.facts.count
    own = [item.facts for item in later if finished.intersection(item.facts.choices)]
    own = list(dropwhile(_only_finishes, own))  # some servers say it twice
    if not own:
        return False
    # If it finishes again or counts on, this was Gemini's early finish, or a mock's last reply.
    if any(finished.intersection(facts.finished) for facts in own):
        return False
    if count and (own[-1].count or 0) >= count:
        return False
    if any(facts.opens for facts in own):
        return True
    # `a(finish) a(text) a(usage)`: a token that only strayed is for the verdict to judge.
    if spoke or any(item.counts and not item.facts.choices for item in later):
        return False
    return any(facts.content for facts in own)


def _only_finishes(facts: RoutingFacts) -> bool:
    return bool(facts.finished) and not facts.content


def _is_followed_by_its_past(ending: Item, ahead: Lookahead) -> bool:
    """For an ending with no id to follow: the best evidence that its dialect has decides."""
    facts = ending.facts
    nearby = ahead.nearest(_NEARBY_ITEMS)
    alike = (other.facts for other in nearby if other.dialect == ending.dialect)
    second, third = next(alike, None), next(alike, None)
    if second is None or second.opens or second.ends:
        return False
    if facts.time is not None and second.time not in (None, facts.time):  # Ollama
        return second.time < facts.time
    if facts.numbered:  # Responses
        return facts.position is None or second.position == facts.position - 1
    if second.position is not None and third is not None and third.position is not None:
        return third.position < second.position
    return facts.only_ends or not facts.content


def _lacks_its_start(response: LoggedResponse, item: Item, ahead: Lookahead) -> bool:
    """Whether a response with no opening runs towards one. It need not have an ending."""
    if response.first.facts.opens or item.facts.ends:
        return False
    if response.events:
        return response.spoke and _starts_after_its_text(item, ahead)
    return _greets_last(item, ahead) or _counts_down(item, ahead)


def _starts_after_its_text(item: Item, ahead: Lookahead) -> bool:
    """Messages, backwards: `delta`, then the first `content_block_start`, then `message_start`."""
    facts = item.facts
    if facts.position != 0 or facts.choices or facts.numbered:
        return False
    following = _next_alike(item, ahead)
    return bool(following) and following[0].opens == "surely"


def _greets_last(item: Item, ahead: Lookahead) -> bool:
    """Chat, backwards and with no finish: `a(text) a(text) a(role)`."""
    facts = item.facts
    if facts.id is None or not facts.id_may_change or facts.numbered:
        return False
    later = [other.facts for other in ahead.naming(facts.id)]
    if not later or not facts.content or any(other.finished for other in later):
        return False
    *between, last = later
    return last.opens is not None and not any(other.opens for other in between)


def _counts_down(item: Item, ahead: Lookahead) -> bool:
    """Numbers or times that fall twice in a row. Once can be the start of the next response."""
    facts = item.facts
    if (facts.position, facts.time, facts.count) == (None, None, None):
        return False
    following = _next_alike(item, ahead)[:2]
    if len(following) < 2 or any(other.finished or other.ends for other in following):
        return False
    second, third = following
    return _steps_back(facts, second) and _steps_back(second, third)


def _next_alike(item: Item, ahead: Lookahead) -> list[RoutingFacts]:
    return [
        other.facts
        for other in ahead.nearest(_NEXT_ITEMS)
        if (other.dialect, other.process) == (item.dialect, item.process)
    ]


def _steps_back(one: RoutingFacts, then: RoutingFacts) -> bool:
    if one.trait != then.trait or (one.id != then.id and not one.numbered):
        return False
    if one.position is not None:
        return then.position == one.position - 1
    before, after = one.time or one.count, then.time or then.count
    return before is not None and after is not None and after < before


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
        return any(_are_alike(item, other) for other in ahead.nearest(_ITEMS_TO_A_COPY))


def _are_alike(one: Item, other: Item) -> bool:
    try:
        return one.facts == other.facts and loads(one.event.data) == loads(other.event.data)
    except Unreadable:
        return False
