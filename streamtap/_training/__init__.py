"""Work on a whole ledger, a few rollouts at a time, in one process or many."""

from .auditing import audit
from .exporting import export
from .summary import Summary

__all__ = ["Summary", "audit", "export"]
