"""Decides which of a log's open responses an event belongs to.

An id that is known decides at once. A new id does not, and many events have none. Below, a letter
is an event's id, a digit is its choice, and a dot is an event with no id:

    a a b b         one response, from a provider that changes its id mid-stream
    a b a b         two responses, as the old id is heard again
    a0 b1 a0 b1     one response: SGLang gives each choice an id of its own
    a . . b . .     Messages: `a` was cut, or the two overlap. Only the endings to come can tell.

So such an event is placed in three steps. Does it add a choice to some response? If not, which
responses could go on with it? Which of those does the rest of the log rule out? Where that leaves
several, each of them is doubted, and none will be exact.
"""

from collections.abc import Iterable
from itertools import chain

from .._wire.dialects.routing import RoutingFacts
from .items import Item
from .lookahead import Lookahead
from .response import LoggedResponse

Responses = list[LoggedResponse]

_CROWD = 16
_TORN = "responses were written into the middle of each other's events"


class Router:
    def __init__(self, ahead: Lookahead) -> None:
        self._ahead = ahead
        self._open: dict[LoggedResponse, None] = {}
        """Oldest first, as is every list of responses that is made from it."""
        self._by_id: dict[str, LoggedResponse] = {}
        self._torn: set[str] = set()
        """The ids of responses that were written in pieces, among those of others."""
        self._left_hanging: set[str | None] = set()
        """Dialects with a response that was taken for cut, and could yet go on with no id."""

    def owners(self, item: Item) -> Responses:
        """The responses to give an item to.

        There is none if it begins a response, and several only for damage that could be any one's.
        """
        if item.glued:
            self._doubt_torn(item)
        if (known := self._known_by_id(item)) is not None:
            if known.begins_again(item):
                self.close(known)
                return []
            return [known]
        if item.kind == "done":
            return self._ended_by_done(item)

        able = [response for response in self._open if response.could_take(item)]
        if owner := self._lacking_the_choice(item, able):
            return [owner]
        able = [response for response in able if self._can_go_on_with(response, item)]
        # Even a lone response may be ruled out for an item of no dialect, such as damage.
        if len(able) > 1 or (able and item.dialect is None):
            able = self._narrow(item, able)
        if item.kind == "damaged" or not able:
            return able
        return [self._choose(item, able)]

    def _choose(self, item: Item, able: Responses) -> LoggedResponse:
        """The one that was heard last. If that is a guess, the records will say so."""
        owner = max(able, key=lambda response: response.heard)
        if len(able) > 1 and _matters(item):
            _doubt(able, item, "responses overlap here, and nothing says whose this event is")
            self._left_hanging.add(owner.dialect)
        elif objection := owner.objection(item):
            owner.doubt(item.line, f"{objection}, so two responses may be mixed")
            self._left_hanging.add(owner.dialect)
        return owner

    # Which responses are open

    def begin(self, response: LoggedResponse) -> None:
        """Open a response, and doubt it if it may be a piece of one that went wrong before."""
        self._doubt_if_a_remainder(response)
        self._doubt_if_among_torn(response)
        if len(self._open) > _CROWD:  # the log has no terminal events, or is very concurrent
            self._close_silent(other for other in self._open if other.settled)
        for other in self._open:
            if other.shares_process(response.first):
                other.rival_began = response.began
        self._open[response] = None

    def learn_ids(self, response: LoggedResponse, item: Item) -> None:
        """From now on, this item's ids name the response that took it."""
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

    def interrupt(self) -> None:
        """Another HTTP response begins, which ends all that have no more to come."""
        self._close_silent(self._open)

    def is_alone(self, response: LoggedResponse) -> bool:
        return len(self._open) == 1 and response in self._open

    def _close_silent(self, responses: Iterable[LoggedResponse]) -> None:
        for response in list(responses):
            if not self._speaks_again(response):
                self.close(response)

    # What is doubted

    def doubt_named(self, item: Item, why: str) -> None:
        """Doubt the open response, if any, whose id is in an item that cannot be read."""
        if (response := self._named([item.facts.id])) is not None:
            response.doubt(item.line, why)

    def _doubt_if_a_remainder(self, response: LoggedResponse) -> None:
        """Say a Messages stream was taken for cut, and text then comes with no `message_start`.

        That may be a response that lost its opening, or the rest of the earlier one.
        """
        first = response.first
        is_headless = not (first.facts.opens or first.facts.id)
        if is_headless and first.dialect in self._left_hanging:
            self._left_hanging.discard(first.dialect)
            response.doubt(first.line, "this may be the rest of an earlier response")

    def _doubt_torn(self, glued: Item) -> None:
        """Deal with an event that begins inside another: `data: {"id":"a","cdata: {"id":"b",...`.

        If nothing that was running is heard again, a cut file was only joined to the next.
        Otherwise streams were written in blocks, side by side. The head of one's event and the
        tail of another's can then make a sound event with the wrong token, and every count still
        agrees. So nothing that runs meanwhile is believed.
        """
        running = [id for response in self._open for id in response.first_under]
        if glued.facts.id:
            running.append(glued.facts.id)
        if any(map(self._id_goes_on, running)):
            _doubt(list(self._open), glued, _TORN)
            self._torn.update(running)

    def _doubt_if_among_torn(self, response: LoggedResponse) -> None:
        """A response that begins while a torn one goes on is written in blocks as well."""
        if not any(map(self._ahead.naming, self._torn)):
            self._torn.clear()
            return
        response.doubt(response.line, _TORN)
        if id := response.first.facts.id:
            self._torn.add(id)

    # What the rest of the log shows

    def _speaks_again(self, response: LoggedResponse) -> bool:
        """Whether the log has more of this response, under one of its latest ids.

        A file that was saved twice has the id again too, but begins with the same event.
        """
        for id in set(response.choice_ids.values()):
            if not (later := self._ahead.naming(id)):
                continue
            is_a_copy = hash(later[0].event.data) == response.first_under[id]
            if not is_a_copy and not response.begins_again(later[0]):
                return True
        return False

    def _id_goes_on(self, id: str) -> bool:
        if (known := self._by_id.get(id)) is not None:
            return self._speaks_again(known)
        return bool(self._ahead.naming(id))

    def _is_alive(self, response: LoggedResponse) -> bool:
        return not response.is_overtaken or self._speaks_again(response)

    # An event with an id that is known

    def _known_by_id(self, item: Item) -> LoggedResponse | None:
        if not item.facts.id:
            return self._named(item.facts.parts)  # a Responses delta names only its item
        if (known := self._by_id.get(item.facts.id)) is not None:
            return known
        # An id includes who logged it, and a program may put its request's id on some lines only.
        for response in self._open:
            first = response.first
            same_id = first.process != item.process and first.servers_id == item.servers_id
            if same_id and response.shares_process(item):
                return response
        return None

    def _named(self, ids: Iterable[str | None]) -> LoggedResponse | None:
        for id in ids:
            if id is not None and id in self._by_id:
                return self._by_id[id]
        return None

    def _ended_by_done(self, done: Item) -> Responses:
        """`[DONE]` names nobody, so it goes to the response that is likeliest to be over.

        a b a(finish) [DONE] b      to `a`, as `b` has more to come
        a b b(finish) [DONE]        to `b`
        a b b(finish) [DONE] [DONE] never to `a`: it was cut, and this would make it look whole
        """
        able = [response for response in self._open if response.shares_process(done)]
        if done.asked is not None:
            able = [response for response in able if response.lies_beside(done)]
        if len(able) > 1:
            able = [response for response in able if not self._speaks_again(response)]
        able = [response for response in able if response.settled or not response.is_overtaken]
        if not able:
            return []
        return [max(able, key=lambda r: (not r.is_overtaken, r.settled, r.heard))]

    # Step 1: an event that adds a choice

    def _lacking_the_choice(self, item: Item, able: Responses) -> LoggedResponse | None:
        """The response to which this event adds a choice, perhaps under an id of its own.

        With `n=2`, SGLang sends `a0 b1 a0 b1`. So `b1` joins a response that has only choice 0.
        """
        facts = item.facts
        if facts.listed_as_choices and item.array and able:
            return able[-1]
        if not facts.choices or item.is_whole_reply:
            return None
        able = [response for response in able if response.lacks(facts.choices)]
        if able and facts.id is not None:
            able = self._with_an_id_for_each_choice(facts.id, facts.choices, able)
        able = [response for response in able if self._is_alive(response)]
        if len(able) > 1:
            _doubt(able, item, "a choice begins here that could be of more than one response")
        return able[-1] if able else None

    def _with_an_id_for_each_choice(
        self, id: str, choices: tuple[int, ...], able: Responses
    ) -> Responses:
        """Those that a choice could join under a new id."""
        # `a0 b1 b0`: this id speaks for other choices too, so it is a whole response's.
        for later in self._ahead.naming(id):
            if later.facts.content and not set(choices).issuperset(later.facts.choices):
                return []
        # `a0 a1 b2`: `a` has shown that its choices share one id.
        able = [r for r in able if len(set(r.choice_ids.values())) >= len(r.choices)]
        # One server's ids are all as long, which tells it from another's in the same log.
        alike = [r for r in able if len(r.first.facts.id or "") == len(id)]
        return alike or able

    # Step 2: which responses could go on with it

    def _can_go_on_with(self, response: LoggedResponse, item: Item) -> bool:
        """Whether an event with no known id could be this response's next."""
        facts = item.facts
        if response.dialect is None and not response.ids:
            return response.could_begin_with(item)
        if not (response.spoke or response.ids or response.first.facts.opens):
            return True  # it has only had the likes of a ping
        if response.is_followed_by_opening(item):
            return False
        if not self._adds_to_a_reply(facts):
            return True  # usage and keep-alives fit any response
        if response.has_finished_before(item):
            return False
        if facts.id is None or not response.ids:
            return True
        # A new id: `a a b b` is one response, but `a b a b` is two.
        if not facts.id_may_change or response.is_overtaken:
            return False
        return not self._speaks_again(response)

    def _adds_to_a_reply(self, facts: RoutingFacts) -> bool:
        """An empty event does too, if it is the first of an id under which text follows."""
        if facts.content:
            return True
        if not facts.id:
            return False
        if facts.finished:
            return True
        return any(later.facts.content for later in self._ahead.naming(facts.id))

    # Step 3: which of those are ruled out

    def _narrow(self, item: Item, able: Responses) -> Responses:
        """Rule out responses by what the event is, and by what comes later. Several may be left."""
        facts = item.facts
        if all(response.doubted for response in able):
            return able  # nothing is left to save
        # Responses follows an error with a last event of its own. Nothing else comes after one.
        if item.kind == "payload" and not (facts.ends and facts.numbered):
            able = [response for response in able if not response.failed] or able
        if item.dialect is not None and (facts.content or facts.ends or facts.numbered):
            return self._narrow_for_a_step(item, able)
        if item.kind == "error" and len(able) > 1:
            return self._narrow_for_an_error(item, able)
        return self._narrow_for_the_rest(item, able)

    def _narrow_for_a_step(self, item: Item, able: Responses) -> Responses:
        # A Responses delta names only its item. The last event lists those, with the response's id.
        for part in item.facts.parts:
            lister = self._named(later.facts.id for later in self._ahead.naming(part))
            if lister in able:
                return [lister]
            if lister is not None:
                break
        return _next_in_turn(item, able) or self._without_the_cut(item, able)

    def _narrow_for_an_error(self, error: Item, able: Responses) -> Responses:
        """In `a b error b` it is `a`'s, as a response says no more after its error."""
        silent = _next_in_turn(error, able)
        if not silent:
            silent = [response for response in able if not self._speaks_again(response)]
        latest = [response for response in silent if not response.is_overtaken]
        return latest or silent or able

    def _narrow_for_the_rest(self, item: Item, able: Responses) -> Responses:
        """Usage goes to a response that has finished, and all else to any that was not cut."""
        if item.counts and (settled := [response for response in able if response.settled]):
            return settled
        return [response for response in able if self._is_alive(response)]

    def _without_the_cut(self, item: Item, able: Responses) -> Responses:
        """The newest response alone, if the log reads as one after another from here on.

        Two Messages streams are open, and a delta comes with no id:

            a . b . . stop              one ending: `a` was cut, and is closed here
            a . b . . stop . stop       two: they overlap, and both are left to be doubted
        """
        *older, newest = able
        if not older:
            return able
        for response in older:
            if response.heard > newest.began or self._speaks_again(response):
                return able
        if _overlap(newest, chain([item], self._ahead.upcoming())):
            return able
        for response in older:
            if not response.settled:
                self._left_hanging.add(response.dialect)
            self.close(response)
        return [newest]


def _next_in_turn(item: Item, able: Responses) -> Responses:
    """Event number 8 goes to the response whose last was 7, if there is just one."""
    position = item.facts.position
    if position is None or not item.facts.numbered:
        return []
    due = [response for response in able if response.position == position - 1]
    return due if len(due) == 1 else []


def _overlap(newest: LoggedResponse, items: Iterable[Item]) -> bool:
    """Whether more goes on in these items than `newest` and later responses can account for.

    It counts the responses that are running: one more at each opening, one fewer at each ending.
    """
    running, position, alone = 1, newest.position, True
    for item in items:
        facts, is_done = item.facts, item.kind == "done"
        if not (is_done or item.dialect == newest.dialect) or not newest.shares_process(item):
            continue
        of_first_choice = not any(facts.choices)
        if facts.opens and of_first_choice:
            if not running:
                return False  # all have ended, and the next begins cleanly
            running, alone = running + 1, False
        elif not running:
            if is_done:
                continue  # gateways add one after any dialect's ending
            return True  # all have ended, so this is an older one's
        if alone and of_first_choice and facts.position is not None:
            if position is not None and facts.position <= position:
                return True  # one response does not come to the same place twice
            position = facts.position
        if facts.ends or (is_done and newest.choices):
            running -= 1
    return False


def _matters(item: Item) -> bool:
    """False for a keep-alive or the like, which does no harm in the wrong response."""
    facts = item.facts
    return item.kind == "error" or any((item.counts, facts.content, facts.ends, facts.finished))


def _doubt(responses: Responses, item: Item, why: str) -> None:
    for response in responses:
        response.doubt(item.line, why)
