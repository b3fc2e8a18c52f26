"""Sums up a ledger."""

from concurrent.futures import Executor

from .._ledger.reading import StrPath, as_path
from .summary import Policy, Summary
from .sweep import sweep


def audit(ledger: StrPath, *, executor: Executor | None = None) -> Summary:
    """The figures of a run, as an export with default options would find them.

    It reads a few rollouts at a time, in `executor` if there is one.
    """
    return sweep(as_path(ledger), Policy(), executor)
