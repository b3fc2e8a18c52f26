"""Work on a whole ledger, a few rollouts at a time, in one process or many."""

from .._feed import Group, follow, prune
from .auditing import audit
from .collating import collate
from .exporting import export, rows
from .loading import rollouts
from .summary import Summary

__all__ = ["Group", "Summary", "audit", "collate", "export", "follow", "prune", "rollouts", "rows"]
