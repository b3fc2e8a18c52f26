"""The side of a `Capture` that taps and replay use. It is no part of the public class."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from .._core.deltas import Delta, Event, Fault
from .._core.record import Record
from ._capture import Capture


class HostedCapture(Capture):
    """A capture whose host knows more of the call than its body says."""

    @property
    def begin_mark(self) -> Record:
        """The record that stands for this call until it ends."""
        return self._reconciler._begun

    def change_begin_mark(self, **fields: Any) -> None:
        """For what is learnt after the capture began. The record gets these fields too."""
        self._reconciler._begun = replace(self.begin_mark, **fields)

    def amend_with(self, amend: Callable[[Record], Record]) -> None:
        """Have the record pass through `amend` before any stage after the reconciler sees it."""
        self._reconciler._amend = amend

    def keep_out(self, credentials: Sequence[str]) -> None:
        """Have these taken out of an error that quotes them."""
        self._reconciler._credentials = credentials

    @property
    def waits_for_done(self) -> bool:
        """The first token has been timed, and nothing but `[DONE]` can end the record."""
        return self._plain and self._detector._ends_with_done and self._merger._flowing

    def feed_events(self, events: Sequence[Event]) -> None:
        """`feed`, for a caller that has had to parse the events itself."""
        if not self._reading:
            return
        if self._driver.stages[0] is self._default[0]:
            self._finish(self._driver.feed(events, 1))
        else:  # a user's stage wants the bytes
            self.feed(b"".join(map(_framed, events)))

    def feed_run(self, events: Sequence[Event], start: int) -> int:
        """Read the ordinary token events from place `start` on, and return where they stop.

        Each is of this response, by every sign that it has, and of a choice that is under way.
        """
        if not (self._reading and self._plain):
            return start
        deltas: list[Delta] = []
        stop = self._detector._take_run(events, start, deltas)
        if deltas:
            self._finish(self._driver.feed(deltas, self._default.index(self._merger)))
        return stop

    def add_fault(self, fault: Fault) -> None:
        """Report what only the carrier of the bytes can know, such as a broken connection."""
        self._merger.feed(fault)


def _framed(event: Event) -> bytes:
    """Bytes that parse as this event."""
    heading = "" if event.event == "message" else f"event: {event.event}\n"
    return heading.encode() + b"data: " + event.data.replace(b"\n", b"\ndata: ") + b"\n\n"
