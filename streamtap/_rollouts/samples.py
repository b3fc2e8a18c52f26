"""Merges calls into training samples.

A sample's ids are one choice's prompt and completion, as the engine reported them. The choices that
it extends are already in that prompt, so merging only sets the mask: nothing is spliced.

    turn 1      Q1 A1
    turn 2      Q1 A1 Q2 A2         sample:  Q1 [A1] Q2 [A2]
    a retry     Q1 A1 Q2 B2         sample:  Q1  A1  Q2 [B2]     A1 is trained on once
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from msgspec import Struct

from .._calls.call import Call, SampledChoice
from .._core.errors import UsageError
from .._core.links import Link
from .._core.packed import Logprobs, TokenIds
from .._core.record import Choice
from .admission import NOT_THE_POLICYS, Admission, has_logprobs

_NUMBERED = re.compile(r"[A-Za-z_ -]*([0-9]{1,18})")
_NAN = Logprobs([math.nan]).tobytes()

_Key = tuple[str, int]
"""A call's id and a choice's index."""


class Segment(Struct, frozen=True):
    """Where one choice's tokens are in a sample: from `start` up to, but not including, `end`."""

    call: str
    """The record's id."""
    choice: int
    """The choice's `index`."""
    start: int
    """The position of its first sampled token."""
    end: int
    """The position after its last."""
    trained: bool
    """False if they are masked here: they are left out, or another sample has them."""


class LeftOut(Struct, frozen=True):
    """A choice that no sample trains on."""

    call: str
    """The record's id."""
    choice: int
    """The choice's `index`."""
    reason: str
    """A verdict other than `exact`, or `aside`, `other_model`, `after_end`, `evaluation`,
    `episode_open`, `episode_failed`, `not_served`, `duplicate`, `not_sampled`, `aborted`, `empty`,
    `misaligned`, `prompt_missing`, `prompt_miscounted`, `media` or `raw_logprobs`."""
    tokens: int
    """How many of its ids were recorded."""


class Sample(Struct, frozen=True, kw_only=True):
    """One branch of a rollout as one token sequence. The per-token fields are of one length."""

    calls: list[str]
    """The ids of its calls, first to last."""
    token_ids: TokenIds
    """The last call's prompt ids, and then its completion ids."""
    loss_mask: list[int]
    """1 for a sampled token that is trained on in this sample, else 0."""
    logprobs: Logprobs
    """0.0 where masked, and NaN for a choice that only `include_unaligned` let in."""
    weight_versions: list[str | None]
    """`None` where masked or unknown."""
    segments: list[Segment]
    """One for each call."""
    model: str | None = None
    """The model that sampled every token that is trained on, by the upstream response's name for
    it, or else its request's. A turn of another model is masked."""

    def policy_age(
        self, current: int | str, *, steps: Mapping[str, int] | None = None
    ) -> list[int | None]:
        """For each token, how many steps before `current` its weights are; `None` as its version.

        A version's step is its number, as in `7`, `v7` or `step-7`, unless `steps` gives it.
        """
        now = current if isinstance(current, int) else _step(current, steps)
        ages = {v: now - _step(v, steps) for v in set(self.weight_versions) if v is not None}
        return [None if version is None else ages[version] for version in self.weight_versions]


def step_of(version: str) -> int | None:
    """The number in a weight version such as `7`, `v7` or `step-7`."""
    numbered = _NUMBERED.fullmatch(version) if isinstance(version, str) else None
    return int(numbered[1]) if numbered else None


def _step(version: str, steps: Mapping[str, int] | None) -> int:
    if steps is not None and version in steps:
        return steps[version]
    if (step := step_of(version)) is not None:
        return step
    raise UsageError(f"The weight version {version!r} has no step number; give it one in `steps`")


@dataclass(slots=True, eq=False)
class _Node:
    """A choice whose every token is known."""

    call: str
    index: int
    sampled: SampledChoice
    prompt: TokenIds
    reason: str | None
    """Why it is not trained on."""
    parent: "_Node | None" = None

    def branch(self) -> Iterator["_Node"]:
        """Itself, and then each choice that it extends."""
        node: _Node | None = self
        while node is not None:
            yield node
            node = node.parent


class Branches:
    """The choices of a rollout as trees, along its `extends` links."""

    def __init__(
        self,
        calls: Sequence[Call],
        links: Sequence[Link],
        admission: Admission,
        of_episode: Mapping[Call, str | None],
    ) -> None:
        self.left_out: list[LeftOut] = []
        self._links, self._admission = links, admission
        self._of_policy: list[_Key] = []
        self._nodes: dict[_Key, _Node] = {}
        with_media = _choices_with_media(calls, links)
        for call in calls:
            self._add(call, of_episode.get(call), with_media)
        for call, link in zip(calls, links, strict=True):
            if link.kind == "extends":
                self._join(call, link)
        self._own = [node for node in self._nodes.values() if node.reason not in NOT_THE_POLICYS]

    def _add(self, call: Call, of_episode: str | None, with_media: set[_Key]) -> None:
        """Judge each choice. One that is left out is still a node, as context for later ones."""
        admission = self._admission
        for choice, sampled in zip(call.record.choices, call.sampled_choices, strict=True):
            key = call.record.id, choice.index
            has_media = key in with_media
            if reason := admission.objection(call, sampled, of_episode, has_media):
                self._leave_out(call.record.id, choice, reason)
            if reason not in NOT_THE_POLICYS:
                self._of_policy.append(key)
            if has_media and not admission.media:
                continue  # a sample ends before its placeholder ids, even masked ones
            if sampled.prompt is not None and admission.takes_ids_of(choice):
                self._nodes[key] = _Node(*key, sampled, sampled.prompt, reason)
        for sampled in call.unserved:
            reason = admission.objection(call, sampled, None, has_media=False)
            self._leave_out(sampled.record.id, sampled.choice, reason or "not_served")

    def _join(self, call: Call, link: Link) -> None:
        parent = self._nodes.get(_parent_of(link))
        for choice in call.record.choices:
            if node := self._nodes.get((call.record.id, choice.index)):
                node.parent = parent

    def samples(self) -> list[Sample]:
        """One for each branch and model that has something to train on."""
        leaves = self._leaves()
        samples, claimed = {}, set[tuple[_Node, str | None]]()
        # Shared tokens go to the first branch that has them. One that adds nothing comes last, so
        # it is a sample only if no other branch has its tokens.
        for leaf in sorted(leaves, key=lambda node: node.reason is not None):
            model, trained = leaf.sampled.model, set()
            for node in leaf.branch():
                if (node, model) in claimed:
                    break
                claimed.add((node, model))
                if node.reason is None and node.sampled.model == model:
                    trained.add(node)
            if trained:
                samples[leaf] = _sample(leaf, trained, self._admission)
        return [samples[leaf] for leaf in leaves if leaf in samples]

    def last_sample(self) -> Sample | None:
        """The branch that ends the episode, with all its model's tokens, shared or not.

        Links show which calls were followed by another. Only among the rest does order decide. If
        the last call is left out, its branch ends at the nearest one before it that is not.
        """
        links = {link.call: link for link in self._links}
        trainable = {(node.call, node.index): node for node in self._own if node.reason is None}
        keys = self._last_choices(links)
        while keys and trainable.keys().isdisjoint(keys):
            link = links[keys[0][0]]
            keys = [] if link.parent is None else [_parent_of(link)]
        if not keys:
            return None
        last = next(trainable[key] for key in keys if key in trainable)
        own = (node for node in last.branch() if node.sampled.model == last.sampled.model)
        return _sample(last, {node for node in own if node.reason is None}, self._admission)

    def _last_choices(self, links: Mapping[str, Link]) -> list[_Key]:
        """Those of the policy's last call that no other of its calls descends from."""
        followed: set[str] = set()
        for call, _ in self._of_policy:
            parent = links[call].parent
            while parent is not None and parent not in followed:
                followed.add(parent)
                parent = links[parent].parent
        ends = [(call, index) for call, index in self._of_policy if call not in followed]
        return [(call, index) for call, index in ends if call == ends[-1][0]]

    def _leaves(self) -> list[_Node]:
        """The choices that no later choice of the same model extends."""
        continued: set[tuple[_Node, str | None]] = set()
        for own in self._own:
            node, model = own.parent, own.sampled.model
            while node is not None and (node, model) not in continued:
                continued.add((node, model))
                node = node.parent
        return [node for node in self._own if (node, node.sampled.model) not in continued]

    def _leave_out(self, call: str, choice: Choice, reason: str) -> None:
        self.left_out.append(LeftOut(call, choice.index, reason, len(choice.token_ids or ())))


def _parent_of(link: Link) -> _Key:
    return link.parent or "", link.parent_choice or 0


def _choices_with_media(calls: Sequence[Call], links: Sequence[Link]) -> set[_Key]:
    """Those whose prompt has media, which their own request need not show.

    A request can name its history by an id, or send an earlier prompt's ids again.
    """
    found = [
        (call.record.id, choice.index)
        for call in calls
        for choice, sampled in zip(call.record.choices, call.sampled_choices, strict=True)
        if sampled.media
    ]
    if not found:
        return set()
    heirs: defaultdict[_Key, list[_Key]] = defaultdict(list)
    for call, link in zip(calls, links, strict=True):
        is_stateful = call.asked is not None and call.asked.is_stateful
        if link.parent is not None and (is_stateful or link.kind == "extends"):
            own = [(link.call, choice.index) for choice in call.record.choices]
            heirs[_parent_of(link)] += own
    for key in found:  # which grows meanwhile, down each branch
        found += heirs.pop(key, ())
    return set(found)


def _sample(leaf: _Node, trained: set[_Node], admission: Admission) -> Sample:
    token_ids = leaf.prompt + (leaf.sampled.choice.token_ids or ())
    size, width = len(token_ids), len(_NAN)
    mask, logprobs = [0] * size, bytearray(width * size)
    versions: list[str | None] = [None] * size
    segments = []
    for node in reversed(list(leaf.branch())):
        choice, start = node.sampled.choice, len(node.prompt)
        count = len(choice.token_ids or ())
        end = start + count
        segments.append(Segment(node.call, node.index, start, end, node in trained))
        if node in trained:
            mask[start:end] = [1] * count
            logprobs[width * start : width * end] = _packed_logprobs(choice, admission)
            if choice.weight_versions:
                versions[start:end] = _versions(choice, count)
    return Sample(
        calls=[segment.call for segment in segments],
        token_ids=token_ids,
        loss_mask=mask,
        logprobs=Logprobs.frombytes(bytes(logprobs)),
        weight_versions=versions,
        segments=segments,
        model=leaf.sampled.model,
    )


def _packed_logprobs(choice: Choice, admission: Admission) -> bytes:
    """NaN for a choice that only `include_unaligned` let in. Any other was checked on admission."""
    if choice.logprobs is None or (admission.unaligned and not has_logprobs(choice)):
        return _NAN * len(choice.token_ids or ())
    return choice.logprobs.tobytes()


def _versions(choice: Choice, size: int) -> Sequence[str | None]:
    """Spans with a gap or an overlap are not believed in any part."""
    versions: list[str] = []
    for span in choice.weight_versions or ():
        if not len(versions) == span.start <= span.end <= size:
            return [None] * size
        versions += [span.version] * (span.end - span.start)
    return versions if len(versions) == size else [None] * size
