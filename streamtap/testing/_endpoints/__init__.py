"""The stub's wire formats, one module each."""

from collections.abc import Mapping
from typing import Any

from .base import Endpoint, error_body
from .chat import Chat
from .generate import Generate
from .messages import Messages
from .responses import Responses

__all__ = ["ENDPOINTS", "Chat", "Endpoint", "Messages", "Responses", "endpoint_for", "error_body"]

ENDPOINTS: dict[str, type[Endpoint]] = {
    "/v1/chat/completions": Chat,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
    "/inference/v1/generate": Generate,
}


def endpoint_for(request: Mapping[str, Any]) -> type[Endpoint]:
    """Chat and Messages render alike where nothing tells them apart."""
    if "input" in request:
        return Responses
    return Messages if Messages.recognises(request) else Chat
