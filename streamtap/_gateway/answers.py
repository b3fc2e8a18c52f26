"""The replies that the gateway makes itself, and errors in the dialect of whoever asked."""

from collections.abc import Iterable

from .._core.json import Unreadable, loads
from .._engines import error_body
from .._live.asgi import Send

JSON = b"application/json"


class Refusal(Exception):
    """A request that is answered with an error, and goes no further."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


async def answer(
    send: Send,
    status: int,
    body: bytes,
    content_type: bytes = JSON,
    headers: Iterable[tuple[bytes, bytes]] = (),
) -> None:
    headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body)), *headers]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def answer_error(send: Send, path: str, status: int, message: str) -> None:
    challenge = [(b"www-authenticate", b"Bearer")] if status == 401 else []
    await answer(send, status, error_body(path, status, message), headers=challenge)


def in_dialect(path: str, status: int, body: bytes) -> bytes:
    """An engine's error as the client's SDK reads it. One that is so already stays as it is.

    An engine's web framework, its check of keys and any router before it each have their own form:
    `{"detail": ...}`, `{"error": "Unauthorized"}`, or a page of HTML.
    """
    try:
        parsed = loads(body)
    except Unreadable:
        parsed = None
    fields = parsed if isinstance(parsed, dict) else {}
    error = fields.get("error")
    nested = error.get("message") if isinstance(error, dict) else None
    if isinstance(nested, str) and (fields.get("type") == "error" or "/messages" not in path):
        return body
    candidates = (nested, error, fields.get("message"), fields.get("detail"))
    message = next((text for text in candidates if isinstance(text, str)), None)
    message = message or body[:2000].decode(errors="replace").strip()
    return error_body(path, status, message or f"The engine answered with status {status}")
