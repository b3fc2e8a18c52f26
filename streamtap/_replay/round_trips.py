"""A saved request and its response. HAR and each VCR name the parts differently."""

import json
import re
from base64 import b64decode
from contextlib import suppress
from typing import Any, NamedTuple

from .._core.json import Unreadable, loads
from .._core.limits import MAX_EXPERTS_EVENT_BYTES
from .._wire.codings import TooLarge, Undecodable, decoder_for
from .._wire.dialects.routing import fields, name, objects
from .._wire.files import coding_of
from .._wire.other_apis import api_at
from .._wire.paths import is_generation

SavedRequest = dict[str, Any] | bytes | None

_STATUS = re.compile(r"[1-5][0-9][0-9]\b")
_HOLDER_KEYS = frozenset({"string", "base64_string", "encoding"})
# What a compressed body may expand to: this much, and so many times its size. A stream repeats
# itself far more than a request does.
_FREE_REQUEST_BYTES, _FREE_RESPONSE_BYTES, _FACTOR = 1 << 20, 64 << 20, 64


class UnreadRequest(bytes):
    """Stands for a request that cannot be decoded. Its text is the reason."""

    def __new__(cls, reason: str) -> "UnreadRequest":
        return super().__new__(cls, reason.encode())


class RoundTrip(NamedTuple):
    request: SavedRequest
    http_status: int | None
    body: bytes
    method: str = "POST"
    url: str | None = None
    """Without its query. `None` where the log has none, but is known to be of calls to a model."""


def round_trip_of(entry: Any) -> RoundTrip:
    request, response = fields(fields(entry).get("request")), fields(fields(entry).get("response"))
    if not request:
        raise Unreadable("it has no request")
    method = (name(request.get("method")) or "").upper() or "POST"
    url = (name(request.get("url") or request.get("uri")) or "").partition("?")[0]
    status = status_in(response)
    try:
        # Browsers keep a WebSocket's frames beside the exchange.
        frames = (_as_bytes(item.get("data")) for item in objects(entry.get("_webSocketMessages")))
        body = _body(response) or b"\n".join(frames)
        return RoundTrip(request_in(request), status, body, method, url)
    except (ValueError, TypeError, RecursionError) as error:
        if is_generation(method, url) or (method == "POST" and api_at(url)):
            raise Unreadable(f"a body cannot be decoded ({error})") from error
        return RoundTrip(None, status, b"", method, url)


def status_in(response: dict[str, Any]) -> int | None:
    status = response.get("status_code", response.get("statusCode", response.get("status")))
    status = fields(status).get("code", status)
    code = _STATUS.match(str(status)) if isinstance(status, int | str) else None
    return int(code[0]) if code else None  # browsers write 0 for "none"


def request_in(request: dict[str, Any]) -> SavedRequest:
    """One that cannot be decoded gives a finding, and does not cost the response."""
    try:
        return _mapping(request) or _body(request, _FREE_REQUEST_BYTES) or None
    except ValueError as error:
        return UnreadRequest(str(error))


def _mapping(message: dict[str, Any]) -> Any:
    """The body, if it was saved parsed."""
    body = message.get("body")
    if isinstance(inside := fields(body).get("string"), dict):
        return inside
    parsed = message.get("parsed_body") or message.get("json")
    # SGLang's request has a `text` too, so under `body` only VCR's own keys make a holder.
    if not parsed and fields(body).keys().isdisjoint(_HOLDER_KEYS):
        parsed = body
    return parsed if isinstance(parsed, dict) else None


def _body(message: dict[str, Any], free: int = _FREE_RESPONSE_BYTES) -> bytes:
    """Raises `ValueError` for broken base64, or a body that expands too far."""
    if (parsed := _mapping(message) or message.get("parsed_body")) is not None:
        return json.dumps(parsed, default=str).encode()
    data = _saved_bytes(message.get("postData") or message.get("content") or message.get("body"))
    # Most tools save the body decoded and keep the header all the same.
    if data.lstrip().startswith((b"{", b"data:", b"event:")):
        return data
    coding = coding_of(data[:8]) or _header(message, "content-encoding")
    if (decode := decoder_for(coding, limit=free + _FACTOR * len(data))) is None:
        return data
    try:
        return decode(data) or data
    except TooLarge as reason:
        raise ValueError(reason) from reason
    except Undecodable:
        return data


def _saved_bytes(holder: Any) -> bytes:
    """From a bare string, HAR's `{"text": ...}`, or VCR's `{"string": ...}` and its like."""
    if not isinstance(holder, dict):
        return _as_bytes(holder)
    if "base64_string" in holder:
        return b64decode(holder["base64_string"])
    data = _as_bytes(holder.get("text") or holder.get("string"))
    return _from_base64(data) if holder.get("encoding") == "base64" else data


def unpacked(base64: bytes) -> bytes:
    """What a field in base64 holds, decompressed if it needs to be and is not too large."""
    try:
        return _body({"body": {"base64_string": base64}})
    except ValueError:
        return b""


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, str):
        return value.encode("utf-8", "surrogatepass")
    return value if isinstance(value, bytes) else b""


def _from_base64(data: bytes) -> bytes:
    if data.startswith(b'["'):  # Polly.JS keeps each chunk apart
        with suppress(Unreadable):
            return b"".join(map(b64decode, loads(data)))
    return b64decode(b"".join(data.split()), validate=True)


def _header(message: dict[str, Any], wanted: str) -> str:
    headers = message.get("headers")
    pairs = [(item.get("name"), item.get("value")) for item in objects(headers)]
    for key, value in [*pairs, *fields(headers).items()]:
        if str(key).lower() == wanted:
            return ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return ""


MAX_ENTRY_BYTES = MAX_EXPERTS_EVENT_BYTES
TOO_LARGE = f"it is larger than {MAX_ENTRY_BYTES >> 20} MiB"


class ArchiveEntry(NamedTuple):
    line: int
    value: Any = None
    damage: str | None = None
    """Completes "unreadable, because ..."."""
