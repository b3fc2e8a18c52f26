"""The stub engine's ASGI app: routing, pacing and the faults of the connection."""

import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import anyio
import anyio.lowlevel

from .._core.errors import UsageError
from .._core.json import Unreadable, as_text, dumps, loads
from . import _tokenizer as tokenizer
from ._endpoints import ENDPOINTS, Endpoint, endpoint_for, error_body
from ._queries import QUERIES
from ._sampling import StubChoice, StubStep, begun_in, sample
from ._script import StubReply, improvise

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Script = Callable[[dict[str, Any]], StubReply | str | list[StubReply | str] | None]

_ENDING_FAULTS = ("cut", "crash", "fail")


class StubEngine:
    """An ASGI app that answers as vLLM does, and honours vLLM's flags, with no model behind it.

    It serves `/v1/chat/completions`, `/v1/responses`, `/v1/messages` and `/inference/v1/generate`.
    It also renders, tokenises and scores prompts, and takes prompt ids beside a conversation.
    If those end in the start of the reply, it says the rest.
    The tokens of a reply depend on its request alone; only the ids of responses are numbered.

    Args:
        reply: What to say. A function is given each request's body; it may return a list, which
            the choices take in turn. `None` makes up a short reply from the prompt and the seed.
        delay: Seconds to wait before each token.
    """

    def __init__(self, reply: StubReply | str | Script | None = None, *, delay: float = 0) -> None:
        if not (reply is None or isinstance(reply, StubReply | str) or callable(reply)):
            raise UsageError(f"reply must be a string, a StubReply or a function, not {reply!r}")
        self._reply = reply
        self._delay = delay
        self._serial = itertools.count(1)

    @staticmethod
    def encode(text: str) -> list[int]:
        """The ids of a text, which may hold the template's marks."""
        return tokenizer.encode(text)

    @staticmethod
    def decode(token_ids: Iterable[int]) -> str:
        """The text of some ids, the template's marks included."""
        return tokenizer.decode(token_ids)

    @staticmethod
    def render(request: Mapping[str, Any]) -> list[int]:
        """The prompt ids for the body of a Chat, Responses or Messages request."""
        return endpoint_for(request)({"model": "stub", **request}, "").prompt

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await _live(receive, send)
        elif scope["type"] == "http":
            await self._route(scope, receive, send)

    async def _route(self, scope: Message, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if scope["method"] == "GET" and path == "/v1/models":
            model = {"id": "stub", "object": "model", "created": 0, "owned_by": "vllm"}
            await _send_json(send, 200, {"object": "list", "data": [model]})
        elif scope["method"] == "GET" and path == "/health":
            await _send_json(send, 200, {})
        elif scope["method"] == "POST" and path in ENDPOINTS:
            await self._answer(ENDPOINTS[path], receive, send)
        elif scope["method"] == "POST" and path in QUERIES:
            try:
                status, answer = 200, QUERIES[path](await _read_json(receive))
            except ValueError as error:
                status, answer = 400, error_body(400, f"bad request: {error}")
            await _send_json(send, status, answer)
        else:
            await _send_json(send, 404, error_body(404, "the stub does not serve this path"))

    async def _answer(self, kind: type[Endpoint], receive: Receive, send: Send) -> None:
        try:
            body = await _read_json(receive)
            endpoint = kind(body, f"{next(self._serial):08x}")
        except ValueError as error:
            await _send_json(send, 400, kind.error(400, f"bad request: {error}"))
            return
        samples = [
            sample(index, reply, endpoint.prompt, endpoint.limit)
            for index, reply in enumerate(self._replies(body, endpoint))
        ]
        respond = self._stream if endpoint.streamed else self._send_whole
        await _unless_client_leaves(receive, lambda: respond(endpoint, samples, send))

    def _replies(self, body: dict[str, Any], endpoint: Endpoint) -> Iterator[StubReply]:
        scripted = self._reply(body) if callable(self._reply) else self._reply
        for index in range(endpoint.choices):
            listed = isinstance(scripted, list) and scripted
            reply = listed[index % len(listed)] if listed else scripted
            if reply is None:
                asked = endpoint.prompt[: len(endpoint.prompt) - len(begun_in(endpoint.prompt))]
                seed = f"{asked} {endpoint.seed} {index}"
                yield improvise(seed, think=endpoint.thinks, tool=endpoint.tool_to_call)
            elif isinstance(reply, StubReply | str):
                yield StubReply(reply) if isinstance(reply, str) else reply
            else:
                raise UsageError(f"the reply function returned {scripted!r}, which is no reply")

    async def _stream(self, endpoint: Endpoint, samples: list[StubChoice], send: Send) -> None:
        await _start(send, 200, b"text/event-stream; charset=utf-8")
        await _send_each(send, endpoint.opening(samples))
        for choice, step in _interleaved(samples):
            if fault := await self._wait_for(choice, step):
                break
            await _send_each(send, endpoint.step(choice, step))
        if fault is None:
            await _send_each(send, endpoint.closing(samples))
        elif fault == "fail":
            await _send_each(send, endpoint.failure())
        await _end(send, fault)

    async def _send_whole(self, endpoint: Endpoint, samples: list[StubChoice], send: Send) -> None:
        for choice, step in _interleaved(samples):
            if fault := await self._wait_for(choice, step):
                break
        if fault is None:
            await _send_json(send, 200, endpoint.whole(samples))
        elif fault == "fail":
            await _send_json(send, 500, endpoint.error(500))
        else:
            body = dumps(endpoint.whole(samples))
            await _start(send, 200, b"application/json")
            await _send_each(send, [body[: len(body) // 2]])
            await _end(send, fault)

    async def _wait_for(self, choice: StubChoice, step: StubStep) -> str | None:
        """Take the time that a step takes, and return the fault that ends the reply before it."""
        fault = choice.reply.fault if step is choice.steps[choice.fault_at] else None
        await anyio.sleep(self._delay + (choice.reply.stall_seconds if fault == "stall" else 0))
        return fault if fault in _ENDING_FAULTS else None


def _interleaved(samples: list[StubChoice]) -> Iterator[tuple[StubChoice, StubStep]]:
    for position in range(max(len(choice.steps) for choice in samples)):
        for choice in samples:
            if position < len(choice.steps):
                yield choice, choice.steps[position]


async def _unless_client_leaves(receive: Receive, work: Callable[[], Awaitable[None]]) -> None:
    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            await anyio.lowlevel.checkpoint()
        tasks.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            await work()
            tasks.cancel_scope.cancel()
    except ExceptionGroup as group:
        raise group.exceptions[0] from None  # the task group is no business of the caller's


async def _live(receive: Receive, send: Send) -> None:
    for phase in ("startup", "shutdown"):
        await receive()
        await send({"type": f"lifespan.{phase}.complete"})


async def _read_json(receive: Receive) -> Any:
    """Raises `ValueError`, also for a lone surrogate, which no tokenizer takes."""
    messages = [await receive()]
    while messages[-1].get("more_body"):
        messages.append(await receive())
    try:
        request = loads(b"".join(message.get("body", b"") for message in messages))
        is_object = isinstance(request, dict)  # its ids hold no text, and are slow to walk
        as_text(request | {"kv_transfer_params": None} if is_object else request).encode()
    except Unreadable as reason:
        raise UsageError(str(reason)) from None
    return request


async def _start(send: Send, status: int, media_type: bytes, *more: tuple[bytes, bytes]) -> None:
    headers = [(b"content-type", media_type), *more]
    await send({"type": "http.response.start", "status": status, "headers": headers})


async def _send_each(send: Send, chunks: Iterable[bytes]) -> None:
    for chunk in chunks:
        await send({"type": "http.response.body", "body": chunk, "more_body": True})


async def _end(send: Send, fault: str | None) -> None:
    if fault == "crash":
        raise ConnectionAbortedError("the stub engine crashed, as it was scripted to")
    await send({"type": "http.response.body", "body": b"", "more_body": False})


async def _send_json(send: Send, status: int, value: object) -> None:
    body = dumps(value)
    await _start(send, status, b"application/json", (b"content-length", b"%d" % len(body)))
    await send({"type": "http.response.body", "body": body, "more_body": False})
