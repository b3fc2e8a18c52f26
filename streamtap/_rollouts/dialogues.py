"""A rollout's branches as messages. They follow every link, so they need no token ids.

turn 1      Q1 A1
turn 2      Q1 A1 Q2 A2         dialogue:  Q1 A1 Q2 A2
a retry     Q1 A1 Q2 B2         dialogue:  Q1 A1 Q2 B2
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from .._calls.call import Call
from .._core.findings import MESSAGES_LOST
from .._core.links import Link
from .._core.record import Choice, Message
from .._wire.conversation.as_chat import reply_as_chat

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
    """`last`, and then each choice that it continues."""
    step: Step | None = last
    while step is not None:
        yield step
        step = _parent_of(step, linked)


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
        earlier = _parent_of(step, linked)
        while earlier is not None and earlier.key not in continued:
            continued.add(earlier.key)
            earlier = _parent_of(earlier, linked)
    return [step for step in steps if step.key not in continued]


def messages_until(last: Step, linked: Linked) -> list[Message] | None:
    """What the model had been told, and then its reply. `None` if any of that is unknown.

    A request may name its history by an id. Then each earlier request has only a part of it, and
    only the last one's `instructions` count.
    """
    instructions: list[Message] = []
    turns: list[list[Message]] = []
    for step in steps_back(last, linked):
        record, asked = step.call.record, step.call.asked
        if record.messages is None or any(f.code == MESSAGES_LOST.code for f in record.findings):
            return None
        own = [*record.messages, reply_as_chat(step.choice)]
        if asked is not None and asked.instructions and own[0].get("role") == "system":
            system = own.pop(0)
            instructions = instructions if turns else [system]
        turns.append(own)
        if asked is None or not asked.is_stateful or _opens_a_thread(step, linked):
            return instructions + [message for turn in reversed(turns) for message in turn]
    return None


def _opens_a_thread(step: Step, linked: Linked) -> bool:
    return linked[step.call.record.id][1].kind == "root"
