"""Gives each of a log's responses a capture, and yields the records in the order they began."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress

from .._core.deltas import JSON_EVENT
from .._core.findings import DIALECT_UNKNOWN, EVENT_UNREADABLE
from .._core.json import Unreadable
from .._core.record import Record
from .._wire.dialects.routing import RoutingFacts
from .calls import SavedCall, SavedCalls, has_reply
from .disorder import Repeats, runs_backwards
from .items import Item
from .lookahead import Lookahead
from .notices import READABLE, Level, LogError, Notices, refusal
from .options import Options
from .reader import LogReader
from .response import LoggedResponse
from .router import Router

_BACKWARDS = "the events are in reverse order, newest first"
_TWICE = "every event of a response was logged twice; keep the lines of one handler or field"
_NOT_UNDERSTOOD = (DIALECT_UNKNOWN.code, EVENT_UNREADABLE.code)


class Sorter:
    """Iterates over each record, with the line at which it begins. Trouble goes to `notices`."""

    def __init__(self, items: Iterator[Item], options: Options, notices: Notices) -> None:
        self._reader = items if isinstance(items, LogReader) else None
        self._items = Lookahead(self._until_failure(items))
        self._router = Router(self._items)
        self._calls = SavedCalls(options, notices)
        self._options, self._notices = options, notices
        self._limits = options.limits
        self._waiting: deque[LoggedResponse | SavedCall] = deque()
        self._repeats: dict[LoggedResponse, Repeats] = {}
        self._read = 1
        self._status: Item | None = None
        """A status line whose body has not begun."""
        self._ended: LoggedResponse | None = None
        self._just_ended = self._backwards = False
        self._copy: RoutingFacts | None = None
        """Of an ending that is about to come a second time."""
        self._in_other_api = False
        """A stream of an API that no dialect reads has begun, and was counted."""
        self.noise: Item | None = None
        """The first line that was passed over, in the log or since that status line."""
        self.found = False
        self.failure: LogError | None = None

    def __iter__(self) -> Iterator[tuple[int, Record]]:
        for item in self._items:
            self._place(item)
            if self._backwards and not self.found:
                what = f"a log in which {_BACKWARDS} (line {item.line})"
                raise refusal(what, "export it oldest first, or reverse it with `tac`")
            while self._waiting and (self._waiting[0].ended or self._is_overdue()):
                yield from self._release()
        self._end_bodiless()
        while self._waiting:
            yield from self._release()

    def _until_failure(self, items: Iterator[Item]) -> Iterator[Item]:
        """End quietly, so that the responses before the failure still get their records."""
        try:
            yield from items
        except LogError as error:
            self.failure = error

    def _place(self, item: Item) -> None:
        if item.kind == "noise":
            self.noise = self.noise or item
        elif item.kind == "skipped":
            self._notices.add(item.line, item.reason)
            self._router.doubt_named(item, "an event of this response was skipped")
        elif item.kind == "status":
            self._end_bodiless()
            self._router.interrupt()
            self._status, self.noise = item, None
        elif item.kind == "other_api":
            self._notices.add_call(item.reason)
            self._status, self._in_other_api = None, True
        elif item.round_trip is not None:
            call = self._calls.take(item.round_trip, item.line, self._read)
            self._waiting += [call] if call else []
        elif item.kind == "done" and self._just_ended:
            self._just_ended = False  # gateways add one after another dialect's terminal event
        else:
            self._place_event(item)
        self._read += min(
            item.size, self._limits.silence_bytes // 32
        )  # one huge event is no long silence

    def _place_event(self, item: Item) -> None:
        self._just_ended = False
        if item.kind == "damaged":
            self._notices.add(item.line, "an event is damaged", "aside")
        owners = self._router.owners(item)
        if not owners and not self._is_afterthought(item):
            owners = [self._begin(item)]
        for response in owners:
            self._check_order(response, item)
            if item.kind == "payload":
                self._check_repeats(response, item)
            self._give(response, item)

    def _check_order(self, response: LoggedResponse, item: Item) -> None:
        if item.kind == "payload" and runs_backwards(response, item, self._items):
            self._notices.add(item.line, f"{_BACKWARDS}, so later streams are doubted too")
            self._backwards = True
        # A whole reply is the same in either order, and a stream that opens surely is not reversed.
        if self._backwards and response.first.facts.opens != "surely":
            response.doubt(item.line, _BACKWARDS)

    def _check_repeats(self, response: LoggedResponse, item: Item) -> None:
        if self._copy is not None and item.facts == self._copy:
            self._copy = None  # it may begin a short response, which would look sound
            response.doubt(item.line, _TWICE)
        elif self._repeats[response].possible and self._repeats[response].shown_by(
            item, self._items
        ):
            self._notices.add(response.line, _TWICE)
            response.doubt(item.line, _TWICE)
            self._copy = item.facts

    def _give(self, response: LoggedResponse, item: Item) -> None:
        response.take(item, self._read)
        self._router.learn_ids(response, item)
        if response.ended or item.is_whole_reply:
            self._router.close(response)
            self._ended, self._just_ended = response, item.kind != "done"
        elif item.facts.content and not (item.facts.opens or response.settled):
            self._give_run(response, item)

    def _give_run(self, response: LoggedResponse, item: Item) -> None:
        """Most of a log is one response's tokens, event after event, which need no routing.

        The capture reads on for as long as an event is only more of the same, which includes having
        the same id. Where events have none, that shows nothing unless no other response is open.
        """
        reader = self._reader
        if reader is None or not self._may_skip_routing(response, item):
            return
        events, start = reader.plain_events()
        if start < len(events) and (stop := response.take_run(events, start)) > start:
            with suppress(Unreadable):  # the dialect does not mind damage in a field that it skips
                item = reader.skip_to(stop)
            self._read += sum(len(event.data) for event in events[start:stop])
            response.learn(item, self._read)

    def _may_skip_routing(self, response: LoggedResponse, item: Item) -> bool:
        if not self._items.is_empty:
            return False  # the reader is already past this item
        if item.asked or item.array or self._repeats[response].possible:
            return False  # each event has more to check than its id
        return item.facts.id is not None or self._router.is_alone(response)

    def _is_afterthought(self, item: Item) -> bool:
        """Whether an item that no response wants only trails the last, as usage after `[DONE]`.

        As in a live stream, that is not recorded. Nor is the rest of another API's stream.
        """
        facts, ended = item.facts, self._ended
        if item.kind not in ("payload", "done"):
            return False
        if self._in_other_api and item.dialect is None:
            return True
        if ended is None or self._status is not None:
            return False  # nothing has ended, or another HTTP response has begun since
        if facts.content or facts.opens:
            return False
        has_its_id = facts.id is None or facts.id in ended.ids
        return has_its_id and item.dialect in (None, ended.dialect)

    def _begin(self, item: Item) -> LoggedResponse:
        status, self._status = self._status, None
        request, http_status = item.asked or (None, status.http_status if status else None)
        capture = self._options.capture(http_status, request)
        response = LoggedResponse(capture, item, self._notices.name, self._read)
        self._router.begin(response)
        self._repeats[response] = Repeats()
        self._waiting.append(response)
        self._in_other_api = False
        return response

    def _end_bodiless(self) -> None:
        """Deal with a status line that no event followed."""
        if (status := self._status) is None or status.http_status is None:
            return
        if status.http_status >= 400:
            response = self._begin(status)
            if self.noise is not None:
                response.take(self.noise, self._read)
            self._router.close(response)
        elif status.http_status // 100 == 2:
            level: Level = "error" if self.noise else "warning"
            self._notices.add(status.line, "skipped an HTTP response with no stream in it", level)

    def _is_overdue(self) -> bool:
        silence = self._read - self._waiting[0].heard
        return silence > self._limits.silence_bytes or len(self._waiting) > self._limits.waiting

    def _release(self) -> Iterator[tuple[int, Record]]:
        response = self._waiting.popleft()
        if isinstance(response, LoggedResponse):
            self._router.close(response)
            del self._repeats[response]
        record = response.close()
        self._calls.remember(record)
        if not _is_understood(response, record):
            self._report_not_understood(response, record)
            if record.status == "complete":
                return  # it would pass for a reply that said nothing
        elif isinstance(response, LoggedResponse) and _is_mostly_damaged(response):
            what = f"most events of this response are damaged, or in an unknown form ({READABLE})"
            self._notices.add(response.line, what)
        self.found = True
        yield response.line, record

    def _report_not_understood(self, response: LoggedResponse | SavedCall, record: Record) -> None:
        if isinstance(response, LoggedResponse) and response.first.kind == "done":
            self._notices.add(response.line, "skipped a `[DONE]` that ends nothing", "warning")
            return
        what = f"this may be a response, but nothing in it was understood ({READABLE})"
        causes = (f.message for f in record.findings if f.code in _NOT_UNDERSTOOD)
        self._notices.add(response.line, what, detail=next(causes, ""))


def _is_mostly_damaged(response: LoggedResponse) -> bool:
    return response.damaged > max(response.events / 2, 2)


def _is_understood(response: LoggedResponse | SavedCall, record: Record) -> bool:
    """Whether the record shows a call to a model, however that went."""
    if has_reply(record) or record.error:
        return True
    has_unread = any(finding.code in _NOT_UNDERSTOOD for finding in record.findings)
    if record.usage and not has_unread:
        return True
    if isinstance(response, SavedCall) and not response.round_trip.body.strip():
        return True  # the tool did not save it, which the record says
    if has_unread:
        return record.dialect is not None and bool(record.choices)
    if record.status != "complete":
        return True  # it was cut before it said anything
    if record.dialect is None and not record.choices:
        return False
    # Any JSON with a `"type": "message"` or the like would otherwise be a reply that said nothing.
    return isinstance(response, LoggedResponse) and response.first.event.event != JSON_EVENT
