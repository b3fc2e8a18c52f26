"""Merges calls into training samples.

A sample's ids are one choice's prompt and completion, as the engine reported them. The choices that
it extends are already in that prompt, so merging only sets the mask: nothing is spliced.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from .._core.errors import UsageError
from .._core.packed import Logprobs, TokenIds
from .._core.record import Choice
from .calls import Call, trusted_prompt
from .links import Link

_NUMBERED = re.compile(r"[A-Za-z_ -]*([0-9]{1,18})")


class Segment(Struct, frozen=True):
    """Where one choice's tokens are in a sample: from `start` up to, but not including, `end`."""

    call: str
    choice: int
    start: int
    end: int
    trained: bool
    """False if they are masked here: they are left out, or another sample has them."""


class LeftOut(Struct, frozen=True):
    """A choice that no sample trains on."""

    call: str
    choice: int
    reason: str
    """A verdict other than `exact`, or `aborted`, `empty`, `misaligned`, `prompt_missing`,
    `prompt_miscounted` or `not_served`."""
    tokens: int
    """How many of its ids were recorded."""


class Sample(Struct, frozen=True, kw_only=True):
    """One branch of a rollout as one token sequence. The per-token fields are of one length."""

    calls: list[str]
    """The ids of its calls, first to last."""
    token_ids: TokenIds
    loss_mask: list[int]
    """1 for a sampled token that is trained on in this sample, else 0."""
    logprobs: Logprobs
    """0.0 where masked."""
    weight_versions: list[str | None]
    """`None` where masked or unknown."""
    segments: list[Segment]
    """One for each call."""

    def policy_age(
        self, current: int | str, *, steps: Mapping[str, int] | None = None
    ) -> list[int | None]:
        """For each token, how many steps before `current` its weights are; `None` as its version.

        A version's step is its number, as in `7`, `v7` or `step-7`, unless `steps` gives it.
        """
        now = current if isinstance(current, int) else _step(current, steps)
        ages = {v: now - _step(v, steps) for v in set(self.weight_versions) if v is not None}
        return [None if version is None else ages[version] for version in self.weight_versions]


def _step(version: str, steps: Mapping[str, int] | None) -> int:
    if steps is not None and version in steps:
        return steps[version]
    if isinstance(version, str) and (numbered := _NUMBERED.fullmatch(version)):
        return int(numbered[1])
    raise UsageError(f"The weight version {version!r} has no step number; give it one in `steps`")


class Admission(NamedTuple):
    """Which choices are trained on besides the exact and aligned ones of calls not aborted."""

    aborted: bool
    unverified: bool

    def takes_ids_of(self, choice: Choice) -> bool:
        return choice.verdict == "exact" or (self.unverified and choice.verdict == "unverified")

    def objection(self, call: Call, choice: Choice) -> str | None:
        if not self.takes_ids_of(choice):
            return choice.verdict
        if call.aborted(choice) and not self.aborted:
            return "aborted"
        if not choice.token_ids:
            return "empty"
        if not choice.aligned:
            return "misaligned"
        if trusted_prompt(call.record, choice) is None:
            return "prompt_miscounted" if choice.prompt_token_ids else "prompt_missing"
        return None


class _Node(NamedTuple):
    """A choice whose every token is known."""

    call: str
    choice: Choice
    prompt: TokenIds
    trainable: bool
    parent: tuple[str | None, int | None] | None

    @property
    def key(self) -> tuple[str, int]:
        return self.call, self.choice.index


def build_samples(
    calls: Sequence[Call], links: Sequence[Link], admission: Admission
) -> list[Sample]:
    nodes: dict[object, _Node] = {n.key: n for n in _nodes(calls, links, admission)}
    continued = {node.parent for node in nodes.values()}
    leaves = [node for key, node in nodes.items() if key not in continued]
    untrained = {key for key, node in nodes.items() if node.trainable}
    samples = {}
    # Shared tokens go to the first branch that has them. One that adds nothing comes last, so it
    # is a sample only if no other branch has its tokens.
    for leaf in sorted(leaves, key=lambda node: not node.trainable):
        branch = [leaf]
        while branch[-1].parent in nodes:
            branch.append(nodes[branch[-1].parent])
        if trained := untrained.intersection(node.key for node in branch):
            untrained -= trained
            samples[leaf.key] = _sample(branch[::-1], trained)
    return [samples[leaf.key] for leaf in leaves if leaf.key in samples]


def find_left_out(calls: Sequence[Call], admission: Admission) -> Iterator[LeftOut]:
    for call in calls:
        for choice in call.record.choices:
            if reason := admission.objection(call, choice):
                yield LeftOut(call.record.id, choice.index, reason, len(choice.token_ids or ()))
        for attempt, choice in call.unserved:
            yield LeftOut(attempt.id, choice.index, "not_served", len(choice.token_ids or ()))


def _nodes(calls: Sequence[Call], links: Sequence[Link], admission: Admission) -> Iterator[_Node]:
    for call, link in zip(calls, links, strict=True):
        parent = (link.parent, link.parent_choice) if link.kind == "extends" else None
        for choice in call.record.choices:
            prompt = trusted_prompt(call.record, choice)
            if prompt is not None and admission.takes_ids_of(choice):
                trainable = admission.objection(call, choice) is None
                yield _Node(call.record.id, choice, prompt, trainable, parent)


def _sample(branch: list[_Node], trained: set[object]) -> Sample:
    token_ids = branch[-1].prompt + (branch[-1].choice.token_ids or ())
    mask, logprobs = [0] * len(token_ids), [0.0] * len(token_ids)
    versions: list[str | None] = [None] * len(token_ids)
    segments = []
    for node in branch:
        start = len(node.prompt)
        end = start + len(node.choice.token_ids or ())
        segments.append(Segment(*node.key, start, end, node.key in trained))
        if node.key in trained:
            mask[start:end] = [1] * (end - start)
            logprobs[start:end] = node.choice.logprobs or ()
            versions[start:end] = _versions(node.choice, end - start)
    return Sample(
        calls=[node.call for node in branch],
        token_ids=token_ids,
        loss_mask=mask,
        logprobs=Logprobs(logprobs),
        weight_versions=versions,
        segments=segments,
    )


def _versions(choice: Choice, size: int) -> Sequence[str | None]:
    """Spans with a gap or an overlap are not believed in any part."""
    versions: list[str] = []
    for span in choice.weight_versions or ():
        if not len(versions) == span.start <= span.end <= size:
            return [None] * size
        versions += [span.version] * (span.end - span.start)
    return versions if len(versions) == size else [None] * size
