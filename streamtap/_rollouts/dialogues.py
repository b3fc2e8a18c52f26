"""A rollout's branches as messages. They go by content, so they need no token ids.

turn 1      Q1 A1
turn 2      Q1 A1 Q2 A2         dialogue:  Q1 A1 Q2 A2
a retry     Q1 A1 Q2 B2         dialogue:  Q1 A1 Q2 B2
turn 3            Q2 A2 Q3 A3   dialogue:  Q2 A2 Q3 A3

Turn 3 has turn 2 for its parent, but has dropped some of what A2 answered. So turn 2 still ends a
dialogue. Otherwise A1 would be in none, and A2 only after messages that did not lead to it.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .._calls.call import Call
from .._core.digests import Conversation
from .._core.findings import MESSAGES_LOST
from .._core.links import Link
from .._core.record import Choice, Message
from .._wire.conversation.as_chat import joined_to_prefill, reply_as_chat
from .changes import changed_rendering

Linked = Mapping[str, tuple[Call, Link]]
"""A rollout's calls by id."""


class Step(NamedTuple):
    """One choice of one call."""

    call: Call
    choice: Choice

    @property
    def key(self) -> tuple[str, int]:
        return self.call.record.id, self.choice.index


def steps_back(last: Step, linked: Linked) -> Iterator[Step]:
    """`last`, and then each earlier choice of its dialogue."""
    step: Step | None = last
    while step is not None:
        yield step
        step = _continued_by(step, linked)


def _continued_by(step: Step, linked: Linked) -> Step | None:
    """Its parent, if its request still has all that the parent was told."""
    parent, link = _parent_of(step, linked), linked[step.call.record.id][1]
    if parent is None or link.kind == "extends":
        return parent
    if link.cause == "history_edited":  # ids also show a reply that was echoed in other words
        return None
    earlier, later = parent.call.asked, step.call.asked
    return parent if earlier is None or later is None or _keeps(earlier, later) else None


def _keeps(earlier: Conversation, later: Conversation) -> bool:
    # A template's options are in no message, so a dialogue goes on through a change of them.
    if changed_rendering(earlier, later, strips_billing=True) not in (None, "template_changed"):
        return False
    if later.is_stateful:
        return True
    before_reply = [it.content for it in (later.before_echo, later.history) if it is not None]
    before_reply += (before for before, _ in later.earlier_echoes)
    return earlier.history.content in before_reply


def _parent_of(step: Step, linked: Linked) -> Step | None:
    link = linked[step.call.record.id][1]
    if link.parent is None:
        return None
    parent = linked[link.parent][0]
    choices = (it for it in parent.record.choices if it.index == (link.parent_choice or 0))
    return next((Step(parent, choice) for choice in choices), None)


def ends_among(steps: list[Step], linked: Linked) -> list[Step]:
    """Those that none of the others continues."""
    continued: set[tuple[str, int]] = set()
    for step in steps:
        earlier = _continued_by(step, linked)
        while earlier is not None and earlier.key not in continued:
            continued.add(earlier.key)
            earlier = _continued_by(earlier, linked)
    return [step for step in steps if step.key not in continued]


def messages_until(last: Step, linked: Linked) -> list[Message] | None:
    """What the model had been told, and then its reply. `None` if any of that is unknown.

    A request may name its history by an id. Then each earlier request has only a part of it, and
    only the last one's `instructions` count.
    """
    instructions: list[Message] = []
    turns: list[list[Message]] = []
    step: Step | None = last
    while step is not None:
        record, asked = step.call.record, step.call.asked
        if record.messages is None or any(f.code == MESSAGES_LOST.code for f in record.findings):
            return None
        reply = reply_as_chat(step.choice, record.tools or ())
        own = joined_to_prefill(record.messages, reply, record.dialect)
        if asked is not None and asked.instructions and own[0].get("role") == "system":
            system = own.pop(0)
            instructions = instructions if turns else [system]
        turns.append(own)
        if asked is None or not asked.is_stateful or _opens_a_thread(step, linked):
            return instructions + [message for turn in reversed(turns) for message in turn]
        step = _parent_of(step, linked)
    return None


def _opens_a_thread(step: Step, linked: Linked) -> bool:
    return linked[step.call.record.id][1].kind == "root"
