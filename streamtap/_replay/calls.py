"""Decides which saved round trips are calls to a model, and records those."""

import re

from .._core.record import Record
from .._wire.dialects import DialectOption
from .._wire.other_apis import api_at, is_no_generation, may_hold_a_reply
from .._wire.paths import dialect_to_force, is_generation
from ..stages._capture import Capture
from .notices import READABLE, Notices
from .options import Options
from .round_trips import RoundTrip

_STORED_REPLY = re.compile(r"/(?:responses|chat/completions)/([^/]+?)(/cancel)?/?$")
_RUNNING = re.compile(rb'"background":\s*true|"status":\s*"(?:queued|in_progress)"')
_REMEMBERED_IDS = 1 << 16


class SavedCall:
    """A call whose record waits its turn among the log's responses."""

    def __init__(self, line: int, round_trip: RoundTrip, options: Options, at: int) -> None:
        self.line, self.round_trip, self._options = line, round_trip, options
        self.heard = at
        self.ended = True
        """False while a later round trip may yet bring its reply."""

    def close(self) -> Record:
        self.ended = True
        capture = self._options.capture(self.round_trip.http_status, self.round_trip.request)
        capture.feed(self.round_trip.body)
        return capture.close()


class SavedCalls:
    def __init__(self, options: Options, notices: Notices) -> None:
        self._options, self._notices = options, notices
        self._own = options.own_dialect
        self._running: dict[str, SavedCall] = {}
        """Responses calls that were left to run in the background, by the response's id."""
        self._recorded: dict[str | None, None] = {}

    def take(self, round_trip: RoundTrip, line: int, at: int) -> SavedCall | None:
        """The call that this round trip is. What is none, and may hold a reply, gets a notice."""
        method, url = round_trip.method, round_trip.url
        stored = _STORED_REPLY.search(url or "")
        if stored and (method == "GET" or stored[2]):
            self._take_stored(stored[1], round_trip, line)
            return None
        options = self._options
        if self._own is not None and url is not None:
            options = options._replace(dialect=dialect_to_force(url, self._own))
        if url is not None and not self._is_call(round_trip, url, line):
            return None
        call = SavedCall(line, round_trip, options, at)
        if url and url.rstrip("/").endswith("/responses") and _RUNNING.search(round_trip.body):
            first = _probe(round_trip.body)
            if first.status == "truncated" and first.response_id is not None:
                self._running[first.response_id], call.ended = call, False
        return call

    def remember(self, record: Record) -> None:
        self._running.pop(record.response_id or "", None)
        self._recorded[record.response_id] = None
        if len(self._recorded) > _REMEMBERED_IDS:
            del self._recorded[next(iter(self._recorded))]

    def _is_call(self, round_trip: RoundTrip, url: str, line: int) -> bool:
        method, body = round_trip.method, round_trip.body
        api = api_at(url) if method == "POST" else None
        own = dialect_to_force(url, self._own)
        if is_generation(method, url, self._own) and (own or not api):
            return True
        if is_no_generation(url) or method in ("DELETE", "OPTIONS", "HEAD"):
            return False
        # Gateways have paths of their own, and Bedrock relays other formats as they are. A page or
        # a file that was fetched may quote a reply, so only a stream counts unless it was posted.
        may_be_reply = method == "POST" or body.lstrip().startswith((b"data:", b"event:"))
        if may_be_reply and has_reply(_probe(body, own)):
            return True
        if api is not None:
            self._notices.add_call(api)
        elif may_hold_a_reply(body) and (method == "POST" or _is_json(body)):
            what = f"skipped the response to a {method}, which may hold a reply in an unknown form"
            self._notices.add(line, f"{what}; save its body to a file of its own ({READABLE})")
        return False

    def _take_stored(self, id: str, round_trip: RoundTrip, line: int) -> None:
        """A reply that is fetched by its id belongs to the call that began it, or to none here."""
        if (call := self._running.get(id)) is None:
            if id not in self._recorded and may_hold_a_reply(round_trip.body):
                what = "skipped a stored reply that was fetched, as its call is not in the file"
                self._notices.add(line, what, "warning")
            return
        if call.ended or (round_trip.http_status or 200) >= 300:
            return
        body, before = round_trip.body, call.round_trip.body
        if _is_json(body):
            if _probe(body).status == "truncated":
                return  # it is still running
        elif not _is_json(before):
            # The stream was resumed. Its sequence numbers show any gap, and any event sent twice.
            whole_events = before.replace(b"\r\n", b"\n").rpartition(b"\n\n")[0]
            body = whole_events + b"\n\n" + body
        call.round_trip = call.round_trip._replace(body=body)
        call.ended = _probe(body).status != "truncated"


def has_reply(record: Record) -> bool:
    """Whether a model said anything in it, or at least came to an end."""
    return any(
        c.text or c.reasoning or c.tool_calls or c.token_ids or c.finish_reason
        for c in record.choices
    )


def _is_json(body: bytes) -> bool:
    return body.lstrip().startswith(b"{")


def _probe(body: bytes, dialect: DialectOption = None) -> Record:
    """A trial reading, which the user's stages do not see."""
    capture = Capture(dialect=dialect)
    capture.feed(body)
    return capture.close()
