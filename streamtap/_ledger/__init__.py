"""Stores records, and reads them back. `docs/ledger.md` specifies the format.

ledger, writer, jobs, commit    The queue and its thread, in front of any `sink`.
store, *_store                  The two built-in sinks.
reading, source, *_source       Reading them.
codec, values, numbers, entries A record as a checksummed line of JSON.
bases, prompts                  Prompts as deltas: the writer's side and the reader's.
"""

from .codec import RawCall
from .commit import Commit
from .ledger import Ledger
from .reading import Group, index, is_ledger, read, read_raw
from .sink import Sink

__all__ = ["Commit", "Group", "Ledger", "RawCall", "Sink", "index", "is_ledger", "read", "read_raw"]
