"""The stub on a socket, with a log of what it is sent and a way to make any route misbehave."""

import json

import anyio

from streamtap.testing import StubEngine

CHAT = "/v1/chat/completions"
ASK = {"model": "stub", "messages": [{"role": "user", "content": "Hi"}]}


class WatchedEngine:
    def __init__(self):
        self.url = None
        self.reset()

    def reset(self, reply=None):
        self.stub = StubEngine(reply)
        self.seen = []
        """Each request's path, headers and JSON."""
        self.instead = lambda path, body: None
        """Returns an ASGI app that answers in the stub's place."""

    def bodies(self, path=CHAT):
        return [body for seen, _, body in self.seen if seen == path]

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await self.stub(scope, receive, send)
        unread = [await receive()]
        while unread[-1].get("more_body"):
            unread.append(await receive())
        body = json.loads(b"".join(message.get("body", b"") for message in unread) or "null")
        self.seen.append((scope["path"], dict(scope["headers"]), body))

        async def again():
            return unread.pop(0) if unread else await receive()

        return await (self.instead(scope["path"], body) or self.stub)(scope, again, send)


async def hanging(scope, receive, send):
    while (await receive())["type"] != "http.disconnect":
        await anyio.lowlevel.checkpoint()


async def crashing(scope, receive, send):
    raise ConnectionAbortedError
