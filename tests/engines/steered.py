"""The least that a host of `Steering` has to do, with a function for the server and no sockets."""

import json
from dataclasses import dataclass

import anyio
import httpx2

import streamtap
from streamtap._engines import Fetch, SideReply, Steering
from streamtap.stages._hosted import HostedCapture
from streamtap.testing import StubEngine, StubReply

from .calls import CHAT, Exchange

_JSON = {"content-type": "application/json"}


def stub(reply=None):
    """A server: takes a path and a body, and returns a status and a body."""
    engine = StubEngine(reply)

    def answer(path, body):
        done = anyio.run(Exchange(path, body or b"").run, engine)
        return done.status, b"".join(done.chunks)

    return answer


def bytewise(text, **options):
    """A reply in ids that the stub's tokenizer would not choose, so that it drifts when echoed."""
    return StubReply(token_ids=list(text.encode()), **options)


def user(text):
    return {"role": "user", "content": text}


def events(body):
    lines = (line[6:] for line in body.splitlines() if line.startswith(b"data: {"))
    return [json.loads(line) for line in lines]


@dataclass
class Done:
    status: int
    body: bytes
    """What the caller got."""
    record: streamtap.Record
    sent: dict
    """What the engine got."""

    @property
    def message(self):
        return json.loads(self.body)["choices"][0]["message"]


class Host:
    def __init__(self, server, ledger=None, ask="vllm", supply=False, strict=True, **options):
        self.server, self.ledger, self.rollout = server, ledger, "r"
        self.steering = Steering(ask, supply, strict, **options)
        self.paths, self.calls = [], []

    def post(self, path, request, chunk_size=None):
        plan = self._plan(path, json.dumps(request).encode())
        status, body = self._send(plan.path, plan.body)
        while status in (400, 422) and plan.fallback:
            plan = plan.fallback
            status, body = self._send(plan.path, plan.body)
        labels = {"rollout": self.rollout}
        capture = HostedCapture(request=plan.request, http_status=status, labels=labels)
        for fault in plan.faults:
            capture.add_fault(fault)
        capture.feed(body)
        record = plan.finish(capture.close())
        if self.ledger is not None:
            self.ledger._commit(record)
        streamed = body.startswith((b"data:", b"event:", b":"))
        kind = "text/event-stream" if streamed else "application/json"
        if not streamed and body.count(b"}\n") > 1:
            kind = "application/x-ndjson"
        if rewriter := plan.reply_filter(status, kind):
            size = chunk_size or len(body)
            pieces = [rewriter.feed(body[at : at + size]) for at in range(0, len(body), size)]
            body = b"".join(pieces) + rewriter.close()
        self.calls.append(Done(status, body, record, json.loads(plan.body)))
        return self.calls[-1]

    def client(self):
        """An HTTP client for the SDKs, whose requests come here."""

        def handle(request):
            done = self.post(request.url.path, json.loads(request.content), chunk_size=61)
            return httpx2.Response(done.status, content=done.body, headers=_JSON)

        return httpx2.Client(transport=httpx2.MockTransport(handle))

    def chat(self, *messages, **fields):
        return self.post(CHAT, {"model": "stub", "messages": list(messages), **fields})

    @property
    def generations(self):
        """The paths of the requests that were not side requests."""
        sides = ("/render", "/tokenize", "/detokenize", "/models", "/version", "/server_info")
        return [path for path in self.paths if not path.endswith(sides)]

    def _send(self, path, body):
        self.paths.append(path)
        return self.server(path, body)

    def _plan(self, path, body):
        labels = {"rollout": self.rollout}
        steps, answer = self.steering.plan("server", path, body, labels=labels), None
        while True:
            try:
                need = steps.send(answer)
            except StopIteration as stop:
                return stop.value
            if not isinstance(need, Fetch):
                answer = self.ledger and need.look_up(self.ledger, self.rollout)
            else:
                replies = [self._send(side.path, side.body or b"") for side in need.requests]
                answer = [reply and SideReply(*reply) for reply in replies]
