"""`attach` for an `aiohttp.ClientSession`. It is imported only once a session has been given.

It wraps the one method of the session instance that every request goes through. A client
middleware would fall short: one given for a request replaces the session's, and each redirect would
be a call of its own.
"""

import io
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from .._engines import SideReply, SideRequest
from .aiohttp_responses import tap_response
from .attachment import Attachment
from .pending import PendingCall
from .steering import BODY_HEADERS, JSON_HEADERS

Options = dict[str, Any]

_BODY_OPTIONS = ("data", "json", "compress", "chunked", "expect100", "upload_tracker")


def attach_aiohttp(session: aiohttp.ClientSession, attachment: Attachment) -> None:
    send: Any = session._request
    untapped = send.untapped if isinstance(send, _SessionSender) else send
    # Not `setattr`, of which aiohttp warns in development mode.
    vars(session)["_request"] = _SessionSender(session, untapped, attachment)


class _SessionSender:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        untapped: Callable[..., Awaitable[aiohttp.ClientResponse]],
        attachment: Attachment,
    ) -> None:
        self.untapped = untapped
        self._session = session
        self._attachment = attachment

    async def __call__(self, method: str, target: Any, **options: Any) -> aiohttp.ClientResponse:
        try:
            url = self._session._build_url(target)
        except (ValueError, TypeError):  # aiohttp has its own words for that
            return await self.untapped(method, target, **options)
        encoding = self._session._prepare_headers(options.get("headers")).get("content-encoding")
        pending = self._attachment.pending_call(method.upper(), url.path, encoding or "")
        if pending is None:
            return await self.untapped(method, target, **options)
        try:
            if self._attachment.settings.steering:
                await _gather_body(options)
            if self._copy_body(options, pending):
                if self._attachment.settings.steering and url.absolute:
                    send = partial(self._send_aside, url, options)
                    await pending.steer_async(str(url.origin()), send)
                pending.begin()
            while (response := await self._send(url, options, pending)) is None:
                pass
        except BaseException as error:
            pending.settle().end(error)
            if isinstance(error, Exception):
                await pending.begin().wait_shielded()
            raise
        return response

    async def _send(
        self, url: URL, options: Options, pending: PendingCall
    ) -> aiohttp.ClientResponse | None:
        """The tapped response, or `None` if another plan is to be tried."""
        if (plan := pending.changed) is not None:
            url, options = _at(url, plan.path), _with_body(options, plan.body)
        check = options.get("raise_for_status")
        check = self._session.raise_for_status if check is None else check
        is_compressed = not _first_given(
            options.get("auto_decompress"), self._session.auto_decompress
        )
        refused = False

        # aiohttp calls this with the last response, before it can raise for the status.
        async def tap_and_check(response: aiohttp.ClientResponse) -> None:
            nonlocal refused
            if refused := pending.fall_back(response.status):
                response.release()
                return
            tap_response(response, pending.settle(), pending.plan, is_compressed=is_compressed)
            await pending.begin().wait_async()  # if the body was empty, or has been read
            if callable(check):
                await check(response)
            elif check:
                response.raise_for_status()

        response = await self.untapped("POST", url, **options | {"raise_for_status": tap_and_check})
        return None if refused else response

    async def _send_aside(self, url: URL, options: Options, side: SideRequest) -> SideReply:
        options = _with_body(options, side.body)
        options |= {"raise_for_status": False, "allow_redirects": False, "auto_decompress": True}
        async with await self.untapped(side.method, _at(url, side.path), **options) as response:
            return SideReply(response.status, await response.read())

    def _copy_body(self, options: Options, pending: PendingCall) -> bool:
        """Return whether the body is whole. If it is not, it is copied as it is sent."""
        data, value = options.get("data"), options.get("json")
        if data is None and value is not None:
            # Serialise it once, as aiohttp would, so that what is recorded is what is sent.
            serialise = getattr(self._session, "_json_serialize_bytes", None)
            body = (serialise or self._session.json_serialize)(value)
            body = body.encode() if isinstance(body, str) else body
            data = options["data"] = aiohttp.BytesPayload(body, content_type="application/json")
            del options["json"]
        if isinstance(data, AsyncIterable):
            options["data"] = _copied(data, pending)
            return False
        pending.add(_bytes_in(data._value if isinstance(data, aiohttp.Payload) else data))
        return True


def _first_given(own: bool | None, default: bool) -> bool:
    return default if own is None else own


def _bytes_in(data: Any) -> object:
    if isinstance(data, io.IOBase) and data.seekable():
        file: Any = data
        start = file.tell()
        data = file.read()
        file.seek(start)
    return data.encode(errors="replace") if isinstance(data, str) else data


def _parts_of(data: AsyncIterable[bytes]) -> AsyncIterable[bytes]:
    """A proxy passes on its own `request.content`, which by itself gives lines, up to a limit."""
    return data.iter_any() if isinstance(data, aiohttp.StreamReader) else data


async def _gather_body(options: Options) -> None:
    """A request can be steered only once all of it is there."""
    if isinstance(data := options.get("data"), AsyncIterable):
        options["data"] = b"".join([part async for part in _parts_of(data)])


async def _copied(parts: AsyncIterable[bytes], pending: PendingCall) -> AsyncIterator[bytes]:
    async for part in _parts_of(parts):
        pending.add(part)
        yield part
    pending.begin()


def _at(url: URL, path: str) -> URL:
    return url if path == url.path else url.with_path(path).with_query(url.query)


def _with_body(options: Options, body: bytes | None) -> Options:
    """The options for a request with the caller's credentials and a body of ours."""
    own = CIMultiDict(options.get("headers") or {}).items()
    headers = [(name, value) for name, value in own if name.lower() not in BODY_HEADERS]
    kept = {name: value for name, value in options.items() if name not in _BODY_OPTIONS}
    # As a file: aiohttp warns that it could hold the event loop while it sends large bytes.
    data = None if body is None else io.BytesIO(body)
    return kept | {"data": data, "headers": [*headers, *JSON_HEADERS.items()]}
