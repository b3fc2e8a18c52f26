"""Taps on live streams. The user's stream comes first: it is never changed, and never read ahead.

recording   One call on its way to the ledger. Every tap below is a thin carrier around it.
batch       Lets its capture read several events at once.
taps        Iterators around any source of chunks; `tapping.tap` picks one.
responses   The same, beneath an httpx or httpx2 response.
clients     `attach`, which taps each generation call of a client.
middleware  `TapMiddleware`, which taps each one that an ASGI app serves.
"""

from .httpx_clients import attach
from .middleware import TapMiddleware
from .tapping import tap

__all__ = ["TapMiddleware", "attach", "tap"]
