"""Servers' errors, which have much the same few shapes in every dialect."""

from typing import Any

from ..._core.json import Unreadable, as_text
from ..._core.record import ServerError

_MAX_MESSAGE_CHARACTERS = 4096


def error_in(payload: Any) -> ServerError | None:
    """The error that a whole payload reports, if it does."""
    if not isinstance(payload, dict):
        return None
    if payload.get("error"):
        return server_error(payload["error"])
    if "error" in (payload.get("object"), payload.get("type")):
        return server_error(payload)
    if set(payload) == {"detail"}:  # FastAPI's own, from in front of vLLM and SGLang
        return server_error(payload["detail"])
    return None


def server_error(error: Any) -> ServerError:
    """Read an error object, or a bare message."""
    if isinstance(error, list):
        # Validation errors quote the request under "input", and request content is not stored.
        reasons = [item.get("msg") if isinstance(item, dict) else item for item in error]
        return ServerError(_text("; ".join(map(_text, reasons))))
    if not isinstance(error, dict):
        return ServerError(_text(error) or "no reason given")
    code = error.get("code", error.get("status_code"))
    return ServerError(
        _text(error.get("message") or error),
        _text(error.get("type") or error.get("status")) or None,
        _text(code) or None,
    )


def _text(value: Any) -> str:
    try:
        return as_text(value)[:_MAX_MESSAGE_CHARACTERS]
    except Unreadable:
        return "an error nested too deep to show"
