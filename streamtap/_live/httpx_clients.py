"""`attach`: a tap on every generation call of one client.

It wraps one method of the httpx client instance, the one that sends a request and follows its
redirects. The public ways fall short: a new transport loses the pool's limits and the environment's
proxies, and event hooks never hear of a call that fails before its response.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any, TypeVar

from .._core.errors import UsageError
from .._core.labels import current_labels
from .._ledger import Ledger
from .._wire.paths import is_generation
from .call import check_ledger
from .httpx_responses import library_of, tap_response, wait_shielded, wrap_stream
from .pending import PendingCall

Client = TypeVar("Client")

_SEND = "_send_handling_redirects"


def attach(client: Client, ledger: Ledger, *, strict: bool = False) -> Client:
    """Record each generation call that `client` makes from now on, and return the same client.

    Each attempt that an SDK makes is one record, redirects included. Copies that share the client's
    connections, such as `with_options()`, are attached with it. Attaching again changes the ledger.

    Args:
        client: An openai or anthropic SDK client, or an httpx or httpx2 client; sync or async.
        strict: Raise for streamtap's own faults, which otherwise become findings.
    """
    check_ledger(ledger)
    http, sender = _http_client(client)
    send = getattr(http, _SEND, None)
    if send is None:
        raise UsageError("attach does not know this version of httpx; use streamtap.tap instead")
    untapped = send.untapped if isinstance(send, _Sender) else send
    setattr(http, _SEND, sender(untapped, ledger, strict))
    return client


def _http_client(client: Any) -> tuple[Any, type["_Sender"]]:
    for http in (client, getattr(client, "_client", None)):  # the SDKs keep theirs in `_client`
        if library_of(http, "Client"):
            return http, _SyncSender
        if library_of(http, "AsyncClient"):
            return http, _AsyncSender
    raise UsageError(
        f"attach takes an openai, anthropic, httpx or httpx2 client, not {type(client).__name__}. "
        "For any other, put streamtap.tap around the response body"
    )


class _Sender:
    def __init__(self, untapped: Callable[..., Any], ledger: Ledger, strict: bool) -> None:
        self.untapped = untapped
        self._ledger = ledger
        self._strict = strict

    def _begin(self, request: Any) -> PendingCall:
        encoding = request.headers.get("content-encoding", "")
        pending = PendingCall(self._ledger, current_labels(), encoding, self._strict)
        if hasattr(request, "_content"):
            pending.add(request.content)
            pending.begin()
        else:
            request.stream = wrap_stream(request, _SyncUpload, _AsyncUpload, pending)
        return pending


class _SyncSender(_Sender):
    def __call__(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_generation(request.method, request.url.path):
            return self.untapped(request, *args, **kwargs)
        pending = self._begin(request)
        try:
            response = self.untapped(request, *args, **kwargs)
        except BaseException as error:
            _end_unanswered(pending, error)
            pending.begin().wait()
            raise
        try:
            tap_response(response, pending.begin())
            pending.begin().wait()
        except BaseException:
            response.close()
            raise
        return response


class _AsyncSender(_Sender):
    async def __call__(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_generation(request.method, request.url.path):
            return await self.untapped(request, *args, **kwargs)
        pending = self._begin(request)
        try:
            response = await self.untapped(request, *args, **kwargs)
        except BaseException as error:
            _end_unanswered(pending, error)
            if isinstance(error, Exception):
                await wait_shielded(pending.begin())
            raise
        try:
            tap_response(response, pending.begin())
            await pending.begin().wait_async()
        except BaseException:
            await response.aclose()
            raise
        return response


def _end_unanswered(pending: PendingCall, error: BaseException) -> None:
    call = pending.begin()
    response = getattr(error, "response", None)  # an event hook called `raise_for_status`
    if library_of(response, "Response"):
        tap_response(response, call)
    call.end(error)


class _StreamedUpload:
    """A request body that is an iterator, copied as it is sent."""

    def __init__(self, stream: Any, pending: PendingCall) -> None:
        self._stream = stream
        self._pending = pending


class _SyncUpload(_StreamedUpload):
    def __iter__(self) -> Iterator[bytes]:
        for part in self._stream:
            self._pending.add(part)
            yield part
        self._pending.begin()


class _AsyncUpload(_StreamedUpload):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for part in self._stream:
            self._pending.add(part)
            yield part
        self._pending.begin()
