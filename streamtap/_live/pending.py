"""A call until its response begins: its request on the way, and the plan for steering it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from .._core.findings import REQUEST_UNREADABLE
from .._engines import CallFailed, FindEpisode, FindPrefix, Plan, Steering, error_body
from .._ledger import Ledger
from .._wire.codings import TooLarge, Undecodable, decoder_for
from .._wire.dialects import DialectOption
from .._wire.paths import dialect_to_force
from ..stages._capture import StagesHook, check_options, checked_stages
from .call import LiveCall, check_ledger, logger
from .steering import SendAsync, SendSync, run_async, run_sync

MAX_REQUEST_BYTES = 64 << 20
_REFUSALS = (400, 413, 422)  # 413: ids can double a body, past the limit of a proxy on the way


@dataclass(frozen=True)
class Settings:
    """What `attach` or a `TapMiddleware` was given, for each of its calls."""

    ledger: Ledger
    strict: bool
    dialect: DialectOption
    stages: StagesHook | None
    steering: Steering


def settings_for(
    ledger: Ledger,
    ask: str | None,
    supply: Any,
    dialect: DialectOption,
    stages: StagesHook | None,
    strict: bool,
    sampling: dict[str, Any] | None = None,
) -> Settings:
    """Check the options now, so that no call fails for them later."""
    check_ledger(ledger)
    check_options(dialect=dialect, stages=stages)
    stages = stages and partial(_run_checked, stages)
    strict = strict or ledger._strict
    steering = Steering(ask, supply, strict=strict, sampling=sampling)
    return Settings(ledger, strict, dialect, stages, steering)


def _run_checked(hook: StagesHook, default: list[Any]) -> list[Any]:
    """Raised inside the hook, the error for stages that cannot run is a finding, not the call's."""
    line = hook(default)
    return checked_stages(list(line) if isinstance(line, Iterable) else line)


class PendingCall:
    """Copies a request body as it passes, plans how to steer it, and begins its `LiveCall`."""

    def __init__(
        self, settings: Settings, path: str, labels: Mapping[str, str], content_encoding: str
    ) -> None:
        self.plan: Plan | None = None
        self.failure: tuple[int, bytes] | None = None
        """The status and body to answer with, if the plan failed the call."""
        self._settings = settings
        self._path = path
        self._labels = labels
        self._content_encoding = content_encoding
        self._parts: list[bytes] = []
        self._size = 0
        self._call: LiveCall | None = None
        self._settled = False

    @property
    def is_too_large(self) -> bool:
        return self._size > MAX_REQUEST_BYTES

    @property
    def changed(self) -> Plan | None:
        """The plan, if it sends something else than the caller's own request."""
        return self.plan if self.plan is not None and self.plan.changed else None

    def add(self, part: object) -> None:
        if self._call is None and isinstance(part, bytes | bytearray | memoryview):
            self._size += len(part)
            if not self.is_too_large:
                self._parts.append(bytes(part))

    def steer_sync(self, server: str, send: SendSync) -> None:
        """Make the plan. The whole body has been added."""
        if body := self._body_to_steer():
            steps = self._settings.steering.plan(server, self._path, body, labels=self._labels)
            try:
                self.plan = run_sync(steps, self._look_up, send)
            except CallFailed as failure:
                self._fail(failure)

    async def steer_async(self, server: str, send: SendAsync) -> None:
        if body := self._body_to_steer():
            steps = self._settings.steering.plan(server, self._path, body, labels=self._labels)
            try:
                self.plan = await run_async(steps, self._look_up, send)
            except CallFailed as failure:
                self._fail(failure)

    def _fail(self, failure: CallFailed) -> None:
        self.failure = failure.status, error_body(self._path, failure.status, str(failure))

    def fall_back(self, status: int) -> bool:
        """Whether the engine refused what steering added, and a plainer plan has taken its place.

        The refusal is no attempt of the caller's, so it is neither recorded nor shown.
        """
        if self.plan is None or self.plan.fallback is None or status not in _REFUSALS:
            return False
        self.plan = self.plan.fallback
        return True

    def begin(self) -> LiveCall:
        """The call, begun now if it was not yet, with as much of the request as has come."""
        if self._call is None:
            try:
                self._call = self._new_call(self.plan.request if self.plan else self._body())
            except Undecodable as reason:
                self._call = self._new_call(None)
                fault = REQUEST_UNREADABLE.fault(f"The request is unreadable: {reason}")
                self._call.add_fault(fault)
            self._parts.clear()
        return self._call

    def settle(self) -> LiveCall:
        """The call, once it is known that no other plan will be tried."""
        call = self.begin()
        if self.plan is not None and not self._settled:
            self._settled = True
            call.follow(self.plan)
        return call

    def _new_call(self, request: Mapping[str, object] | bytes | None) -> LiveCall:
        settings = self._settings
        return LiveCall(
            settings.ledger,
            request=request,
            labels=self._labels,
            dialect=dialect_to_force(self._path, settings.dialect),
            strict=settings.strict,
            stages=settings.stages,
        )

    def _look_up(self, need: FindPrefix | FindEpisode) -> object:
        try:
            return need.look_up(self._settings.ledger, self._labels.get("rollout"))
        except Exception as error:
            if self._settings.strict:
                raise
            logger.error("No prefix could be looked up; the call goes on", exc_info=error)
            return None

    def _body_to_steer(self) -> bytes | None:
        try:
            return self._body()
        except Undecodable:
            return None  # `begin` makes a finding of it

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
