"""An error for a stream that has begun, and so has its status already."""

from .._core.json import dumps, loads
from .through_chat import error_body


def error_event(path: str, status: int, message: str) -> bytes:
    """An event for which the SDK of the API at `path` raises."""
    path, body = path.rstrip("/"), error_body(path, status, message)
    if path.endswith("/responses"):
        # Its own event is flat, but the openai SDK raises only for one that has an `error`.
        flat = {"type": "error", "code": "server_error", "message": message, "param": None}
        body = dumps(loads(body) | flat)
    name = b"event: error\n" if path.endswith(("/responses", "/messages")) else b""
    return b"%sdata: %s\n\n" % (name, body)
