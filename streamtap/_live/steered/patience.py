"""Which troubles pass, and for how long each is waited out."""

import math
import random
import time
from collections import Counter
from contextlib import suppress
from enum import Enum

from ..._engines import CallFailed
from ..asgi import header
from .orders import Head

_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


class GaveUp(CallFailed):
    """The call fails for what its engine is doing, and for nothing that its agent did."""

    def __init__(self, what: str = "The engine has been paused or busy for too long") -> None:
        super().__init__(503, f"{what}. Try again")


class Trouble(Enum):
    """Each has the most seconds, and the most tries, for which it is taken to be passing."""

    BUSY = (math.inf, math.inf)
    """The engine is paused, full or slow, and says so."""
    UNREACHABLE = (30.0, math.inf)
    """A stale connection, or a restart. It may also be a wrong URL, which should not hang."""
    FAULT = (math.inf, 7)
    """Status 500, or a failed look-up. It may well be this request that causes it."""
    ABORT = (math.inf, 8)
    """An abort after which the reply is no further than it was."""


def trouble_of(status: int) -> Trouble | None:
    if status in (408, 429, 502, 503, 504, 529):
        return Trouble.BUSY
    return Trouble.FAULT if status == 500 else None


class Patience:
    """For one step of a call. Its time runs from the first trouble."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._since: float | None = None
        self._kind_since: dict[Trouble, float] = {}
        self.tries: Counter[Trouble] = Counter()

    @property
    def left(self) -> float:
        return self._seconds - (0 if self._since is None else time.monotonic() - self._since)

    def pause_after(self, trouble: Trouble, at_least: float = 0) -> float | None:
        """How long to wait before the next try, or `None` if there is to be none."""
        now, (most_seconds, most_tries) = time.monotonic(), trouble.value
        self._since = self._since or now
        lasted = now - self._kind_since.setdefault(trouble, now)
        self.tries[trouble] += 1
        pause = min(_FIRST_PAUSE * 2 ** min(self.tries.total() - 1, 16), _LONGEST_PAUSE)
        # Calls that an update held together should not all come back together.
        pause = max(pause * random.uniform(0.7, 1), at_least)
        if self.tries[trouble] >= most_tries or lasted >= most_seconds or pause >= self.left:
            return None
        return pause

    def pause_for(self, head: Head) -> float | None:
        """The same, for a response."""
        trouble = trouble_of(head.status)
        if trouble is None or header(head.headers, b"x-should-retry") == "false":
            return None
        asked = 0.0
        with suppress(ValueError):  # there is none, or it is a date
            asked = float(header(head.headers, b"retry-after"))
        return self.pause_after(trouble, asked)
