"""The stub engine, with the troubles of a real one: `python -m tests.soak.engine SEED SHARE`.

SHARE of the agents' requests meet each trouble. Each reply begins with a number of its own, so a
reply that was lost is never taken for the one that an agent got.
"""

import itertools
import json
import random
import socket
import sys
import time
from collections import Counter

import uvicorn
from starlette.responses import JSONResponse
from uvicorn.protocols.http.h11_impl import H11Protocol

from streamtap.testing import StubEngine, StubReply

_PAUSE_SECONDS = 0.1
_ASSISTANT = StubEngine.encode("<|assistant|>")


class Troubled:
    def __init__(self, seed, share):
        self._random, self._share = random.Random(seed), share
        self._stub = StubEngine(self._reply)
        self._numbers = itertools.count(1)
        self._last_numbers = {}
        self._paused_until = 0.0
        self._has_agents = False  # a gateway that starts is to find the engine well
        self.counts = Counter()

    def meets(self, trouble, weight=1.0):
        is_met = self._has_agents and self._random.random() < weight * self._share
        self.counts[trouble] += is_met
        return is_met

    async def __call__(self, scope, receive, send):
        app = self._stub
        if scope["path"] == "/counts":
            app = JSONResponse(self.counts)
        elif b"x-session-id" in dict(scope["headers"]) and (status := self._refusal()):
            app = JSONResponse({"error": {"message": "Not now"}}, status)
        await app(scope, receive, send)

    def _refusal(self):
        self._has_agents = True
        if time.monotonic() < self._paused_until:
            self.counts["paused"] += 1
            return 503
        if self.meets("429"):
            return 429
        return self._random.choice([500, 502, 503]) if self.meets("5xx") else None

    def _reply(self, body):
        question = json.dumps(body["messages"][-1]["content"])
        if "?" not in question:
            return None  # a gateway's trial
        prompt = (body.get("kv_transfer_params") or {}).get("prompt_token_ids") or _ASSISTANT
        if prompt[-1:] == _ASSISTANT:  # else it continues the last reply
            self._last_numbers[question] = next(self._numbers)
        text = f"{self._last_numbers[question]} fox"
        return StubReply(text, reasoning="Let me", **self._fault(question))

    def _fault(self, question):
        if "slowly" in question:
            return {"fault": "stall"}
        at = self._random.randrange(8)
        if self.meets("abort", 2):
            if self.meets("pause", 5):
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
            return {"fault": "abort", "fault_at": at}
        return {"fault": "fail", "fault_at": at} if self.meets("failure in a reply", 0.5) else {}


def main(seed, share):
    engine = Troubled(seed, float(share))

    class SometimesStale(H11Protocol):
        """Closes a connection that was idle, just as its next request arrives."""

        def data_received(self, data):
            was_idle = self.cycle is not None and self.cycle.response_complete
            if was_idle and b"x-session-id" in data.lower() and engine.meets("stale connection"):
                self.transport.abort()
            else:
                super().data_received(data)

    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"Listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    options = {"log_level": "warning", "lifespan": "off", "ws": "none", "interface": "asgi3"}
    uvicorn.Server(uvicorn.Config(engine, http=SometimesStale, **options)).run([listener])


if __name__ == "__main__":
    main(*sys.argv[1:])
