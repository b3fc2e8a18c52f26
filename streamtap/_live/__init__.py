"""Taps on live streams. The user's stream comes first: it is never read ahead, and it is changed
only by steering.

call                  One call on its way to the ledger. Every tap is a thin carrier around it.
batch                 Lets its capture read several events at once.
sequel                A second reply, after the terminal event.
pending               The call before its response: its host's settings, and its request.
steered/              Carries out a steered call, for `attach`, the middleware and the gateway.
recording             `Recording`, for a host that pushes chunks.
tapping, taps         `tap`, and its iterators around any source of chunks.
attaching, attachment `attach`, and which of a client's calls it records.
httpx_*, aiohttp_*    How it reaches each library's requests and responses.
middleware, served    `TapMiddleware`, and one call that its app serves.
lifespan              Its hook at the server's shutdown.
findings              What only the carrier of the bytes can know.
asgi                  ASGI's types.
"""

from .attaching import attach
from .attachment import NotRecordedWarning
from .middleware import TapMiddleware
from .recording import Recording
from .tapping import tap
from .taps import AsyncTap, DualTap, SyncTap

__all__ = [
    "AsyncTap",
    "DualTap",
    "NotRecordedWarning",
    "Recording",
    "SyncTap",
    "TapMiddleware",
    "attach",
    "tap",
]
