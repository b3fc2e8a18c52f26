"""Gives each of a log's responses a capture, and yields the records in the order they began."""

from collections import deque
from collections.abc import Callable, Iterator

from .._core.record import Record
from ..stages._capture import Capture
from .items import Item
from .lookahead import Lookahead
from .notices import Level, NoStream, Notice
from .response import Response
from .router import Router

# Finished records wait behind a response that is still open, so one that was cut must be let go.
_MAX_SILENCE_BYTES = 32 << 20
_MAX_WAITING = 4096
_LINES_NAMED = 5


class Sorter:
    """`capture` makes the capture for a response, from its HTTP status."""

    def __init__(
        self, items: Iterator[Item], name: str, capture: Callable[[int | None], Capture]
    ) -> None:
        self._items = Lookahead(items)
        self._router = Router(self._items)
        self._name = name
        self._capture = capture
        self._waiting: deque[Response] = deque()
        self._read = 1
        self._status: Item | None = None
        """A status line whose body has not begun."""
        self._noise: Item | None = None
        """The first line that was passed over, in the log or since that status line."""
        self._ended: Response | None = None
        self._just_ended = False
        self._noted: dict[tuple[str, Level], list[int]] = {}
        self._found = False

    def __iter__(self) -> Iterator[tuple[int, Record] | Notice]:
        """Each record with the line at which it begins."""
        for item in self._items:
            self._place(item)
            while self._waiting and (self._waiting[0].ended or self._is_overdue(self._waiting[0])):
                yield self._release()
        self._end_bodiless()
        while self._waiting:
            yield self._release()
        if not self._found:
            raise NoStream(self._why_no_stream())
        yield from self._notices()

    def _place(self, item: Item) -> None:
        if item.kind in ("noise", "skipped"):
            self._noise = self._noise or item
            if item.kind == "skipped":
                self._note(item, "skipped an event that is wrapped in an unknown way", "error")
        elif item.kind == "status":
            self._end_bodiless()
            self._router.interrupt()
            self._status, self._noise = item, None
        elif item.kind == "done" and self._just_ended:
            self._just_ended = False  # gateways add one after another dialect's terminal event
        else:
            self._just_ended = False
            if item.kind == "damaged":
                self._note(item, "an event is damaged", "aside")
            owners = self._router.owners(item)
            if not owners and not self._is_afterthought(item):
                owners = [self._begin(item)]
            for response in owners:
                self._give(response, item)
            self._read += len(item.event.data)

    def _give(self, response: Response, item: Item) -> None:
        response.take(item, self._read)
        self._router.note(response, item)
        if response.ended or (item.cues.ends and item.cues.opens):
            self._router.close(response)
            self._ended, self._just_ended = response, item.kind != "done"

    def _is_afterthought(self, item: Item) -> bool:
        """As in a live stream, what trails the terminal event is not recorded."""
        cues = item.cues
        if self._ended is None or self._status or cues.content or cues.opens:
            return False
        unknown = cues.id is not None and cues.id not in self._ended.ids
        foreign = item.dialect not in (None, self._ended.dialect)
        return item.kind == "done" or (item.kind == "payload" and not (unknown or foreign))

    def _begin(self, item: Item) -> Response:
        status, self._status = self._status, None
        capture = self._capture(status.http_status if status else None)
        response = Response(capture, item, self._name, self._read)
        self._router.begin(response)
        self._waiting.append(response)
        self._found = True
        return response

    def _end_bodiless(self) -> None:
        """Deal with a status line that no event followed."""
        if (status := self._status) is None or status.http_status is None:
            return
        if status.http_status >= 400:
            response = self._begin(status)
            if self._noise is not None:
                response.take(self._noise, self._read)
            self._router.close(response)
        elif status.http_status // 100 == 2:
            self._note(status, "skipped an HTTP response with no stream in it", "warning")

    def _note(self, item: Item, what: str, level: Level) -> None:
        lines = self._noted.setdefault((what, level), [])
        if len(lines) <= _LINES_NAMED:
            lines.append(item.line)

    def _notices(self) -> Iterator[Notice]:
        for (what, level), (first, *others) in self._noted.items():
            more = ", ".join(map(str, others[: _LINES_NAMED - 1]))
            more += " and more" * (len(others) >= _LINES_NAMED)
            yield Notice(
                f"{self._name}, line {first}: {what}{more and f' (also at {more})'}", level
            )

    def _is_overdue(self, response: Response) -> bool:
        silence = self._read - response.heard
        return silence > _MAX_SILENCE_BYTES or len(self._waiting) > _MAX_WAITING

    def _release(self) -> tuple[int, Record]:
        response = self._waiting.popleft()
        self._router.close(response)
        assert response.record is not None
        return response.first.line, response.record

    def _why_no_stream(self) -> str:
        if self._noise is None:
            return f"{self._name}, line 1: there is no stream here: it holds no event"
        text = self._noise.event.data
        what = "an HTML or XML page" if text.startswith(b"<") else "neither an event nor a reply"
        start = repr(text[:60].decode(errors="replace"))
        return f"{self._name}, line {self._noise.line}: there is no stream here: {start} is {what}"
