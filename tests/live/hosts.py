"""Each way to steer a call, behind one interface."""

import json
from contextlib import asynccontextmanager
from functools import partial

import aiohttp
import anyio
import httpx

import streamtap
from streamtap.testing import StubReply

from .engine import ASK, CHAT
from .streams import SECRET

HEADERS = {"authorization": f"Bearer {SECRET}", "content-type": "application/json"}
DRIFTING = StubReply(token_ids=list(b"Hello world"))  # the stub's tokenizer would join these


@asynccontextmanager
async def sync_client(engine, ledger, **options):
    with streamtap.attach(httpx.Client(base_url=engine.url), ledger, **options) as client:

        async def post(path, **request):
            return await anyio.to_thread.run_sync(partial(client.post, path, **request))

        yield post


@asynccontextmanager
async def async_client(engine, ledger, **options):
    async with streamtap.attach(httpx.AsyncClient(base_url=engine.url), ledger, **options) as http:
        yield http.post


@asynccontextmanager
async def session(engine, ledger, **options):
    async with streamtap.attach(aiohttp.ClientSession(engine.url), ledger, **options) as http:

        async def post(path, content, headers):
            async with http.post(path, data=content, headers=headers) as reply:
                body = await reply.read()
            assert reply.content_length in (None, len(body)) or "content-encoding" in reply.headers
            return httpx.Response(reply.status, content=body)

        yield post


@asynccontextmanager
async def middleware(engine, ledger, **options):
    app = streamtap.TapMiddleware(engine, ledger, **options)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://a") as http:
        yield http.post


@asynccontextmanager
async def gateway(engine, ledger, supply=False, **options):
    app = streamtap.Gateway(engine.url, ledger, supply=supply, **options)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://a") as http:
        yield http.post


HOSTS = [sync_client, async_client, session, middleware, gateway]


@asynccontextmanager
async def open_host(kind, engine, own_ledger, ledger=None, **options):
    """Yields a function that makes a call in the rollout `r`."""
    async with kind(engine, ledger or own_ledger, **options) as post:

        async def call(body, path=CHAT, encode=bytes, headers={}):  # noqa: B006
            content = encode(json.dumps(body).encode())
            with streamtap.labels(rollout="r"):
                reply = await post(path, content=content, headers=HEADERS | headers)
            assert reply.headers.get("content-length") in (None, str(len(reply.content)))
            return reply

        yield call


async def two_turns(call):
    reply = (await call(ASK)).json()["choices"][0]["message"]
    turns = [*ASK["messages"], reply, {"role": "user", "content": "And?"}]
    return await call(ASK | {"messages": turns})
