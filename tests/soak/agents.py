"""Agents, and the trainer's requests around them. Nothing here imports streamtap."""

import asyncio
import json
import random
import time
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from .cluster import CONTROL_KEY
from .trainer import GROUP_SIZE

_CHAT, _MESSAGES, _RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
_LAST_EVENTS = (b"data: [DONE]\n\n", b'"message_stop"', b'"response.completed"')
_RETRY_SECONDS = 0.05


class Reply(NamedTuple):
    status: int
    """0 if the connection failed, or ended before the body did."""
    body: bytes


class Request:
    """One request, on a connection of its own.

    An agent that leaves closes only its own half, and reads on. So a reply that crossed its leaving
    on the wire, which no server could know of, counts as received.
    """

    def __init__(self, gateway, method, path, fields=None):
        self.gateway, self._writer = gateway, None
        self.has_left = False
        body = b"" if fields is None else json.dumps(fields).encode()
        head = f"{method} {path} HTTP/1.1\r\nHost: a\r\nConnection: close\r\n"
        head += "" if "/v1/" in path else f"Authorization: Bearer {CONTROL_KEY}\r\n"
        self.reply = asyncio.create_task(
            self._send(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        )

    def leave(self):
        self.has_left = True
        if self._writer is not None and not self.reply.done():
            with suppress(OSError):
                self._writer.write_eof()

    async def _send(self, request):
        received = b""
        with suppress(OSError):
            if self.gateway.port is not None:
                reader, self._writer = await asyncio.open_connection("127.0.0.1", self.gateway.port)
                with closing(self._writer):
                    self._writer.write(request)
                    if self.has_left:
                        self.leave()
                    while data := await reader.read(1 << 16):
                        received += data
        return _parse(received)


def _parse(received):
    head, _, rest = received.partition(b"\r\n\r\n")
    if not rest:
        return Reply(0, b"")
    status = int(head.split()[1])
    if b"chunked" not in head:
        return Reply(status, rest)
    body = b""
    while b"\r\n" in rest:
        size, _, rest = rest.partition(b"\r\n")
        body, rest = body + rest[: int(size, 16)], rest[int(size, 16) + 2 :]
    has_ended = b'"error":{' in body or any(event in body for event in _LAST_EVENTS)
    return Reply(status if has_ended else 0, body)


def _answer_in(reply):
    """The text of a reply that an SDK would not raise for."""
    if reply.status != 200:
        return None
    lines = (line.removeprefix(b"data: ") for line in reply.body.splitlines())
    text = ""
    for payload in (json.loads(line) for line in lines if line.startswith(b"{")):
        kind = payload.get("type")
        if payload.get("error") or kind in ("error", "response.failed"):
            return None
        for choice in payload.get("choices", ()):
            text += (choice.get("delta") or choice.get("message") or {}).get("content") or ""
        if kind == "response.output_text.delta":
            text += payload["delta"]
        elif kind == "content_block_delta":
            text += payload["delta"].get("text", "")
        for item in [payload, *payload.get("output", ())]:
            if item.get("type") == "message":
                text += "".join(part.get("text", "") for part in item["content"])
    return text


@dataclass
class Episode:
    """What one agent saw."""

    number: int
    turns: list = field(default_factory=list)
    """Each question with the answer that it received."""
    errors: list = field(default_factory=list)
    timeouts: int = 0
    gave_up_at: Reply | None = None
    """The error after which it did not ask again."""
    began: float = field(default_factory=time.monotonic)
    ended: float | None = None

    @property
    def id(self):
        return f"e{self.number}"

    @property
    def group(self):
        return f"g{self.number // GROUP_SIZE}"


class Agents:
    """Each request goes to any gateway, as behind a load balancer."""

    def __init__(self, gateways, *, seed, slow_share):
        self._gateways, self._seed, self._slow_share = gateways, seed, slow_share
        self.episodes = []
        self.calling = set()

    async def play(self):
        self.episodes.append(episode := Episode(len(self.episodes)))
        draw = random.Random(f"{self._seed} {episode.number}")
        api = draw.choice([_CHAT, _CHAT, _MESSAGES, _RESPONSES])
        await self._control(draw, episode, "start", group=episode.group)
        straggler = None
        for turn in range(draw.choice([1, 2, 2, 3])):
            if draw.random() < self._slow_share:
                straggler = await self._time_out(draw, episode, api)
            if straggler or not await self._take_turn(draw, episode, api, f"{episode.id}.{turn}?"):
                break
        await self._control(draw, episode, "finish", reward=episode.number)
        if straggler:
            straggler.leave()
            await straggler.reply
        episode.ended = time.monotonic()

    async def _time_out(self, draw, episode, api):
        """Returns the call, if the episode is to end with that still running."""
        request = self._ask(draw, episode, api, f"{episode.id} slowly?")
        await asyncio.sleep(draw.uniform(0, 0.3))
        episode.timeouts += 1
        if draw.random() < 0.5:
            return request
        request.leave()
        await request.reply
        return None

    async def _take_turn(self, draw, episode, api, question):
        while True:
            self.calling.add(request := self._ask(draw, episode, api, question))
            reply = await request.reply
            self.calling.remove(request)
            if (answer := _answer_in(reply)) is not None:
                episode.turns.append((question, answer))
                return True
            if request.has_left:
                episode.timeouts += 1
            else:
                episode.errors.append(reply)
            if draw.random() < 0.3:
                episode.gave_up_at = None if request.has_left else reply
                return False
            await asyncio.sleep(_RETRY_SECONDS)

    def _ask(self, draw, episode, api, question):
        """It drops the reasoning, so its turns are one sample only if each was supplied."""
        messages = []
        for asked, answer in episode.turns:
            messages += [
                {"role": "user", "content": asked},
                {"role": "assistant", "content": answer},
            ]
        messages.append({"role": "user", "content": question})
        fields = {"messages": messages, "max_tokens": 99}
        if api == _RESPONSES:
            fields = {"input": messages, "store": False}
        fields |= {"model": "stub", "stream": draw.random() < 0.5}
        return Request(self._any_gateway(draw), "POST", f"/rollouts/{episode.id}{api}", fields)

    async def _control(self, draw, episode, step, **fields):
        path = f"/rollouts/{episode.id}/{step}"
        while True:
            reply = await Request(self._any_gateway(draw), "POST", path, fields).reply
            if reply.status == 200:
                return
            assert reply.status in (0, 503), f"{path}: {reply}"
            await asyncio.sleep(_RETRY_SECONDS)

    def _any_gateway(self, draw):
        return draw.choice([gateway for gateway in self._gateways if gateway.port])
