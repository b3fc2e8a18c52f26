"""Notices a log that runs backwards, as log viewers export them: newest first.

Read as it stands, such a log gives the right count of tokens in the wrong order. It is not turned
round, as lines with one timestamp often keep their order while the rest are reversed.
"""

from collections.abc import Sequence
from itertools import dropwhile, islice, pairwise

from .._wire.dialects.cues import Cues
from .items import Item
from .lookahead import Lookahead
from .response import LoggedResponse

_NEARBY_ITEMS = 64
_NEXT_ITEMS = 6


def runs_backwards(response: LoggedResponse, item: Item, ahead: Lookahead) -> bool:
    """Whether this payload, which the response is about to take, shows that the log does."""
    return _ends_too_soon(response, item, ahead) or _lacks_its_start(response, item, ahead)


def _lacks_its_start(response: LoggedResponse, item: Item, ahead: Lookahead) -> bool:
    """Whether a response with no opening runs towards one. It need not have an ending."""
    cues = item.cues
    if response.first.cues.opens or cues.ends:
        return False
    if response.events:  # Messages: the first block starts after its text, and then the message
        starts = cues.position == 0 and response.spoke and not (cues.choices or cues.numbered)
        return starts and [c.opens for c in _next_alike(item, ahead)[:1]] == ["surely"]
    if cues.id is not None and cues.id_may_change and not cues.numbered:  # Chat greets last
        later = [other.cues for other in ahead.naming(cues.id)]
        if later and cues.content and not any(c.finished for c in later):
            return [c.opens is not None for c in later] == [False] * (len(later) - 1) + [True]
    if cues.position is None and cues.time is None and cues.count is None:
        return False
    # One step back can be the start of the next response, so it takes two.
    following = _next_alike(item, ahead)[:2]
    if len(following) < 2 or any(c.finished or c.ends for c in following):
        return False
    return all(_steps_back(*step) for step in pairwise([cues, *following]))


def _next_alike(item: Item, ahead: Lookahead) -> list[Cues]:
    nearby = islice(ahead.upcoming(_NEXT_ITEMS), _NEXT_ITEMS)
    return [o.cues for o in nearby if (o.dialect, o.process) == (item.dialect, item.process)]


def _steps_back(one: Cues, then: Cues) -> bool:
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
    cues = item.cues
    if not (cues.ends or cues.finished) or "surely" in (cues.opens, response.first.cues.opens):
        return False
    # After tokens, only a missing greeting is a reason to look ahead, and only Chat always greets.
    if response.spoke and (response.first.cues.opens or not cues.id_may_change):
        return False
    if cues.id is not None and not cues.numbered:
        return _begins_later(item, ahead.naming(cues.id), spoke=response.spoke)
    nearby = islice(ahead.upcoming(_NEARBY_ITEMS), _NEARBY_ITEMS)
    alike = (other.cues for other in nearby if other.dialect == item.dialect)
    following, third = next(alike, None), next(alike, None)
    if response.spoke or response.first.cues.opens or following is None:
        return False
    if following.opens or following.ends:
        return False
    if cues.time is not None and following.time not in (None, cues.time):
        return following.time < cues.time
    if cues.numbered:
        return cues.position is None or following.position == cues.position - 1
    if following.position is not None and third is not None and third.position is not None:
        return third.position < following.position
    return cues.only_ends or not cues.content


def _begins_later(ending: Item, later: Sequence[Item], *, spoke: bool) -> bool:
    """Whether the later events under an ending's id are the start of what it ends."""
    finished, count = set(ending.cues.finished), ending.cues.count
    own = [item.cues for item in later if finished.intersection(item.cues.choices)]
    own = list(dropwhile(lambda cues: cues.finished and not cues.content, own))  # said twice
    # If it finishes again or counts on, this was Gemini's early finish, or a mock's last reply.
    if any(finished.intersection(cues.finished) for cues in own):
        return False
    if not own or (count and (own[-1].count or 0) >= count):
        return False
    # A token that only strayed past the finish is for the verdict to judge.
    strayed = spoke or any(item.counts and not item.cues.choices for item in later)
    return any(cues.opens or (cues.content and not strayed) for cues in own)
