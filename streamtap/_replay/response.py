"""One response of a log, while its events are being gathered."""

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

    def take(self, item: Item, at: int) -> None:
        self.learn(item, at)
        if self._capture is not None:
            self._capture.feed_events([item.event])

    def take_run(self, events: list[Event], start: int) -> int:
        """Read events from `start` while they are only more of its tokens. Return where not."""
        stop = start if self._capture is None else self._capture.feed_run(events, start)
        self.events += max(stop - start - 1, 0)  # the caller gives the last to `learn`
        return stop

    def learn(self, item: Item, at: int) -> None:
        facts = item.facts
        self.heard = at
        self.events += 1
        if item.kind == "payload":
            self.last = item
            self.spoke |= facts.content
            self.dialect = self.dialect or item.dialect
            self.trait = facts.trait if self.trait is None else self.trait
            self.choices.update(facts.choices)
            if facts.may_finish_twice and facts.content:
                self.finished.difference_update(facts.choices)
            self.finished.update(facts.finished)
        self.position = self.position if facts.position is None else facts.position
        self.damaged += item.kind == "damaged"
        self.failed |= item.kind == "error"
        if facts.id is not None:
            self._times_named += 1
            if facts.id not in self.first_under:
                self.first_under[facts.id] = hash(item.event.data)
            self.choice_ids.update(dict.fromkeys(facts.choices or (None,), facts.id))

    def could_take(self, item: Item) -> bool:
        trait = item.facts.trait
        same_dialect = item.dialect in (None, self.dialect) or self.dialect is None
        same_trait = trait in (None, self.trait) or self.trait is None
        return same_dialect and same_trait and self.lies_beside(item)

    def lies_beside(self, item: Item) -> bool:
        """Whether the item is in the same JSON array, from the same process and request."""
        if item.array != self.first.array or not self.shares_process(item):
            return False
        # Some programs log the request with the first chunk only.
        return item.asked is None or item.asked is self.first.asked or self._was_asked(item)

    def shares_process(self, item: Item) -> bool:
        return may_be_the_same(item.process, self.first.process)

    def _was_asked(self, item: Item) -> bool:
        asked = self.first.asked
        return asked is None or (item.asked is not None and asked.request == item.asked.request)

    def begins_again(self, item: Item) -> bool:
        """Whether an item with this response's id starts another, as saved twice or by a mock.

        It does if it repeats the first event, opens a response, or says more after the finish in
        a dialect that has no other end. Some servers put the role on every chunk, so a role counts
        only when it comes alone, after text, and the chunk before had none.
        """
        facts = item.facts
        if not self.lies_beside(item) or (self.settled and facts.ends and facts.opens):
            return True
        if item.event.data == self.first.event.data:
            reopens = (
                facts.opens is not None and self.last.facts.opens is None and not facts.numbered
            )
            return self.settled or reopens
        if facts.opens == "surely":
            return self.first.facts.opens is not None
        if not facts.choices or not self.choices.issuperset(facts.choices):
            return False
        if self.settled and facts.content:
            if facts.may_finish_twice:
                return not self.goes_on_after_finish(item)
            return facts.finish_is_last or (
                item.event.event == JSON_EVENT and not facts.id_may_change
            )
        only_greets = facts.opens and not (facts.content or facts.finished or item.counts)
        return bool(only_greets) and self.spoke and self.last.facts.opens is None

    def goes_on_after_finish(self, item: Item) -> bool:
        """Gemini may. But a mock gives one id to all its replies, whose counts then start again."""
        facts, before = item.facts, self.last.facts.count
        if not facts.may_finish_twice or (facts.count and before and facts.count < before):
            return False
        is_unstreamed = item.event.event == JSON_EVENT and not item.array and self.events == 1
        return not (is_unstreamed and facts.finished)

    def objection(self, item: Item) -> str | None:
        """Why an item that can only be this response's still does not look like it."""
        facts, first = item.facts, self.first.facts
        if facts.most_events is not None and self.events > facts.most_events + 1:
            return "there are more events than tokens"
        if (
            facts.began_at is not None
            and first.time is not None
            and first.time < facts.began_at - 1
        ):
            return "some events are older than the request"
        if facts.time is not None and first.time is not None and facts.time < first.time - 1:
            return "the time goes backwards"
        if facts.numbered:
            steady = len(self.first_under) == 1 and self._times_named > 1
            return "the response's id changes" if steady and facts.id is not None else None
        if facts.position is None or self.position is None or len(self.choices) > 1:
            return None
        return "the numbering starts again" if facts.position <= self.position else None

    def doubt(self, line: int, why: str) -> None:
        if not self.doubted and self._capture is not None:
            self._capture.add_fault(LOG_AMBIGUOUS.fault(f"{self._name}, line {line}: {why}"))
        self.doubted = True

    def close(self) -> Record:
        if self._capture is not None:
            self._record, self._capture = self._capture.close(), None
        assert self._record is not None
        return self._record
