"""Stores records, and reads them back. `docs/ledger.md` specifies the format.

ledger, writer, jobs, commit    The queue and its thread, in front of any `sink`.
store, *_store                  The two built-in sinks.
reading, source, *_source       Reading them.
codec, values, numbers, entries A record as a checksummed line of JSON.
bases, prompts                  Prompts as deltas: the writer's side and the reader's.
"""

from .codec import RawCall
from .commit import Commit
from .episode import Episode
from .errors import LedgerWarning
from .ledger import Ledger
from .prometheus import LedgerCollector
from .reading import Shelf, index, is_ledger, open_reader, read, read_raw, read_shelves
from .sink import Sink
from .stats import Stats

__all__ = [
    "Commit",
    "Episode",
    "Ledger",
    "LedgerCollector",
    "LedgerWarning",
    "RawCall",
    "Shelf",
    "Sink",
    "Stats",
    "index",
    "is_ledger",
    "open_reader",
    "read",
    "read_raw",
    "read_shelves",
]
