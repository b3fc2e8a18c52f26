"""The stored form of a call's conversation: a few digests, however long the conversation is.

New calls must link to the ones in old ledgers, whose requests are gone. So what goes into a digest
never changes. To tell more apart, add a field, and let its default mean "not known".
"""

from typing import Final

from msgspec import Struct

VERSION: Final = 1
"""It seeds every digest, so digests of two versions never match."""


class Digests(Struct, frozen=True, omit_defaults=True):
    """Of one model turn, or of a run of messages. `None` stands for "there is none"."""

    content: str
    """What was said, without anything that a client may change when it echoes a turn."""
    # What `content` leaves out of model turns. These tell retries apart and explain drift.
    reasoning: str | None = None
    text: str | None = None
    arguments: str | None = None
    call_ids: str | None = None


class Verbatim(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the other digests forgive, and a prefix must not.

    A link can afford to forgive, as tokens then prove it. A prefix is given on content alone.
    Each of these is compared beside the forgiving digest, and holds only what that one leaves out.
    """

    history: str
    replies: tuple[str, ...] = ()
    reply_reasoning: tuple[str | None, ...] = ()
    last_reasoning: tuple[str, ...] = ()
    """One for each of the last turns of `history` that have some: a client may drop any of them."""
    all_reasoning: str | None = None
    """Of every turn's, if there are more than `last_reasoning` holds."""
    system: str | None = None
    tools: str | None = None
    options: str | None = None
    system_without_billing: str | None = None
    """`Conversation.system` less a billing block, if it has one; empty if nothing else is left."""


class Conversation(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A call continues another if its `echo` is that call's reply to its `before_echo`."""

    version: int
    history: Digests
    """The request's messages, without the system prompt and without a `prefill`."""
    opening: str
    """The content of `history` before its first model turn. Empty for a text or token prompt."""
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

    # A stored record may lack any of the following.
    media: tuple[str, ...] | None = None
    """The request's images, sounds and files, in order."""
    media_by_choice: tuple[tuple[str, ...], ...] = ()
    """The same for each choice, if the request is a batch of prompts with media."""
    thread: str | None = None
    """The id of a conversation whose history the server keeps."""
    cuts: tuple[str, ...] = ()
    """The content of the last model turn, up to each place where a client may have added to it."""
    earlier_echoes: tuple[tuple[str, str], ...] = ()
    """Other readings of `before_echo` and `echo`, in which the echo begins at an earlier turn."""
    verbatim: Verbatim | None = None

    @property
    def is_stateful(self) -> bool:
        """Whether the server holds messages that come before `history`."""
        return self.previous_response_id is not None or self.thread is not None
