"""Record exactly which tokens an LLM server sampled, and say when the record cannot be trusted.

A map of the concepts:

    Capture    Takes one response body's bytes and gives its Record. No I/O.
    Record     One call: its status, prompt ids, Choices and Findings.
    Choice     One sampled sequence: ids, logprobs and weight versions, with a verdict on them.
    Finding    Something that is wrong, with a stable code and a remedy.

    tap            A Capture around a live stream, which passes through untouched.
    attach         A tap on every generation call of an HTTP or SDK client.
    TapMiddleware  A tap on every generation call that an ASGI app serves.
    Gateway        A server in front of an engine, for agents that cannot be changed.
    replay         A Capture for each response in a saved log.

    Ledger     Stores records, behind a Sink. `read` gives them back.
    Episode    One attempt at a task, with an end and rewards. `follow` yields each Group once.
    Rollout    The calls of one episode. Its Links say which call continues which, and its
               Samples are the token sequences to train on.
    rows       Samples as a trainer reads them. `collate` pads them, `export` writes them to a
               file, and `audit` only sums them up.

`streamtap.stages` has the parts that a Capture is made of, and `streamtap.testing` a stub engine.
Every other module is private.
"""

import sys
from typing import TYPE_CHECKING

from ._core import digests as _digests
from ._core import packed as _packed
from ._core import record as _record
from ._core.errors import Error
from ._core.labels import aside, bind, labels
from ._core.lazy import lazy_exports
from ._core.packed import Logprobs, TokenIds
from ._core.record import (
    Alternative,
    Choice,
    Extra,
    Finding,
    Record,
    RoutedExperts,
    SamplingMask,
    ServerError,
    ToolCall,
    Usage,
    WeightSpan,
)

if TYPE_CHECKING:
    from ._engines import with_token_flags
    from ._gateway import Gateway
    from ._ledger import (
        Episode,
        Ledger,
        LedgerCollector,
        LedgerWarning,
        Sink,
        Stats,
        read,
        read_raw,
    )
    from ._live import (
        AsyncTap,
        DualTap,
        NotRecordedWarning,
        Recording,
        SyncTap,
        TapMiddleware,
        attach,
        tap,
    )
    from ._replay import LogWarning, replay
    from ._rollouts import LeftOut, Link, Prefix, Rollout, Sample, Segment
    from ._training import Group, Summary, audit, collate, export, follow, prune, rollouts, rows
    from .stages._capture import Capture
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            "Capture": ".stages._capture",
            "Gateway": "._gateway",
            "with_token_flags": "._engines",
            **dict.fromkeys(["Episode", "Ledger", "Sink", "Stats", "read", "read_raw"], "._ledger"),
            **dict.fromkeys(["LedgerCollector", "LedgerWarning"], "._ledger"),
            **dict.fromkeys(["Recording", "TapMiddleware", "attach", "tap"], "._live"),
            **dict.fromkeys(["AsyncTap", "DualTap", "NotRecordedWarning", "SyncTap"], "._live"),
            **dict.fromkeys(["LogWarning", "replay"], "._replay"),
            **dict.fromkeys(["Link", "Prefix", "Rollout"], "._rollouts"),
            **dict.fromkeys(["LeftOut", "Sample", "Segment"], "._rollouts"),
            **dict.fromkeys(["Group", "follow", "prune", "rollouts"], "._training"),
            **dict.fromkeys(["Summary", "audit", "collate", "export", "rows"], "._training"),
            "stages": ".stages",
            "testing": ".testing",
        },
    )

# A pickled record names its classes by module, and stored pickles have these names.
sys.modules[f"{__name__}._record"] = _record
sys.modules[f"{__name__}._packed"] = _packed
sys.modules[f"{__name__}._conversation"] = sys.modules[f"{__name__}._conversation.digests"] = (
    _digests
)

__all__ = [
    "Alternative",
    "AsyncTap",
    "Capture",
    "Choice",
    "DualTap",
    "Episode",
    "Error",
    "Extra",
    "Finding",
    "Gateway",
    "Group",
    "Ledger",
    "LedgerCollector",
    "LedgerWarning",
    "LeftOut",
    "Link",
    "LogWarning",
    "Logprobs",
    "NotRecordedWarning",
    "Prefix",
    "Record",
    "Recording",
    "Rollout",
    "RoutedExperts",
    "Sample",
    "SamplingMask",
    "Segment",
    "ServerError",
    "Sink",
    "Stats",
    "Summary",
    "SyncTap",
    "TapMiddleware",
    "TokenIds",
    "ToolCall",
    "Usage",
    "WeightSpan",
    "aside",
    "attach",
    "audit",
    "bind",
    "collate",
    "export",
    "follow",
    "labels",
    "prune",
    "read",
    "read_raw",
    "replay",
    "rollouts",
    "rows",
    "tap",
    "with_token_flags",
]
