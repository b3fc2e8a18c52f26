"""Runs a `Gateway` under uvicorn, in one process or several.

Workers share nothing but the ledger's path: a record is stored before its client is done, so the
worker that gets the next turn finds it there.
"""

import logging
import os
import socket
import tempfile
from asyncio import CancelledError
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import uvicorn

from .._ledger import Ledger
from .._ledger.prometheus import as_text
from .._ledger.writer.stats import Stats
from .._live.served import Receive, Scope, Send
from .app import Gateway

_SETTINGS = "_STREAMTAP_SERVE"  # uvicorn starts a worker afresh, and gives it only the environment
_UVICORN: dict[str, Any] = {
    "log_level": "warning",
    "access_log": False,
    "lifespan": "on",
    "ws": "none",
    "backlog": 4096,
    "timeout_keep_alive": 75,  # longer than a client's, so that the client is the one to close
    "timeout_graceful_shutdown": 5,  # then running calls are cut, and stored as they are
}


def serve(
    upstream: str,
    path: str,
    options: dict[str, Any],
    *,
    address: tuple[str, int],
    workers: int,
    on_listening: Callable[[str], None],
) -> None:
    """Serve until a signal comes. `options` are `Gateway`'s."""
    with Ledger(path) as ledger:
        gateway = Gateway(upstream, ledger, **options)  # any error comes here, not in each worker
        with _listen(*address) as listener:
            host, port = listener.getsockname()[:2]
            on_listening(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
            if workers == 1:
                _hide_cancellations()
                uvicorn.Server(uvicorn.Config(gateway, **_UVICORN)).run([listener])
                return
            with tempfile.TemporaryDirectory(prefix="streamtap-") as shared:
                settings = [upstream, path, options, shared]
                os.environ[_SETTINGS] = msgspec.json.encode(settings).decode()
                app = f"{__name__}:{Worker.__name__}"
                uvicorn.run(app, factory=True, fd=listener.fileno(), workers=workers, **_UVICORN)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_UVICORN["backlog"])
    # Connections inherit it. asyncio does not set it on a socket that it is handed, and each small
    # event would then wait up to 40 ms for the one before it to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _hide_cancellations() -> None:
    """At shutdown uvicorn says how many calls it cuts, and then prints a traceback for each."""
    logging.getLogger("uvicorn.error").addFilter(
        lambda entry: not (entry.exc_info and isinstance(entry.exc_info[1], CancelledError))
    )


class Worker(Gateway):
    """One of several. A scrape reaches any of them, so each leaves its counts for the others."""

    def __init__(self) -> None:
        upstream, path, options, shared = msgspec.json.decode(os.environ[_SETTINGS])
        super().__init__(upstream, Ledger(path), **options)
        self._counts_file = Path(shared, f"{os.getpid()}.json")
        _hide_cancellations()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._share_counts()

    def _share_counts(self) -> None:
        with suppress(OSError):
            draft = self._counts_file.with_suffix(".tmp")
            draft.write_bytes(msgspec.json.encode(self._ledger.stats()))
            draft.replace(self._counts_file)

    def _metrics(self) -> str:
        others = set(self._counts_file.parent.glob("*.json")) - {self._counts_file}
        shares = [msgspec.json.decode(file.read_bytes(), type=Stats) for file in others]
        return as_text(_total([self._ledger.stats(), *shares]))


def _total(shares: list[Stats]) -> Stats:
    total: dict[str, Any] = {}
    for name in Stats.__struct_fields__:
        values = [getattr(share, name) for share in shares]
        is_table = isinstance(values[0], dict)
        total[name] = dict(sum(map(Counter, values), Counter())) if is_table else sum(values)
    return Stats(**total)
