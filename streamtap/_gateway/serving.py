"""Runs a `Gateway` under uvicorn, in one process or several.

Workers share nothing but the ledger's path: a record is stored before its client is done, so the
worker that gets the next turn finds it there.
"""

import ctypes
import gc
import logging
import multiprocessing
import os
import platform
import shutil
import signal
import socket
import tempfile
import threading
import time
from asyncio import CancelledError
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import uvicorn
from msgspec.structs import replace

from .._ledger import Ledger
from .._live.asgi import Receive, Scope, Send
from .app import Gateway
from .metrics import Share

logger = logging.getLogger("streamtap")

_SETTINGS = "_STREAMTAP_SERVE"  # uvicorn starts a worker afresh, and gives it only the environment
_GLANCE_SECONDS = 0.5
_TRIM_SECONDS = 2.0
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
    keep_messages: bool,
    on_listening: Callable[[str], None],
) -> None:
    """Serve until a signal comes. `options` are `Gateway`'s."""
    with Ledger(path, keep_messages=keep_messages) as ledger:
        gateway = Gateway(upstream, ledger, **options)  # any error comes here, not in each worker
        with _listen(*address) as listener:
            host, port = listener.getsockname()[:2]
            on_listening(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
            if workers == 1:
                _prepare_process()
                uvicorn.Server(uvicorn.Config(gateway, **_UVICORN)).run([listener])
                return
            with tempfile.TemporaryDirectory(prefix="streamtap-") as shared:
                settings = [upstream, path, keep_messages, options, shared]
                os.environ[_SETTINGS] = msgspec.json.encode(settings).decode()
                app = f"{__name__}:{Worker.__name__}"
                _log_deaths()
                many: dict[str, Any] = _UVICORN | {"workers": workers, "log_level": "info"}
                uvicorn.run(app, factory=True, fd=listener.fileno(), **many)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=_UVICORN["backlog"])
    # Connections inherit it. asyncio does not set it on a socket that it is handed, and each small
    # event would then wait up to 40 ms for the one before it to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _prepare_process() -> None:
    """What only the owner of a process may do, and so `Gateway` itself cannot."""
    _hide_cancellations()
    gc.freeze()  # so that no collection walks all that was imported
    if platform.libc_ver()[0] == "glibc":
        threading.Thread(target=_give_back_memory, daemon=True).start()


def _give_back_memory() -> None:
    """Unasked, glibc keeps for good what a burst of long prompts has freed."""
    trim = ctypes.CDLL(None).malloc_trim
    while True:
        time.sleep(_TRIM_SECONDS)
        trim(0)


def _hide_cancellations() -> None:
    """At shutdown uvicorn says how many calls it cuts, and then prints a traceback for each."""
    logging.getLogger("uvicorn.error").addFilter(
        lambda entry: not (entry.exc_info and isinstance(entry.exc_info[1], CancelledError))
    )


def _log_deaths() -> None:
    """uvicorn starts a worker in place of one that died, and says so only among its chatter."""

    def is_worth_saying(entry: logging.LogRecord) -> bool:
        if entry.levelno < logging.WARNING and entry.getMessage().endswith(" died"):
            logger.error("%s. Its calls were cut, and a new worker starts", entry.getMessage())
        return entry.levelno >= logging.WARNING

    logging.getLogger("uvicorn.error").addFilter(is_worth_saying)


class Worker(Gateway):
    """One of several. A scrape reaches any of them, so each leaves its counts for the others."""

    def __init__(self) -> None:
        upstream, path, keep_messages, options, shared = msgspec.json.decode(os.environ[_SETTINGS])
        super().__init__(upstream, Ledger(path, keep_messages=keep_messages), **options)
        self._counts_file = Path(shared, f"{os.getpid()}.json")
        self._sharing = threading.Lock()
        logging.getLogger("uvicorn.error").setLevel(logging.WARNING)  # see `_log_deaths`
        _prepare_process()
        threading.Thread(target=self._follow_parent, daemon=True).start()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._share_counts()

    def _follow_parent(self) -> None:
        """A worker that outlived a killed parent would keep its port from the next gateway."""
        parent = multiprocessing.parent_process()
        while parent is None or parent.is_alive():
            time.sleep(_GLANCE_SECONDS)
            self._share_counts()  # held calls change with no request ending
        shutil.rmtree(self._counts_file.parent, ignore_errors=True)
        os.kill(os.getpid(), signal.SIGTERM)  # so that its calls are stored

    def _share_counts(self) -> None:
        with suppress(OSError), self._sharing:
            draft = self._counts_file.with_suffix(".tmp")
            draft.write_bytes(msgspec.json.encode(super()._shares()[0]))
            draft.replace(self._counts_file)

    def _shares(self) -> list[Share]:
        others = set(self._counts_file.parent.glob("*.json")) - {self._counts_file}
        return [*super()._shares(), *map(_share_in, others)]


def _share_in(file: Path) -> Share:
    """A worker that has died keeps its totals, but holds nothing any more."""
    share = msgspec.json.decode(file.read_bytes(), type=Share)
    if time.time() - file.stat().st_mtime < 20 * _GLANCE_SECONDS:
        return share
    totals = [count for count in share.counts if count[0] != ("held", "")]
    return Share(replace(share.stats, queued=0, queued_bytes=0), totals)
