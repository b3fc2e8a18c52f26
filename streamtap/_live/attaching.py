"""`attach`: finds the HTTP client inside what it is given, and puts a tap on its calls."""

import sys
from typing import Any, Literal, TypeVar

from .._core.errors import UsageError
from .._ledger import Ledger
from .._wire.dialects import DialectOption
from ..stages._capture import StagesHook
from .attachment import Attachment
from .httpx_clients import attach_httpx, is_httpx_client
from .pending import MAX_WAIT, settings_for

Client = TypeVar("Client")

_BEDROCK_CLIENTS = {"AnthropicBedrock", "AsyncAnthropicBedrock"}


def attach(
    client: Client,
    ledger: Ledger,
    *,
    ask: str | None = None,
    supply: bool | Literal["same_text"] = False,
    max_wait: float = MAX_WAIT,
    dialect: DialectOption = None,
    stages: StagesHook | None = None,
    strict: bool = False,
) -> Client:
    """Record each generation call that `client` makes from now on, and return the same client.

    Each attempt that an SDK makes is one record, redirects included. Copies that share the client's
    connections, such as `with_options()`, are attached with it. Attaching again replaces the ledger
    and the options.

    Args:
        client: An openai or anthropic SDK client, an httpx or httpx2 client, sync or async; or an
            `aiohttp.ClientSession`.
        ask: The engine's name, or `"auto"`. Its token flags are set on each request, and the
            caller gets no event or field that it did not ask for.
        supply: Send the very ids of the call that a request continues, so that it cannot drift.
            With `"same_text"`, only where their text equals the engine's own rendering.
        max_wait: For how many seconds a steered call in a rollout waits out a trouble that passes,
            such as a paused engine or a slow disk, before it fails.
        dialect: A `Dialect` of your own. Calls to its paths are recorded too, and read with it.
        stages: As for `Capture`.
        strict: Raise for streamtap's own faults, which otherwise become findings.

    Warns:
        NotRecordedWarning: The client calls an API that streamtap does not read.
    """
    settings = settings_for(
        ledger,
        ask=ask,
        supply=supply,
        dialect=dialect,
        stages=stages,
        strict=strict,
        max_wait=max_wait,
    )
    attachment = Attachment(settings)
    http = _http_client_of(client)
    if http is None:
        raise UsageError(
            "attach takes an openai, anthropic, httpx or httpx2 client or an aiohttp session, not "
            f"{type(client).__name__}. {_advice_for(client)}"
        )
    if is_httpx_client(http):
        attach_httpx(http, attachment)
    else:
        from .aiohttp_sessions import attach_aiohttp

        attach_aiohttp(http, attachment)
    if dialect is None and not _BEDROCK_CLIENTS.isdisjoint(_class_names(client)):
        attachment.warn_of("Bedrock InvokeModel", stacklevel=2)
    return client


def _http_client_of(client: object) -> Any:
    for http in (client, getattr(client, "_client", None)):  # the SDKs keep theirs in `_client`
        if is_httpx_client(http) or _is_aiohttp_session(http):
            return http
    return None


def _is_aiohttp_session(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("aiohttp"), "ClientSession", ()))


def _class_names(value: object) -> list[str]:
    return [kind.__name__ for kind in type(value).__mro__]


def _advice_for(client: object) -> str:
    """A framework's model object often holds a client or two, as LangChain's `ChatOpenAI` does."""
    fields = getattr(client, "__dict__", {})
    held = [f"`.{name}`" for name, value in fields.items() if _http_client_of(value) is not None]
    if held:
        return f"Give it an attached client, or attach those that it holds: {', '.join(held)}"
    return "Give it an attached client, or put streamtap.tap around the response body"
