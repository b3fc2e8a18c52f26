"""The gateway inside an app of your own. Without such an app, `streamtap serve` is all you need.

    python examples/embedded_gateway.py http://127.0.0.1:8000 runs/

An agent's base URL is then http://127.0.0.1:9000/llm/rollouts/ID/v1. It needs starlette.
"""

import sys
from contextlib import asynccontextmanager

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route

import streamtap


def make_app(engine_url, path):
    ledger = streamtap.Ledger(path)

    def trainable(request):
        return JSONResponse({"share": streamtap.audit(path).trainable_share})

    @asynccontextmanager
    async def lifespan(app):
        async with ledger:  # a mounted app hears of no shutdown, so this stores the last calls
            yield

    routes = [Mount("/llm", streamtap.Gateway(engine_url, ledger)), Route("/trainable", trainable)]
    return Starlette(routes=routes, lifespan=lifespan)


if __name__ == "__main__":
    uvicorn.run(make_app(*sys.argv[1:]), host="127.0.0.1", port=9000)
