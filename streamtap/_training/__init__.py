"""Work on a whole ledger, a few rollouts at a time, in one process or many."""

from .auditing import audit
from .exporting import export
from .feed import Group, follow
from .loading import rollouts
from .summary import Summary

__all__ = ["Group", "Summary", "audit", "export", "follow", "rollouts"]
