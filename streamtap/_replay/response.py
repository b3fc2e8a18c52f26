"""One response of a log, while its events are being gathered.

It keeps what its events have shown so far, and answers the router's questions about the next. In
the cases below, a letter is an event's id.
"""

from .._core.deltas import JSON_EVENT, Event
from .._core.findings import LOG_AMBIGUOUS
from .._core.record import Record
from ..stages._hosted import HostedCapture
from .authors import may_be_the_same
from .items import Item


class LoggedResponse:
    def __init__(self, capture: HostedCapture, first: Item, name: str, began: int) -> None:
        self._capture: HostedCapture | None = capture
        self._name = name
        self._record: Record | None = None
        self.line = first.line
        self.first = self.last = first
        self.began = self.heard = began
        """How far into the log its first and its latest event were."""
        self.rival_began = 0
        """How far into the log the latest response from the same process began."""
        self.events = self.damaged = 0
        self.dialect: str | None = None
        self.trait: str | int | None = None
        self.ids: set[str] = set()
        """Its own, and its parts'."""
        self.first_under: dict[str, int] = {}
        """A hash of the first event under each id, by which a second copy is known."""
        self._times_named = 0
        self.choice_ids: dict[int | None, str] = {}
        """The latest id that each choice came under."""
        self.choices: set[int] = set()
        self.finished: set[int] = set()
        self.position: int | None = None
        self.spoke = self.failed = self.doubted = False

    @property
    def ended(self) -> bool:
        return self._capture is None or self._capture.record is not None

    @property
    def settled(self) -> bool:
        """It has no more to say, though usage or a terminal event may still come."""
        return self.failed or (bool(self.choices) and self.choices <= self.finished)

    @property
    def is_overtaken(self) -> bool:
        """Another has begun since this one was last heard, as happens after a cut."""
        return self.heard < self.rival_began

    def take(self, item: Item, at: int) -> None:
        self.learn(item, at)
        if self._capture is not None:
            self._capture.feed_events([item.event])

    def take_run(self, events: list[Event], start: int) -> int:
        """Read events from `start` while they are only more of its tokens. Return where not."""
        if self._capture is None:
            return start
        stop = self._capture.feed_run(events, start)
        self.events += max(stop - start - 1, 0)  # the caller gives the last to `learn`
        return stop

    def learn(self, item: Item, at: int) -> None:
        """Keep what an item of this response shows. It lies `at` so many bytes into the log."""
        facts = item.facts
        self.heard = at
        self.events += 1
        self.damaged += item.kind == "damaged"
        self.failed |= item.kind == "error"
        if item.kind == "payload":
            self._learn_from_payload(item)
        if facts.position is not None:
            self.position = facts.position
        if facts.id is not None:
            self._times_named += 1
            if facts.id not in self.first_under:
                self.first_under[facts.id] = hash(item.event.data)
            self.choice_ids.update(dict.fromkeys(facts.choices or (None,), facts.id))

    def _learn_from_payload(self, item: Item) -> None:
        facts = item.facts
        self.last = item
        self.spoke |= facts.content
        self.dialect = self.dialect or item.dialect
        if self.trait is None:
            self.trait = facts.trait
        self.choices.update(facts.choices)
        if facts.may_finish_twice and facts.content:
            self.finished.difference_update(facts.choices)
        self.finished.update(facts.finished)

    # Could an item be this response's at all?

    def could_take(self, item: Item) -> bool:
        """Not if it is of another dialect, another model, or another part of the log."""
        if _differ(item.dialect, self.dialect) or _differ(item.facts.trait, self.trait):
            return False
        return self.lies_beside(item)

    def lies_beside(self, item: Item) -> bool:
        """Whether the item is in the same JSON array, from the same process and request."""
        if item.array != self.first.array or not self.shares_process(item):
            return False
        # Some programs log the request with the first chunk only.
        if item.asked is None or self.first.asked is None:
            return True
        return item.asked.request == self.first.asked.request

    def shares_process(self, item: Item) -> bool:
        return may_be_the_same(item.process, self.first.process)

    def lacks(self, choices: tuple[int, ...]) -> bool:
        """Whether it has choices, and none of these."""
        return bool(self.choices) and self.choices.isdisjoint(choices)

    # An item with no id, or a new one

    def could_begin_with(self, item: Item) -> bool:
        """For a response with no payload of its own yet: whether this may be its first.

        Damage before an opening is the tail of an earlier response, and must not cost the one
        that opens. At the very start of a log there is no earlier one.
        """
        if self.failed:
            return False
        is_a_tail = self.first.kind != "payload" and self.began > 1
        return not (is_a_tail and item.facts.opens)

    def is_followed_by_opening(self, item: Item) -> bool:
        """Whether the item opens another response.

        A role does, unless the chunk before had one too: some servers put it on every chunk.
        """
        facts = item.facts
        if facts.opens != "unless_repeated":
            return facts.opens == "surely"
        greets_every_time = self.last.facts.opens and (facts.content or self.spoke)
        return bool(self.choices) and not greets_every_time

    def has_finished_before(self, item: Item) -> bool:
        """Whether the item would add to a response that failed, or to choices that are over."""
        facts = item.facts
        if self.failed:
            return True
        if not facts.choices or not self.finished.issuperset(facts.choices):
            return False
        return facts.id is not None or not self._goes_on_after_finish(item)

    def objection(self, item: Item) -> str | None:
        """Why an item that can only be this response's still does not look like it."""
        facts, first_time = item.facts, self.first.facts.time
        if facts.most_events is not None and self.events > facts.most_events + 1:
            return "there are more events than tokens"
        if _is_clearly_before(first_time, facts.began_at):
            return "some events are older than the request"
        if _is_clearly_before(facts.time, first_time):
            return "the time goes backwards"
        if facts.numbered:  # a gap in those numbers is for the dialect to report
            kept_one_id = len(self.first_under) == 1 and self._times_named > 1
            return "the response's id changes" if kept_one_id and facts.id is not None else None
        if facts.position is None or self.position is None or len(self.choices) > 1:
            return None
        return "the numbering starts again" if facts.position <= self.position else None

    # An item with this response's id

    def begins_again(self, item: Item) -> bool:
        """Whether an item with this response's id starts another.

        A log that was saved twice has an id twice, and a mock gives one id to all its replies.
        """
        facts = item.facts
        if not self.lies_beside(item) or (self.settled and item.is_whole_reply):
            return True
        if item.event.data == self.first.event.data:
            return self._starts_over(item)
        if facts.opens == "surely":
            return self.first.facts.opens is not None
        if not facts.choices or not self.choices.issuperset(facts.choices):
            return False
        if self.settled and facts.content:
            return self._is_text_of_the_next(item)
        # `a(role) a(text) a(role)`. A role beside text, or on every chunk, shows nothing.
        only_greets = facts.opens and not (facts.content or facts.finished or item.counts)
        return bool(only_greets) and self.spoke and self.last.facts.opens is None

    def _starts_over(self, copy: Item) -> bool:
        """For a copy of the first event. In `a("ha") a("ha")` the model only repeats itself."""
        if self.settled:
            return True
        if copy.facts.numbered:
            return False  # an event that was sent twice, which the dialect knows by its number
        return copy.facts.opens is not None and self.last.facts.opens is None

    def _is_text_of_the_next(self, item: Item) -> bool:
        """For `a(finish) a(text)`. In a stream with a terminal event to come, it is a stray."""
        facts = item.facts
        if facts.may_finish_twice:
            return not self._goes_on_after_finish(item)
        if facts.finish_is_last:
            return True
        return item.event.event == JSON_EVENT and not facts.id_may_change

    def _goes_on_after_finish(self, item: Item) -> bool:
        """Gemini may. But a mock gives one id to all its replies, whose counts then start again."""
        facts, count_before = item.facts, self.last.facts.count
        if not facts.may_finish_twice:
            return False
        if facts.count and count_before and facts.count < count_before:
            return False
        is_unstreamed = item.event.event == JSON_EVENT and not item.array and self.events == 1
        return not (is_unstreamed and facts.finished)

    # Its record

    def doubt(self, line: int, why: str) -> None:
        if not self.doubted and self._capture is not None:
            self._capture.add_fault(LOG_AMBIGUOUS.fault(f"{self._name}, line {line}: {why}"))
        self.doubted = True

    def close(self) -> Record:
        if self._capture is not None:
            self._record, self._capture = self._capture.close(), None
        assert self._record is not None
        return self._record


def _differ(one: object, other: object) -> bool:
    """What is not known differs from nothing."""
    return one is not None and other is not None and one != other


def _is_clearly_before(time: float | None, other: float | None) -> bool:
    """By more than a second, as servers round their times."""
    return time is not None and other is not None and time < other - 1
