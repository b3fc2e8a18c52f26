"""What differs between a request and its parent, that the parent's ids would hide.

The forgiving digests have matched by now. These are the comparisons of what they forgive.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from .._core.digests import Conversation, Digests, Verbatim
from .._wire.conversation.hashing import digest_values
from .._wire.conversation.reading import read_reply
from .._wire.conversation.transcript import Input, ModelTurn
from .._wire.conversation.verbatim import (
    digest_reasoning,
    digest_verbatim,
    reasoning_by_turn,
    split_turn,
)
from .drift import changed_setup
from .replies import GivenReply


class Echo(NamedTuple):
    """A model turn of a request, with the messages before it."""

    turn: ModelTurn
    digests: Digests
    entries: Sequence[Input | ModelTurn]
    before: Digests

    def renames_calls_of(self, parent: GivenReply) -> bool:
        earlier = parent.answers and parent.answers.history.call_ids
        return (self.digests.call_ids, self.before.call_ids) != (parent.digests.call_ids, earlier)


def changed_rendering(
    earlier: Conversation, later: Conversation, *, strips_billing: bool
) -> str | None:
    """What differs between two requests, apart from their messages."""
    if strips_billing:
        earlier, later = _without_billing(earlier), _without_billing(later)
    if changed := changed_setup(earlier, later):
        return changed
    if (old := earlier.verbatim) is None or (new := later.verbatim) is None:
        return None
    if old.system != new.system and later.previous_response_id == earlier.previous_response_id:
        return "system_prompt_changed"
    if old.tools != new.tools:
        return "tools_changed"
    return "template_changed" if old.options != new.options else None


def hidden_change(parent: GivenReply, earlier: Conversation, echo: Echo) -> str | None:
    """What differs in the parent's reply as it is echoed, or in the messages before it."""
    if earlier.thread is not None:
        return "server_holds_history"
    given = [extra.data for extra in parent.choice.extras if extra.kind == "signature"]
    if not all(data in given for data in echo.turn.encrypted):
        return "reasoning_changed"
    if (stored := earlier.verbatim) is None or parent.position >= len(stored.replies):
        return _change_without_verbatim(parent, earlier, echo)
    if digest_verbatim(echo.entries) != stored.history:
        return "history_edited"
    if not _keeps_or_drops_reasoning(stored, reasoning_by_turn(echo.entries)):
        return "reasoning_changed"
    if digest_reasoning(echo.turn) not in (None, stored.reply_reasoning[parent.position]):
        return "reasoning_changed"
    same = digest_verbatim([echo.turn]) == stored.replies[parent.position]
    return None if same and not _is_padded(echo, parent) else "reply_changed"


def _change_without_verbatim(parent: GivenReply, earlier: Conversation, echo: Echo) -> str | None:
    """For a parent with no verbatim digests. What its others cannot vouch for has changed."""
    has_unknown = any(isinstance(entry, ModelTurn) and entry.unknown for entry in echo.entries)
    if has_unknown or echo.before.text != earlier.history.text:
        return "history_edited"
    if echo.before.reasoning not in (None, earlier.history.reasoning):
        return "reasoning_changed"
    if echo.digests.reasoning not in (None, parent.digests.reasoning):
        return "reasoning_changed"
    if earlier.prefill is None:
        same = digest_verbatim([echo.turn]) == digest_verbatim([read_reply(parent.choice)])
    else:  # the record has only the end of this turn
        same = echo.digests.text == parent.digests.text and not echo.turn.unknown
    return None if same and not _is_padded(echo, parent) else "reply_changed"


def _keeps_or_drops_reasoning(stored: Verbatim, now: list[str]) -> bool:
    return set(now) <= set(stored.last_reasoning) or digest_values(now) == stored.all_reasoning


def _is_padded(echo: Echo, parent: GivenReply) -> bool:
    """A reply's ends may be trimmed, but not added to. A blank stands in for no text."""
    text = split_turn(echo.turn)[1]
    if text.strip() in (text, "") or echo.digests.text == parent.digests.text:
        return False
    return text not in parent.choice.text


def _without_billing(asked: Conversation) -> Conversation:
    if asked.verbatim is None or asked.verbatim.system_without_billing is None:
        return asked
    return replace(asked, system=asked.verbatim.system_without_billing or None)
