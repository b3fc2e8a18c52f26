"""An archive's entry as a request and a response. HAR and each VCR name the parts differently."""

import json
import re
from base64 import b64decode
from contextlib import suppress
from typing import Any, NamedTuple

from ..._core.json import Unreadable, loads
from ..._wire.codings import Undecodable, decoder_for
from ..._wire.dialects.cues import fields, name, objects
from ..._wire.paths import is_generation

_OTHER_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "PUT", "PATCH", "DELETE", "CONNECT"})
_STATUS = re.compile(r"[1-5][0-9][0-9]\b")


class Exchange(NamedTuple):
    generation: bool | None
    """Whether it is a call to a model; `None` if only its body can tell."""
    request: dict[str, Any] | bytes | None
    http_status: int | None
    body: bytes


def exchange_of(entry: Any) -> Exchange:
    request, response = fields(fields(entry).get("request")), fields(fields(entry).get("response"))
    if not request:
        raise Unreadable("it has no request")
    method = (name(request.get("method")) or "").upper()
    path = (name(request.get("url") or request.get("uri")) or "").partition("?")[0]
    if method in _OTHER_METHODS:
        return Exchange(False, None, None, b"")
    status = response.get("status", response.get("status_code"))
    code = _STATUS.match(str(fields(status).get("code", status)))  # browsers write 0 for "none"
    status = int(code[0]) if code else None
    try:
        asked = fields(request.get("parsed_body")) or _body(request) or None
        return Exchange(is_generation(method, path) or None, asked, status, _body(response))
    except (ValueError, TypeError, RecursionError) as error:
        if not is_generation(method, path):
            return Exchange(False, None, None, b"")
        raise Unreadable(f"a body cannot be decoded ({error})") from error


def _body(message: dict[str, Any]) -> bytes:
    if message.get("parsed_body") is not None:
        return json.dumps(message["parsed_body"], default=str).encode()
    holder = message.get("postData") or message.get("content") or message.get("body")
    if not isinstance(holder, dict):
        data = _as_bytes(holder)
    elif "base64_string" in holder:
        data = b64decode(holder["base64_string"])
    else:
        data = _as_bytes(holder.get("text") or holder.get("string"))
        data = _from_base64(data) if holder.get("encoding") == "base64" else data
    coding = "gzip" if data.startswith(b"\x1f\x8b") else _header(message, "content-encoding")
    # Most tools save the body decoded and keep the header all the same.
    if (decode := decoder_for(coding)) and not data.lstrip().startswith(
        (b"{", b"data:", b"event:")
    ):
        with suppress(Undecodable):
            return decode(data) or data
    return data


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
