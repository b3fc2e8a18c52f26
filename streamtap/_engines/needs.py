"""What planning asks of its host. A plan is made by a generator that yields these.

So one implementation serves sync and async clients, the middleware and the gateway alike.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from .._core.episodes import EpisodeState
from .._core.json import Unreadable, loads
from .._ledger import Intake, Ledger
from .._ledger.episodes.attempts import episode_state
from .._rollouts.prefix import Match, PrefixSearch
from .._wire.request import Request

T = TypeVar("T")
Json = dict[str, Any]

SIDE_TIMEOUT = 5.0
"""Seconds. Rendering takes milliseconds, so a server that needs longer is better left alone."""


class SideRequest(NamedTuple):
    """A request to the caller's own server, with the caller's credentials. It is not recorded."""

    method: str
    path: str
    body: bytes | None = None


class SideReply(NamedTuple):
    status: int
    body: bytes


class Fetch(NamedTuple):
    """Send these, together if you can. Answer each with a `SideReply`, or `None` if it failed.

    In a rollout, the host waits out a trouble that passes, or fails the call: see `_live.steered`.
    """

    requests: tuple[SideRequest, ...]
    timeout: float = SIDE_TIMEOUT


class FindPrefix(NamedTuple):
    """Answer with what `look_up` returns, or `None` if that failed."""

    request: Request
    engine_strips_billing: bool
    """Whether Claude Code's first system block, which always changes, never reaches the model."""

    def look_up(self, ledger: Ledger, rollout: str | None) -> Match:
        """It reads the ledger, so on an event loop run it in a thread."""
        search = PrefixSearch(self.request, engine_strips_billing=self.engine_strips_billing)
        return Intake(ledger).find_prefix(search, rollout)


@dataclass(frozen=True)
class FindEpisode:
    """Answer with the state of the call's episode, or `None` if it belongs to none."""

    def look_up(self, ledger: Ledger, rollout: str | None) -> EpisodeState | None:
        """It reads the ledger, so on an event loop run it in a thread."""
        return episode_state(ledger, rollout)


class Wait(NamedTuple):
    """Answer with `None` after this long: another call is finding out what this one needs."""

    seconds: float


class CallFailed(Exception):
    """Raised by a plan to fail its call. The caller gets this status, in its own API's form."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


Steps = Generator[Fetch | FindPrefix | FindEpisode | Wait, Any, T]


def fields_of(reply: SideReply | None) -> Json:
    """The JSON object in a successful reply. Empty for any other."""
    if reply is None or reply.status != 200:
        return {}
    try:
        value = loads(reply.body)
    except Unreadable:
        return {}
    return value if isinstance(value, dict) else {}
