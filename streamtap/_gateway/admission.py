"""What an agent may send. Whatever is not listed here never reaches the engine.

An engine serves its controls on the same port as its generations: one POST can pause it or load
other weights. And an id outside the vocabulary ends an SGLang server.
"""

from typing import Any

from .._core.json import Unreadable, loads
from .._engines import prompt_ids_field
from .._live.pending import count_json_marks, decode_request
from .._live.served import Receive, Scope, header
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
# These make an engine connect to another host, or run code that the request brings.
_CONTROL_FIELDS = (
    *("kv_transfer_params", "ec_transfer_params", "bootstrap_host", "bootstrap_port"),
    *("custom_logit_processor", "logits_processors"),
)
# vLLM takes tensors as parts of a message too, and knows such a part by its type or by its key.
_EMBEDDING_PARTS = ("prompt_embeds", "image_embeds", "audio_embeds", "video_embeds")
# Engines take orders in headers too, such as which replica to use.
_HEADERS = (b"authorization", b"x-api-key", b"api-key", b"accept", b"user-agent")
_HEADER_FAMILIES = (b"anthropic-", b"openai-")

_MAX_ROLLOUT_LENGTH = 512
# Each value costs time on the event loop, which all agents share.
_MAX_JSON_MARKS = 500_000


class ClientLeft(Exception):
    """The connection closed before the request was whole."""


def check_route(method: str, path: str) -> None:
    if path not in ROUTES:
        raise Refusal(404, f"This gateway relays only {', '.join(ROUTES)}")
    if method != ROUTES[path]:
        raise Refusal(405, f"{path} takes only {ROUTES[path]}")


def relayed_headers(scope: Scope) -> list[tuple[bytes, bytes]]:
    headers = ((name.lower(), value) for name, value in scope.get("headers", ()))
    return [pair for pair in headers if pair[0] in _HEADERS or pair[0].startswith(_HEADER_FAMILIES)]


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


def check_request(body: bytes) -> None:
    """What cannot be read here is refused too: the engine's parser might find ids in it."""
    request = parse_object(body)
    if field := prompt_ids_field(request) or _embedding_part(request):
        raise Refusal(400, f"This gateway takes prompts only as text; leave out `{field}`")
    if field := next((name for name in _CONTROL_FIELDS if request.get(name)), None):
        raise Refusal(400, f"This gateway relays no order to the engine; leave out `{field}`")


def _embedding_part(request: dict[str, Any]) -> str | None:
    for item in _objects_in(request, "messages", "input"):
        for part in _objects_in(item, "content", "output"):
            for name in _EMBEDDING_PARTS:
                if name in part or part.get("type") == name:
                    return name
    return None


def _objects_in(fields: dict[str, Any], *names: str) -> list[dict[str, Any]]:
    lists = (value for name in names if isinstance(value := fields.get(name), list))
    return [entry for value in lists for entry in value if isinstance(entry, dict)]
