"""One small request for each of the stub's endpoints, and a way to send it with no socket."""

import json

import anyio

from tests.corpus import capture

CHAT, GENERATE = "/v1/chat/completions", "/inference/v1/generate"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HI = [{"role": "user", "content": "Hi"}]

# The flags are spelled out, so that these tests do not lean on `with_token_flags`.
BODIES = {
    CHAT: {"messages": HI, "return_token_ids": True, "logprobs": True},
    GENERATE: {"token_ids": [7, 8], "return_token_ids": True, "sampling_params": {"logprobs": 0}},
    RESPONSES: {"input": "Hi", "enable_response_messages": True},
    MESSAGES: {"messages": HI, "max_tokens": 500},
}
WITH_IDS = [CHAT, GENERATE, RESPONSES]


def body_for(path, stream=True, **fields):
    counted = stream and path in (CHAT, GENERATE)
    usage = {"stream_options": {"include_usage": True}} if counted else {}
    return {"model": "m", **BODIES[path], "stream": stream, **usage, **fields}


class Exchange:
    """Calls an ASGI app as a server would. The client leaves after `leave_after` chunks."""

    def __init__(self, path, body, leave_after=None):
        self.path = path
        self.request = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.leave_after = leave_after
        self.status = None
        self.chunks = []

    async def run(self, app):
        self._unread = [self.request[:5], self.request[5:]]
        self._left = anyio.Event()
        method = "POST" if self.request else "GET"
        await app({"type": "http", "method": method, "path": self.path}, self._receive, self._send)
        return self

    async def _receive(self):
        if self._unread:
            body = self._unread.pop(0)
            return {"type": "http.request", "body": body, "more_body": bool(self._unread)}
        await self._left.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        self.status = message.get("status", self.status)
        if message.get("body"):
            self.chunks.append(message["body"])
        if len(self.chunks) == self.leave_after:
            self._left.set()

    @property
    def record(self):
        return capture(*self.chunks, request=self.request, http_status=self.status)


def post(app, path, body):
    return anyio.run(Exchange(path, body).run, app)


def call(app, path, stream=True, **fields):
    """The record of one call."""
    return post(app, path, body_for(path, stream, **fields)).record
