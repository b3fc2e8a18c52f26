"""Stores records, and reads them back. `docs/ledger.md` specifies the format.

Writing
    ledger, writer, jobs, commit    The queue and its thread, in front of any `sink`.
    store, *_store                  The two built-in sinks: a folder of JSON Lines, and SQLite.
    jsonl_output, sqlite_moves      What each does when its file is taken away.
    episode, episode_state, notes   Episodes, and the entries that they leave.
    stats, prometheus               Counts.
Reading
    reading, reader                 `read`, and look-ups in a ledger of any kind.
    parents, shelves, removal       What `prefix`, `export` and `prune` need.
    source, *_source                The entries of each store.
    tags, jsonl_index, _catalog     Indexes. Each is a cache.
The format
    entries, codec                  A record as a checksummed line of JSON.
    bases, prompts                  Prompts as deltas: the writer's side and the reader's.
"""

from .by_rollout import RolloutEntries, index, load_rollouts
from .episodes.episode import Episode
from .errors import LedgerWarning
from .format.codec import RawCall
from .intake import Intake
from .ledger import Ledger
from .prometheus import LedgerCollector
from .reading import is_ledger, open_reader, read, read_raw
from .sink import Sink
from .writer.commit import Commit
from .writer.stats import Stats

__all__ = [
    "Commit",
    "Episode",
    "Intake",
    "Ledger",
    "LedgerCollector",
    "LedgerWarning",
    "RawCall",
    "RolloutEntries",
    "Sink",
    "Stats",
    "index",
    "is_ledger",
    "load_rollouts",
    "open_reader",
    "read",
    "read_raw",
]
