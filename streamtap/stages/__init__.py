"""The pipeline's stages, to use alone or to mix with your own.

    bytes -> SSEParser -> DialectDetector -> DeltaMerger -> TokenReconciler -> LedgerSink
             Event        deltas             Reply          Record             Record

A stage does no I/O and holds one stream's state: `feed(item)` and `close()` each return a list of
items for the next stage. `BodyParser` takes the place of `SSEParser` for a body that may be JSON.
"""

from typing import TYPE_CHECKING

from .._core.deltas import (
    Count,
    End,
    Event,
    ExtraStep,
    Fault,
    Snapshot,
    Step,
    TokenLogprob,
    ToolCallStep,
)
from .._core.lazy import lazy_exports
from .._wire.dialects.base import Dialect
from ._body import BodyParser
from ._detector import DialectDetector
from ._driver import Stage
from ._merger import DeltaMerger
from ._reconciler import TokenReconciler
from ._reply import Reply
from ._sse import SSEParser

if TYPE_CHECKING:
    from .._ledger.stage import LedgerSink
    from ._pipe import pipe
else:
    __getattr__ = lazy_exports(__name__, {"LedgerSink": ".._ledger.stage", "pipe": "._pipe"})

__all__ = [
    "BodyParser",
    "Count",
    "DeltaMerger",
    "Dialect",
    "DialectDetector",
    "End",
    "Event",
    "ExtraStep",
    "Fault",
    "LedgerSink",
    "Reply",
    "SSEParser",
    "Snapshot",
    "Stage",
    "Step",
    "TokenLogprob",
    "TokenReconciler",
    "ToolCallStep",
    "pipe",
]
