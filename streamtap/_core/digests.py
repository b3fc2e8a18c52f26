"""The stored form of a call's conversation: a few digests, however long the conversation is."""

from typing import Final

from msgspec import Struct

VERSION: Final = 1
"""Raise it with any change to what is hashed. Digests of two versions never match."""


class Digests(Struct, frozen=True, omit_defaults=True):
    """Of one model turn, or of a run of messages. `None` stands for "there is none"."""

    content: str
    """What was said, without anything that a client may change when it echoes a turn."""
    # What `content` leaves out of model turns. These tell retries apart and explain drift.
    reasoning: str | None = None
    text: str | None = None
    arguments: str | None = None
    call_ids: str | None = None


class Conversation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A call continues another if its `echo` is that call's reply to its `before_echo`."""

    version: int
    history: Digests
    """The request's messages, without the system prompt and without a `prefill`."""
    opening: str
    """The content of `history` before its first model turn."""
    turns: int = 0
    """How many model turns `history` has."""
    echo: Digests | None = None
    """The last of those turns."""
    before_echo: Digests | None = None
    prefill: Digests | None = None
    """A model turn that ends the request, for the model to go on with."""
    replies: tuple[Digests, ...] = ()
    """For each choice, in order, the turn that a later request would echo."""
    previous_response_id: str | None = None
    system: str | None = None
    instructions: str | None = None
    """The part of `system` that `previous_response_id` does not carry over."""
    tools: str | None = None
    model: str | None = None
    template: str | None = None
    """The request's options for the chat template."""
