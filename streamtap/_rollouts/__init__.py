"""From the records of an agent's calls to the samples that a trainer takes.

calls      One call for each exchange: repeats dropped, the two sides of a proxy joined.
replies    The replies that a later call could continue, found by content.
trie       The same replies, found by tokens.
linker     Weighs the two, and gives each call its Link.
drift      Where a prompt left its parent's tokens, and the likely cause.
samples    Merges calls along `extends` links.
prefix     The parent's tokens, for a request that has not been sent yet.
"""

from .links import Link
from .prefix import Prefix
from .rollout import Rollout, rollouts
from .samples import LeftOut, Sample, Segment

__all__ = ["LeftOut", "Link", "Prefix", "Rollout", "Sample", "Segment", "rollouts"]
