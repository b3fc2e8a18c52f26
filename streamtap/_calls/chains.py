"""Upstream calls that continue each other, and so are served together and are not rivals.

They are a reply that was resumed after an abort, the turns of a tool loop that a proxy runs itself,
or the two halves of a call that one worker begins and another decodes.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from .._core.links import Link
from .._wire.dialects.choices.endings import CONTEXT_ONLY
from .call import Call, SampledChoice, tokens_of
from .wording import Wording

LinkCalls = Callable[[Sequence[Call]], list[Link]]
"""Says which of some calls continue which. That is the linker's job, in the package above."""


@dataclass(eq=False)
class Chain:
    """One upstream choice, and through `before`, those that led to it."""

    call: Call
    position: int
    before: "Chain | None" = None
    link: Link | None = None

    @property
    def sampled(self) -> SampledChoice:
        return self.call.sampled_choices[self.position]

    @property
    def is_resumed(self) -> bool:
        """Whether it goes on with the reply before it, with no input in between."""
        if self.before is None:
            return False
        if self.call.asked is not None and self.call.asked.prefill is not None:
            return True
        earlier = self.before.sampled
        end = len(earlier.prompt or ()) + len(earlier.choice.token_ids or ())
        return end > 0 and len(self.sampled.prompt or ()) == end

    def stand_alone(self) -> None:
        self.before = self.link = None

    def members(self) -> list["Chain"]:
        """First to last."""
        members = [self]
        while (before := members[-1].before) is not None:
            members.append(before)
        return members[::-1]

    @cached_property
    def readings(self) -> list["Reading"]:
        """What a proxy may have served of it, shortest first.

        Say the model calls a tool (1), begins its answer (2), is aborted, and is resumed (3). A
        proxy serves 3 alone, or 2 and 3, or all that was said.
        """
        members = self.members()
        last_reply = max(at for at, member in enumerate(members) if not member.is_resumed)
        starts = dict.fromkeys([len(members) - 1, last_reply, 0])
        return [Reading(members[start:]) for start in starts]


class Reading:
    """A run of upstream choices, taken as one reply."""

    def __init__(self, members: Sequence[Chain]) -> None:
        self.sampled_choices = [member.sampled for member in members]
        choices = [member.call.record.choices[member.position] for member in members]
        self.ids = b"".join(c.token_ids.tobytes() for c in choices if c.token_ids)
        self.size = sum(len(choice.token_ids or ()) for choice in choices)
        self.wording = Wording.of(choices)
        # A last turn that adds no words is not shown to be a part of the reply by the others'.
        last = members[-1]
        self.ends_in_words = (
            len(members) == 1 or last.is_resumed or not Wording.of(choices[-1:]).is_silent
        )


def chains_of(attempts: Sequence[Call], link_calls: LinkCalls) -> list[Chain]:
    """A chain for each upstream choice, that ends in it."""
    chains = {
        (call.record.id, choice.index): Chain(call, position)
        for call in attempts
        for position, choice in enumerate(call.record.choices)
    }
    if len(attempts) < 2:
        return list(chains.values())
    links = {link.call: link for link in link_calls(attempts)}
    for chain in chains.values():
        link = links[chain.call.record.id]
        if link.parent is None:
            link = _link_to_broken_head(chain.call, chains.values()) or link
        before = chains.get((link.parent or "", link.parent_choice or 0))
        if before is None or chain in before.members():  # the second would make a ring
            continue
        if _continues(chain, before, link):
            chain.before, chain.link = before, link
    return list(chains.values())


def _link_to_broken_head(call: Call, chains: Collection[Chain]) -> Link | None:
    """A proxy can resume a stream that broke, from ids that no count vouches for.

    The linker proves nothing with such ids, and finds no parent.
    """
    if not call.prompt:
        return None
    for head in chains:
        sampled = head.sampled
        is_unproven = sampled.choice.token_ids and sampled.choice.verdict != "exact"
        if is_unproven and sampled.delivered and call.prompt.tobytes() == tokens_of(sampled):
            index = head.call.record.choices[head.position].index
            parent = head.call.record.id
            return Link(call=call.record.id, kind="unproven", parent=parent, parent_choice=index)
    return None


def _continues(chain: Chain, before: Chain, link: Link) -> bool:
    """A judge that is shown a reply echoes it too, but has another model or system prompt."""
    if chain.call.after is not None:
        return True  # a tier further in has served the two as one
    if chain.sampled.model != before.sampled.model:
        return False
    later, earlier = chain.call.asked, before.call.asked
    if link.kind == "extends" or later is None or earlier is None:
        return True
    return later.system == earlier.system


def without_first_halves(calls: list[Call]) -> list[Call]:
    """Drop each context-only reply whose one token the decoding worker's reply repeats.

    prompt [5, 6]  ->  [20]             from the worker that reads the prompt
    prompt [5, 6]  ->  [20, 21, 22]     from the one that decodes: this is the call
    """
    halves: dict[object, list[Call]] = defaultdict(list)
    for call in filter(_is_first_half, calls):
        halves[_opening(call)].append(call)
    if not halves:
        return calls
    repeated = set()
    for call in calls:
        if not call.sampled_choices or _is_first_half(call):
            continue
        waiting = halves.get(_opening(call), [])
        if first := next((half for half in waiting if half.prompt == call.prompt), None):
            waiting.remove(first)
            repeated.add(first)
            call.sides += first.sides
    return [call for call in calls if call not in repeated]


def _is_first_half(call: Call) -> bool:
    choices = call.sampled_choices
    return bool(choices) and choices[0].choice.finish_reason == CONTEXT_ONLY


def _opening(call: Call) -> object:
    ids = call.sampled_choices[0].choice.token_ids
    return call.record.labels.get("rollout"), len(call.prompt or ()), ids[0] if ids else None
