"""Why an episode is dropped from its group."""

from collections.abc import Sequence

from .._rollouts import Rollout

DROPS = {
    "episode_failed": "its block raised, or it was ended as failed. To run it again in its place, "
    "end it with finish(failed=True, retry=True)",
    "episode_abandoned": "it was silent for abandon_after seconds, as after a kill. If it was only "
    "slow, raise abandon_after",
    "incomplete_rollout": "one of its calls was lost, may not have been served, or was stored only "
    "after its end. Look for a killed worker, or a full or slow disk",
    "unlabelled_call": "while its block was open, its Ledger recorded a call that belongs to no "
    "rollout. Carry labels into pools with streamtap.bind, and make other calls inside "
    "streamtap.aside()",
    "interrupted": "the engine aborted a reply, and the agent had to make do with it. Steer the "
    "calls, with ask= or the gateway, or pause the engine in a mode that aborts nothing",
    "no_tokens": "it has no calls, or none with ids to train on. Attach the agent's client with "
    "ask=, or use the gateway; `streamtap audit` says what is lacking",
    "no_reward": "others in its group have a reward, and it has none. Reward it before its end",
}
"""Each reason, with its cause and its remedy."""


def reasons_to_drop(members: Sequence[Rollout]) -> dict[str, str]:
    """The ids of a group's episodes that are not to be trained on, each with its reason."""
    reasons = {member.id: _reason_to_drop(member, members) for member in members}
    return {id: reason for id, reason in reasons.items() if reason is not None}


def _reason_to_drop(episode: Rollout, group: Sequence[Rollout]) -> str | None:
    if episode.status == "failed":
        return "episode_failed"
    if episode.status == "open":
        return "episode_abandoned"
    if episode._flaws:
        return episode._flaws[0]
    if not episode._has_tokens():
        return "no_tokens"
    return "no_reward" if _lacks_reward(episode, group) else None


def _lacks_reward(episode: Rollout, group: Sequence[Rollout]) -> bool:
    """One missing reward would make every advantage of the group NaN, and 0 would be a guess."""
    if any(other.reward is not None for other in group):
        return episode.reward is None
    return not episode.rewards and any(other.rewards for other in group)
