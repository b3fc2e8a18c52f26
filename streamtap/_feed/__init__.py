"""Hands each group of episodes to a trainer exactly once, and frees what it has had.

following   `follow` and `Group`: the waiting, sync and async.
follower    One step: from a cursor to the next group.
merging     The starts and ends that a cursor has not passed, from all writers.
members     Reads a group's episodes as rollouts.
drops       Why an episode is dropped from its group.
notices     What a follower tells its user in the log.
silence     How long an episode has been silent, with no clock that hosts share.
cursor      What a follower must remember, and its form as a string.
prune_mark  What `prune` has taken, and so which cursors still work.
pruning     `prune`.
"""

from .following import Group, follow
from .pruning import prune

__all__ = ["Group", "follow", "prune"]
