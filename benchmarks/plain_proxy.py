"""A recording proxy: put it between any agent and a vLLM server, and change neither.

    python examples/proxy.py http://127.0.0.1:8000 runs/ --port 9000

It asks the engine for token ids, relays each reply as it is, and stores a record of it. Calls that
send the same `X-Rollout` header form one rollout. It needs httpx, starlette and uvicorn.
"""

import argparse
from contextlib import asynccontextmanager

import httpx
import uvicorn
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A proxy that records each call's tokens.")
    parser.add_argument("upstream", help="the engine's URL, without /v1")
    parser.add_argument("ledger", help="a directory, or a file ending in .db")
    parser.add_argument("--engine", default="vllm")
    parser.add_argument("--port", type=int, default=9000)
    args = parser.parse_args()
    with streamtap.Ledger(args.ledger) as ledger:
        app = recorded(relay(connect(args.upstream), args.engine), ledger)
        uvicorn.run(app, host="127.0.0.1", port=args.port)
