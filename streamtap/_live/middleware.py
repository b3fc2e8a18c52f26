"""`TapMiddleware`: a tap on every generation call that an ASGI app serves."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Literal
from weakref import WeakValueDictionary

from .._core.deltas import Fault
from .._core.errors import Error, UsageError
from .._core.labels import _ambient, current_labels
from .._ledger import Ledger
from .._wire.dialects import DialectOption
from .._wire.paths import is_generation
from ..stages._call import new_record_id
from ..stages._capture import StagesHook
from .call import LiveCall, calls_of_app, logger
from .findings import LABELS_FAILED, STREAM_INTERRUPTED
from .lifespan import run_lifespan
from .pending import PendingCall, settings_for
from .served import App, Receive, Scope, Send, ServedCall, header

_TAPPED_BY = "streamtap.settings"  # in the scope, so that wrapping an app twice records once
_SUPPLY_WORDS = {"": False, "0": False, "false": False, "1": True, "true": True}


class TapMiddleware:
    """Records each generation call that `app` serves. Only `ask` and `supply` change a message.

    The record has the labels `side="served"` and a new `exchange`. A call that the app makes
    through `attach` or `tap` meanwhile has the same labels, but `side="upstream"`. At the
    lifespan's shutdown, every call that is queued or still running is stored.

    Args:
        ledger: Where to store the records. With none, it opens `$STREAMTAP_LEDGER`; and `ask`,
            `supply` and the label `rollout` default to `$STREAMTAP_ASK`, `$STREAMTAP_SUPPLY` and
            the `X-Rollout` header.
        labels: Takes the request's ASGI scope and returns its labels. A `None` value is left out.
        strict: Raise for streamtap's own faults, which otherwise become findings.

    The other arguments are those of `attach`. The engine that they steer is `app` itself.
    """

    def __init__(
        self,
        app: App,
        ledger: Ledger | None = None,
        *,
        labels: Callable[[Scope], Mapping[str, str | None] | None] | None = None,
        ask: str | None = None,
        supply: bool | Literal["same_text"] | None = None,
        sampling: dict[str, Any] | None = None,
        dialect: DialectOption = None,
        stages: StagesHook | None = None,
        strict: bool = False,
    ) -> None:
        if labels is not None and not callable(labels):
            raise UsageError(f"labels must be a function of the scope, not {type(labels).__name__}")
        if ledger is None:
            ledger, labels = _ledger_of_environment(), labels or _rollout_header
            ask = ask or os.environ.get("STREAMTAP_ASK") or None
            supply = _supply_of_environment() if supply is None else supply
        self.app = app
        self._settings = settings_for(
            ledger, ask, supply or False, dialect, stages, strict, sampling
        )
        self._labels = labels
        self._calls: WeakValueDictionary[str, LiveCall] = WeakValueDictionary()
        self._logged = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        token = calls_of_app.set(self._calls)
        try:
            if scope["type"] == "lifespan":
                await run_lifespan(self.app, scope, receive, send, self._store_everything)
            elif self._should_record(scope):
                await self._record(scope, receive, send)
            else:
                await self.app(scope, receive, send)
        finally:
            calls_of_app.reset(token)

    async def _record(self, scope: Scope, receive: Receive, send: Send) -> None:
        own, fault = self._labels_for(scope)
        labels = current_labels({"exchange": new_record_id(), **own, "side": "served"})
        encoding = header(scope.get("headers", ()), b"content-encoding")
        pending = PendingCall(self._settings, scope["path"], labels, encoding)
        call = ServedCall(pending, receive, send, fault)
        scope[_TAPPED_BY] = self._settings
        token = _ambient.set({**labels, "side": "upstream"})
        try:
            if self._settings.steering:
                await call.run_steered(self.app, scope)
            else:
                await self.app(scope, call.receive, call.send)
        except BaseException as error:
            await call.finish(error)
            raise
        else:
            await call.finish(None)
        finally:
            _ambient.reset(token)
            scope.pop(_TAPPED_BY, None)

    def _should_record(self, scope: Scope) -> bool:
        own, method, path = self._settings, scope.get("method", ""), scope.get("path", "")
        if scope["type"] != "http" or not is_generation(method, path, own.dialect):
            return False
        if (outer := scope.get(_TAPPED_BY)) is None or outer.ledger is not own.ledger:
            return True
        return bool(own.steering) and not outer.steering  # the outer one would see no ids

    def _labels_for(self, scope: Scope) -> tuple[dict[str, str], Fault | None]:
        try:
            given = (self._labels and self._labels(scope)) or {}
            labels = {name: value for name, value in given.items() if value is not None}
            current_labels(labels)  # checks them
        except Exception as error:
            fault = LABELS_FAILED.fault(f"The labels function failed with {type(error).__name__}")
            if self._settings.strict:
                raise UsageError(fault.finding.message) from error
            if not self._logged:
                self._logged = True
                logger.error("Calls are being recorded without their labels", exc_info=error)
            return {}, fault
        return labels, None

    async def _store_everything(self) -> None:
        """uvicorn raises SIGTERM again after this, so neither `with` nor `atexit` will run.

        The ledger stays open, and so do its other calls: it may be shared, or the app run again.
        """
        calls = [call for reference in self._calls.valuerefs() if (call := reference())]
        for call in calls:
            call.end(STREAM_INTERRUPTED.fault("The server shut down"))
        for ledger in {self._settings.ledger, *(call.ledger for call in calls if call.ledger)}:
            try:
                await ledger._flush().wait_stored_async()
            except Error as error:
                logger.error("At shutdown: %s", error)


def _ledger_of_environment() -> Ledger:
    if path := os.environ.get("STREAMTAP_LEDGER"):
        return Ledger(path)
    raise UsageError("TapMiddleware needs a ledger: pass one, or set STREAMTAP_LEDGER to its path")


def _supply_of_environment() -> Any:
    word = os.environ.get("STREAMTAP_SUPPLY", "").lower()
    return _SUPPLY_WORDS.get(word, word)  # any other is checked with the arguments


def _rollout_header(scope: Scope) -> dict[str, str | None]:
    return {"rollout": header(scope.get("headers", ()), b"x-rollout") or None}
