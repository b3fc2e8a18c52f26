"""Sums up a ledger."""

from collections.abc import Iterable
from concurrent.futures import Executor

from .._ledger import Sink
from .._ledger.reading import StrPath, as_path
from .selection import policy_of
from .summary import Summary
from .sweep import sweep


def audit(
    ledger: StrPath | Sink,
    *,
    models: Iterable[str] | None = None,
    include_incomplete: bool = False,
    include_aborted: bool = False,
    include_unverified: bool = False,
    include_unaligned: bool = False,
    executor: Executor | None = None,
) -> Summary:
    """The figures of a run, as `export` would find them with the same options.

    It reads a few rollouts at a time, in `executor` if there is one.
    """
    policy = policy_of(
        models=models,
        include_incomplete=include_incomplete,
        include_aborted=include_aborted,
        include_unverified=include_unverified,
        include_unaligned=include_unaligned,
    )
    return sweep(ledger if isinstance(ledger, Sink) else as_path(ledger), policy, executor)
