"""Turns a request and its reply into digests."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._record import Choice
from .digests import Conversation


def fingerprint(
    request: Mapping[str, Any] | None, choices: Sequence[Choice]
) -> Conversation | None:
    if request is None:
        return None
    previous = request.get("previous_response_id")
    return Conversation(previous if isinstance(previous, str) else None)
