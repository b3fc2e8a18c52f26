"""`attach` for httpx and httpx2 clients, and so for the SDKs that are built on them.

It wraps one method of the client instance, the one that sends a request and follows its redirects.
The public ways fall short: a new transport loses the pool's limits and the environment's proxies,
and event hooks never hear of a call that fails before its response.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from .._core.errors import UsageError
from .attachment import Attachment
from .httpx_responses import credentials_of, library_of, response_in, tap_response, wrap_stream
from .pending import PendingCall
from .steered.choosing import is_steered, is_steered_async
from .steered.httpx_calls import Sending, send_steered, send_steered_async

_SEND = "_send_handling_redirects"


def is_httpx_client(client: object) -> bool:
    return bool(library_of(client, "Client") or library_of(client, "AsyncClient"))


def attach_httpx(client: Any, attachment: Attachment) -> None:
    send = getattr(client, _SEND, None)
    if send is None:
        raise UsageError("attach does not know this version of httpx; use streamtap.tap instead")
    untapped = send.untapped if isinstance(send, _Sender) else send
    sender = _SyncSender if library_of(client, "Client") else _AsyncSender
    setattr(client, _SEND, sender(untapped, attachment))


class _Sender:
    def __init__(self, untapped: Callable[..., Any], attachment: Attachment) -> None:
        self.untapped = untapped
        self._attachment = attachment

    def _pending_call(self, request: Any) -> PendingCall | None:
        encoding = request.headers.get("content-encoding", "")
        pending = self._attachment.pending_call(request.method, request.url.path, encoding)
        if pending is not None:
            pending.credentials = credentials_of(request)
        return pending


class _SyncSender(_Sender):
    def __call__(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if (pending := self._pending_call(request)) is None:
            return self.untapped(request, *args, **kwargs)
        if is_steered(pending):
            return send_steered(Sending(self.untapped, request, args, kwargs, pending))
        try:
            _copy_body(request, pending)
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
        if (pending := self._pending_call(request)) is None:
            return await self.untapped(request, *args, **kwargs)
        if await is_steered_async(pending):
            return await send_steered_async(Sending(self.untapped, request, args, kwargs, pending))
        try:
            _copy_body(request, pending)
            response = await self.untapped(request, *args, **kwargs)
        except BaseException as error:
            _end_unanswered(pending, error)
            if isinstance(error, Exception):
                await pending.begin().wait_shielded()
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
    if (response := response_in(error)) is not None:
        tap_response(response, call)
    call.end(error)


def _copy_body(request: Any, pending: PendingCall) -> None:
    if hasattr(request, "_content"):
        pending.add(request.content)
        pending.begin()
    else:
        request.stream = wrap_stream(request, _SyncUpload, _AsyncUpload, pending)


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
