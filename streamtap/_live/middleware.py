"""`TapMiddleware`: a tap on every generation call that an ASGI app serves."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal
from weakref import WeakValueDictionary

from .._core.deltas import Fault
from .._core.errors import UsageError
from .._core.labels import current_labels, only_labels
from .._ledger import Ledger
from .._wire.dialects import DialectOption
from .._wire.paths import is_generation
from ..stages._call import new_record_id
from ..stages._capture import StagesHook
from .asgi import App, Message, Receive, Scope, Send, credentials_of, header, task_group
from .call import LiveCall, calls_of_app, logger
from .findings import LABELS_FAILED
from .lifespan import run_lifespan, store_everything
from .pending import MAX_REQUEST_BYTES, MAX_WAIT, PendingCall, settings_for
from .served import ServedCall
from .steered.call import SteeredCall
from .steered.choosing import is_steered_async
from .steered.drivers import AsyncDriver
from .steered.own_app import OwnApp
from .steered.responding import Responder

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
        max_wait: float = MAX_WAIT,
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
            ledger,
            ask=ask,
            supply=supply or False,
            dialect=dialect,
            stages=stages,
            strict=strict,
            max_wait=max_wait,
        )
        self._labels = labels
        self._calls: WeakValueDictionary[str, LiveCall] = WeakValueDictionary()
        self._logged = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        token = calls_of_app.set(self._calls)
        try:
            if scope["type"] == "lifespan":
                store = partial(store_everything, self._settings.ledger, self._calls)
                await run_lifespan(self.app, scope, receive, send, store)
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
        pending.credentials = credentials_of(scope)
        pending.faults += [fault] if fault else []
        scope[_TAPPED_BY] = self._settings
        try:
            if not await is_steered_async(pending):
                return await self._tap(pending, scope, receive, send)
            request = await _read_request(receive)
            if request[-1].get("more_body") or request[-1]["type"] != "http.request":
                return await self._tap(pending, scope, _replaying(request, receive), send)
            return await self._steer(pending, request, scope, receive, send)
        finally:
            scope.pop(_TAPPED_BY, None)

    async def _tap(self, pending: PendingCall, scope: Scope, receive: Receive, send: Send) -> None:
        call = ServedCall(pending, receive, send, current_labels())
        try:
            with only_labels({**pending.labels, "side": "upstream"}):
                await self.app(scope, call.receive, call.send)
        except BaseException as error:
            await call.finish(error)
            raise
        await call.finish(None)

    async def _steer(
        self,
        pending: PendingCall,
        request: list[Message],
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        for message in request:
            pending.add(message.get("body"))
        labels = {**pending.labels, "side": "upstream"}
        async with task_group() as tasks:
            app = OwnApp(self.app, scope, request, labels, tasks, self._settings.max_silence)
            await Responder(AsyncDriver(SteeredCall(pending, ""), app), receive, send).respond()
            await app.close()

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


async def _read_request(receive: Receive) -> list[Message]:
    """All its messages, unless it is too large to steer, or its client leaves first."""
    messages, size = [await receive()], 0
    while messages[-1].get("more_body") and size <= MAX_REQUEST_BYTES:
        size += len(messages[-1].get("body", b""))
        messages.append(await receive())
    return messages


def _replaying(messages: list[Message], receive: Receive) -> Receive:
    unread = messages[::-1]

    async def receive_again() -> Message:
        return unread.pop() if unread else await receive()

    return receive_again


def _ledger_of_environment() -> Ledger:
    if path := os.environ.get("STREAMTAP_LEDGER"):
        return Ledger(path)
    raise UsageError("TapMiddleware needs a ledger: pass one, or set STREAMTAP_LEDGER to its path")


def _supply_of_environment() -> Any:
    word = os.environ.get("STREAMTAP_SUPPLY", "").lower()
    return _SUPPLY_WORDS.get(word, word)  # any other is checked with the arguments


def _rollout_header(scope: Scope) -> dict[str, str | None]:
    return {"rollout": header(scope.get("headers", ()), b"x-rollout") or None}
