"""A loopback HTTP server that plays scripted replies byte for byte, and can misbehave."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from .streams import EVENTS


class Reply:
    """`ending` is `end`, `cut` (drop the connection), `stall` (until the client leaves) or `mute`
    (drop it before any response)."""

    def __init__(self, chunks=EVENTS, *, status=200, headers=(), ending="end"):
        self.chunks, self.status, self.ending = chunks, status, ending
        self.headers = {"content-type": "text/event-stream", **dict(headers)}


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.replies = [Reply()]
        self.requests = []
        self.client_left = threading.Event()

    def play(self, *replies):
        """Answer with these in turn; the last one repeats."""
        self.replies = list(replies)

    def handle_error(self, request, client_address):
        pass  # clients hang up on purpose


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        server = self.server
        self.body = self._read_body()
        server.requests.append((self.client_address, self.headers, self.body))
        reply = server.replies.pop(0) if len(server.replies) > 1 else server.replies[0]
        self.close_connection = reply.ending != "end"
        if reply.ending == "mute":
            return
        if reply.status is not None:
            self._respond(reply)
        if reply.ending == "stall":
            with suppress(ConnectionError):
                self.rfile.read(1)
            server.client_left.set()

    do_GET = do_POST

    def _respond(self, reply):
        self.send_response(reply.status)
        for header in {**reply.headers, "transfer-encoding": "chunked"}.items():
            self.send_header(*header)
        with suppress(ConnectionError):
            self.end_headers()
            for chunk in filter(None, reply.chunks):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            if reply.ending == "end":
                self.wfile.write(b"0\r\n\r\n")

    def _read_body(self):
        if "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def log_message(self, *args):
        pass


@contextmanager
def running():
    with Server() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
