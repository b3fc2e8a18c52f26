"""A call until its response begins: its host's settings, and its request on the way."""

import threading
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio

from .._core.deltas import Fault
from .._core.errors import UsageError
from .._core.findings import REQUEST_UNREADABLE
from .._core.json import Unreadable, loads
from .._engines import Steering
from .._ledger import Intake, Ledger
from .._wire.codings import TooLarge, Undecodable, decoder_for
from .._wire.dialects import DialectOption
from .._wire.paths import dialect_to_force
from ..stages._capture import StagesHook, check_options, checked_stages
from .call import LiveCall, RequestBody, check_ledger

MAX_REQUEST_BYTES = 64 << 20
MAX_WAIT = 600.0
"""Seconds. Longer than a weight update, and as long as the SDKs wait by default."""
MAX_SILENCE = 3600.0
"""Seconds. An engine says nothing while it makes a whole reply, which can take most of this."""
STEERING_AT_ONCE = 16
"""How many calls of one host may be looking something up, or waiting for renders."""


class Turns:
    def __init__(self) -> None:
        self.on_threads = threading.Semaphore(STEERING_AT_ONCE)
        self.on_loop = anyio.Semaphore(STEERING_AT_ONCE)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What `attach`, a `TapMiddleware` or a `Gateway` was given, and what its calls share."""

    ledger: Ledger
    strict: bool
    dialect: DialectOption
    stages: StagesHook | None
    steering: Steering
    max_wait: float
    max_silence: float
    is_gateway: bool
    turns: Turns = field(default_factory=Turns)
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """For the gateway's metrics: by name, and the value of that metric's one label."""


def settings_for(
    ledger: Ledger,
    *,
    ask: str | None,
    supply: Any,
    stages: StagesHook | None,
    strict: bool,
    max_wait: float,
    max_silence: float = MAX_SILENCE,
    dialect: DialectOption = None,
    sampling: dict[str, Any] | None = None,
    is_gateway: bool = False,
) -> Settings:
    """Check the options now, so that no call fails for them later."""
    check_ledger(ledger)
    check_options(dialect=dialect, stages=stages)
    for name, seconds in (("max_wait", max_wait), ("max_silence", max_silence)):
        if type(seconds) not in (int, float) or not 0 < seconds <= threading.TIMEOUT_MAX:
            raise UsageError(f"{name} must be a finite number of seconds above 0, not {seconds!r}")
    strict = strict or Intake(ledger).strict
    return Settings(
        ledger=ledger,
        strict=strict,
        dialect=dialect,
        stages=stages and partial(_run_checked, stages),
        steering=Steering(ask, supply, strict=strict, sampling=sampling),
        max_wait=max_wait,
        max_silence=max_silence,
        is_gateway=is_gateway,
    )


def _run_checked(hook: StagesHook, default: list[Any]) -> list[Any]:
    """Raised inside the hook, the error for stages that cannot run is a finding, not the call's."""
    line = hook(default)
    return checked_stages(list(line) if isinstance(line, Iterable) else line)


class PendingCall:
    """Copies a request body as it passes, and begins its `LiveCall`."""

    def __init__(
        self, settings: Settings, path: str, labels: Mapping[str, str], content_encoding: str
    ) -> None:
        self.settings = settings
        self.path = path
        self.labels = labels
        self.call: LiveCall | None = None
        self.credentials: list[str] = []
        """Those of the request, to keep out of an error that quotes them."""
        self.faults: list[Fault] = []
        """For the record, once the call begins."""
        self._content_encoding = content_encoding
        self._parts: list[bytes] = []
        self._size = 0

    @property
    def is_too_large(self) -> bool:
        return self._size > MAX_REQUEST_BYTES

    def add(self, part: object) -> None:
        if self.call is None and isinstance(part, bytes | bytearray | memoryview):
            self._size += len(part)
            if not self.is_too_large:
                self._parts.append(bytes(part))

    def readable_body(self) -> bytes | None:
        try:
            return self._body()
        except Undecodable:
            return None  # `begin` makes a finding of it

    def asks_for_stream(self) -> bool:
        try:
            request = loads(self.readable_body() or b"")
        except Unreadable:
            return False
        return isinstance(request, dict) and bool(request.get("stream"))

    def begin(self, request: RequestBody = None) -> LiveCall:
        """The call, begun now if it was not yet: with `request`, or as much as has come."""
        if self.call is None:
            try:
                self.call = self._new_call(self._body() if request is None else request)
            except Undecodable as reason:
                self.call = self._new_call(None)
                self.faults.append(REQUEST_UNREADABLE.fault(f"The request is unreadable: {reason}"))
            for fault in self.faults:
                self.call.add_fault(fault)
            if request is None:  # a steered call may have to be planned again
                self._parts.clear()
        return self.call

    def _new_call(self, request: RequestBody) -> LiveCall:
        settings = self.settings
        return LiveCall(
            settings.ledger,
            request=request,
            labels=self.labels,
            dialect=dialect_to_force(self.path, settings.dialect),
            strict=settings.strict,
            stages=settings.stages,
            credentials=self.credentials,
        )

    def _body(self) -> bytes | None:
        if self.is_too_large:
            raise TooLarge(f"it is larger than {MAX_REQUEST_BYTES >> 20} MiB")
        return decode_request(b"".join(self._parts), self._content_encoding) or None


def decode_request(body: bytes, content_encoding: str, limit: int = MAX_REQUEST_BYTES) -> bytes:
    """A request's JSON, if the work of reading it is in proportion to the bytes that were sent.

    That work is done on the event loop, and is mostly for each value: 3 KB of gzip can hold a
    million empty messages. Real requests shrink to a tenth or so, far from either bound.
    """
    decode = decoder_for(content_encoding, limit=min(limit, (4 << 20) + 200 * len(body)))
    if decode is None:
        return body
    decoded = decode(body)
    if count_json_marks(decoded) > 20_000 + 4 * len(body):
        raise TooLarge("it expands to far more JSON values than a real request of its size")
    return decoded


def count_json_marks(body: bytes) -> int:
    """At least as many as the values in it, and quick to find without parsing."""
    return sum(map(body.count, (b",", b"{", b"[")))
