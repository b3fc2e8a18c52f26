"""Turns a request and its reply into digests.

This runs for every record, on the user's event loop. It takes one pass over the request, keeps none
of its content, and raises nothing, whatever the request holds.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ..._core.digests import VERSION, Conversation
from ..._core.record import Choice
from .hashing import Hasher, digest_turn, digest_values
from .reading import read_reply, read_request
from .transcript import Input, ModelTurn, Transcript

_TEMPLATE_OPTIONS = ("chat_template", "chat_template_kwargs", "documents")


def fingerprint(
    request: Mapping[str, Any] | None, choices: Sequence[Choice]
) -> Conversation | None:
    """`None` if the request holds no conversation. Such a call is linked by its tokens alone."""
    if request is None:
        return None
    try:
        transcript = read_request(request)
        return None if transcript is None else _digest(request, transcript, choices)
    except (RecursionError, TypeError, ValueError):
        return None  # too deep, circular, or with keys that JSON cannot have


def _digest(
    request: Mapping[str, Any], transcript: Transcript, choices: Sequence[Choice]
) -> Conversation:
    last = transcript.entries[-1] if transcript.entries else None
    prefill = last if isinstance(last, ModelTurn) else None
    entries = transcript.entries[:-1] if prefill else transcript.entries
    turns = [entry for entry in entries if isinstance(entry, ModelTurn)]
    history, opening, before_echo = Hasher(), None, None
    if transcript.previous_response_id is not None:
        history.add(Input("previous response", transcript.previous_response_id))
    for entry in entries:
        if turns and entry is turns[0]:
            opening = history.digests()
        if turns and entry is turns[-1]:
            before_echo = history.digests()
        history.add(entry)
    return Conversation(
        version=VERSION,
        history=history.digests(),
        opening=(opening or history.digests()).content,
        turns=len(turns),
        echo=digest_turn(turns[-1]) if turns else None,
        before_echo=before_echo,
        prefill=digest_turn(prefill) if prefill else None,
        replies=tuple(digest_turn(read_reply(choice, prefill)) for choice in choices),
        previous_response_id=transcript.previous_response_id,
        system=digest_values(*filter(None, [transcript.instructions, *transcript.system])),
        instructions=digest_values(transcript.instructions),
        tools=digest_values(transcript.tools),
        model=digest_values(request.get("model")),
        template=digest_values(
            *(request.get(name) or None for name in _TEMPLATE_OPTIONS), _effort(request)
        ),
    )


def _effort(request: Mapping[str, Any]) -> Any:
    """Some templates write the reasoning effort into the system prompt."""
    reasoning = request.get("reasoning")
    nested = reasoning.get("effort") if isinstance(reasoning, Mapping) else None
    return request.get("reasoning_effort") or nested
