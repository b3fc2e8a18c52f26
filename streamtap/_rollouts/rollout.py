"""Groups calls into rollouts."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from functools import cached_property

from .._calls.call import Call, SampledChoice
from .._calls.recordings import count_lookalikes, repeats
from .._core.episodes import EpisodeState, EpisodeStatus
from .._core.labels import is_aside
from .._core.links import Link
from .._core.record import Record, episode_of
from .admission import EVERY_OPTION, Admission, admission_of
from .dialogues import Step
from .linker import calls_of, link_calls
from .samples import Branches, LeftOut, Sample, Segment
from .wholeness import is_complete, is_late, was_interrupted

# Two reads of a ledger can give two states of one episode. It moves only from left to right.
_PROGRESS = ("open", "finished", "failed")


class _Claim(IntEnum):
    """Of two rollouts that have one call, that with the lower claim trains on it."""

    TRAINED_EPISODE = 0
    LABEL = 1
    NO_LABEL = 2
    UNTRAINED_EPISODE = 3
    """It is open, failed or an evaluation, so the call would be lost to it."""


class Rollout:
    """The calls of one episode. `streamtap.rollouts` makes these.

    Attributes:
        id: Its `rollout` label, or for calls without one, the id of the first.
        labels: Those of its episode, and those that all its calls share.
        records: One for each call, in the order in which they began. A call through a proxy has
            the id and content of its served side, and the tokens and model of its upstream side.
        links: One for each of `records`.
        complete: False if a call began whose record was never stored, or was served in time and
            stored only after the end.
        status: `open`, `finished` or `failed`; `None` if it is only a label, and no episode.
        group: The group that its episode was opened with.
        train: False if its episode is an evaluation.
        retry: True if its episode failed and gave up its place in its group to another attempt.
        reward: The reward that was given with no name and for no single call, or `None`.
        rewards: All of them, by name. One for a single call is under `name@call`.
    """

    def __init__(
        self, calls: Sequence[Call], links: Sequence[Link], episode: EpisodeState | None = None
    ) -> None:
        self._calls, self._episode = calls, episode
        self.records: list[Record] = [call.record for call in calls]
        self.links: list[Link] = list(links)
        shared = _shared_labels(self.records)
        self.labels: dict[str, str] = episode.labels | shared if episode else shared
        self.id: str = episode.id if episode else self.labels.get("rollout", self.records[0].id)
        self.complete: bool = is_complete(calls, episode)
        self.status: EpisodeStatus | None = episode.status if episode else None
        self.group: str | None = episode.group if episode else None
        self.train: bool = episode.train if episode else True
        self.retry: bool = episode.retry if episode else False
        self.reward: float | None = episode.reward if episode else None
        self.rewards: dict[str, float] = dict(episode.rewards) if episode else {}
        self._models_before: frozenset[str | None] = frozenset()
        """If a follower yielded it, the `_models` of those that came before it."""

    def samples(
        self,
        *,
        include_aborted: bool = False,
        include_unverified: bool = False,
        include_unaligned: bool = False,
        include_media: bool = False,
        include_raw_logprobs: bool = False,
        models: Iterable[str] | None = None,
    ) -> list[Sample]:
        """One sample for each branch, and each model in it, that has something to train on.

        Each token that is trained on is unmasked in one sample, in the context that it was sampled
        in. `left_out` names the other choices.

        Args:
            include_aborted: Also train on replies that were stopped from outside.
            include_unverified: Also train on ids for which the server sent no count.
            include_unaligned: Also train on ids with no logprobs to trust. They get NaN.
            include_media: Also train on replies to prompts with images, audio or files.
            include_raw_logprobs: Also train on tokens whose logprobs may not be the sampler's.
            models: Train only on these models, by the names that `Sample.model` has. `*` is all.
        """
        admission = admission_of(
            include_aborted=include_aborted,
            include_unverified=include_unverified,
            include_unaligned=include_unaligned,
            include_media=include_media,
            include_raw_logprobs=include_raw_logprobs,
            models=models,
        )
        return self._branches(admission).samples()

    def left_out(
        self,
        *,
        include_aborted: bool = False,
        include_unverified: bool = False,
        include_unaligned: bool = False,
        include_media: bool = False,
        include_raw_logprobs: bool = False,
        models: Iterable[str] | None = None,
    ) -> list[LeftOut]:
        """The choices that `samples` does not train on with these options, each with the reason."""
        admission = admission_of(
            include_aborted=include_aborted,
            include_unverified=include_unverified,
            include_unaligned=include_unaligned,
            include_media=include_media,
            include_raw_logprobs=include_raw_logprobs,
            models=models,
        )
        return self._branches(admission).left_out

    def __repr__(self) -> str:
        return f"Rollout(id={self.id!r}, calls={len(self.links)}, complete={self.complete})"

    # For the rest of the package.

    def _select(self, admission: Admission) -> tuple[list[Sample], list[LeftOut]]:
        branches = self._branches(admission)
        return branches.samples(), branches.left_out

    def _final_sample(self, admission: Admission) -> Sample | None:
        """For a trainer that takes one row for each rollout."""
        return self._branches(admission).last_sample()

    def _sampled_choice(self, part: Segment | LeftOut) -> SampledChoice:
        """The engine's own record of a choice."""
        if found := self._by_id.get(part.call):
            for choice, sampled in zip(
                found[0].record.choices, found[0].sampled_choices, strict=True
            ):
                if choice.index == part.choice:
                    return sampled
        unserved = (sampled for call in self._calls for sampled in call.unserved)
        return next(
            d for d in unserved if (d.record.id, d.choice.index) == (part.call, part.choice)
        )

    def _media(self, sample: Sample) -> list[str]:
        """The digests of the media in a sample's prompt, in order."""
        call, link = self._by_id[sample.calls[-1]]
        media = list(self._sampled_choice(sample.segments[-1]).media or ())
        while call.asked is not None and call.asked.is_stateful and link.parent is not None:
            within_one_reply = call.after is not None
            call, link = self._by_id[link.parent]
            if not within_one_reply:
                media[:0] = call.media or ()
        return media

    def _replies(self, admission: Admission) -> Iterator[tuple[Step, str | None]]:
        """Each choice that an agent could have read, with any reason to leave out its words."""
        for call in self._calls:
            if call.is_step:
                continue
            for choice, sampled in zip(call.record.choices, call.sampled_choices, strict=True):
                reason = admission.not_a_turn(call, sampled, _objection(call, self._episode))
                is_cut = sampled.aborted and not admission.aborted
                yield Step(call, choice), reason or ("aborted" if is_cut else None)

    def _labels(self, calls: Iterable[str]) -> dict[str, str]:
        shared = _shared_labels([self._by_id[call][0].record for call in calls])
        return self._episode.labels | shared if self._episode else shared

    @cached_property
    def _flaws(self) -> list[str]:
        """What keeps the whole of it from being trained on, however good each call is."""
        flaws = [] if self.complete else ["incomplete_rollout"]
        if (episode := self._episode) is not None:
            if episode.unlabelled_call:
                flaws.append("unlabelled_call")
            if was_interrupted(self._calls, self.links, episode):
                flaws.append("interrupted")
        return flaws

    def _has_tokens(self) -> bool:
        """Whether some option would train on some of it, here or where its duplicate is."""
        left_out = self._branches(EVERY_OPTION).left_out
        choices = sum(len(call.sampled_choices) + len(call.unserved) for call in self._calls)
        return sum(it.reason != "duplicate" for it in left_out) < choices

    @cached_property
    def _models(self) -> frozenset[str | None]:
        """Each model that could be its policy, whether or not that model's tokens are left out.

        If the policy's were, the samples would be a judge's alone, and show no sign of it. A model
        that gives no ids is taken for a hosted judge, unless it has the first word.
        """
        own = list(self._own_choices())
        models = {sampled.model for sampled in own if sampled.choice.token_ids}
        if own and own[0].model is not None and own[0].record.status == "complete":
            models.add(own[0].model)
        return frozenset(models)

    def _own_choices(self) -> Iterator[SampledChoice]:
        """Those that reached the agent while its episode ran, and are no asides."""
        for call in self._calls:
            if is_aside(call.record.labels) or (self._episode and is_late(call, self._episode)):
                continue
            for sampled in call.sampled_choices:
                if sampled.delivered and not is_aside(sampled.record.labels):
                    yield sampled

    @property
    def _lookalikes(self) -> int:
        return count_lookalikes(self.records)

    @cached_property
    def _by_id(self) -> dict[str, tuple[Call, Link]]:
        return {link.call: (call, link) for call, link in zip(self._calls, self.links, strict=True)}

    def _branches(self, admission: Admission) -> Branches:
        objections = {call: _objection(call, self._episode) for call in self._calls}
        return Branches(self._calls, self.links, admission, objections)


def _objection(call: Call, episode: EpisodeState | None) -> str | None:
    """What its episode has against a call. That holds even if it was relabelled after reading."""
    if (episode := episode or call.record.episode) is None:
        return None
    if is_late(call, episode):
        return "after_end"
    if not episode.train:
        return "evaluation"
    return None if episode.status == "finished" else f"episode_{episode.status}"


def rollouts(records: Iterable[Record], episodes: Iterable[EpisodeState] = ()) -> list[Rollout]:
    """Group records, given in any order, by their `rollout` label, and link the calls of each.

    Records without that label are grouped by their links. Rollouts are in the order they began.
    """
    by_label: dict[str | None, list[Call]] = defaultdict(list)
    calls = calls_of(records)
    for call in calls:
        by_label[call.record.labels.get("rollout")].append(call)
    carried = (episode_of(record) for call in calls for record in call.sides)
    states = _latest([*episodes, *filter(None, carried)])
    if len(by_label) > 1:
        _mark(repeats(sorted(calls, key=lambda call: _claim(call, states))))
    found = list(_by_links(by_label.pop(None, [])))
    for label, group in by_label.items():
        episode = states.pop(label or "", None)
        found.append(Rollout(group, _links(group, episode), episode))
    found += (Rollout([], [], episode) for episode in states.values() if not episode.pruned)
    return sorted(found, key=_beginning)


def mark_repeats(rollout: Rollout, earlier: Iterable[Rollout]) -> None:
    """Leave out of `rollout` the calls that one of `earlier`, already handed out, trains on."""
    trained: list[Call] = []
    for other in earlier:
        if (episode := other._episode) is not None:
            states = {episode.id: episode}
            trained += (c for c in other._calls if _claim(c, states) == _Claim.TRAINED_EPISODE)
    own = set(rollout._calls)
    _mark(call for call in repeats([*trained, *rollout._calls]) if call in own)


def _mark(repeated: Iterable[Call]) -> None:
    for call in repeated:
        call.copies += not call.is_repeat
        call.is_repeat = True


def _latest(states: Iterable[EpisodeState]) -> dict[str, EpisodeState]:
    latest: dict[str, EpisodeState] = {}
    for state in states:
        known = latest.setdefault(state.id, state)
        if known is not state and _PROGRESS.index(state.status) > _PROGRESS.index(known.status):
            latest[state.id] = state
    return latest


def _claim(call: Call, states: dict[str, EpisodeState]) -> _Claim:
    if (label := call.record.labels.get("rollout")) is None:
        return _Claim.NO_LABEL
    if (episode := states.get(label)) is None:
        return _Claim.LABEL
    if _objection(call, episode) is None:
        return _Claim.TRAINED_EPISODE
    return _Claim.UNTRAINED_EPISODE


def _links(calls: Sequence[Call], episode: EpisodeState | None) -> list[Link]:
    """The end fixes an episode, so a later call is never a parent or a twin within it."""
    links = link_calls(calls, related=True)
    if episode is None:
        return links
    in_time = [call for call in calls if not is_late(call, episode)]
    if len(in_time) == len(calls):
        return links
    fixed = {link.call: link for link in link_calls(in_time, related=True)}
    return [fixed.get(link.call, link) for link in links]


def _by_links(calls: Sequence[Call]) -> Iterator[Rollout]:
    links = link_calls(calls, related=False) if calls else []
    parents = {link.call: link.parent for link in links}
    roots: dict[str, str] = {}
    trees: dict[str, list[tuple[Call, Link]]] = defaultdict(list)
    for call, link in zip(calls, links, strict=True):
        trees[_root(link.call, parents, roots)].append((call, link))
    for tree in trees.values():
        yield Rollout([call for call, _ in tree], [link for _, link in tree])


def _root(call: str, parents: dict[str, str | None], known: dict[str, str]) -> str:
    path = []
    while call not in known and (parent := parents[call]) is not None:
        path.append(call)
        call = parent
    root = known.get(call, call)
    known.update(dict.fromkeys(path, root))
    return root


def _beginning(rollout: Rollout) -> tuple[float, str]:
    if rollout.records:
        return rollout.records[0].started_at, rollout.records[0].id
    return rollout._episode.started_at if rollout._episode else 0.0, rollout.id


def _shared_labels(records: Sequence[Record]) -> dict[str, str]:
    shared = dict(records[0].labels) if records else {}
    for record in records:
        if not shared.items() <= record.labels.items():
            shared = {name: v for name, v in shared.items() if record.labels.get(name) == v}
    return {name: value for name, value in shared.items() if name not in ("exchange", "side")}
