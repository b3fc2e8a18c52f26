"""Work on a whole ledger, a few rollouts at a time, in one process or many.

exporting, auditing, verifying  `export` and `rows`, `audit`, and `verify` with its `noise`.
collating, loading              `collate` and `rollouts`.
sweep, batches, partition       One pass over a ledger, cut into tasks of whole rollouts.
selection, decisions            Which samples are trained on; what only the user can decide.
census, summary, advice         Counts them into a `Summary`, and puts its codes into words.
shapes, reading_shapes          A trainer's rows; and those with no token ids.
replay_data                     Routed experts and sampling masks.
formats, output                 JSON Lines or Parquet, and where it goes.
"""

from .._feed import Group, follow, prune
from .auditing import audit
from .collating import collate
from .exporting import export, rows
from .loading import rollouts
from .summary import Summary

__all__ = ["Group", "Summary", "audit", "collate", "export", "follow", "prune", "rollouts", "rows"]
