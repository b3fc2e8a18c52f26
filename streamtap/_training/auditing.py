"""Sums up a ledger."""

from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Executor

from msgspec.structs import replace

from .._feed.drops import reasons_to_drop
from .._feed.follower import ABANDON_SECONDS
from .._feed.following import new_follower
from .._ledger import Sink
from .._ledger.errors import noting_damage
from .._ledger.reading import StrPath, as_path
from .selection import policy_of
from .summary import Summary
from .sweep import sweep

FEED = {
    "open_episodes": "episodes are open",
    "waiting_episodes": "ended episodes wait in half-filled groups",
    "waiting_groups": "groups are half filled",
    "ready_groups": "groups are ready: the cursor is so far behind",
    "ready_episodes": "episodes in those can be trained on",
    "equal_reward_groups": "of those groups have equal rewards, and so teach nothing",
}
"""The figures of `Summary.feed`, and what each counts."""


def audit(
    ledger: StrPath | Sink,
    *,
    models: Iterable[str] | None = None,
    include_incomplete: bool = False,
    include_aborted: bool = False,
    include_unverified: bool = False,
    include_unaligned: bool = False,
    include_media: bool = False,
    include_raw_logprobs: bool = False,
    last_branch: bool = False,
    group_size: int | None = None,
    after: str | None = None,
    executor: Executor | None = None,
) -> Summary:
    """The figures of a run, as `export` would find them with the same options.

    It only reports, where `export` would raise. It reads a few rollouts at a time, in `executor` if
    there is one. With `group_size` or `after`, which are as in `follow`, the summary also has
    `feed` and `dropped`: what a follower would find from that cursor on.
    """
    policy = policy_of(
        models=models,
        include_incomplete=include_incomplete,
        include_aborted=include_aborted,
        include_unverified=include_unverified,
        include_unaligned=include_unaligned,
        include_media=include_media,
        include_raw_logprobs=include_raw_logprobs,
        last_branch=last_branch,
    )
    source = ledger if isinstance(ledger, Sink) else as_path(ledger)
    if group_size is None and after is None:
        return sweep(source, policy, executor)
    with noting_damage():  # the sweep reports it
        feed, dropped = _feed_figures(source, group_size, after)
    return replace(sweep(source, policy, executor), feed=feed, dropped=dropped)


def _feed_figures(
    ledger: StrPath | Sink, group_size: int | None, after: str | None
) -> tuple[dict[str, int], dict[str, int]]:
    follower = new_follower(ledger, group_size, after, ABANDON_SECONDS)
    feed, dropped = dict.fromkeys(FEED, 0), Counter[str]()
    while (group := follower.step()) is not None:
        reasons = reasons_to_drop(group.members)
        dropped.update(reasons.values())
        rewards = [member.reward for member in group.members if member.id not in reasons]
        feed["ready_groups"] += 1
        feed["ready_episodes"] += len(rewards)
        if len(rewards) > 1 and len(set(rewards)) == 1 and None not in rewards:
            feed["equal_reward_groups"] += 1
    position = follower.position
    feed["open_episodes"] = len(position.waiting)
    feed["waiting_groups"] = len(position.filling)
    feed["waiting_episodes"] = sum(map(len, position.filling.values()))
    return feed, dict(dropped.most_common())
