"""Which requests are taken. Whatever is not listed here never reaches the engine.

An engine serves its controls on the same port as its generations: one POST can pause it or load
other weights. And an id outside the vocabulary ends an SGLang server.
"""

import hashlib
from typing import Any

from .._core.json import Unreadable, loads
from .._live.asgi import Receive, Scope, header
from .._live.pending import count_json_marks, decode_request
from .._wire.codings import TooLarge, Undecodable
from .answers import Refusal

ROUTES = {
    "/v1/chat/completions": "POST",
    "/v1/completions": "POST",
    "/v1/responses": "POST",
    "/v1/messages": "POST",
    "/v1/messages/count_tokens": "POST",
    "/v1/responses/input_tokens": "POST",
    "/v1/models": "GET",
}
# Engines take orders in headers too, such as which replica to use.
_HEADERS = (b"authorization", b"x-api-key", b"api-key", b"accept", b"user-agent")
_HEADER_FAMILIES = (b"anthropic-", b"openai-")
# vllm-router and sglang-router keep the calls that share these on one replica, with their cache.
_AFFINITY_HEADERS = ("x-session-id", "x-smg-routing-key")

_MAX_ROLLOUT_LENGTH = 512
# Each value costs time on the event loop, which all agents share.
_MAX_JSON_MARKS = 500_000


class ClientLeft(Exception):
    """The connection closed before the request was whole."""


def check_method(method: str, path: str) -> None:
    if method != ROUTES[path]:
        raise Refusal(405, f"{path} takes only {ROUTES[path]}")


def relayed_headers(scope: Scope, rollout: str | None) -> list[tuple[str, str]]:
    own = ((name.lower(), value) for name, value in scope.get("headers", ()))
    kept = [pair for pair in own if pair[0] in _HEADERS or pair[0].startswith(_HEADER_FAMILIES)]
    headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in kept]
    if rollout is not None:
        # A digest, as an id need not fit in a header, and whoever knows it can join its episode.
        digest = hashlib.sha256(rollout.encode()).hexdigest()[:32]
        headers += [(name, digest) for name in _AFFINITY_HEADERS]
    return headers


def rollout_of(scope: Scope, in_path: str | None) -> str | None:
    """The path wins: the trainer chose the agent's base URL, and the agent chooses its headers."""
    if in_path is not None:
        return checked_rollout(in_path)
    named = {value for name, value in scope.get("headers", ()) if name.lower() == b"x-rollout"}
    if len(named) > 1:
        raise Refusal(400, "The request has several X-Rollout headers")
    # As UTF-8, like the path, so that both name a rollout alike.
    return checked_rollout(b"".join(named).decode(errors="replace")) or None


def checked_rollout(rollout: str) -> str:
    # Bytes that are not UTF-8 all become U+FFFD, which would join two rollouts.
    if len(rollout) > _MAX_ROLLOUT_LENGTH or not rollout.isprintable() or "\ufffd" in rollout:
        raise Refusal(400, f"A rollout's id is up to {_MAX_ROLLOUT_LENGTH} printable characters")
    # A base URL that ends in /v1, where the SDK or the trainer adds that, names no other rollout.
    if rollout.endswith("/v1"):
        raise Refusal(404, f"Leave out /v1: routes are added to /rollouts/{rollout[:-3]}")
    if not {".", ".."}.isdisjoint(rollout.split("/")):
        raise Refusal(404, "A rollout's id has no part `.` or `..`, which clients take out of URLs")
    return rollout


async def read_body(scope: Scope, receive: Receive, limit: int) -> bytes:
    """The whole body, decoded. Reading stops as soon as it is known to be too large."""
    too_large = Refusal(413, f"The request is larger than this gateway's limit of {limit:,} bytes")
    headers = scope.get("headers", ())
    if (length := header(headers, b"content-length")[:20]).isdecimal() and int(length) > limit:
        raise too_large
    body, more = bytearray(), True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ClientLeft
        body += message.get("body", b"")
        more = message.get("more_body", False)
        if len(body) > limit:
            raise too_large
    try:
        return decode_request(bytes(body), header(headers, b"content-encoding"), limit)
    except Undecodable as reason:
        status = 413 if isinstance(reason, TooLarge) else 400
        raise Refusal(status, f"The request cannot be decoded: {reason}") from None


def parse_object(body: bytes) -> dict[str, Any]:
    if count_json_marks(body) > _MAX_JSON_MARKS:
        raise Refusal(413, f"The request has more than {_MAX_JSON_MARKS:,} commas and brackets")
    try:
        parsed = loads(body)
    except Unreadable as reason:
        raise Refusal(400, f"The request is unreadable: {reason}") from None
    if not isinstance(parsed, dict):
        raise Refusal(400, "The request must be a JSON object")
    return parsed
