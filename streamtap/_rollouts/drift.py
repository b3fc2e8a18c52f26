"""The likely cause of a drift, with no tokenizer.

Digests show what the client changed. What the chat template changed shows only in the ids: where
they part, and how many are gone. The cause is advice for people; no training decision rests on it.
"""

import json
from collections.abc import Iterable
from typing import NamedTuple

from .._calls.call import Call
from .._core.digests import Conversation, Digests
from .._core.record import Choice
from .._wire.finish_reasons import AT_STOP_STRING
from .replies import GivenReply
from .tokens import WIDTH

# Tokens. A template may open a turn with a few, such as a think tag, that it leaves out later.
_TURN_OPENING = 6
_TAIL = 2


def changed_setup(earlier: Conversation, later: Conversation) -> str | None:
    """What differs between two requests, apart from their messages."""
    if earlier.model and later.model and earlier.model != later.model:
        return "model_changed"
    if later.is_stateful or earlier.is_stateful:
        # The server keeps system messages with the history, but `instructions` are sent anew.
        same_system = earlier.instructions == later.instructions
    else:
        same_system = earlier.system == later.system
    if not same_system:
        return "system_prompt_changed"
    if earlier.tools != later.tools:
        return "tools_changed"
    return "template_changed" if earlier.template != later.template else None


def ended_on_stop_string(choice: Choice) -> bool:
    """Its ids then hold text that the client never saw, and lack the token that closes a turn."""
    return choice.stop_string is not None or choice.finish_reason in AT_STOP_STRING


class Drift(NamedTuple):
    call: Call
    echo: Digests | None
    at: int

    def cause(self, parent: GivenReply, lineage: Iterable[GivenReply]) -> str:
        """`lineage` is the parent, and then each earlier reply that is in its prompt."""
        if self._has_other_calls(parent):
            return "history_edited"  # wherever the ids first part, this alone would have split them
        if self.at >= parent.start:
            return self._within(parent, self.echo)
        if changed := self._changed_request(parent):
            return changed
        for reply in lineage:
            if reply.start <= self.at < reply.length:
                return self._within(reply, None)
            if 0 < reply.start - self.at <= _TURN_OPENING and reply.digests.reasoning:
                return "reasoning_dropped"
        return "template_changed" if parent.answers else "history_edited"

    def _has_other_calls(self, parent: GivenReply) -> bool:
        """Whether the agent has rewritten the reply's tool calls, and `supply` has seen so too."""
        is_edited = self.echo is not None and self.echo.content != parent.digests.content
        return is_edited and self.call.record.supply == "history_edited"

    def _changed_request(self, parent: GivenReply) -> str | None:
        earlier, later = parent.answers, self.call.asked
        if earlier is None or later is None:
            return None
        if changed := changed_setup(earlier, later):
            return changed
        before = later.history if self.echo is later.prefill else later.before_echo
        if before is None or self.echo is None or earlier.is_stateful:
            return None  # the server holds the history
        if before.content != earlier.history.content:
            seen, now = parent.sampled.media, self.call.media
            changed_media = seen and now is not None and now[: len(seen)] != seen
            return "media_changed" if changed_media else "history_edited"
        return _changed_detail(earlier.history, before)

    def _within(self, reply: GivenReply, echo: Digests | None) -> str:
        """The ids part inside this reply."""
        said, choice, offset = reply.digests, reply.choice, self.at - reply.start
        is_unechoed = echo is not None and not echo.reasoning
        if said.reasoning and (is_unechoed or self._lacks_reasoning(reply)):
            return "reasoning_dropped"
        if echo and echo.reasoning != said.reasoning:
            return "reasoning_changed"
        if ended_on_stop_string(reply.sampled.choice):
            return "stop_string"
        if echo and echo.content != said.content:
            return "history_edited"
        # The calls follow the prose. Sizes are only estimates, so half of it is near enough.
        rewritten = echo and echo.arguments not in (None, said.arguments)
        prose = _tokens_for(len(choice.reasoning) + len(choice.text), choice)
        if (rewritten or _would_be_rewritten(choice)) and offset >= prose // 2:
            return "arguments_reserialised"
        if (echo and echo.text != said.text) or _would_be_trimmed(choice, offset):
            return "whitespace_changed"
        return "arguments_reserialised" if rewritten else "retokenised"

    def _lacks_reasoning(self, reply: GivenReply) -> bool:
        """Whether the reply parts at its start and ends early by about its reasoning's length."""
        ids, prompt = reply.choice.token_ids, self.call.prompt
        if not ids or not prompt or self.at - reply.start > _TURN_OPENING:
            return False
        choice = reply.choice
        thought = choice.reasoning or choice.text.rpartition("</think>")[0]
        lost = max(2, _tokens_for(len(thought), choice) // 2)
        window = prompt[reply.start : reply.start + max(0, len(ids) - lost)].tobytes()
        found = window.find(ids[-_TAIL:].tobytes())
        return found >= 0 and found % WIDTH == 0


def _changed_detail(earlier: Digests, later: Digests) -> str | None:
    if earlier.reasoning != later.reasoning:
        return "reasoning_dropped" if earlier.reasoning else "reasoning_changed"
    if earlier.arguments != later.arguments:
        return "arguments_reserialised"
    if earlier.text != later.text:
        return "whitespace_changed"
    return "tool_call_ids_changed" if earlier.call_ids != later.call_ids else None


def _tokens_for(characters: int, choice: Choice) -> int:
    """About how many of a choice's tokens that many of its characters took."""
    calls = sum(len(call.name) + len(call.arguments) for call in choice.tool_calls)
    total = len(choice.reasoning) + len(choice.text) + calls
    return len(choice.token_ids or ()) * characters // max(total, 1)


def _would_be_rewritten(choice: Choice) -> bool:
    """Templates parse a call's arguments and write them out as `json.dumps` does."""
    try:
        return any(
            json.dumps(json.loads(call.arguments), ensure_ascii=False) != call.arguments
            for call in choice.tool_calls
        )
    except (ValueError, RecursionError):
        return False


def _would_be_trimmed(choice: Choice, offset: int) -> bool:
    """Many templates trim a message."""
    at_end = offset >= len(choice.token_ids or ()) - 1 - _TAIL
    return (offset == 0 and choice.text[:1].isspace()) or (at_end and choice.text[-1:].isspace())
