"""Gathers the tombstones of many prunes into one file.

Each prune of a folder leaves a file of tombstones, which are never removed, and each look at the
folder costs a `stat` for each file. A trainer that prunes at every step would slow itself and its
writers down for good. So now and then a prune stores the tombstones of the small files again, in
its own, and removes the old ones.
"""

from contextlib import closing
from itertools import groupby, islice
from pathlib import Path

from .._ledger.episodes.state import Tombstone, is_a
from .._ledger.errors import noting_damage, storage_errors
from .._ledger.format.episode_entries import EpisodeEntry, episode_entries_in
from .._ledger.reading import open_source

_PRUNES_BETWEEN_GATHERINGS = 32
_ENOUGH_FOR_A_FILE = 20_000


def scattered_tombstones(ledger: Path, prune: int) -> list[EpisodeEntry]:
    """Those that the prune with this number is to store again."""
    if prune % _PRUNES_BETWEEN_GATHERINGS or not ledger.is_dir():
        return []
    scattered = []
    with (
        storage_errors("read", ledger),
        noting_damage(),
        closing(open_source(ledger, indexed=True)) as source,
    ):
        for _, entries in groupby(source.scan(), lambda entry: entry.file):
            tombstones = (note for note in episode_entries_in(entries) if is_a(Tombstone, note))
            if len(found := list(islice(tombstones, _ENOUGH_FOR_A_FILE))) < _ENOUGH_FOR_A_FILE:
                scattered += found
    return scattered
