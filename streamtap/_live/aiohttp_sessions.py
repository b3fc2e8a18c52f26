"""`attach` for an `aiohttp.ClientSession`. It is imported only once a session has been given.

It wraps the one method of the session instance that every request goes through. A client
middleware would fall short: one given for a request replaces the session's, and each redirect would
be a call of its own.
"""

import io
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Any

import aiohttp
from yarl import URL

from .._wire.redaction import credentials_in
from .aiohttp_responses import tap_response
from .attachment import Attachment
from .pending import PendingCall
from .steered.aiohttp_calls import Options, decompresses, send_steered
from .steered.choosing import is_steered_async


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
        headers = self._session._prepare_headers(options.get("headers"))
        encoding = headers.get("content-encoding")
        pending = self._attachment.pending_call(method.upper(), url.path, encoding or "")
        if pending is None:
            return await self.untapped(method, target, **options)
        raw = ((k.encode(), str(v).encode(errors="replace")) for k, v in headers.items())
        pending.credentials = credentials_in(raw, url.raw_query_string.encode())
        try:
            steered = url.absolute and await is_steered_async(pending)
            if steered:
                await _gather_body(options)
            is_whole = self._copy_body(options, pending)
            if not (steered and pending.readable_body()):
                if is_whole:
                    pending.begin()
                return await self._send_tapped(url, options, pending)
        except BaseException as error:
            pending.begin().end(error)
            if isinstance(error, Exception):
                await pending.begin().wait_shielded()
            raise
        response = await send_steered(self._session, self.untapped, url, options, pending)
        await self._check_status(response, options)
        return response

    async def _send_tapped(
        self, url: URL, options: Options, pending: PendingCall
    ) -> aiohttp.ClientResponse:
        is_compressed = not decompresses(self._session, options)

        # aiohttp calls this with the last response, before it can raise for the status.
        async def tap_and_check(response: aiohttp.ClientResponse) -> None:
            tap_response(response, pending.begin(), is_compressed=is_compressed)
            await pending.begin().wait_async()  # if the body was empty, or has been read
            await self._check_status(response, options)

        return await self.untapped("POST", url, **options | {"raise_for_status": tap_and_check})

    async def _check_status(self, response: aiohttp.ClientResponse, options: Options) -> None:
        check = options.get("raise_for_status")
        check = self._session.raise_for_status if check is None else check
        if callable(check):
            await check(response)
        elif check:
            response.raise_for_status()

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
