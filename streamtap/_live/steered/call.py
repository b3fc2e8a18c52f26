"""A steered call, from its first look-up to its last byte.

Invariants:
- It leaves one record, however many requests it takes. A try that is refused, turned away or
  aborted and then made good is no attempt of the caller's, so it is neither recorded nor shown.
- In a rollout, a trouble that passes makes it wait. It never goes on with less than its plan.
- It can be closed at any `yield`, and has then made its record.
"""

import math
import time

from ..._core.deltas import Fault
from ..._core.findings import ENGINE_UNAVAILABLE
from ..._core.json import dumps
from ..._engines import CallFailed, Plan, Wait
from ..._engines.aborts import Inexact, StreamedReply, WholeReply
from ..._engines.knowledge import QUIET_SECONDS
from ..._wire.codings import Decode, Undecodable, decoder_for
from ..._wire.events import EventCutter
from ..asgi import header
from ..call import logger
from ..findings import BODY_UNDECODABLE
from ..pending import PendingCall
from .needs import Needs
from .orders import ConnectionLost, Head, Open, Orders, Read
from .output import Output, refusal
from .patience import GaveUp, Patience, Trouble, trouble_of

_REFUSALS = (400, 413, 422)  # 413: ids can double a body, past the limit of a proxy on the way
_STALE_CONNECTION_SECONDS = 0.2
_READ = Read()
_GAVE_UP = ENGINE_UNAVAILABLE.fault("The engine was paused, busy or aborting for too long")
_ABORTED = "The engine aborted this reply. Try again: it cannot be continued, because"

EPISODE_ENDED = 410, "This episode has ended"


class SteeredCall:
    """`pending` has the whole request. `server` names the engine, for what is known of it."""

    def __init__(self, pending: PendingCall, server: str) -> None:
        settings, rollout = pending.settings, pending.labels.get("rollout")
        self.pending = pending
        self.output = Output(pending, in_rollout=rollout is not None)
        self._settings = settings
        self._server = server
        self._in_rollout = rollout is not None
        self._mends_aborts = self._in_rollout or settings.is_gateway
        self._needs = Needs(settings, server, rollout)
        self._plan: Plan | None = None
        self._plan_lapses = 0.0
        self._continuation: bytes | None = None  # the body of a leg that is not the first
        self._reply: StreamedReply | None = None
        self._whole_reply: WholeReply | None = None
        self._decode: Decode | None = None
        self._is_turned_away = False
        self._aborts = Patience(math.inf)
        self._renew_patience()

    @property
    def can_be_stopped(self) -> bool:
        """Not once its record is made: that may be in the episode already."""
        call = self.pending.call
        return not self._is_turned_away and (call is None or call.record is None)

    def run(self) -> Orders[None]:
        try:
            yield from self._run()
        except BaseException as error:
            self.abandon(error)
            raise
        self.output.close()

    def abandon(self, cause: BaseException | Fault | None) -> None:
        if not self._is_turned_away:
            self.output.abandon(cause)

    def _run(self) -> Orders[None]:
        try:
            if self._settings.is_gateway and (yield from self._has_ended()):
                self._is_turned_away = True  # and, like any request that is refused, not recorded
                return (yield from refusal(self.pending.path, CallFailed(*EPISODE_ENDED)))
            return (yield from self._answer())
        except ConnectionLost as lost:
            failure = lost.error
        except Undecodable as reason:
            fault = BODY_UNDECODABLE.fault(f"The body cannot be decoded: {reason}")
            self.output.add_fault(fault)
            failure = CallFailed(502, "The engine's reply cannot be decoded")
        except CallFailed as error:
            failure = error
            if isinstance(error, GaveUp):
                self.output.add_fault(_GAVE_UP)
        if not isinstance(failure, CallFailed):
            raise failure  # an attached client's own exception, which its SDK knows
        return (yield from self.output.fail(failure, self._reply.close() if self._reply else b""))

    def _has_ended(self) -> Orders[bool]:
        episode = yield from self._needs.episode()
        return episode is not None and episode.status != "open"

    def _make_plan(self) -> Orders[None]:
        pending = self.pending
        if body := pending.readable_body():
            steering = self._settings.steering
            steps = steering.plan(self._server, pending.path, body, labels=pending.labels)
            self._take_up((yield from self._needs.meet(steps)))
        else:
            self._take_up(None)

    def _take_up(self, plan: Plan | None) -> None:
        self._plan, self._plan_lapses = plan, time.monotonic() + QUIET_SECONDS
        self._continuation = self._reply = self._whole_reply = None
        self.output.begin(plan)

    def _answer(self) -> Orders[None]:
        """Ask until there is a reply to serve, and serve it."""
        is_over = False
        while not is_over:
            # An engine that was away may be back with other flags.
            has_begun = self.output.has_started or self._continuation is not None
            if time.monotonic() > self._plan_lapses and not has_begun:
                yield from self._make_plan()
            try:
                head = yield from self._open()
                if head.status != 200:
                    is_over = yield from self._error(head)
                elif self._is_stream(head) or self.output.has_started:
                    is_over = yield from self._stream(head)
                else:
                    is_over = yield from self._whole(head)
            except ConnectionLost as lost:
                yield from self._reconnect(lost)
            except Inexact as reason:
                self._settings.counts["aborts", "failed"] += 1
                logger.warning("An aborted reply ends in an error, because %s", reason)
                raise CallFailed(503, f"{_ABORTED} {reason}") from None

    def _open(self) -> Orders[Head]:
        plan = self._plan
        if plan is None or not (plan.changed or self._continuation):
            head: Head = yield Open(self.pending.path, None)
        else:
            head = yield Open(plan.path, self._continuation or plan.body)
        self._decode = decoder_for(header(head.headers, b"content-encoding"))
        return head

    def _read_all(self) -> Orders[bytes]:
        body = bytearray()
        while chunk := (yield _READ):
            body += chunk if self._decode is None else self._decode(chunk)
        return bytes(body)

    def _is_stream(self, head: Head) -> bool:
        """A proxy may lose a stream's type, and Gemini streams a JSON array."""
        content_type = header(head.headers, b"content-type").lower()
        if "stream" in content_type or "ndjson" in content_type:
            return True
        if self._plan is not None and self._plan.fields is not None:
            return bool(self._plan.fields.get("stream"))
        return self.pending.asks_for_stream() or "stream" in self.pending.path.lower()

    # Troubles

    def _error(self, head: Head) -> Orders[bool]:
        """Serve the engine's error, unless it passes or a plainer request may not get it."""
        body = yield from self._read_all()
        if head.status in _REFUSALS and not self.output.has_started and self._fall_back():
            return False
        if self._in_rollout and (pause := self._patience.pause_for(head)) is not None:
            yield from self._needs.hold(pause)
            return False
        if self.output.has_started:
            raise Inexact(f"the engine answered {head.status} when it was asked for the rest")
        if self._in_rollout and trouble_of(head.status) is Trouble.BUSY:
            self.output.add_fault(_GAVE_UP)
        yield from self.output.whole(head, body)
        return True

    def _fall_back(self) -> bool:
        if self._continuation and self._whole_reply is not None:
            self._whole_reply.give_up_continuing()
            self._continuation = None
        elif self._plan is not None and self._plan.fallback is not None:
            self._take_up(self._plan.fallback)
        else:
            return False
        return True

    def _reconnect(self, lost: ConnectionLost) -> Orders[None]:
        self._settings.steering.lost_contact(self._server)
        # Of a stream that broke, nothing says which weights drew the tokens that were served.
        can_ask_again = self._reply.drop_leg() if self._reply else not self.output.has_started
        if not (can_ask_again and self._mends_aborts):
            raise lost
        if (pause := self._patience.pause_after(Trouble.UNREACHABLE)) is None:
            raise lost
        self._plan_lapses = 0
        yield from self._needs.hold(pause)

    def _after_abort(self, *, gained: bool) -> Orders[None]:
        self._settings.counts["aborts", "continued" if gained else "asked_again"] += 1
        self._renew_patience()
        if gained:
            self._aborts = Patience(math.inf)
        elif (pause := self._aborts.pause_after(Trouble.ABORT)) is None:
            raise GaveUp("The engine aborts this reply each time")
        else:
            yield Wait(pause)

    def _renew_patience(self) -> None:
        seconds = self._settings.max_wait if self._in_rollout else _STALE_CONNECTION_SECONDS
        self._patience = Patience(seconds)

    # Legs

    def _whole(self, head: Head) -> Orders[bool]:
        """Take one leg. Returns whether the reply is over."""
        body = yield from self._read_all()
        if self._mends_aborts and self._plan is not None:
            reply = self._whole_reply = self._whole_reply or WholeReply(self._plan)
            kept = reply.kept
            if (finished := (yield from self._needs.meet(reply.take(body)))) is None:
                self._continuation = None if reply.request is None else dumps(reply.request)
                yield from self._after_abort(gained=reply.kept > kept)
                return False
            body = finished
        yield from self.output.whole(head, body)
        return True

    def _pass_on(self, head: Head) -> Orders[None]:
        """Serve a stream whose events are not looked at."""
        yield from self.output.start_stream(head)
        while chunk := (yield _READ):
            yield from self.output.stream(chunk if self._decode is None else self._decode(chunk))
        yield from self.output.end_stream(b"")

    def _stream(self, head: Head) -> Orders[bool]:
        """Serve one leg. Returns whether the reply is over."""
        output, decode = self.output, self._decode
        has_events = "event-stream" in header(head.headers, b"content-type").lower()
        if output.has_started and not has_events:
            raise Inexact("the engine did not stream the rest")
        if not (has_events and self._mends_aborts and self._plan):
            yield from self._pass_on(head)
            return True
        reply = self._reply = self._reply or StreamedReply(self._plan)
        cutter = EventCutter()
        while chunk := (yield _READ):
            ready = b""
            for event in cutter.feed(chunk if decode is None else decode(chunk)):
                ready += reply.feed(event)
                if reply.must_check:
                    ready += yield from self._needs.meet(reply.check())
            if ready:
                if not output.has_started:
                    yield from output.start_stream(head)
                yield from output.stream(ready)
        if reply.turned_away:
            reply.drop_leg()
            if (pause := self._patience.pause_after(Trouble.BUSY)) is None:
                raise GaveUp()
            yield from self._needs.hold(pause)
            return False
        if reply.aborted:
            kept = reply.kept
            request = yield from self._needs.meet(reply.resume())
            self._continuation = self._continuation if request is None else dumps(request)
            yield from self._after_abort(gained=reply.kept > kept)
            return False
        if not output.has_started:
            yield from output.start_stream(head)
        yield from output.end_stream((yield from self._needs.meet(reply.check())) + cutter.close())
        return True
