"""Finds the upstream reply that a served reply came from.

A proxy makes other calls beside the one that it serves: to a guard, to a router, an attempt that it
throws away. It may serve a reply that no recorded call gave, such as a canned refusal. So being the
only upstream call, or the last, shows nothing. Ids or content must.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from .._core.labels import is_aside
from .call import Call, SampledChoice, client_left
from .chains import Chain, LinkCalls, Reading, chains_of
from .wording import Wording


class Likeness(IntEnum):
    NONE = 0
    REWORDED = 1
    CONTENT = 2
    IDS = 3


@dataclass(eq=False)
class Served:
    """One choice of a served reply, for which an origin is sought."""

    call: Call
    position: int

    @property
    def sampled(self) -> SampledChoice:
        return self.call.sampled_choices[self.position]

    @cached_property
    def wording(self) -> Wording:
        return Wording.of([self.call.record.choices[self.position]])

    @cached_property
    def ids(self) -> bytes:
        ids = self.sampled.choice.token_ids
        return ids.tobytes() if ids else b""

    def best_of(self, chains: Sequence[Chain]) -> list[Chain]:
        """The chains that it most plainly came from. More than one if nothing tells them apart."""
        weights = [max(self._weigh(chain, r) for r in chain.readings) for chain in chains]
        best = max(weights, default=Likeness.NONE)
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

    def _weigh(self, chain: Chain, reading: Reading) -> Likeness:
        if self.ids and reading.ids:
            prompts = [sampled.prompt for sampled in reading.sampled_choices]
            same_prompt = (
                self.sampled.prompt is None or None in prompts or self.sampled.prompt in prompts
            )
            if same_prompt and self.ids == reading.ids:
                return Likeness.IDS
            # Ids with logprobs come from an engine. Without, a proxy may have tokenised the text.
            choice = self.sampled.choice
            is_engines = choice.verdict == "exact" and choice.aligned
            if is_engines and not (same_prompt and self.ids in reading.ids):
                return Likeness.NONE
        said, sampled = self.wording, reading.wording
        if said.is_silent or not reading.ends_in_words or said.contradicts(sampled):
            return Likeness.NONE
        if said.equals(sampled):
            return Likeness.CONTENT
        is_start = self.call.record.status != "complete" and said.begins(sampled)
        # A refusal may quote a guard's verdict, so this needs the same question too.
        added_to = said.holds(sampled) and self._asked_the_same(chain)
        return (
            Likeness.REWORDED
            if is_start or added_to or said.is_parsed_from(sampled)
            else Likeness.NONE
        )

    def _tie_breakers(self) -> Iterator[Callable[[Chain], bool]]:
        record, choice = self.call.record, self.call.record.choices[self.position]
        call_ids = [call.id for call in choice.tool_calls]
        yield lambda chain: chain.sampled.delivered and chain.call.record.status == "complete"
        yield (
            lambda chain: chain.sampled.choice.logprobs == self.sampled.choice.logprobs is not None
        )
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
        sizes = [len(sampled.prompt) for sampled in reading.sampled_choices if sampled.prompt]
        if usage.prompt_tokens and sizes and usage.prompt_tokens not in (*sizes, sum(sizes)):
            return False
        sampled = [reading.size]
        if len(self.call.sampled_choices) > 1:  # the count is of all the choices
            sampled = [
                sum(len(c.token_ids or ()) for c in reading.sampled_choices[-1].record.choices)
            ]
        counted = reading.sampled_choices[
            -1
        ].record.usage  # which is more than the ids, if some were lost
        return usage.completion_tokens in (None, 0, *sampled, counted and counted.completion_tokens)


def origins_of(
    served: Sequence[Call],
    attempts: Sequence[Call],
    link_calls: LinkCalls,
    *,
    may_be_unworded: bool,
) -> dict[Served, Chain]:
    """The origin of each served choice that has one. Replies that arrived whole choose first."""
    if not all(is_aside(call.record.labels) for call in served):
        attempts = [call for call in attempts if not is_aside(call.record.labels)]
    chains = chains_of(attempts, link_calls)
    whole = [c for c in served if c.record.status == "complete" and not client_left(c.record)]
    if len(whole) > 1:  # under one label, the turns of a conversation would look like a tool loop
        for chain in chains:
            if not chain.is_resumed and chain.call.after is None:
                chain.before = chain.link = None
    origins: dict[Served, Chain] = {}
    for calls in (whole, [call for call in served if call not in whole]):
        choices = [Served(call, at) for call in calls for at in range(len(call.sampled_choices))]
        taken = {member for chain in origins.values() for member in chain.members()}
        origins |= _by_evidence(choices, chains, taken)
    giving = {chain.call for chain in origins.values()}
    for chain in chains:  # a call that is served itself is no step on the way to another
        if chain.before is not None and chain.before.call in giving:
            chain.before = chain.link = None
    if origins or not may_be_unworded or len(only := whole or served) > 1:
        return origins
    choices = [Served(only[0], at) for at in range(len(only[0].sampled_choices))]
    # An upstream call whose record is missing may have been a rival.
    in_doubt = any(call.lost for call in attempts) or any(c.best_of(chains) for c in choices)
    return {} if in_doubt else _unworded(choices, chains)


def _by_evidence(
    served: Sequence[Served], chains: Sequence[Chain], taken: Collection[Chain]
) -> dict[Served, Chain]:
    """No upstream choice is the origin of two."""
    ends = [chain for chain in chains if not chain.call.is_step and chain not in taken]
    claims: dict[tuple[Chain, ...], list[Served]] = {}
    for choice in served:
        claims.setdefault(tuple(choice.best_of(ends)), []).append(choice)
    origins: dict[Served, Chain] = {}
    for rivals, claimants in sorted(claims.items(), key=lambda claim: len(claim[0])):
        free = [chain for chain in rivals if chain not in origins.values()]
        # As many equal replies were served as were sampled, or it makes no difference which were.
        if len(free) == len(claimants) or all(
            _train_the_same(c.sampled, free[0].sampled) for c in free
        ):
            origins.update(zip(claimants, free, strict=False))
    return origins


def _unworded(served: Sequence[Served], chains: Sequence[Chain]) -> dict[Served, Chain]:
    """For a token-in endpoint, which gives ids and no text: the only such chain, if any."""
    earlier = {chain.before for chain in chains}
    ends = [
        chain
        for chain in chains
        if chain not in earlier and chain.sampled.delivered and not chain.call.is_step
        if chain.readings[-1].ids and chain.readings[-1].wording.is_silent
    ]
    ends = [chain for chain in ends if chain.call.record.status == "complete"] or ends
    if len(ends) != len(served) or len({chain.call for chain in ends}) != 1:
        return {}
    origins = dict(zip(served, ends, strict=True))
    return origins if all(choice.may_be_decoded_from(c) for choice, c in origins.items()) else {}


def _train_the_same(a: SampledChoice, b: SampledChoice) -> bool:
    def trained(sampled: SampledChoice) -> object:
        choice = sampled.choice
        tokens = sampled.prompt, choice.token_ids, choice.logprobs, choice.weight_versions
        return tokens, sampled.model, sampled.media, sampled.sampling, sampled.aborted

    return trained(a) == trained(b)
