"""`attach` for httpx and httpx2 clients, and so for the SDKs that are built on them.

It wraps one method of the client instance, the one that sends a request and follows its redirects.
The public ways fall short: a new transport loses the pool's limits and the environment's proxies,
and event hooks never hear of a call that fails before its response.
"""

from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import Any

from .._core.errors import UsageError
from .._engines import SideReply, SideRequest
from .attachment import Attachment
from .httpx_responses import library_of, tap_response, wrap_stream
from .pending import PendingCall
from .steering import BODY_HEADERS, JSON_HEADERS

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
        self._steers = bool(attachment.settings.steering)

    def _pending_call(self, request: Any) -> PendingCall | None:
        encoding = request.headers.get("content-encoding", "")
        return self._attachment.pending_call(request.method, request.url.path, encoding)


class _SyncSender(_Sender):
    def __call__(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if (pending := self._pending_call(request)) is None:
            return self.untapped(request, *args, **kwargs)
        try:
            if self._steers:
                pending.add(request.read())
                pending.steer_sync(_origin(request), partial(self._send_aside, request))
                pending.begin()
            else:
                _copy_body(request, pending)
            while (response := self._send(request, pending, args, kwargs)) is None:
                pass
        except BaseException as error:
            _end_unanswered(pending, error)
            pending.begin().wait()
            raise
        try:
            tap_response(response, pending.settle(), pending.plan)
            pending.begin().wait()
        except BaseException:
            response.close()
            raise
        return response

    def _send(self, request: Any, pending: PendingCall, args: Any, kwargs: Any) -> Any:
        """The response, or `None` if another plan is to be tried."""
        if pending.failure:
            return _own_response(request, *pending.failure)
        try:
            response = self.untapped(_as_planned(request, pending), *args, **kwargs)
        except Exception as error:
            if (refusal := _response_in(error)) and pending.fall_back(refusal.status_code):
                return None
            raise
        if pending.fall_back(response.status_code):
            response.close()
            return None
        return _as_answer_to(request, response, pending)

    def _send_aside(self, request: Any, side: SideRequest, timeout: float) -> SideReply:
        aside = _with_body(request, side.method, side.path, side.body)
        aside.extensions["timeout"] = dict.fromkeys(("connect", "read", "write", "pool"), timeout)
        try:
            response = self.untapped(aside, follow_redirects=False, history=[])
        except Exception as error:
            return _refusal_in(error)
        try:
            return SideReply(response.status_code, response.read())
        finally:
            response.close()


class _AsyncSender(_Sender):
    async def __call__(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        if (pending := self._pending_call(request)) is None:
            return await self.untapped(request, *args, **kwargs)
        try:
            if self._steers:
                pending.add(await request.aread())
                await pending.steer_async(_origin(request), partial(self._send_aside, request))
                pending.begin()
            else:
                _copy_body(request, pending)
            while (response := await self._send(request, pending, args, kwargs)) is None:
                pass
        except BaseException as error:
            _end_unanswered(pending, error)
            if isinstance(error, Exception):
                await pending.begin().wait_shielded()
            raise
        try:
            tap_response(response, pending.settle(), pending.plan)
            await pending.begin().wait_async()
        except BaseException:
            await response.aclose()
            raise
        return response

    async def _send(self, request: Any, pending: PendingCall, args: Any, kwargs: Any) -> Any:
        if pending.failure:
            return _own_response(request, *pending.failure)
        try:
            response = await self.untapped(_as_planned(request, pending), *args, **kwargs)
        except Exception as error:
            if (refusal := _response_in(error)) and pending.fall_back(refusal.status_code):
                return None
            raise
        if pending.fall_back(response.status_code):
            await response.aclose()
            return None
        return _as_answer_to(request, response, pending)

    async def _send_aside(self, request: Any, side: SideRequest) -> SideReply:
        aside = _with_body(request, side.method, side.path, side.body)
        try:
            response = await self.untapped(aside, follow_redirects=False, history=[])
        except Exception as error:
            return _refusal_in(error)
        try:
            return SideReply(response.status_code, await response.aread())
        finally:
            await response.aclose()


def _own_response(request: Any, status: int, body: bytes) -> Any:
    library: Any = library_of(request, "Request")
    headers = {"content-type": "application/json"}
    return library.Response(status, content=body, headers=headers, request=request)


def _origin(request: Any) -> str:
    return f"{request.url.scheme}://{request.url.netloc.decode()}"


def _as_planned(request: Any, pending: PendingCall) -> Any:
    plan = pending.changed
    return request if plan is None else _with_body(request, "POST", plan.path, plan.body)


def _with_body(request: Any, method: str, path: str, body: bytes | None) -> Any:
    """A new request with the caller's credentials. The caller's own may be sent again."""
    own = [(k, v) for k, v in request.headers.raw if k.decode().lower() not in BODY_HEADERS]
    library: Any = library_of(request, "Request")
    return library.Request(
        method,
        request.url if path == request.url.path else request.url.copy_with(path=path),
        headers=[*own, *JSON_HEADERS.items()],
        content=body,
        extensions=dict(request.extensions),
    )


def _as_answer_to(request: Any, response: Any, pending: PendingCall) -> Any:
    if pending.changed and not response.history:
        response.request = request
    return response


def _response_in(error: BaseException) -> Any:
    """The response, if `error` comes from an event hook that called `raise_for_status`."""
    response = getattr(error, "response", None)
    return response if library_of(response, "Response") else None


def _refusal_in(error: Exception) -> SideReply:
    if (response := _response_in(error)) is None:
        raise error
    return SideReply(response.status_code, getattr(response, "_content", b""))


def _end_unanswered(pending: PendingCall, error: BaseException) -> None:
    call = pending.settle()
    if (response := _response_in(error)) is not None:
        tap_response(response, call, pending.plan)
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
