"""Reads saved logs back into records. Each step is lazy, and knows only the one before.

replaying   The entry point: sources, folders and workers.
log         One log: finds its form by its content.
decoding    Undoes compression and UTF-16.
archives    HAR files and VCR cassettes, which hold whole bodies.
lines       Any other log as lines, without what `curl`, a logger or `print` put around them.
events      Lines as events. `items` adds the cues that their dialects give.
router      Decides which response each event belongs to, with `lookahead`.
sorter      Feeds each `response` to a Capture, and yields the records in order.
"""

from .log import Options
from .notices import LogError, Notice
from .replaying import replay, replay_all
from .sources import Log, logs_in

__all__ = ["Log", "LogError", "Notice", "Options", "logs_in", "replay", "replay_all"]
