"""What is known of one call's parent."""

from typing import Literal

from msgspec import Struct

Kind = Literal["root", "extends", "drifted", "unproven", "unresolved"]


class Link(Struct, frozen=True, kw_only=True):
    """Which call a call continues. Content suggests a parent; only tokens prove one.

    `kind` is one of:
        root        It continues no earlier call.
        extends     Its prompt ids start with the parent's prompt and `exact` completion ids.
        drifted     Content names the parent, but the ids differ.
        unproven    Content names the parent, and there are no complete ids to prove it with.
        unresolved  It echoes a turn that no call, or more than one different call, produced.
    """

    call: str
    """The record's id."""
    kind: Kind
    parent: str | None = None
    parent_choice: int | None = None
    """The `index` of the parent's choice that is continued."""
    diverges_at: int | None = None
    """For `drifted`, the first position in the prompt that is not the parent's token."""
    cause: str | None = None
    """For `drifted`, the likely cause; for `unresolved`, the reason. A stable code."""
