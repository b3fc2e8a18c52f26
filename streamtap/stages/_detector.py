"""Finds a stream's dialect and hands its events to it.

Events are held until one of them shows the dialect, then replayed to it, so detection does not
depend on the opening event. What all dialects share is handled here: `[DONE]`, events named
`error`, keep-alives, and events that cannot be read.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from .._core.deltas import (
    KEEP_ALIVES,
    NOISE_EVENT,
    NOT_PAYLOADS,
    OVERSIZED_EVENT,
    Delta,
    End,
    Event,
    Fault,
    Snapshot,
)
from .._core.findings import DIALECT_UNKNOWN, EVENT_UNREADABLE
from .._core.json import Unreadable, loads
from .._core.limits import MAX_EVENT_BYTES, MAX_HELD_EVENTS
from .._wire.dialects import DialectOption, dialect_named, recognise
from .._wire.dialects.base import BuiltinDialect, Dialect
from .._wire.dialects.errors import error_in, server_error
from .._wire.long_prompts import set_prompt_aside
from ._checks import checked_deltas

_LONGEST_RUN = 128  # events that are held from one read to the next, as a stream's memory
_AT_ONCE = 256  # events of one read, about all that 64 KiB has
_NAMES = ("response_id", "model", "engine")


class DialectDetector:
    """Turns events into neutral deltas.

    `dialect` is a name or a subclass of `Dialect`, to read the events as instead of detecting it.
    """

    def __init__(self, *, dialect: DialectOption = None) -> None:
        self._chosen = None if dialect is None else dialect_named(dialect)
        self._is_ours = self._chosen is None or issubclass(self._chosen, BuiltinDialect)
        # From a dialect of ours, any other exception is a bug, and must show as one.
        self._refusals = (Unreadable,) if self._is_ours else (Unreadable, ValueError)
        self._dialect: Dialect | None = None
        self._held: list[Event] = []
        self._held_bytes = 0
        self._empty = True
        self._builtin: BuiltinDialect | None = None  # the dialect, if it is one of ours
        self._in_run = 0  # how many events it is holding

    def feed(self, event: Event) -> list[Delta]:
        """Return an event's deltas. Events are held until one of them shows the dialect."""
        deltas: list[Delta] = []
        self._feed_all((event,), deltas)
        return deltas + self._end_run()

    def _feed_all(self, events: Sequence[Event], deltas: list[Delta]) -> None:
        """`feed` for many events. A run at their end is held, for the next ones to continue."""
        if self._builtin is not None and self._in_run + len(events) < _LONGEST_RUN:
            at = self._builtin.take_run(events)  # a live read is one ordinary event, as a rule
            self._in_run += at
        else:
            at = self._take_run(events, 0, deltas)
        while at < len(events):
            deltas += self._end_run()
            deltas += self._read(events[at])
            at = self._take_run(events, at + 1, deltas)

    def _take_run(self, events: Sequence[Event], at: int, deltas: list[Delta]) -> int:
        """Take the ordinary events from place `at` on, and return the place of the next one."""
        while self._builtin is not None and at < len(events):
            taken = self._builtin.take_run(events[at : at + _AT_ONCE])
            at += taken
            self._in_run += taken
            if self._in_run >= _LONGEST_RUN:
                deltas += self._end_run()
            if taken < _AT_ONCE:
                break
        return at

    def _end_run(self) -> list[Delta]:
        if self._builtin is None or not self._in_run:
            return []
        self._in_run = 0
        return self._builtin.end_run()

    def _read(self, event: Event) -> list[Delta]:
        if self._dialect is None:
            return self._detect(event)
        if event.event in NOT_PAYLOADS:
            with suppress(Unreadable if self._is_ours else Exception):
                self._dialect.read(event)  # an error takes up a sequence number too
            return _read_without_dialect(event)
        try:
            deltas = self._dialect.read(event)
            deltas = deltas if self._is_ours else _listed(deltas)
        except Exception as reason:
            # A user's dialect need not expect `[DONE]` or a keep-alive, so it may fail in any way.
            if not isinstance(reason, self._refusals) and (self._is_ours or _is_payload(event)):
                raise
            held = self._still_held(self._dialect) if _is_done(event) else []
            return held + _read_unparsed(event, reason)
        return _with_stray_error(deltas, event) if self._is_ours else checked_deltas(deltas)

    @property
    def _ends_with_done(self) -> bool:
        return self._builtin is not None and self._builtin.ends_with_done

    def close(self) -> list[Delta]:
        """Return the last deltas, or a fault if no dialect has shown."""
        if self._dialect is not None:
            return self._end_run() + self._still_held(self._dialect)
        if not self._empty:
            return self._give_up()
        named = [Snapshot("dialect", self._chosen.name)] if self._chosen else []
        return [*named, DIALECT_UNKNOWN.fault("The body is empty")]

    def _detect(self, event: Event) -> list[Delta]:
        self._empty = False
        self._held.append(event)
        self._held_bytes += len(event.data)
        if found := self._chosen or _dialect_of(event):
            self._dialect = found()
            self._builtin = self._dialect if isinstance(self._dialect, BuiltinDialect) else None
            deltas = [delta for held in self._release() for delta in self._read(held)]
            return [Snapshot("dialect", found.name), *deltas]
        full = len(self._held) > MAX_HELD_EVENTS or self._held_bytes > MAX_EVENT_BYTES
        return self._give_up() if full or _is_done(event) else []

    def _give_up(self) -> list[Delta]:
        return [delta for held in self._release() for delta in _read_without_dialect(held)]

    def _release(self) -> list[Event]:
        held, self._held, self._held_bytes = self._held, [], 0
        return held

    def _still_held(self, dialect: Dialect) -> list[Delta]:
        try:
            deltas = _listed(dialect.close())
        except self._refusals as reason:
            return [EVENT_UNREADABLE.fault(f"An unfinished part is unreadable, because {reason}")]
        return deltas if self._is_ours else checked_deltas(deltas)


def _listed(deltas: list[Delta]) -> list[Delta]:
    """A user's method may be a generator, whose exceptions come only as it is read."""
    return list(deltas) if isinstance(deltas, Iterable) else deltas


def _with_stray_error(deltas: list[Delta], event: Event) -> list[Delta]:
    """An event that says nothing in its dialect may be an error in another's shape.

    A proxy reports a failure in its own words, such as `{"detail": "Upstream timed out"}` in the
    middle of a Chat stream.
    """
    for delta in deltas:
        if type(delta) is not Snapshot or delta.field not in _NAMES:
            return deltas
    with suppress(Unreadable):
        if (error := error_in(loads(event.data))) is not None:
            return [*deltas, Snapshot("error", error)]
    return deltas


def _dialect_of(event: Event) -> type[Dialect] | None:
    try:
        payload = loads(set_prompt_aside(event.data)[0])
    except Unreadable:
        return None
    return recognise(payload) if isinstance(payload, dict) else None


def _read_without_dialect(event: Event) -> list[Delta]:
    if event.event in KEEP_ALIVES:
        return []
    if event.event == OVERSIZED_EVENT:
        return [EVENT_UNREADABLE.fault(f"An event is larger than {MAX_EVENT_BYTES >> 20} MiB")]
    if event.event == NOISE_EVENT:
        return [_noise(event)]
    try:
        payload = loads(event.data)
    except Unreadable as reason:
        if event.event != "error":
            return _read_unparsed(event, reason)
        payload = event.data.decode(errors="replace").strip()
    error = error_in(payload)
    if error is None and event.event == "error":
        error = server_error(payload)
    if error is not None:
        return [Snapshot("error", error)]
    return [DIALECT_UNKNOWN.fault(f"No known dialect has a payload like {_preview(event)}")]


def _read_unparsed(event: Event, reason: Exception) -> list[Delta]:
    if _is_done(event):
        return [End()]
    if not _is_payload(event):
        return []
    return [EVENT_UNREADABLE.fault(f"The event {_preview(event)} is unreadable, because {reason}")]


def _noise(event: Event) -> Fault:
    if event.data.startswith(b"<"):
        what = "is an HTML or XML page"
    elif event.data.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd")):  # gzip, zstd
        what = "is still compressed"
    else:
        what = "holds no event and no JSON"
    return DIALECT_UNKNOWN.fault(f"The body {what}: {_preview(event)}")


def _is_payload(event: Event) -> bool:
    return event.event not in KEEP_ALIVES and event.data.strip() not in (b"", b"[DONE]")


def _is_done(event: Event) -> bool:
    return event.data.strip() == b"[DONE]"


def _preview(event: Event) -> str:
    """The start of an event, with control characters escaped."""
    text = event.data[:60].decode(errors="replace")
    return repr(text + "..." if len(event.data) > 60 else text)
