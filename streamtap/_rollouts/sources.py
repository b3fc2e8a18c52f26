"""Finds the upstream reply that a served reply came from.

A proxy makes other calls beside the one that it serves: to a guard, to a router, an attempt that it
throws away. It may serve a reply that no recorded call gave, such as a canned refusal. So being the
only upstream call, or the last, shows nothing. Ids or content must.

Upstream calls that continue each other are a chain, and are served together: a reply that was
resumed after an abort, or the turns of a tool loop that the proxy runs itself.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from .calls import Call, Draw
from .linker import link_calls
from .links import Link
from .tokens import tokens_of
from .wording import Wording


class Evidence(IntEnum):
    NONE = 0
    REWORDED = 1
    CONTENT = 2
    IDS = 3


@dataclass(eq=False)
class Chain:
    """One upstream choice, and through `before`, those that led to it."""

    call: Call
    position: int
    before: "Chain | None" = None
    link: Link | None = None

    @property
    def draw(self) -> Draw:
        return self.call.draws[self.position]

    @property
    def is_resumed(self) -> bool:
        """Whether it goes on with the reply before it, with no input in between."""
        if self.before is None:
            return False
        asked, earlier = self.call.asked, self.before.draw
        size = len(earlier.prompt or ()) + len(earlier.choice.token_ids or ())
        return len(self.draw.prompt or ()) == size > 0 or bool(asked and asked.prefill)

    def members(self) -> list["Chain"]:
        """First to last."""
        members = [self]
        while (before := members[-1].before) is not None:
            members.append(before)
        return members[::-1]

    @cached_property
    def readings(self) -> list["Reading"]:
        """What a proxy may have served: the last reply, with its earlier pieces, or every turn."""
        members = self.members()
        start = max(at for at, member in enumerate(members) if not member.is_resumed)
        return [Reading(members[at:]) for at in dict.fromkeys([len(members) - 1, start, 0])]


class Reading:
    """A run of upstream choices, taken as one reply."""

    def __init__(self, members: Sequence[Chain]) -> None:
        self.draws = [member.draw for member in members]
        choices = [member.call.record.choices[member.position] for member in members]
        self.ids = b"".join(c.token_ids.tobytes() for c in choices if c.token_ids)
        self.size = sum(len(choice.token_ids or ()) for choice in choices)
        self.wording = Wording.of(choices)
        # A last turn that adds no words is not shown to be a part of the reply by the others'.
        last = members[-1]
        self.ends_in_words = (
            len(members) == 1 or last.is_resumed or not Wording.of(choices[-1:]).is_silent
        )


def chains_of(attempts: Sequence[Call]) -> list[Chain]:
    """A chain for each upstream choice, that ends in it."""
    chains = {
        (call.record.id, choice.index): Chain(call, position)
        for call in attempts
        for position, choice in enumerate(call.record.choices)
    }
    if len(attempts) > 1:
        links = {link.call: link for link in link_calls(attempts, related=True)}
        for chain in chains.values():
            link = links[chain.call.record.id]
            if link.parent is None:
                link = _link_to_broken_head(chain.call, chains.values()) or link
            before = chains.get((link.parent or "", link.parent_choice or 0))
            if before and _continues(chain, before, link) and chain not in before.members():
                chain.before, chain.link = before, link
    return list(chains.values())


def _link_to_broken_head(call: Call, chains: Collection[Chain]) -> Link | None:
    """A proxy can resume a stream that broke, from ids that no count vouches for."""
    for head in chains:
        draw = head.draw
        unproven = draw.choice.verdict != "exact" and draw.choice.token_ids
        if unproven and call.prompt and call.prompt.tobytes() == tokens_of(draw):
            index = head.call.record.choices[head.position].index
            parent = head.call.record.id
            return Link(call=call.record.id, kind="unproven", parent=parent, parent_choice=index)
    return None


def _continues(chain: Chain, before: Chain, link: Link) -> bool:
    """A judge that is shown a reply echoes it too, but has another model or system prompt."""
    if chain.call.after is not None:
        return True  # a tier further in has served the two as one
    later, earlier = chain.call.asked, before.call.asked
    same_setup = link.kind == "extends" or not (later and earlier) or later.system == earlier.system
    return same_setup and chain.draw.model == before.draw.model


@dataclass(eq=False)
class Served:
    """One choice of a served reply, for which a source is sought."""

    call: Call
    position: int

    @property
    def draw(self) -> Draw:
        return self.call.draws[self.position]

    @cached_property
    def wording(self) -> Wording:
        return Wording.of([self.call.record.choices[self.position]])

    @cached_property
    def ids(self) -> bytes:
        ids = self.draw.choice.token_ids
        return ids.tobytes() if ids else b""

    def best_of(self, chains: Sequence[Chain]) -> list[Chain]:
        """The chains that it most plainly came from. More than one if nothing tells them apart."""
        weights = [max(self._weigh(chain, r) for r in chain.readings) for chain in chains]
        best = max(weights, default=Evidence.NONE)
        found = [chain for chain, weight in zip(chains, weights, strict=True) if weight == best > 0]
        if len(found) > 1:
            earlier = {member for chain in found for member in chain.members()[:-1]}
            found = [chain for chain in found if chain not in earlier]
            for test in self._tie_breakers():
                found = list(filter(test, found)) or found
        return found

    def may_be_decoded_from(self, chain: Chain) -> bool:
        """For a chain with ids and no text: whether the served ids and counts allow it."""
        return any(
            self.ids in reading.ids and self._counts_fit(reading) for reading in chain.readings
        )

    def _weigh(self, chain: Chain, reading: Reading) -> Evidence:
        if self.ids and reading.ids:
            prompts = [draw.prompt for draw in reading.draws]
            same_prompt = self.draw.prompt is None or None in prompts or self.draw.prompt in prompts
            if same_prompt and self.ids == reading.ids:
                return Evidence.IDS
            # Ids with logprobs come from an engine. Without, a proxy may have tokenised the text.
            choice = self.draw.choice
            is_engines = choice.verdict == "exact" and choice.aligned
            if is_engines and not (same_prompt and self.ids in reading.ids):
                return Evidence.NONE
        said, sampled = self.wording, reading.wording
        if said.is_silent or not reading.ends_in_words or said.contradicts(sampled):
            return Evidence.NONE
        if said.equals(sampled):
            return Evidence.CONTENT
        is_start = self.call.record.status != "complete" and said.begins(sampled)
        # A refusal may quote a guard's verdict, so this needs the same question too.
        added_to = said.holds(sampled) and self._asked_the_same(chain)
        return (
            Evidence.REWORDED
            if is_start or added_to or said.is_parsed_from(sampled)
            else Evidence.NONE
        )

    def _tie_breakers(self) -> Iterator[Callable[[Chain], bool]]:
        record, choice = self.call.record, self.call.record.choices[self.position]
        call_ids = [call.id for call in choice.tool_calls]
        yield lambda chain: chain.draw.delivered and chain.call.record.status == "complete"
        yield lambda chain: chain.draw.choice.logprobs == self.draw.choice.logprobs is not None
        yield lambda chain: chain.call.record.response_id == record.response_id is not None
        yield lambda chain: [call.id for call in chain.readings[0].wording.turn.calls] == call_ids
        yield lambda chain: chain.readings[-1].wording.reasoning == self.wording.reasoning != ""
        yield lambda chain: any(map(self._counts_fit, chain.readings))
        yield self._asked_the_same

    def _asked_the_same(self, chain: Chain) -> bool:
        served, sent = self.call.asked, chain.members()[0].call.asked
        if served is None or sent is None:
            return False
        return (served.history.content, served.model) == (sent.history.content, sent.model)

    def _counts_fit(self, reading: Reading) -> bool:
        """A proxy that does not count sends zeros, which say nothing."""
        usage = self.call.record.usage
        if usage is None:
            return True
        sizes = [len(draw.prompt) for draw in reading.draws if draw.prompt]
        if usage.prompt_tokens and sizes and usage.prompt_tokens not in (*sizes, sum(sizes)):
            return False
        sampled = [reading.size]
        if len(self.call.draws) > 1:  # the count is of all the choices
            sampled = [sum(len(c.token_ids or ()) for c in reading.draws[-1].record.choices)]
        counted = reading.draws[-1].record.usage  # which is more than the ids, if some were lost
        return usage.completion_tokens in (None, 0, *sampled, counted and counted.completion_tokens)


def find_sources(
    served: Sequence[Served], chains: Sequence[Chain], taken: Collection[Chain] = ()
) -> dict[Served, Chain]:
    """The source of each served choice that has one. No upstream choice is the source of two."""
    ends = [chain for chain in chains if not chain.call.is_step and chain not in taken]
    claims: dict[tuple[Chain, ...], list[Served]] = {}
    for choice in served:
        claims.setdefault(tuple(choice.best_of(ends)), []).append(choice)
    sources: dict[Served, Chain] = {}
    for rivals, claimants in sorted(claims.items(), key=lambda claim: len(claim[0])):
        free = [chain for chain in rivals if chain not in sources.values()]
        # As many equal replies were served as were sampled, or it makes no difference which were.
        if len(free) == len(claimants) or all(_is_same_draw(c.draw, free[0].draw) for c in free):
            sources.update(zip(claimants, free, strict=False))
    return sources


def find_unworded_sources(served: Sequence[Served], chains: Sequence[Chain]) -> dict[Served, Chain]:
    """For a token-in endpoint, which gives ids and no text: the only such chain, if any."""
    earlier = {chain.before for chain in chains}
    ends = [
        chain
        for chain in chains
        if chain not in earlier and chain.draw.delivered and not chain.call.is_step
        if chain.readings[-1].ids and chain.readings[-1].wording.is_silent
    ]
    ends = [chain for chain in ends if chain.call.record.status == "complete"] or ends
    if len(ends) != len(served) or len({chain.call for chain in ends}) != 1:
        return {}
    sources = dict(zip(served, ends, strict=True))
    return sources if all(choice.may_be_decoded_from(c) for choice, c in sources.items()) else {}


def _is_same_draw(a: Draw, b: Draw) -> bool:
    def trained(draw: Draw) -> object:
        choice = draw.choice
        tokens = draw.prompt, choice.token_ids, choice.logprobs, choice.weight_versions
        return tokens, draw.model, draw.media, draw.sampling, draw.aborted

    return trained(a) == trained(b)
