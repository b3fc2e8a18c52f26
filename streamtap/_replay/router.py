"""Decides which of a log's open responses an event belongs to.

An id that is known decides at once. A new id does not: SGLang has one for each choice, and some
providers change theirs mid-stream. And many events have none. Those are placed by what they say,
and by what comes later in the log. Where that leaves several responses, each of them is doubted.
"""

from collections.abc import Iterable
from itertools import chain

from .items import Item
from .lookahead import Lookahead
from .response import LoggedResponse

_CROWD = 16
_TORN = "responses were written into the middle of each other's events"


class Router:
    def __init__(self, ahead: Lookahead) -> None:
        self._ahead = ahead
        self._open: dict[LoggedResponse, None] = {}
        self._by_id: dict[str, LoggedResponse] = {}
        self._torn: set[str] = set()
        """The ids of responses that were written in pieces, among those of others."""
        self._left_hanging: set[str | None] = set()
        """Dialects with a response that was taken for cut, and could yet go on with no id."""

    def owners(self, item: Item) -> list[LoggedResponse]:
        """None if the item begins a response; several only for damage that could be any one's."""
        facts = item.facts
        if item.glued:
            self._doubt_torn(item)
        known = self._with_the_id_of(item) if facts.id else self._named(facts.parts)
        if known is not None:
            if not known.begins_again(item):
                return [known]
            self.close(known)
            return []
        if item.kind == "done":
            return self._ended_by_done(item)
        able = [response for response in self._open if response.could_take(item)]
        if owner := self._lacking_the_choice(item, able):
            return [owner]
        able = [response for response in able if self._can_go_on_with(response, item)]
        if len(able) > 1 or (able and item.dialect is None):
            able = self._narrow(item, able)
        if item.kind == "damaged" or not able:
            return able
        owner = max(able, key=lambda response: response.heard)
        if len(able) > 1 and _matters(item):
            _doubt(able, item, "responses overlap here, and nothing says whose this event is")
            self._left_hanging.add(owner.dialect)
        elif objection := owner.objection(item):
            owner.doubt(item.line, f"{objection}, so two responses may be mixed")
            self._left_hanging.add(owner.dialect)
        return [owner]

    def begin(self, response: LoggedResponse) -> None:
        """Open a response, and doubt it if it may be a piece of one that went wrong before.

        Say a Messages stream was taken for cut, and text then comes with no `message_start`. That
        may be a response that lost its opening, or the rest of the earlier one.
        """
        first = response.first
        if first.dialect in self._left_hanging and not (first.facts.opens or first.facts.id):
            self._left_hanging.discard(first.dialect)
            response.doubt(first.line, "this may be the rest of an earlier response")
        if self._torn and not any(map(self._ahead.naming, self._torn)):
            self._torn.clear()
        if self._torn:
            response.doubt(first.line, _TORN)
            self._torn.update(filter(None, [first.facts.id]))
        if len(self._open) > _CROWD:  # the log has no terminal events, or is very concurrent
            self._close_silent(other for other in self._open if other.settled)
        for other in self._open:
            if other.shares_process(first):
                other.rival_began = response.began
        self._open[response] = None

    def learn_ids(self, response: LoggedResponse, item: Item) -> None:
        for id in (item.facts.id, *item.facts.parts):
            if id is not None and id not in response.ids:
                response.ids.add(id)
                self._by_id[id] = response

    def close(self, response: LoggedResponse) -> None:
        response.close()
        self._open.pop(response, None)
        for id in response.ids:
            if self._by_id.get(id) is response:
                del self._by_id[id]

    def is_alone(self, response: LoggedResponse) -> bool:
        return len(self._open) == 1 and response in self._open

    def doubt_named(self, item: Item, why: str) -> None:
        """Doubt the open response, if any, whose id is in an item that cannot be read."""
        if (response := self._by_id.get(item.facts.id or "")) is not None:
            response.doubt(item.line, why)

    def interrupt(self) -> None:
        """Another HTTP response begins."""
        self._close_silent(self._open)

    def _doubt_torn(self, item: Item) -> None:
        """Unless a cut file was joined to the next, streams were written in blocks, side by side.

        The head of one's event and the tail of another's can then make a sound event with the
        wrong token, and every count still agrees. So nothing that runs meanwhile is believed.
        """
        ids = (id for response in self._open for id in response.first_under)
        if any(map(self._goes_on, filter(None, chain([item.facts.id], ids)))):
            _doubt(list(self._open), item, _TORN)
            self._torn.update(id for response in self._open for id in response.first_under)
            self._torn.update(filter(None, [item.facts.id]))

    def _goes_on(self, id: str) -> bool:
        known = self._by_id.get(id)
        return bool(self._ahead.naming(id)) if known is None else self._speaks_again(known)

    def _close_silent(self, responses: Iterable[LoggedResponse]) -> None:
        for response in [r for r in responses if not self._speaks_again(r)]:
            self.close(response)

    def _with_the_id_of(self, item: Item) -> LoggedResponse | None:
        if (known := self._by_id.get(item.facts.id or "")) is not None:
            return known
        # Its line may say more, or less, of who wrote it than the response's first line did.
        others = (r for r in self._open if r.first.process != item.process)
        alike = [r for r in others if r.first.servers_id == item.servers_id]
        return next((r for r in alike if r.shares_process(item)), None)

    def _named(self, ids: Iterable[str | None]) -> LoggedResponse | None:
        return next((self._by_id[id] for id in ids if id in self._by_id), None)

    def _speaks_again(self, response: LoggedResponse) -> bool:
        """Whether the log has more under one of this response's ids, other than a second copy."""
        return any(
            (later := self._ahead.naming(id))
            and hash(later[0].event.data) != response.first_under[id]
            and not response.begins_again(later[0])
            for id in set(response.choice_ids.values())
        )

    def _is_overtaken(self, response: LoggedResponse) -> bool:
        """Whether another has begun since this one was last heard, as happens after a cut."""
        return response.heard < response.rival_began

    def _is_alive(self, response: LoggedResponse) -> bool:
        return not self._is_overtaken(response) or self._speaks_again(response)

    def _ended_by_done(self, item: Item) -> list[LoggedResponse]:
        """`[DONE]` names nobody, so it goes to the response that is likeliest to be over.

        That is one with nothing more to come; of several, the latest that has finished. A response
        that was cut and overtaken gets none: the next one's `[DONE]` would make it look complete.
        """
        own = (r for r in self._open if r.shares_process(item))
        beside = (r for r in own if item.asked is None or r.lies_beside(item))
        latest_first = sorted(beside, key=lambda response: -response.heard)
        if len(latest_first) > 1:
            latest_first = [r for r in latest_first if not self._speaks_again(r)]
        able = [r for r in latest_first if r.settled or not self._is_overtaken(r)]
        return sorted(able, key=lambda r: (self._is_overtaken(r), not r.settled))[:1]

    def _lacking_the_choice(self, item: Item, able: list[LoggedResponse]) -> LoggedResponse | None:
        """The response to which this event adds a choice, perhaps under an id of its own.

        With `n=2`, SGLang sends choice 0 under the id `a` and choice 1 under `b`. So a new id with
        index 1 joins a response that has only index 0, unless that id later speaks for index 0
        too, or the response has shown that all its choices share one id.
        """
        facts = item.facts
        if facts.listed_as_choices and item.array and able:
            return able[-1]
        if not facts.choices or (facts.ends and facts.opens):
            return None
        able = [r for r in able if r.choices and r.choices.isdisjoint(facts.choices)]
        if able and facts.id is not None:
            later = (other.facts for other in self._ahead.naming(facts.id))
            if any(other.content and set(other.choices) - set(facts.choices) for other in later):
                return None  # this id speaks for other choices too, so it is a whole response's
            able = [r for r in able if len(set(r.choice_ids.values())) >= len(r.choices)]
            able = [r for r in able if len(r.first.facts.id or "") == len(facts.id)] or able
        able = [response for response in able if self._is_alive(response)]
        if len(able) > 1:
            _doubt(able, item, "a choice begins here that could be of more than one response")
        return able[-1] if able else None

    def _can_go_on_with(self, response: LoggedResponse, item: Item) -> bool:
        """Whether an event with no known id could be this response's next.

        Not if it opens a response, nor if it adds to a choice that has finished or failed. Under a
        new id it can only in a dialect whose ids may change, and if the old id is not heard again:
        `a a b b` is one response, but `a b a b` is two. Usage and keep-alives fit any response.
        """
        facts = item.facts
        if response.dialect is None and not response.ids:  # it has no payload of its own yet
            trouble = response.first.kind != "payload"
            return not response.failed and not (trouble and facts.opens and response.began > 1)
        if not (response.spoke or response.ids or response.first.facts.opens):
            return True
        greets_again = response.last.facts.opens and (facts.content or response.spoke)
        if facts.opens == "surely" or (facts.opens and response.choices and not greets_again):
            return False
        if not (
            facts.content or (facts.id and (facts.finished or self._has_content_ahead(facts.id)))
        ):
            return True
        has_finished = facts.choices and response.finished.issuperset(facts.choices)
        resumes = facts.id is None and response.goes_on_after_finish(item)
        if response.failed or (has_finished and not resumes):
            return False
        if facts.id is None or not response.ids:
            return True
        changes = facts.id_may_change and not self._is_overtaken(response)
        return changes and not self._speaks_again(response)

    def _has_content_ahead(self, id: str) -> bool:
        return any(item.facts.content for item in self._ahead.naming(id))

    def _narrow(self, item: Item, able: list[LoggedResponse]) -> list[LoggedResponse]:
        """Rule out responses by what the event is, and by what comes later.

        An error goes to a response that says no more, and usage to one that has finished. Event
        number 8 goes to the response whose last was 7. What is left may still be several.
        """
        facts = item.facts
        if all(response.doubted for response in able):
            return able
        if item.kind == "payload" and not (facts.ends and facts.numbered):
            able = [response for response in able if not response.failed] or able
        if item.dialect is None or not (facts.content or facts.ends or facts.numbered):
            if item.kind == "error" and len(able) > 1:
                silent = _next_in_turn(item, able) or [r for r in able if not self._speaks_again(r)]
                return [r for r in silent if not self._is_overtaken(r)] or silent or able
            able = [r for r in able if self._is_alive(r) or (item.counts and r.settled)]
            return (item.counts and [r for r in able if r.settled]) or able
        # Responses lists its items in its last event, the only one with both kinds of id.
        listing = chain.from_iterable(map(self._ahead.naming, facts.parts))
        if (lister := self._named(other.facts.id for other in listing)) in able:
            return [lister]
        return _next_in_turn(item, able) or self._without_the_cut(item, able)

    def _without_the_cut(self, item: Item, able: list[LoggedResponse]) -> list[LoggedResponse]:
        """The newest response, if the log reads as one after another from here on.

        Two Messages streams are open, and a delta comes with no id. Either the first was cut, or
        the two overlap. If they overlap, the rest of the log has more endings than the second and
        its successors account for, so only then are both doubted.
        """
        *older, newest = able
        if not older or any(r.heard > newest.began or self._speaks_again(r) for r in older):
            return able
        if _overlap(newest, chain([item], self._ahead.upcoming())):
            return able
        for response in older:
            self._left_hanging.update([] if response.settled else [response.dialect])
            self.close(response)
        return [newest]


def _next_in_turn(item: Item, able: list[LoggedResponse]) -> list[LoggedResponse]:
    """The one response whose numbering the item continues, if there is just one."""
    position = item.facts.position if item.facts.numbered else None
    due = [r for r in able if position is not None and r.position == position - 1]
    return due if len(due) == 1 else []


def _overlap(newest: LoggedResponse, items: Iterable[Item]) -> bool:
    """Whether more goes on in these items than `newest` and later responses can account for."""
    running, position, alone = 1, newest.position, True
    for item in items:
        facts = item.facts
        if (item.kind != "done" and item.dialect != newest.dialect) or not newest.shares_process(
            item
        ):
            continue
        if facts.opens and not any(facts.choices):
            if not running:
                return False
            running, alone = running + 1, False
        elif not running:
            if item.kind != "done":
                return True
            continue
        if alone and facts.position is not None and not any(facts.choices):
            if position is not None and facts.position <= position:
                return True
            position = facts.position
        running -= facts.ends or (item.kind == "done" and bool(newest.choices))
    return False


def _matters(item: Item) -> bool:
    """False for a keep-alive or the like, which does no harm in the wrong response."""
    facts = item.facts
    return (
        item.kind == "error" or item.counts or facts.content or facts.ends or bool(facts.finished)
    )


def _doubt(responses: list[LoggedResponse], item: Item, why: str) -> None:
    for response in responses:
        response.doubt(item.line, why)
