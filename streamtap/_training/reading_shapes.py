"""The shapes that need no token ids: `messages` for SFT, and `episodes` for analysis."""

from copy import deepcopy
from typing import NamedTuple

from .._core.labels import is_aside
from .._core.record import Message
from .._rollouts import Rollout
from .._rollouts.dialogues import Step, ends_among, messages_until, steps_back
from .._wire.conversation.as_chat import has_references
from .selection import Choices, Policy, flaw_of, select
from .shapes import Row, Shape, columns_of, episode_rewards


class Dialogue(NamedTuple):
    rollout: Rollout
    last: Step
    messages: list[Message]


def _select_dialogues(
    rollout: Rollout, policy: Policy, dropped_as: str | None
) -> Choices[Dialogue]:
    linked, flaw = rollout._by_id, flaw_of(rollout, policy) or dropped_as
    taken, left_out = [], []
    for step, reason in rollout._replies(policy.admission):
        if reason := reason or flaw:
            left_out.append((reason, len(step.choice.token_ids or ())))
        else:
            taken.append(step)
    ends = ends_among(taken, linked)
    if policy.last_branch:
        left_out += [("other_branch", len(it.choice.token_ids or ())) for it in ends[:-1]]
        ends = ends[-1:]
    dialogues = []
    for last in ends:
        messages = messages_until(last, linked)
        if messages is not None and not has_references(messages):
            dialogues.append(Dialogue(rollout, last, messages))
        else:
            reason = "no_messages" if last.call.record.messages is None else "messages_lost"
            left_out.append((reason, len(last.choice.token_ids or ())))
    is_decided = policy.admission.models is not None or not dialogues
    models = frozenset(() if is_decided else (step.call.record.model for step in taken))
    return Choices(dialogues, left_out, models)


def _dialogue_row(dialogue: Dialogue, temperature: float | None) -> Row:
    rollout, record = dialogue.rollout, dialogue.last.call.record
    keys = [step.key for step in steps_back(dialogue.last, rollout._by_id)][::-1]
    calls = [call for call, _ in keys]
    return {
        # The records of a rollout share their messages, and a row is its user's to change.
        "messages": deepcopy(dialogue.messages),
        "tools": deepcopy(list(record.tools or ())),
        "rollout": rollout.id,
        "calls": calls,
        "choices": [choice for _, choice in keys],
        "rollout_labels": rollout._labels(calls),  # `SFTTrainer` takes `labels` for its targets
        "group": rollout.group,
        "reward": rollout.reward,
        "rewards": episode_rewards(rollout),
        "model": record.model,
        "finish_reason": dialogue.last.choice.finish_reason,
    }


class Overview(NamedTuple):
    rollout: Rollout
    samples: int
    trained_tokens: int
    left_out: list[str]


def _select_episode(rollout: Rollout, policy: Policy, dropped_as: str | None) -> Choices[Overview]:
    chosen = select(rollout, policy, dropped_as)
    trained = sum(sum(branch.sample.loss_mask) for branch in chosen.branches)
    reasons = sorted({reason for reason, _ in chosen.left_out})
    return Choices([Overview(rollout, len(chosen.branches), trained, reasons)], [])


def _episode_row(overview: Overview, temperature: float | None) -> Row:
    rollout, records = overview.rollout, overview.rollout.records
    choices = [choice for record in records for choice in record.choices]
    own = [choice for it in records if not is_aside(it.labels) for choice in it.choices]
    started_at, ended_at = _times(rollout)
    return {
        "rollout": rollout.id,
        "group": rollout.group,
        "status": rollout.status,
        "train": rollout.train,
        "complete": rollout.complete,
        "reward": rollout.reward,
        "rewards": episode_rewards(rollout),
        "labels": dict(rollout.labels),
        "models": sorted({record.model for record in records if record.model}),
        "calls": len(records),
        "failed_calls": sum(record.status != "complete" for record in records),
        "tool_calls": sum(len(choice.tool_calls) for choice in choices),
        "finish_reason": own[-1].finish_reason if own else None,
        **_token_counts(rollout),
        "trained_tokens": overview.trained_tokens,
        "samples": overview.samples,
        "left_out": overview.left_out,
        "started_at": started_at,
        "ended_at": ended_at,
        "seconds": None if ended_at is None else ended_at - started_at,
    }


def _token_counts(rollout: Rollout) -> Row:
    """By the server's count, as a hosted API gives no ids; or else by the ids."""
    prompt = sampled = 0
    for record in rollout.records:
        usage, ids = record.usage, sum(len(it.token_ids or ()) for it in record.choices)
        prompt += (usage and usage.prompt_tokens) or len(record.prompt_token_ids or ())
        sampled += (usage and usage.completion_tokens) or ids
    return {"prompt_tokens": prompt, "sampled_tokens": sampled}


def _times(rollout: Rollout) -> tuple[float, float | None]:
    starts = [record.started_at for record in rollout.records]
    if (episode := rollout._episode) is not None:
        # An episode that nobody opened has only its end, and its calls came before that.
        return min(filter(None, [episode.started_at, *starts]), default=0.0), episode.ended_at
    ends = [record.ended_at for record in rollout.records if record.ended_at is not None]
    return min(starts), max(ends, default=None)


_SHARED = columns_of(string="rollout group", float="reward", named_floats="rewards")

READING_SHAPES = {
    "messages": Shape(
        _dialogue_row,
        columns_of(objects="messages tools", strings="calls", ints="choices", string="model")
        | columns_of(named_strings="rollout_labels", string="finish_reason")
        | _SHARED,
        select=_select_dialogues,
    ),
    "episodes": Shape(
        _episode_row,
        _SHARED
        | columns_of(string="status finish_reason", bool="train complete", named_strings="labels")
        | columns_of(strings="models left_out", int="calls failed_calls tool_calls samples")
        | columns_of(int="prompt_tokens sampled_tokens trained_tokens")
        | columns_of(float="started_at ended_at seconds"),
        select=_select_episode,
    ),
}
