"""Turns a request and its reply into digests.

This runs for every record, on the user's event loop. Its time is linear in the request, it keeps
none of the content, and it raises nothing, whatever the request holds.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from ..._core.digests import VERSION, Conversation, Digests
from ..._core.record import Choice
from ..sampling import adapter_of
from .echoes import cuts, earlier_echoes
from .hashing import Hasher, digest_turn, digest_values
from .media import media_beside_prompt, media_by_prompt, media_in
from .reading import is_conversation, read_reply, read_request
from .tools import shown_tools
from .transcript import Input, ModelTurn, Transcript
from .verbatim import verbatim, with_replies

UNDIGESTIBLE = (RecursionError, TypeError, ValueError)
"""Raised for a request that is too deep, is circular, or has keys that JSON cannot have."""

_TEMPLATE_OPTIONS = ("chat_template", "chat_template_kwargs", "documents")


class ReadConversation(NamedTuple):
    """A request's messages, read and digested once for all who need them."""

    transcript: Transcript
    digests: Conversation
    """All but the replies."""


def read_conversation(request: Mapping[str, Any]) -> ReadConversation | None:
    """`None` for a request that is no conversation, or that cannot be digested."""
    try:
        if (transcript := read_request(request)) is None:
            return None
        digests = _digest_request(request, transcript)
        return ReadConversation(
            transcript, replace(digests, verbatim=verbatim(request, transcript))
        )
    except UNDIGESTIBLE:
        return None


def fingerprint(
    request: Mapping[str, Any] | None, read: ReadConversation | None, choices: Sequence[Choice]
) -> Conversation | None:
    """`None` if nothing is known of the request. Such a call is linked by its tokens alone."""
    try:
        if request is None or (read is None and is_conversation(request)):
            return None
        if read is None:
            return _digest_prompt(request, choices)
        tools = shown_tools(request.get("tools")) if any(c.tool_calls for c in choices) else None
        replies = [read_reply(choice, read.transcript.prefill, tools) for choice in choices]
        return replace(
            read.digests,
            replies=tuple(map(digest_turn, replies)),
            verbatim=read.digests.verbatim and with_replies(read.digests.verbatim, replies),
        )
    except UNDIGESTIBLE:
        return None


def _digest_request(request: Mapping[str, Any], transcript: Transcript) -> Conversation:
    """All but the replies and the verbatim digests."""
    entries, prefill = transcript.history, transcript.prefill
    turns = {at: entry for at, entry in enumerate(entries) if isinstance(entry, ModelTurn)}
    places = list(turns)
    echo = turns[places[-1]] if places else None
    earlier = earlier_echoes(entries, places)
    before = _digests_before({*places[:1], *places[-1:], *earlier}, transcript)
    history = before[len(entries)]
    last = prefill or echo
    return Conversation(
        version=VERSION,
        history=history,
        opening=(before[places[0]] if places else history).content,
        turns=len(places),
        echo=digest_turn(echo) if echo else None,
        before_echo=before[places[-1]] if places else None,
        prefill=digest_turn(prefill) if prefill else None,
        previous_response_id=transcript.previous_response_id,
        system=digest_values(*filter(None, [transcript.instructions, *transcript.system])),
        instructions=digest_values(transcript.instructions),
        tools=digest_values(transcript.tools),
        model=digest_values(*filter(None, [request.get("model"), adapter_of(request)])),
        template=digest_values(
            *(request.get(name) or None for name in _TEMPLATE_OPTIONS), _effort(request)
        ),
        media=tuple(media_in(transcript.media)),
        thread=digest_values(_thread(request)),
        cuts=cuts(request, last, is_prefill=last is prefill) if last else (),
        earlier_echoes=tuple(
            (before[at].content, digest_turn(turn).content) for at, turn in earlier.items()
        ),
    )


def _digests_before(places: set[int], transcript: Transcript) -> dict[int, Digests]:
    """The digests of the history up to each of these places, and up to its end."""
    hasher, found = Hasher(), {}
    if transcript.previous_response_id is not None:
        hasher.add(Input("previous response", transcript.previous_response_id))
    for at, entry in enumerate(history := transcript.history):
        if at in places:
            found[at] = hasher.digests()
        hasher.add(entry)
    return found | {len(history): hasher.digests()}


def _digest_prompt(request: Mapping[str, Any], choices: Sequence[Choice]) -> Conversation:
    """A text or token prompt has no turns. Its ids say all there is to know, but for media."""
    media = tuple(media_beside_prompt(request))
    by_prompt = media_by_prompt(request) if media else []
    by_choice = [
        by_prompt[at * len(by_prompt) // len(choices)] for at in range(len(choices)) if by_prompt
    ]
    return Conversation(
        version=VERSION,
        history=Digests(""),
        opening="",
        media=media,
        media_by_choice=tuple(by_choice),
    )


def _thread(request: Mapping[str, Any]) -> Any:
    named = request.get("conversation")
    return named.get("id") if isinstance(named, Mapping) else named


def _effort(request: Mapping[str, Any]) -> Any:
    """Some templates write the reasoning effort into the system prompt."""
    reasoning = request.get("reasoning")
    nested = reasoning.get("effort") if isinstance(reasoning, Mapping) else None
    return request.get("reasoning_effort") or nested
