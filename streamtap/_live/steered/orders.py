"""What a steered call yields. `Head` and `bytes` are its reply; the rest is I/O for a driver."""

from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Protocol, TypeVar

from ..._engines import SideReply, SideRequest, Wait
from ..._ledger import Commit

T = TypeVar("T")

OUTDATED_HEADERS = ("content-length", "content-encoding", "content-md5", "content-digest", "etag")
"""Headers that describe a body's very bytes, and so do not hold for a rewritten one."""
BODY_HEADERS = (*OUTDATED_HEADERS, "transfer-encoding", "content-type", "accept-encoding", "expect")
"""Those of the caller's headers that a request with a body of ours replaces or leaves out."""
JSON_HEADERS = {"content-type": "application/json", "accept-encoding": "identity"}


class Head(NamedTuple):
    """The start of a response. `content-encoding` is there only if the body is still encoded."""

    status: int
    headers: list[tuple[bytes, bytes]]


class Open(NamedTuple):
    """Close any earlier request, and send this one. With no body, it is the caller's own."""

    path: str
    body: bytes | None


class Read(NamedTuple):
    """Answer with the response's next bytes, which are empty only at its end."""


class SendAside(NamedTuple):
    """Send these together. Answer each with a `SideReply`, or the exception that it ended in."""

    requests: tuple[SideRequest, ...]
    seconds: float
    queue_seconds: float
    """How long they may wait for their turn before that."""


class LookUp(NamedTuple):
    """Run this in a thread. Answer with its result, or the exception that it ended in."""

    work: Callable[[], object]
    seconds: float


class Stored(NamedTuple):
    """Answer once this is settled, or the time is up."""

    commit: Commit
    seconds: float


Order = Open | Read | SendAside | LookUp | Stored | Wait
Orders = Generator[Order | Head | bytes, Any, T]


class ConnectionLost(Exception):
    """Thrown in for an `Open` or a `Read` whose connection failed."""

    def __init__(self, error: Exception) -> None:
        self.error = error
        """What the caller is to get, if this does not pass."""


class SyncUpstream(Protocol):
    """A host's way to the engine, for one call, with the caller's credentials."""

    def open(self, path: str, body: bytes | None) -> Head: ...
    def read(self) -> bytes: ...
    def close(self) -> None: ...
    def send_aside(self, request: SideRequest, seconds: float) -> SideReply: ...
    def is_connection_error(self, error: Exception) -> bool: ...


class AsyncUpstream(Protocol):
    async def open(self, path: str, body: bytes | None) -> Head: ...
    async def read(self) -> bytes: ...
    async def send_aside(self, request: SideRequest, seconds: float) -> SideReply: ...
    def is_connection_error(self, error: Exception) -> bool: ...
