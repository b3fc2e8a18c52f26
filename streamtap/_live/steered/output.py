"""The caller's end of a steered call: what is recorded, and when it is served.

In a rollout, the sample comes first. Nothing is served until the begin mark is stored, so whichever
worker ends the episode sees that the call began. The last event is not served until the record is
stored. If either fails the call fails, and the agent never acts on a turn that the ledger lacks.

Nor is a turn trained on that the agent lacks. A server can be killed while its agent lives on, so
it tells the episode afterwards whether the reply went out. A client dies with its agent.
"""

from ..._core.deltas import Fault
from ..._engines import CallFailed, Plan, ReplyFilter, error_body, error_event
from ..._ledger import Commit
from ..asgi import header, without
from ..pending import PendingCall
from .orders import OUTDATED_HEADERS, Head, Orders, Stored

_FRAMING = (*OUTDATED_HEADERS, "transfer-encoding")
_JSON = [(b"content-type", b"application/json")]


class Output:
    def __init__(self, pending: PendingCall, *, in_rollout: bool) -> None:
        self._pending = pending
        self._in_rollout = in_rollout
        self._plan: Plan | None = None
        self._head: Head | None = None  # until it is served
        self._filter: ReplyFilter | None = None
        self._is_event_stream = False
        self.has_started = False
        """Whether the record has any of a response."""
        self.has_served = False
        self._has_ended = False
        self.is_storing = False
        """Whether the record is made, and the caller has not got the end of the reply."""

    def begin(self, plan: Plan | None) -> None:
        """Leave the begin mark, if that has not been done. `plan` is the one being tried."""
        self._plan = plan
        call = self._pending.begin(plan.request if plan else None)
        call.vouches_for_serving = call.labels.get("side") == "served"

    def add_fault(self, fault: Fault) -> None:
        self._pending.begin().add_fault(fault)

    def whole(self, head: Head, body: bytes) -> Orders[None]:
        self._start(head)
        call = self._pending.begin()
        call.feed(body)
        call.end()
        yield from self._store(is_turn=head.status == 200)
        if self._filter is not None:
            body = self._filter.feed(body) + self._filter.close()
        assert self._head is not None
        self._head.headers.append((b"content-length", b"%d" % len(body)))
        yield from self._serve(body)

    def start_stream(self, head: Head) -> Orders[None]:
        if self._in_rollout and (marked := self._pending.begin().marked) is not None:
            yield from self._wait_until_stored(marked)
        self._start(head)
        yield from self._serve(b"")

    def stream(self, data: bytes) -> Orders[None]:
        if self._pending.begin().feed(data):
            yield from self._store(is_turn=True)
            self._has_ended = True
        if served := data if self._filter is None else self._filter.feed(data):
            yield from self._serve(served)
        if self._has_ended:
            self.close()  # now, as the agent may end its episode before the engine ends its body

    def end_stream(self, data: bytes) -> Orders[None]:
        call = self._pending.begin()
        call.feed(data)
        call.end()
        yield from self._store(is_turn=True)
        if self._filter is not None:
            data = self._filter.feed(data) + self._filter.close()
        yield from self._serve(data)

    def fail(self, failure: CallFailed, unserved: bytes = b"") -> Orders[None]:
        """End in an error that SDKs raise. `unserved` is what the engine last said."""
        call = self._pending.begin()
        if self.is_storing:
            self.abandon(None)
        elif self._has_ended:
            return  # the connection broke after the reply's last event
        path, status, message = self._pending.path, failure.status, str(failure)
        event = error_event(self._plan.path if self._plan else path, status, message)
        body = error_body(path, status, message)
        if call.record is None:
            if not self.has_started:
                self._follow_plan()
                call.start_response(status)
            call.feed(unserved.replace(b"data: [DONE]", b":") + event if self.has_started else body)
            call.end()
            yield from self._store(is_turn=False)
        if not self.has_served:
            yield from refusal(path, failure)
        elif self._is_event_stream:
            yield event if self._filter is None else self._filter.feed(event)
        else:
            raise ConnectionAbortedError(message)  # such a body has no way to say it

    def abandon(self, cause: BaseException | Fault | None) -> None:
        """The reply goes no further. It never waits, so a cancellation cannot lose the record."""
        call = self._pending.begin()
        if not self.has_started:
            self._follow_plan()
        call.end(cause)
        self.close()

    def close(self) -> None:
        """Nothing more is served. It can be repeated."""
        if (call := self._pending.call) is None:
            return
        if self.is_storing:
            self.is_storing = False
            call.take_back()
        call.end_serving()

    def _follow_plan(self) -> None:
        if self._plan is not None:
            self._pending.begin().follow(self._plan)

    def _start(self, head: Head) -> None:
        self._follow_plan()
        self._pending.begin().start_response(head.status)
        self.has_started = True
        headers, content_type = (
            without(head.headers, _FRAMING),
            header(head.headers, b"content-type"),
        )
        if self._plan is not None:
            self._filter = self._plan.reply_filter(head.status, content_type)
        if self._filter is not None and (rewritten_as := self._filter.content_type):
            headers = [
                *without(headers, ("content-type",)),
                (b"content-type", rewritten_as.encode()),
            ]
        self._is_event_stream = "event-stream" in content_type
        self._head = Head(head.status, headers)

    def _serve(self, data: bytes) -> Orders[None]:
        if (head := self._head) is not None:
            self._head, self.has_served = None, True
            yield head
        if data:
            yield data

    def _store(self, *, is_turn: bool) -> Orders[None]:
        call = self._pending.begin()
        if (commit := call.commit) is None:
            return
        if not (is_turn and self._in_rollout):
            yield Stored(commit, commit.timeout)
            call.stop_waiting(quietly=self._in_rollout)
            return
        self.is_storing = True
        call.stop_waiting(quietly=True)
        yield from self._wait_until_stored(commit)
        self.is_storing = False

    def _wait_until_stored(self, commit: Commit) -> Orders[None]:
        if not commit.settled:
            yield Stored(commit, self._pending.settings.max_wait)
        if not commit.settled or commit.failure is not None:
            self.is_storing &= not commit.settled  # a record that is lost needs no taking back
            raise CallFailed(503, "The ledger could not store this call. Try again")


def refusal(path: str, failure: CallFailed) -> Orders[None]:
    """A reply of our own, in the form of the API at `path`."""
    body = error_body(path, failure.status, str(failure))
    yield Head(failure.status, [*_JSON, (b"content-length", b"%d" % len(body))])
    yield body
