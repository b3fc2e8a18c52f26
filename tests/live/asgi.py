"""A scripted ASGI app, and a server's side of one call to it."""

import json

import anyio

from .streams import EVENTS, REQUEST, SECRET


def response(chunks=EVENTS, *, status=200, headers=()):
    return [
        {"type": "http.response.start", "status": status, "headers": list(headers)},
        *({"type": "http.response.body", "body": chunk, "more_body": True} for chunk in chunks),
        {"type": "http.response.body"},
    ]


def app_sending(messages, then=None):
    async def app(scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        for message in messages:
            await send(message)
        if then is not None:
            await then(receive)

    return app


async def call(app, *, body=None, headers=(), on_send=None, leave=False, **scope):
    """Send a request in two parts, and return the messages that the app sends back."""
    body = json.dumps(REQUEST).encode() if body is None else body
    incoming = [
        {"type": "http.request", "body": body[:9], "more_body": True},
        {"type": "http.request", "body": body[9:]},
        *([{"type": "http.disconnect"}] if leave else []),
    ]
    sent = []

    async def receive():
        return incoming.pop(0) if incoming else await anyio.sleep_forever()

    async def send(message):
        sent.append(message)
        if on_send is not None:
            on_send(message)

    defaults = {"type": "http", "method": "POST", "path": "/v1/chat/completions"}
    secrets = {
        "query_string": f"key={SECRET}".encode(),
        "headers": [(b"authorization", SECRET.encode()), *headers],
    }
    await app(defaults | secrets | scope, receive, send)
    return sent
