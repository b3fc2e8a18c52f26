"""Rewards by step, groups, and each rollout's heading, as the JSON that `assets/` draws."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from math import inf
from statistics import fmean
from typing import NamedTuple

from ..._core.episodes import MAIN_REWARD
from ..._core.text import natural_order
from .. import describe
from ..calls import UNTROUBLED, tone
from ..filters import ShownRollout
from ..steps import Step, step_of
from ..text import clip, count, figure
from .rows import Json

_GROUPS = 1_000
_POINTS = 400
_CURVES = 12
_LONGEST_LABEL = 300


class Outline(NamedTuple):
    """The little that is kept of each rollout while the whole run is read."""

    id: str
    began: float
    step: Step
    group: str | None
    status: str | None
    train: bool
    rewards: dict[str, float]
    """By name. Those of single calls are averaged, under `name@call`."""
    heading: Json


def outline_of(selection: ShownRollout) -> Outline:
    rollout = selection.rollout
    by_name = defaultdict(list)
    for key, value in rollout.rewards.items():
        name, for_call, _ = key.partition("@")
        by_name[f"{name}@call" if for_call else name].append(value)
    rewards = {name: fmean(values) for name, values in by_name.items()}
    words = describe.episode_words(rollout)
    badges = [(word, tone(word)) for word in words]
    if troubled := sum(call.rank < UNTROUBLED for call in selection.calls):
        badges.append((count(troubled, "troubled call"), "warn"))
    labels = {**rollout.labels, "train": str(rollout.train).lower()}
    heading = {
        "id": rollout.id,
        "name": selection.name,
        "size": selection.size,
        "badges": badges,
        "troubled": any(colour in ("warn", "bad") for _, colour in badges),
        "facts": [(name, clip(it, _LONGEST_LABEL)) for name, it in describe.episode_facts(rollout)],
        "rewards": list(rewards.items()),
        "tags": [*words, *(clip(f"{name}={it}", _LONGEST_LABEL) for name, it in labels.items())],
    }
    return Outline(
        id=rollout.id,
        began=rollout.records[0].started_at if rollout.records else inf,
        step=step_of(rollout),
        group=rollout.group,
        status=rollout.status,
        train=rollout.train,
        rewards=rewards,
        heading=heading,
    )


class Episodes:
    def __init__(self, outlines: Sequence[Outline]) -> None:
        self._outlines = outlines
        self._rewarded = [it for it in outlines if it.status == "finished" and it.rewards]
        # Steps of different meanings have no order, so the commonest is taken for the whole run.
        meanings = Counter(it.step.meaning for it in self._rewarded or outlines)
        ((self._meaning, _),) = meanings.most_common(1)
        steps = {it.step.name for it in outlines if it.step.meaning == self._meaning}
        self._points = _points_of(sorted(steps, key=natural_order))

    def point_of(self, outline: Outline) -> str | None:
        """The name of its place on the curves."""
        return self._points[outline.step.name] if outline.step.meaning == self._meaning else None

    def heading(self, outline: Outline) -> Json:
        point = self.point_of(outline)
        steps = [f"step={name}" for name in (point, outline.step.name) if point is not None]
        return outline.heading | {"step": point, "tags": [*outline.heading["tags"], *steps]}

    def steps(self) -> list[str]:
        return list(dict.fromkeys(self._points.values()))

    def curves(self) -> list[Json]:
        """One for each name of a reward, and another for its evaluations."""
        series: defaultdict[tuple[str, bool], list[Outline]] = defaultdict(list)
        for outline in self._rewarded:
            for name in outline.rewards:
                series[name, outline.train].append(outline)
        order = sorted(series, key=lambda key: (key[0] != MAIN_REWARD, key[0], not key[1]))
        curves = (self._curve(name, train, series[name, train]) for name, train in order[:_CURVES])
        return [curve for curve in curves if curve["points"]]

    def _curve(self, name: str, train: bool, episodes: list[Outline]) -> Json:
        rewards = defaultdict(list)
        for episode in episodes:
            rewards[self.point_of(episode)].append(episode.rewards[name])
        note = f"Mean of finished {'episodes' if train else 'evaluations'}, by {self._meaning}"
        if None in rewards:
            note += f", but for {len(rewards[None]):,} with none"
        title = "Reward" if name == MAIN_REWARD else name
        steps = [step for step in self.steps() if step in rewards]
        return {
            "title": f"{title} by step" if train else f"{title} in evaluations",
            "reward": name,
            "train": train,
            "note": note,
            "points": [(step, figure(fmean(rewards[step])), len(rewards[step])) for step in steps],
        }

    def groups(self) -> Json | None:
        members = defaultdict(list)
        for outline in self._outlines:
            if outline.group is not None and outline.status is not None:
                members[outline.group].append(outline)
        names = sorted(members, key=natural_order)
        rows = [_group_row(name, members[name]) for name in names[-_GROUPS:]]
        return {"rows": rows, "count": len(names)} if rows else None


def _points_of(steps: list[str]) -> dict[str, str]:
    """Each step's point. Where there are too many to draw, neighbours share one."""
    stride = -(-len(steps) // _POINTS)
    runs = (steps[at : at + stride] for at in range(0, len(steps), stride))
    return {step: f"{run[0]} to {run[-1]}" if run[1:] else step for run in runs for step in run}


def _group_row(group: str, members: list[Outline]) -> list[str]:
    counts = Counter(member.status for member in members)
    statuses = ", ".join(f"{n} {status}" for status, n in counts.most_common())
    rewards = defaultdict(list)
    for member in members:
        if member.status == "finished":
            for name, value in member.rewards.items():
                rewards[name].append(value)
    if MAIN_REWARD in rewards:
        main = rewards[MAIN_REWARD]
        return [group, statuses, figure(fmean(main)), _spread(main)]
    means = _lines(f"{name} {figure(fmean(values))}" for name, values in rewards.items())
    return [group, statuses, means or "none", _lines(map(_spread, rewards.values()))]


def _lines(lines: Iterable[str]) -> str:
    return "\n".join(list(lines)[:_CURVES])


def _spread(rewards: list[float]) -> str:
    low, high = min(rewards), max(rewards)
    if low < high:
        return f"{figure(low)} to {figure(high)}"
    # Equal rewards give every episode of the group an advantage of 0.
    return "all equal" if len(rewards) > 1 else ""
