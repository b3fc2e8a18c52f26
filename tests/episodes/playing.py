"""Plays episodes, and says what came of them."""

import streamtap
from tests.records import record
from tests.wire import DONE, chunk, sse, usage


def call(ledger, *ids, prompt=(1, 2), **labels):
    """One call, under the labels in force."""
    ledger.write(made := record(prompt, ids, **labels))
    return made


def running_call(ledger, *ids, **labels):
    """A call that has begun. Iterate over the result to finish it."""
    reply = chunk(*ids, finish="stop") | {"prompt_token_ids": [1, 2]}
    stream = streamtap.tap([sse(reply), sse(usage(len(ids), 2)), DONE], ledger, labels=labels)
    next(stream)
    return stream


def play(ledger, name=None, group=None, *, failed=False, size=2):
    episode = ledger.episode(rollout=name, group=group)
    call(ledger, 7, 8, prompt=range(size), rollout=episode.id)
    episode.reward(1.0)
    episode.finish(failed=failed)
    return episode.id


def groups(path, **options):
    return list(streamtap.follow(path, timeout=0, **options))


def members(found):
    """The ids of each group's episodes, dropped ones too."""
    return [sorted([*(one.id for one in group.rollouts), *group.dropped]) for group in found]


def trained(rollout):
    return [
        token
        for sample in rollout.samples()
        for token, counts in zip(sample.token_ids, sample.loss_mask, strict=True)
        if counts
    ]


def reasons(rollout):
    return sorted(left.reason for left in rollout.left_out())


def only(path):
    (rollout,) = streamtap.rollouts(path)
    return rollout
