"""`Gateway`: which route leads where."""

import os
import re
from typing import Any, Literal

from .._core.errors import UsageError
from .._ledger import Ledger
from .._ledger.prometheus import as_text
from .._live import TapMiddleware
from .._live.call import check_ledger
from .._live.served import Message, Receive, Scope, Send
from ..stages._capture import StagesHook
from . import admission
from .answers import Refusal, answer, answer_error
from .control import Control

MAX_BODY_BYTES = 32 << 20

_AGENTS_ROUTE = re.compile(r"(?s)(?:/rollouts/(.+?))?(/v1/.*)")
_CONTROL_ROUTE = re.compile(r"(?s)/rollouts/(.+)/(start|finish)")
_ROLLOUT = "streamtap.rollout"  # in the scope
_PROMETHEUS = b"text/plain; version=0.0.4; charset=utf-8"


class Gateway:
    """An ASGI app that relays an agent's calls to an engine, steers them and records them.

    A call's rollout comes from `/rollouts/ID/v1/...`, or else from the `X-Rollout` header. The
    agent is not trusted: only generation, model listing and token counting are relayed. It also
    serves `POST /rollouts/ID/start`, `POST /rollouts/ID/finish`, `/health` and `/metrics`.

    It runs on asyncio, and needs the `serve` extra.

    Args:
        upstream: The engine's URL, such as `http://127.0.0.1:8000`.
        ledger: Where to store the records.
        sampling: Settings that override the agent's, on every API. It also takes `model`, and
            `max_tokens` as a cap. An episode's own win over these.
        control_key: What `start` and `finish` need as `Authorization: Bearer`. The default is
            `$STREAMTAP_CONTROL_KEY`. With neither, they are refused.
        max_body_bytes: A larger request is refused, with status 413.

    The other arguments are those of `attach`. To change no request, pass `ask=None, supply=False`.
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
        max_body_bytes: int = MAX_BODY_BYTES,
        stages: StagesHook | None = None,
        strict: bool = False,
    ) -> None:
        try:
            from .relay import Relay
        except ImportError as error:
            raise UsageError("The gateway needs aiohttp: install streamtap[serve]") from error
        check_ledger(ledger)
        if type(max_body_bytes) is not int or max_body_bytes < 1:
            raise UsageError(f"max_body_bytes must be a positive integer, not {max_body_bytes!r}")
        if not isinstance(control_key, str | None):
            raise UsageError(f"control_key must be a string, not {type(control_key).__name__}")
        key = os.environ.get("STREAMTAP_CONTROL_KEY") if control_key is None else control_key
        self._ledger = ledger
        self._max_body_bytes = max_body_bytes
        self._control = Control(ledger, key)
        self._engine = TapMiddleware(
            Relay(upstream),
            ledger,
            labels=lambda scope: {"rollout": scope[_ROLLOUT]},
            ask=ask,
            supply=supply,
            sampling=sampling,
            stages=stages,
            strict=strict,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._engine(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
            try:
                await self._route(path, scope, receive, send)
            except Refusal as refusal:
                await answer_error(send, path, refusal.status, str(refusal))
            except admission.ClientLeft:
                pass

    async def _route(self, path: str, scope: Scope, receive: Receive, send: Send) -> None:
        if path == "/health" and scope["method"] in ("GET", "HEAD"):
            await answer(send, 200, b'{"status":"ok"}')
        elif path == "/metrics" and scope["method"] == "GET":
            await answer(send, 200, self._metrics().encode(), _PROMETHEUS)
        elif control := _CONTROL_ROUTE.fullmatch(path):
            # Added to the agent's base URL, it would end an episode "7/v1", and leave "7" open.
            if (meant := control[1].removesuffix("/v1")) != control[1]:
                raise Refusal(404, f"Leave out /v1: the route is /rollouts/{meant}/{control[2]}")
            await self._control.serve(control[2], control[1], scope, receive, send)
        else:
            route = _AGENTS_ROUTE.fullmatch(path)
            rollout, path = route.groups() if route else (None, path)
            admission.check_route(scope["method"], path)
            await self._relay(admission.rollout_of(scope, rollout), path, scope, receive, send)

    async def _relay(
        self, rollout: str | None, path: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        body, headers = await admission.read_body(scope, receive, self._max_body_bytes), []
        if scope["method"] == "POST":
            admission.check_request(body)
            headers.append((b"content-type", b"application/json"))
        else:
            body = b""
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_admitted() -> Message:
            return unread.pop() if unread else await receive()

        headers += admission.relayed_headers(scope)
        admitted = {**scope, "path": path, "root_path": "", "headers": headers, _ROLLOUT: rollout}
        await self._engine(admitted, receive_admitted, send)

    def _metrics(self) -> str:
        return as_text(self._ledger.stats())
