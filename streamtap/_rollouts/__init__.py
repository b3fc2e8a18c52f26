"""From the records of an agent's calls to the samples that a trainer takes.

A token is trained on only where the records show that it was sampled, by the model that its sample
names, in the context that its sample shows, and delivered to that episode; and then only once.
The order of records and the hosts' clocks show none of that, so no such decision rests on them.

`_calls` has made calls of the records.

Calls are linked:
    replies        The replies that a later call could continue, found by content.
    tokens         The same replies, found by tokens.
    weak_evidence  Signs of a parent that a client has edited or moved.
    twins          The choice among replies that the evidence does not tell apart.
    linker         Weighs all that, and gives each call its Link.
    drift          Where a prompt left its parent's tokens, and the likely cause.
Linked calls become samples:
    admission      Why a choice is not trained on.
    samples        Merges calls along `extends` links.
    wholeness      Whether an episode is whole, and its reward its own.
    rollout        One episode's calls, links and samples.
And beside these:
    prefix         The parent's tokens, for a request that has not been sent yet.
    changes        What those tokens would hide from the model.
    keys           Finds the few records that any of this needs, in a ledger too large to read.
"""

from .._calls.recordings import is_random
from .._core.links import Link
from .prefix import Prefix
from .rollout import Rollout, mark_repeats, rollouts
from .samples import LeftOut, Sample, Segment

__all__ = [
    "LeftOut",
    "Link",
    "Prefix",
    "Rollout",
    "Sample",
    "Segment",
    "is_random",
    "mark_repeats",
    "rollouts",
]
