"""Tools for testing code that uses streamtap.

StubEngine  A deterministic ASGI app that answers as vLLM does, with no model.
StubReply   What it should say, and which fault it should have on the way.
SinkSuite   The tests that a Sink of your own has to pass.
"""

from typing import TYPE_CHECKING

from .._core.lazy import lazy_exports
from ._engine import StubEngine
from ._script import StubReply

if TYPE_CHECKING:
    from ._sink_suite import SinkSuite
else:
    __getattr__ = lazy_exports(__name__, {"SinkSuite": "._sink_suite"})

__all__ = ["SinkSuite", "StubEngine", "StubReply"]
