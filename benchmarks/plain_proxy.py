"""The proxy that people write, on httpx and Starlette: what `live` adds a tap to."""

from contextlib import asynccontextmanager

import httpx
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

import streamtap

GENERATIONS = ("/completions", "/responses", "/messages")
REQUEST_HEADERS = ("authorization", "x-api-key", "anthropic-version", "anthropic-beta")
RESPONSE_HEADERS = ("content-type", "retry-after")


def connect(upstream):
    # A generation can take minutes, and the engine does its own queueing.
    return httpx.AsyncClient(
        base_url=upstream,
        timeout=httpx.Timeout(None, connect=10),
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=20),
    )


def relay(client, engine="vllm"):
    """The proxy itself, which records nothing."""

    async def forward(request):
        path, body = request.url.path, None
        try:
            if request.method == "POST":
                body = await request.json()
            if path.endswith(GENERATIONS):
                body = streamtap.with_token_flags(body, engine, endpoint=path)
        except (ValueError, streamtap.Error) as error:
            return failure(400, f"The request body is not usable: {error}")
        headers = pick(request.headers, REQUEST_HEADERS)
        call = client.build_request(request.method, path, json=body, headers=headers)
        try:
            return Relayed(await client.send(call, stream=True))
        except httpx.TransportError as error:
            return failure(502, f"The engine did not answer: {type(error).__name__}")

    @asynccontextmanager
    async def lifespan(app):
        async with client:
            yield

    return Starlette(
        routes=[Route("/v1/{rest:path}", forward, methods=["GET", "POST"])], lifespan=lifespan
    )


def recorded(app, ledger):
    def labels(scope):
        return {"rollout": Headers(scope=scope).get("x-rollout")}

    return streamtap.TapMiddleware(app, ledger, labels=labels)


class Relayed(StreamingResponse):
    """Closes the engine's response however the client leaves, so that the engine stops too."""

    def __init__(self, reply):
        headers = pick(reply.headers, RESPONSE_HEADERS)
        super().__init__(reply.aiter_bytes(), reply.status_code, headers)
        self.reply = reply

    async def __call__(self, scope, receive, send):
        try:
            await super().__call__(scope, receive, send)
        finally:
            await self.reply.aclose()


def pick(headers, names):
    return {name: headers[name] for name in names if name in headers}


def failure(status, message):
    return JSONResponse({"error": {"message": message}}, status)
