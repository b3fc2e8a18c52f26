"""Finds the upstream reply that a served reply came from: its origin.

A proxy makes other calls beside the one that it serves, and may serve a reply that no recorded
call gave. So being the only upstream call, or the last, shows nothing:

    upstream                            served          origin
    "SAFE" (a guard), "It is 4."        "It is 4."      the second
    "It is 4.", "SAFE"                  "It is 4."      the first
    "UNSAFE"                            "Sorry, no."    none: the guard's ids must not stand in
    "It is 4.", "It is 4." (a retry)    "It is 4."      none, unless something tells them apart

Ids or content must show it. The one exception is an engine that gives ids and no text, for the
proxy to decode: see `_unworded`.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

from .._core.labels import is_aside
from .._core.record import Choice
from .call import Call, SampledChoice, client_left
from .chains import Chain, LinkCalls, Reading, chains_of
from .wording import Wording


class Likeness(IntEnum):
    """How plainly a served reply is an upstream one."""

    NONE = 0
    REWORDED = 1
    CONTENT = 2
    IDS = 3


@dataclass(eq=False)
class Served:
    """One choice of a served reply, for which an origin is sought."""

    call: Call
    position: int

    @classmethod
    def choices_of(cls, calls: Sequence[Call]) -> list["Served"]:
        return [cls(call, at) for call in calls for at in range(len(call.sampled_choices))]

    @property
    def choice(self) -> Choice:
        """As the client got it."""
        return self.call.record.choices[self.position]

    @property
    def sampled(self) -> SampledChoice:
        return self.call.sampled_choices[self.position]

    @cached_property
    def wording(self) -> Wording:
        return Wording.of([self.choice])

    @cached_property
    def ids(self) -> bytes:
        ids = self.sampled.choice.token_ids
        return ids.tobytes() if ids else b""

    def best_of(self, chains: Sequence[Chain]) -> list[Chain]:
        """The chains that it most plainly came from. More than one if nothing tells them apart."""
        likeness = {chain: self._likeness_to(chain) for chain in chains}
        best = max(likeness.values(), default=Likeness.NONE)
        if best == Likeness.NONE:
            return []
        found = [chain for chain in chains if likeness[chain] == best]
        return found if len(found) == 1 else self._break_tie(found)

    def may_be_decoded_from(self, chain: Chain) -> bool:
        """For a chain with ids and no text: whether the served ids and counts allow it."""
        return any(
            self.ids in reading.ids and self._counts_fit(reading) for reading in chain.readings
        )

    # How like one upstream reply it is

    def _likeness_to(self, chain: Chain) -> Likeness:
        return max(self._likeness_as(reading, chain) for reading in chain.readings)

    def _likeness_as(self, reading: Reading, chain: Chain) -> Likeness:
        if self.ids and reading.ids:
            if self._could_share_prompt(reading) and self.ids == reading.ids:
                return Likeness.IDS
            if self._has_ids_of_another(reading):
                return Likeness.NONE
        said, upstream = self.wording, reading.wording
        if said.is_silent or not reading.ends_in_words or said.contradicts(upstream):
            return Likeness.NONE
        if said.equals(upstream):
            return Likeness.CONTENT
        return Likeness.REWORDED if self._is_reworded(upstream, chain) else Likeness.NONE

    def _could_share_prompt(self, reading: Reading) -> bool:
        prompts = [sampled.prompt for sampled in reading.sampled_choices]
        own = self.sampled.prompt
        return own is None or None in prompts or own in prompts

    def _has_ids_of_another(self, reading: Reading) -> bool:
        """Whether its ids rule a reply out, though the two may say the same in other pieces.

        Only ids with logprobs do, as those come from an engine. Without logprobs, a proxy may have
        tokenised the text itself.
        """
        choice = self.sampled.choice
        if choice.verdict != "exact" or not choice.aligned:
            return False
        return not (self._could_share_prompt(reading) and self.ids in reading.ids)

    def _is_reworded(self, upstream: Wording, chain: Chain) -> bool:
        said = self.wording
        # "It is" of "It is 4.", where the served stream broke off.
        if self.call.record.status != "complete" and said.begins(upstream):
            return True
        # The reply and a footer. A refusal may quote a guard's verdict in just that way, so the
        # question must be the same too.
        if said.holds(upstream) and self._asked_the_same(chain):
            return True
        # "Hello" of "<think>hm</think>Hello<|im_end|>".
        return said.is_parsed_from(upstream)

    # Among several that are equally like it, as after a retry

    def _break_tie(self, chains: list[Chain]) -> list[Chain]:
        """Each test in turn keeps those that pass it, unless none does."""
        # A reply that was resumed fits by its head as well as whole. The whole is what was served.
        heads = {member for chain in chains for member in chain.members()[:-1]}
        chains = [chain for chain in chains if chain not in heads]
        for test in (
            _arrived_whole,
            self._has_its_logprobs,
            self._has_its_response_id,
            self._has_its_call_ids,
            self._has_its_reasoning,
            self._has_its_counts,
            self._asked_the_same,
        ):
            chains = list(filter(test, chains)) or chains
        return chains

    def _has_its_logprobs(self, chain: Chain) -> bool:
        own = self.sampled.choice.logprobs
        return own is not None and own == chain.sampled.choice.logprobs

    def _has_its_response_id(self, chain: Chain) -> bool:
        own = self.call.record.response_id
        return own is not None and own == chain.call.record.response_id

    def _has_its_call_ids(self, chain: Chain) -> bool:
        upstream = chain.readings[0].wording.turn.calls
        return [call.id for call in upstream] == [call.id for call in self.choice.tool_calls]

    def _has_its_reasoning(self, chain: Chain) -> bool:
        own = self.wording.reasoning
        return own != "" and own == chain.readings[-1].wording.reasoning

    def _has_its_counts(self, chain: Chain) -> bool:
        return any(map(self._counts_fit, chain.readings))

    def _asked_the_same(self, chain: Chain) -> bool:
        served, sent = self.call.asked, chain.members()[0].call.asked
        if served is None or sent is None:
            return False
        return (served.history.content, served.model) == (sent.history.content, sent.model)

    def _counts_fit(self, reading: Reading) -> bool:
        """Whether the served usage allows it. A proxy that does not count sends zeros."""
        if (usage := self.call.record.usage) is None:
            return True
        # Over a tool loop, a proxy reports one turn's prompt, or the sum of them all.
        prompts = [len(sampled.prompt) for sampled in reading.sampled_choices if sampled.prompt]
        if usage.prompt_tokens and prompts and usage.prompt_tokens not in (*prompts, sum(prompts)):
            return False
        if not usage.completion_tokens:
            return True
        upstream, size = reading.sampled_choices[-1].record, reading.size
        if len(self.call.sampled_choices) > 1:  # the count is of all the choices
            size = sum(len(choice.token_ids or ()) for choice in upstream.choices)
        # The engine's own count is more than its ids, if some of those were lost.
        counted = upstream.usage.completion_tokens if upstream.usage else None
        return usage.completion_tokens in (size, counted)


def origins_of(
    served: Sequence[Call],
    attempts: Sequence[Call],
    link_calls: LinkCalls,
    *,
    may_be_unworded: bool,
) -> dict[Served, Chain]:
    """The origin of each served choice that has one.

    `may_be_unworded`: `attempts` are all the upstream calls of one exchange, so that being the
    only one of them can count for something.
    """
    if not all(is_aside(call.record.labels) for call in served):
        attempts = [call for call in attempts if not is_aside(call.record.labels)]
    chains = chains_of(attempts, link_calls)
    whole = list(filter(_was_served_whole, served))
    if len(whole) > 1:
        _part_turns(chains)

    # Replies that arrived whole choose first, as a broken "It is" would fit the retry's too.
    origins = _by_likeness(Served.choices_of(whole), chains, taken=())
    broken = [call for call in served if call not in whole]
    taken = {member for chain in origins.values() for member in chain.members()}
    origins |= _by_likeness(Served.choices_of(broken), chains, taken)
    _part_from_served(chains, origins.values())
    if origins or not may_be_unworded:
        return origins
    return _unworded(whole or served, attempts, chains)


def _was_served_whole(call: Call) -> bool:
    return call.record.status == "complete" and not client_left(call.record)


def _arrived_whole(chain: Chain) -> bool:
    return chain.sampled.delivered and chain.call.record.status == "complete"


def _part_turns(chains: Sequence[Chain]) -> None:
    """If a conversation's turns share one `exchange` label, they would look like a tool loop."""
    for chain in chains:
        if not chain.is_resumed and chain.call.after is None:
            chain.stand_alone()


def _part_from_served(chains: Sequence[Chain], origins: Collection[Chain]) -> None:
    """A call that is served itself is no step on the way to another."""
    served = {chain.call for chain in origins}
    for chain in chains:
        if chain.before is not None and chain.before.call in served:
            chain.stand_alone()


def _by_likeness(
    served: Sequence[Served], chains: Sequence[Chain], taken: Collection[Chain]
) -> dict[Served, Chain]:
    """No upstream choice is the origin of two. Those with the fewest to choose from go first."""
    ends = [chain for chain in chains if not chain.call.is_step and chain not in taken]
    claims: dict[tuple[Chain, ...], list[Served]] = {}
    for choice in served:
        claims.setdefault(tuple(choice.best_of(ends)), []).append(choice)
    origins: dict[Served, Chain] = {}
    for rivals in sorted(claims, key=len):
        claimants = claims[rivals]
        free = [chain for chain in rivals if chain not in origins.values()]
        # With `n=2`, "ls" was sampled twice and served twice, so both are trained on either way.
        # If it was served once, it must make no difference which of the two that was.
        if len(free) == len(claimants) or _train_the_same(free):
            origins.update(zip(claimants, free, strict=False))
    return origins


def _train_the_same(chains: Sequence[Chain]) -> bool:
    def trained(sampled: SampledChoice) -> object:
        choice = sampled.choice
        tokens = sampled.prompt, choice.token_ids, choice.logprobs, choice.weight_versions
        return tokens, sampled.model, sampled.media, sampled.sampling, sampled.aborted

    return all(trained(chain.sampled) == trained(chains[0].sampled) for chain in chains)


def _unworded(
    served: Sequence[Call], attempts: Sequence[Call], chains: Sequence[Chain]
) -> dict[Served, Chain]:
    """For a token-in endpoint, which gives ids and no text: `[9906, 13]` is served as "Hello.".

    With no tokenizer, nothing can compare the two. So there must be one served call, one such
    upstream call, and no sign of any other origin.
    """
    if len(served) > 1:
        return {}
    if any(call.lost for call in attempts):
        return {}  # the call whose record is missing may have been a rival
    choices = Served.choices_of(served)
    if any(choice.best_of(chains) for choice in choices):
        return {}  # it is like some replies with text, which could not be told apart
    ends = _ends_without_text(chains)
    if len(ends) != len(choices) or len({chain.call for chain in ends}) != 1:
        return {}
    origins = dict(zip(choices, ends, strict=True))
    if all(choice.may_be_decoded_from(chain) for choice, chain in origins.items()):
        return origins
    return {}


def _ends_without_text(chains: Sequence[Chain]) -> list[Chain]:
    """The chains that nothing continues, with ids and no words. A broken one yields to a whole."""
    continued = {chain.before for chain in chains}
    ends = []
    for chain in chains:
        if chain in continued or chain.call.is_step or not chain.sampled.delivered:
            continue
        whole = chain.readings[-1]
        if whole.ids and whole.wording.is_silent:
            ends.append(chain)
    return list(filter(_arrived_whole, ends)) or ends
