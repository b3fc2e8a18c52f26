"""`Gateway`: which route leads where."""

import os
import re
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, Literal
from weakref import WeakValueDictionary

import anyio.to_thread

from .._core.errors import Error, UsageError
from .._core.labels import current_labels
from .._engines import CallFailed
from .._ledger import Ledger
from .._ledger.episodes.attempts import episode_progress
from .._live.asgi import Receive, Scope, Send, credentials_of
from .._live.call import LiveCall, calls_of_app
from .._live.lifespan import run_lifespan, store_everything
from .._live.pending import MAX_SILENCE, MAX_WAIT, PendingCall, settings_for
from .._live.steered.call import SteeredCall
from .._live.steered.drivers import AsyncDriver
from .._live.steered.responding import Responder
from .._wire.paths import is_generation
from ..stages._call import new_record_id
from ..stages._capture import StagesHook
from . import agents, requests
from .answers import Refusal, answer, answer_error
from .control import Control
from .endings import Endings
from .fields import AllowedFields

if TYPE_CHECKING:
    from .metrics import Share
    from .upstream import Upstream

MAX_BODY_BYTES = 32 << 20

# An id may itself have `/v1/` in it, so a route is known by its end.
_AGENTS_ROUTE = re.compile(rf"(?s)(?:/rollouts/(.+))?({'|'.join(requests.ROUTES)})")
_CONTROL_ROUTE = re.compile(r"(?s)/rollouts/(.+)/(start|finish)")
_EPISODE_ROUTE = re.compile(r"(?s)/rollouts/(.+)")
_TRIES_ON_STALE_CONNECTIONS = 3


class Gateway:
    """An ASGI app that relays an agent's calls to an engine, steers them and records them.

    A call's rollout comes from `/rollouts/ID/v1/...`, or else from the `X-Rollout` header. The
    agent is not trusted: only generation, model listing and token counting are relayed. It also
    serves the trainer's routes under `/rollouts`, and `/health` and `/metrics`.

    It runs on asyncio, and needs the `serve` extra.

    Args:
        upstream: The engine's URL, such as `http://127.0.0.1:8000`.
        ledger: Where to store the records.
        sampling: Settings that override the agent's, on every API. It also takes `model`, and
            `max_tokens` as a cap. An episode's own win over these.
        control_key: What the trainer's routes need as `Authorization: Bearer`. The default is
            `$STREAMTAP_CONTROL_KEY`. With neither, they are refused.
        allow: More fields that an agent may send, such as `priority` or `vllm_xargs.my_option`.
        max_body_bytes: A larger request is refused, with status 413.
        max_silence: A call fails if the engine says nothing for this many seconds.

    The other arguments are those of `attach`. To ask for no ids, pass `ask=None, supply=False`.
    """

    def __init__(
        self,
        upstream: str,
        ledger: Ledger,
        *,
        ask: str | None = "auto",
        supply: bool | Literal["same_text"] = True,
        sampling: dict[str, Any] | None = None,
        control_key: str | None = None,
        allow: Iterable[str] = (),
        max_body_bytes: int = MAX_BODY_BYTES,
        max_wait: float = MAX_WAIT,
        max_silence: float = MAX_SILENCE,
        stages: StagesHook | None = None,
        strict: bool = False,
    ) -> None:
        try:
            from . import metrics
            from .upstream import Engine
        except ImportError as error:
            raise UsageError(f"The gateway needs {error.name}: install streamtap[serve]") from error
        if type(max_body_bytes) is not int or max_body_bytes < 1:
            raise UsageError(f"max_body_bytes must be a positive integer, not {max_body_bytes!r}")
        if not isinstance(control_key, str | None):
            raise UsageError(f"control_key must be a string, not {type(control_key).__name__}")
        key = os.environ.get("STREAMTAP_CONTROL_KEY") if control_key is None else control_key
        self._settings = settings_for(
            ledger,
            ask=ask,
            supply=supply,
            sampling=sampling,
            stages=stages,
            strict=strict,
            max_wait=max_wait,
            max_silence=max_silence,
            is_gateway=True,
        )
        self._ledger = ledger
        self._metrics = metrics
        self._max_body_bytes = max_body_bytes
        self._fields = AllowedFields(allow)
        self._engine = Engine(upstream, max_silence)
        self._endings = Endings(ledger)
        self._control = Control(ledger, key, self._endings, self._settings.counts)
        self._calls: WeakValueDictionary[str, LiveCall] = WeakValueDictionary()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            store = partial(store_everything, self._ledger, self._calls)
            await run_lifespan(self._engine.lifespan, scope, receive, send, store)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
            try:
                await self._route(path, scope, receive, send)
            except Refusal as refusal:
                await answer_error(send, path, refusal.status, str(refusal))
            except requests.ClientLeft:
                pass

    async def _route(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        method = scope["method"]
        if path == "/health" and method in ("GET", "HEAD"):
            await answer(send, 200, b'{"status":"ok"}')
        elif path == "/metrics" and method == "GET":
            text = self._metrics.as_text(self._shares())
            await answer(send, 200, text, self._metrics.CONTENT_TYPE)
        elif route := _AGENTS_ROUTE.fullmatch(path):
            requests.check_method(method, route[2])
            await self._relay(requests.rollout_of(scope, route[1]), route[2], scope, receive, send)
        elif path in ("/rollouts", "/rollouts/"):
            await self._control.start(None, scope, receive, send)
        elif method == "GET" and (route := _EPISODE_ROUTE.fullmatch(path)):
            await self._control.show(route[1], scope, send)
        elif route := _CONTROL_ROUTE.fullmatch(path):
            step = self._control.start if route[2] == "start" else self._control.finish
            await step(route[1], scope, receive, send)
        else:
            raise Refusal(404, f"This gateway relays only {', '.join(requests.ROUTES)}")

    async def _relay(
        self, rollout: str | None, path: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        body = await requests.read_body(scope, receive, self._max_body_bytes)
        body, request = self._fields.admit(body) if scope["method"] == "POST" else (b"", {})
        headers = requests.relayed_headers(scope, rollout)
        async with self._engine.connect(scope, headers, body) as upstream:
            if not is_generation(scope["method"], path):
                return await _relay_unrecorded(upstream, path, send)
            is_first_call = partial(self._is_first_call, rollout)
            own = await agents.labels_of(agents.Asked(scope["headers"], request, is_first_call))
            own |= {"exchange": new_record_id(), "side": "served"}
            labels = current_labels(own if rollout is None else {**own, "rollout": rollout})
            pending = PendingCall(self._settings, path, labels, "")
            pending.add(body)
            pending.credentials = credentials_of(scope)
            del request  # it can be many times the size of the body, and a call can take an hour
            return await self._generate(pending, upstream, receive, send)

    async def _generate(
        self, pending: PendingCall, upstream: "Upstream", receive: Receive, send: Send
    ) -> None:
        call = Responder(AsyncDriver(SteeredCall(pending, ""), upstream), receive, send)
        rollout, token = pending.labels.get("rollout"), calls_of_app.set(self._calls)
        try:
            with nullcontext() if rollout is None else self._endings.watching(rollout, call):
                await call.respond()
        finally:
            calls_of_app.reset(token)
            if (record := pending.call and pending.call.record) and (usage := record.usage):
                self._settings.counts["tokens", "prompt"] += usage.prompt_tokens or 0
                self._settings.counts["tokens", "completion"] += usage.completion_tokens or 0

    async def _is_first_call(self, rollout: str | None) -> bool:
        if rollout is None:
            return True
        try:
            _, calls = await anyio.to_thread.run_sync(episode_progress, self._ledger, rollout)
        except Error:  # it is unknown, as a rule
            return True
        return calls == 0

    def _shares(self) -> list["Share"]:
        return [self._metrics.Share(self._ledger.stats(), list(self._settings.counts.items()))]


async def _relay_unrecorded(upstream: "Upstream", path: str, send: Send) -> None:
    """The list of models, or a count of tokens."""
    for tries_left in reversed(range(_TRIES_ON_STALE_CONNECTIONS)):
        try:
            head, body = await upstream.open(path, None), b""
            while chunk := await upstream.read():
                body += chunk
        except CallFailed as failure:
            if not (tries_left and upstream.is_connection_error(failure)):
                raise Refusal(failure.status, str(failure)) from None
        else:
            headers = dict(head.headers)
            content_type = headers.pop(b"content-type")
            return await answer(send, head.status, body, content_type, headers.items())
    return None
