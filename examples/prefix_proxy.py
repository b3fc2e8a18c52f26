"""A proxy that serves Responses over vLLM's token-in endpoint, and prevents drift.

    python examples/prefix_proxy.py http://127.0.0.1:8000 runs.db --port 9000

Clients send text, and rendering that text again need not give the ids that were sampled. So the
proxy asks the ledger for the ids of the call that a request continues, and renders only the rest.

A model's template is yours to supply, as `render` and `parse`. The two here are for
`streamtap.testing.StubEngine`. It needs httpx, starlette and uvicorn.
"""

import argparse
import json
import re
import uuid

import httpx
import uvicorn
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

import streamtap
from streamtap.testing import StubEngine


def proxy(engine, ledger, render, parse, *, supply=True):
    """`render(request, prefix)` gives the prompt ids, and `parse(ids)` the reply's output items."""
    engine = streamtap.attach(engine, ledger)

    async def respond(http_request):
        request = await http_request.json()
        # The middleware has put this call's rollout label in force.
        prefix = await run_in_threadpool(ledger.prefix, request) if supply else None
        sampling = {
            "max_tokens": request.get("max_output_tokens", 1024),
            "temperature": request.get("temperature", 1.0),
            "logprobs": 0,
        }
        call = {"token_ids": render(request, prefix), "return_token_ids": True}
        reply = await engine.post(
            "/inference/v1/generate", json=call | {"sampling_params": sampling}
        )
        if reply.is_error:
            return Response(reply.content, reply.status_code, media_type="application/json")
        response = as_response(request, reply.json(), parse)
        return as_stream(response) if request.get("stream") else JSONResponse(response)

    def labels(scope):
        return {"rollout": Headers(scope=scope).get("x-rollout")}

    app = Starlette(routes=[Route("/v1/responses", respond, methods=["POST"])])
    return streamtap.TapMiddleware(app, ledger, labels=labels)


def as_response(request, generated, parse):
    (choice,), usage = generated["choices"], generated["usage"]
    return {
        "id": f"resp_{uuid.uuid4().hex}",
        "object": "response",
        "model": request.get("model"),
        "status": "completed" if choice["finish_reason"] == "stop" else "incomplete",
        "output": [{"id": uuid.uuid4().hex, **item} for item in parse(choice["token_ids"])],
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "output_tokens": usage["completion_tokens"],
        },
    }


def as_stream(response):
    """The whole reply at once: parsing it token by token is beside the point here."""
    opening = response | {"status": "in_progress", "output": []}
    events = [("response.created", opening), (f"response.{response['status']}", response)]
    payloads = (
        {"type": kind, "sequence_number": number, "response": state}
        for number, (kind, state) in enumerate(events)
    )
    body = "".join(f"event: {p['type']}\ndata: {json.dumps(p)}\n\n" for p in payloads)
    return Response(body, media_type="text/event-stream")


def render_for_stub(request, prefix):
    if not prefix:
        return StubEngine.render(request)
    (end,) = StubEngine.encode("<|end|>")
    closing = [] if prefix.token_ids[-1] == end else [end]  # a reply that was cut has none
    return [*prefix.token_ids, *closing, *StubEngine.render({"input": prefix.new_items})]


def parse_for_stub(ids):
    text = StubEngine.decode(ids).removesuffix("<|end|>")
    thought, answer = re.fullmatch(r"(?s)(?:<think>(.*?)(?:</think>|$))?(.*)", text).groups()
    if thought:
        content = [{"type": "reasoning_text", "text": thought}]
        yield {"type": "reasoning", "summary": [], "content": content}
    content = [{"type": "output_text", "text": answer, "annotations": []}]
    yield {"type": "message", "role": "assistant", "status": "completed", "content": content}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="A Responses proxy that supplies exact prefixes.")
    parser.add_argument("upstream", help="the engine's URL, without /v1")
    parser.add_argument("ledger", help="a directory, or a file ending in .db")
    parser.add_argument("--port", type=int, default=9000)
    args = parser.parse_args()
    with streamtap.Ledger(args.ledger) as ledger:
        engine = httpx.AsyncClient(base_url=args.upstream, timeout=httpx.Timeout(None, connect=10))
        app = proxy(engine, ledger, render_for_stub, parse_for_stub)
        uvicorn.run(app, host="127.0.0.1", port=args.port)
