"""A call as its client saw it, with the engine's own record of each choice."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from .._core.digests import Conversation
from .._core.findings import PROMPT_COUNT_MISMATCH, RECORD_MISSING
from .._core.links import Link
from .._core.packed import TokenIds
from .._core.record import Choice, Record
from .._wire.dialects.choices.endings import CONTEXT_ONLY
from .._wire.finish_reasons import ABORTS
from .._wire.sampling import settings_of

Media = tuple[str, ...] | None
"""Digests, in order. `None` if the request was not seen, or its record has no `media`."""


class SampledChoice(NamedTuple):
    """One choice as the engine sampled it, and what then became of it."""

    record: Record
    choice: Choice
    prompt: TokenIds | None
    """Its prompt ids, unless the record gives cause to doubt them."""
    media: Media
    delivered: bool
    cut: bool = False
    """Whether it was broken off on its way from the engine to the client."""

    @property
    def model(self) -> str | None:
        return self.record.model

    @property
    def sampling(self) -> dict[str, Any]:
        return settings_of(self.record, self.choice)

    @property
    def aborted(self) -> bool:
        """Stopped from outside. A reply with no finish reason may have been, so it counts."""
        reason = self.choice.finish_reason
        return self.cut or reason is None or reason in ABORTS or self.record.status != "complete"


@dataclass(slots=True, eq=False)
class Call:
    record: Record
    """For a call through a proxy, the served side's content with the upstream side's tokens."""
    sampled_choices: tuple[SampledChoice, ...]
    """One for each of the record's choices."""
    asked: Conversation | None
    """The request in which it names its parent, if that has messages."""
    prompt: TokenIds | None
    """The prompt ids that its choices share, unless the record gives cause to doubt them."""
    media: Media
    fronts: tuple[Record, ...]
    """The stored records of what the client got, by which an episode knows it."""
    sides: tuple[Record, ...]
    """All the stored records behind it."""
    unserved: tuple[SampledChoice, ...] = ()
    """What was sampled upstream but is not known to have reached the client."""
    copies: int = 0
    """How many of `sides` are second recordings."""
    is_repeat: bool = False
    """Another rollout has this very call, and trains on it."""
    no_upstream: bool = False
    """A proxy served it with no ids, and no upstream call was recorded."""
    is_step: bool = False
    """A proxy made it on the way to a reply, so no client can continue it."""
    after: Link | None = None
    """Its link to the step before it, which the join has settled."""

    @classmethod
    def of(cls, record: Record) -> "Call":
        """The call of a record that needs no other."""
        asked = record.conversation
        media = None if asked is None else asked.media
        by_choice = () if asked is None else asked.media_by_choice  # in a batch of prompts
        reached_client = not client_left(record)
        sampled_choices = [
            SampledChoice(
                record,
                choice,
                prompt=trusted_prompt(record, choice),
                media=by_choice[at] if at < len(by_choice) else media,
                # A context-only reply goes to the worker that decodes, and not to an agent.
                delivered=reached_client and choice.finish_reason != CONTEXT_ONLY,
            )
            for at, choice in enumerate(record.choices)
        ]
        return cls(
            record,
            tuple(sampled_choices),
            asked=messages_of(record),
            prompt=trusted_prompt(record),
            media=media,
            fronts=(record,),
            sides=(record,),
        )

    @property
    def lost(self) -> bool:
        return any(map(is_hole, self.sides))


def tokens_of(sampled: SampledChoice) -> bytes:
    """Its prompt and its reply, packed. This is a copy: do not keep one for each call."""
    prompt, ids = sampled.prompt, sampled.choice.token_ids
    return (b"" if prompt is None else prompt.tobytes()) + (b"" if ids is None else ids.tobytes())


def trusted_prompt(record: Record, choice: Choice | None = None) -> TokenIds | None:
    """The prompt ids of a choice or a whole call, unless they are miscounted or made up."""
    for finding in record.findings:
        concerns_it = choice is None or finding.choice in (None, choice.index)
        if concerns_it and finding.code == PROMPT_COUNT_MISMATCH.code:
            return None
    prompt = (choice or record).prompt_token_ids
    # vLLM gives zeros for a prompt of embeddings, and a stored record may have them.
    return prompt if prompt is not None and any(prompt) else None


def messages_of(record: Record) -> Conversation | None:
    """The digests of a record's request, unless that was a text or token prompt."""
    asked = record.conversation
    return asked if asked is not None and asked.opening else None


def side_of(record: Record) -> str | None:
    """`served` or `upstream` for the two sides of a proxy's exchange."""
    side = record.labels.get("side")
    return side if side in ("served", "upstream") and "exchange" in record.labels else None


def has_ids(record: Record) -> bool:
    return any(choice.token_ids is not None for choice in record.choices)


def is_hole(record: Record) -> bool:
    return bool(record.findings) and _has_finding(record, RECORD_MISSING.code)


def client_left(record: Record) -> bool:
    """Whether the reply's client had gone before the reply was over."""
    if not record.findings:
        return False
    if _has_finding(record, "client_left"):
        return True
    # On any other side, a stream that was interrupted may as well be the engine's doing.
    broke_off = record.status != "complete" and _has_finding(record, "stream_interrupted")
    return broke_off and side_of(record) == "served"


def began(record: Record) -> tuple[float, str]:
    """For the order that people expect. Hosts' clocks differ, so it proves nothing."""
    return record.started_at, record.id


def _has_finding(record: Record, code: str) -> bool:
    return any(finding.code == code for finding in record.findings)
