"""Record exactly which tokens an LLM server sampled, and say when the record cannot be trusted.

A map of the concepts:

    Capture    Takes one response body's bytes and gives its Record. No I/O.
    Record     One call: its status, prompt ids, Choices and Findings.
    Choice     One sampled sequence: ids, logprobs and weight versions, with a verdict on them.
    Finding    Something that is wrong, with a stable code and a remedy.

    tap            A Capture around a live stream, which passes through untouched.
    attach         A tap on every generation call of an HTTP or SDK client.
    TapMiddleware  A tap on every generation call that an ASGI app serves.
    replay         A Capture for each response in a saved log.

    Ledger     Stores records, behind a Sink. `read` gives them back.
    Rollout    The calls of one episode. Its Links say which call continues which, and its
               Samples are the token sequences to train on.
    export     Writes a ledger's samples for a trainer. `audit` only sums them up.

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
    from ._ledger import Ledger, Sink, read, read_raw
    from ._live import TapMiddleware, attach, tap
    from ._replay import replay
    from ._rollouts import LeftOut, Link, Prefix, Rollout, Sample, Segment, rollouts
    from ._training import Summary, audit, export
    from .stages._capture import Capture
else:
    __getattr__ = lazy_exports(
        __name__,
        {
            **dict.fromkeys(["Summary", "audit", "export"], "._training"),
            **dict.fromkeys(["Capture"], ".stages._capture"),
            **dict.fromkeys(["with_token_flags"], "._engines"),
            **dict.fromkeys(["Ledger", "Sink", "read", "read_raw"], "._ledger"),
            **dict.fromkeys(["TapMiddleware", "attach", "tap"], "._live"),
            **dict.fromkeys(["LogWarning", "replay"], "._replay"),
            **dict.fromkeys(["Link", "Prefix", "Rollout", "rollouts"], "._rollouts"),
            **dict.fromkeys(["LeftOut", "Sample", "Segment"], "._rollouts"),
            **dict.fromkeys(["Group", "collate", "follow", "prune", "rows"], "._training"),
            **dict.fromkeys(["Episode", "LedgerCollector", "LedgerWarning", "Stats"], "._ledger"),
            **dict.fromkeys(["AsyncTap", "DualTap", "SyncTap"], "._live"),
            **dict.fromkeys(["NotRecordedWarning", "Recording"], "._live"),
            **dict.fromkeys(["Gateway"], "._gateway"),
            "stages": ".stages",
            "testing": ".testing",
        },
    )

# A pickled record names its classes by the modules that held them in the first release.
sys.modules[f"{__name__}._record"] = _record
sys.modules[f"{__name__}._packed"] = _packed
sys.modules[f"{__name__}._conversation"] = sys.modules[f"{__name__}._conversation.digests"] = (
    _digests
)

__all__ = [
    "Alternative",
    "Capture",
    "Choice",
    "Error",
    "Extra",
    "Finding",
    "Ledger",
    "LeftOut",
    "Link",
    "Logprobs",
    "Prefix",
    "Record",
    "Rollout",
    "RoutedExperts",
    "Sample",
    "SamplingMask",
    "Segment",
    "ServerError",
    "Sink",
    "Summary",
    "TapMiddleware",
    "TokenIds",
    "ToolCall",
    "Usage",
    "WeightSpan",
    "aside",
    "attach",
    "audit",
    "bind",
    "export",
    "labels",
    "read",
    "read_raw",
    "replay",
    "rollouts",
    "tap",
    "with_token_flags",
]


def __dir__() -> list[str]:
    return [*__all__, "stages", "testing"]
