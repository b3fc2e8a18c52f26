"""What planning asks of its host. A plan is made by a generator that yields these.

So one implementation serves sync and async clients, the middleware and the gateway alike.
"""

from collections.abc import Generator
from typing import Any, NamedTuple, TypeVar

from .._core.json import Unreadable, loads
from .._core.record import Record
from .._ledger import Ledger
from .._rollouts.prefix import Prefix, PrefixSearch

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
    """Send these, together if you can. Answer each with a `SideReply`, or `None` if it failed."""

    requests: tuple[SideRequest, ...]
    timeout: float = SIDE_TIMEOUT


class FindPrefix(NamedTuple):
    """Answer with what `look_up` returns, or `None` if that failed."""

    request: Json

    def look_up(self, ledger: Ledger, rollout: str | None) -> tuple[Prefix, Record | None]:
        """It reads the ledger, so on an event loop run it in a thread."""
        match = ledger._match(PrefixSearch(self.request), rollout)
        return match.prefix, match.draw and match.draw.record


Steps = Generator[Fetch | FindPrefix, Any, T]


def fields_of(reply: SideReply | None) -> Json:
    """The JSON object in a successful reply. Empty for any other."""
    if reply is None or reply.status != 200:
        return {}
    try:
        value = loads(reply.body)
    except Unreadable:
        return {}
    return value if isinstance(value, dict) else {}
