"""Stores records, and reads them back. `docs/ledger-format.md` specifies the format.

There are two interfaces: a `Store` is written to, and gives a `Reader`.

    ledger, intake, writer/     The `Ledger`, and the queue and thread in front of its store.
    store, reader               The two interfaces.
    folder/, sqlite/            The two stores at a path. `permissions` says who may read them.
    sink, sink_store            A user's own store, and its adapter.
    index/, decoding            One set of tables and queries for both stores; entries to calls.
    format/                     A record as a checksummed line of JSON.
    episodes/                   Episodes, and the state that their entries add up to.
    reading, parents, by_rollout, removal
                                What `read`, `prefix`, `export` and `prune` need.
"""

from .by_rollout import load_rollouts
from .episodes.episode import Episode
from .errors import LedgerWarning
from .format.codec import RawCall
from .intake import Intake
from .ledger import Ledger
from .prometheus import LedgerCollector
from .reader import RolloutEntries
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
    "is_ledger",
    "load_rollouts",
    "open_reader",
    "read",
    "read_raw",
]
