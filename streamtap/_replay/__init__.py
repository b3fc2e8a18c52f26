"""Reads saved logs back into records. Each step is lazy, and knows only the one before.

replaying   The entry point: sources, folders and workers.
log         One log: finds its form by its content.
decoding    Undoes compression and UTF-16, and refuses containers.
archives    HAR files and VCR cassettes, as whole `round_trips`.
reader      Any other log, line by line, through the next three:
  forms       Takes off what `curl`, a logger or `print` put around each line.
  events      Lines as events. `items` adds the routing facts that their dialects give.
  records     What JSON records hold, and `authors` who wrote it. `pieces` makes lines of it.
router      Decides which response each event belongs to, with `lookahead`.
disorder    Notices a log that is newest first, or has each event twice.
calls       Decides which whole round trips are calls to a model.
sorter      Feeds each `response` to a Capture, and yields the records in order.
notices     Trouble with a log itself, which no record can carry.
"""

from .notices import LogError, LogWarning, Notice
from .options import Limits, Options
from .replaying import replay, replay_all
from .sources import Log, logs_in

__all__ = [
    "Limits",
    "Log",
    "LogError",
    "LogWarning",
    "Notice",
    "Options",
    "logs_in",
    "replay",
    "replay_all",
]
