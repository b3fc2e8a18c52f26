"""Judges the trainer's checkpoint by what the agents received. It never reads the ledger."""

import re
import zlib
from collections import Counter, defaultdict

from streamtap.testing import StubEngine


def judge(episodes, steps, losses=()):
    """How many episodes had each outcome, and a line for each that is not as it should be."""
    fates, rows = defaultdict(list), defaultdict(list)
    for step in steps:
        for id, reason in [*((id, None) for id in step["yielded"]), *step["dropped"].items()]:
            fates[id].append((step["group"], reason))
        for row in step["rows"]:
            rows[row["rollout"]].append(row)
    outcomes, wrongs = Counter(), []
    for episode in episodes:
        met_loss = any(episode.began < end and start < episode.ended for start, end in losses)
        fate = fates.pop(episode.id, [])
        if wrong := _wrong_with(episode, fate, rows[episode.id], met_loss):
            wrongs.append(f"{wrong}: {episode}")
        elif reason := fate[0][1]:
            outcomes[f"dropped as {reason}"] += 1
        else:
            was_touched = met_loss or episode.errors or episode.timeouts
            outcomes["yielded, after a fault" if was_touched else "yielded"] += 1
    return outcomes, wrongs + [f"nobody played {id}" for id in fates]


def _wrong_with(episode, fate, rows, met_loss):
    if len(fate) != 1:
        return f"it came {len(fate)} times"
    ((group, reason),) = fate
    if group != episode.group:
        return f"it came in the group {group}"
    if not all(re.fullmatch(r"\d+ fox", answer) for _, answer in episode.turns):
        return "its agent got half an answer"
    if not met_loss and not all(map(_is_the_engines, episode.errors)):
        return "its agent got an error that the gateway should have spared it"
    if reason is not None:
        return None if reason in _fair_reasons(episode, met_loss) else f"dropped as {reason}"
    if episode.gave_up_at and b"aborted" in episode.gave_up_at.body:
        return "an abort spoilt its reward"
    if len(rows) != 1:
        return f"it has {len(rows)} samples: {[_spelled(row) for row in rows]}"
    return _wrong_with_row(episode, *rows)


def _is_the_engines(error):
    """A stream that has begun cannot be asked for again."""
    return error.status == 200


def _fair_reasons(episode, met_loss):
    """The engine's troubles and an agent's timeouts are no reason by themselves."""
    causes = {
        "incomplete_rollout": met_loss,
        "interrupted": episode.gave_up_at or (episode.errors and episode.timeouts),
        "no_tokens": not episode.turns,
    }
    return [reason for reason, has_cause in causes.items() if has_cause]


def _wrong_with_row(episode, row):
    expected = "".join(
        f"<|user|>{question}<|end|><|assistant|>[<think>Let me</think>{answer}<|end|>]"
        for question, answer in episode.turns
    )
    if _spelled(row) != expected:
        return f"it trains on {_spelled(row)}"
    if row["reward"] != episode.number:
        return f"it has the reward {row['reward']}"
    context = 0
    for id, is_on, logprob in zip(row["token_ids"], row["loss_mask"], row["logprobs"], strict=True):
        context = zlib.crc32(b"%d," % id, context)  # of which the stub makes a logprob
        if is_on and logprob != -(context % 2048 + 1) / 1024:
            return "a logprob is not that of its token in its context"
    return None


def _spelled(row):
    """Its text, with what is trained on in brackets."""
    tokens = zip(row["token_ids"], row["loss_mask"], strict=True)
    pieces = (("[{}]" if is_on else "{}").format(StubEngine.decode([id])) for id, is_on in tokens)
    return "".join(pieces).replace("][", "")
