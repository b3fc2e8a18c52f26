"""Serves an ASGI app on a loopback socket, for tests that need a real connection."""

import faulthandler
import socket
import sys
import threading
import time
from contextlib import contextmanager

import uvicorn


@contextmanager
def serve(app, **options):
    """Run `app` under uvicorn in a thread, and yield its URL, such as `http://127.0.0.1:4000`.

    `options` go to `uvicorn.Config`.
    """
    defaults = {"log_config": None, "access_log": False, "timeout_graceful_shutdown": 2}
    server = uvicorn.Server(uvicorn.Config(app, **defaults | options))
    # asyncio turns Nagle's algorithm off only for sockets that name their protocol.
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while not server.started:
                if not thread.is_alive():
                    raise RuntimeError("uvicorn stopped before it could serve the app")
                time.sleep(0.005)
            yield url
        finally:
            server.should_exit = True
            thread.join(60)
            if thread.is_alive():
                faulthandler.dump_traceback(file=sys.__stderr__)
                raise RuntimeError("uvicorn did not stop")
