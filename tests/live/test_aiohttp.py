"""`attach` on an aiohttp session, however the request is given and the reply is read."""

import asyncio
import gzip
import io
import json

import aiohttp
import pytest

import streamtap
from tests.corpus import capture

from .engine import CHAT
from .server import Reply
from .streams import BODY, EVENTS, REQUEST, SECRET, WHOLE, assert_cut, assert_exact, message_of

pytestmark = pytest.mark.anyio

SENT = json.dumps(REQUEST).encode()


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def http(server, store):
    async with aiohttp.ClientSession(server.url, headers={"authorization": SECRET}) as session:
        assert streamtap.attach(streamtap.attach(session, store.ledger), store.ledger) is session
        yield session


async def joined(parts):
    return b"".join([part async for part in parts])


async def until_empty(read):
    return part + await until_empty(read) if (part := await read()) else b""


async def http_chunks(reply):
    pairs = [pair async for pair in reply.content.iter_chunks()]
    assert b"".join(part + b"|" * ends for part, ends in pairs) == b"|".join([*EVENTS, b""])
    return b"".join(part for part, _ in pairs)


async def polled(reply):
    body = b""
    while not reply.content.at_eof():
        body += reply.content.read_nowait()
        await asyncio.sleep(0.001)
    return body


async def after_eof(reply):
    await reply.content.wait_eof()
    return reply.content.read_nowait()


async def as_text(reply):
    return (await reply.text()).encode()


READERS = {
    "read": lambda reply: reply.read(),
    "text": as_text,
    "lines": lambda reply: joined(reply.content),
    "iter_any": lambda reply: joined(reply.content.iter_any()),
    "iter_chunked": lambda reply: joined(reply.content.iter_chunked(7)),
    "iter_chunks": http_chunks,
    "readuntil": lambda reply: until_empty(lambda: reply.content.readuntil(b"\n\n")),
    "readexactly": lambda reply: reply.content.readexactly(len(BODY)),
    "read_nowait": polled,
    "wait_eof": after_eof,
}


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
async def test_every_way_to_read(http, store, read):
    async with http.post(CHAT, json=REQUEST) as reply:
        assert await read(reply) == BODY
    assert_exact(*store.so_far())


async def test_a_whole_reply_is_stored_when_json_returns(http, server, store):
    server.play(Reply([WHOLE], headers={"content-type": "application/json"}))
    with streamtap.labels(rollout="7"):
        assert await (await http.post(CHAT, json=REQUEST)).json() == json.loads(WHOLE)
    (record,) = store.so_far()
    assert (record.choices[0].verdict, record.labels) == ("exact", {"rollout": "7"})


async def in_parts():
    yield SENT[:9]
    yield SENT[9:]


@pytest.mark.parametrize(
    "given",
    [
        lambda: {"json": REQUEST},
        lambda: {"data": SENT.decode()},
        lambda: {"data": io.BytesIO(SENT)},
        lambda: {"data": aiohttp.JsonPayload(REQUEST)},
        lambda: {"data": in_parts()},
        lambda: {"data": gzip.compress(SENT), "headers": {"Content-Encoding": "gzip"}},
    ],
)
async def test_every_way_to_give_the_request(http, server, store, given):
    async with aiohttp.ClientSession(server.url, headers={"authorization": SECRET}) as plain:
        for session in (plain, http):
            async with session.request("post", CHAT, **given()) as reply:
                await reply.read()
    (_, their_headers, theirs), (_, our_headers, ours) = server.requests
    assert (sorted(our_headers.items()), ours[8:]) == (sorted(their_headers.items()), theirs[8:])
    assert store.only().conversation == capture(BODY, request=REQUEST).conversation


async def test_a_body_that_a_proxy_passes_on_as_a_reader(http, server, store):
    large = json.dumps(REQUEST | {"user": "x" * 1_000_000}).encode()  # too long to be a line
    server.play(Reply([large]), Reply())
    async with http.get("/") as source, http.post(CHAT, data=source.content) as reply:
        await reply.read()
    assert server.requests[-1][2] == large
    assert store.only().conversation == capture(BODY, request=REQUEST).conversation


@pytest.mark.parametrize("decompress", [True, False])
async def test_a_compressed_reply(http, server, store, decompress):
    server.play(Reply([packed := gzip.compress(BODY)], headers={"content-encoding": "gzip"}))
    async with http.post(CHAT, json=REQUEST, auto_decompress=decompress) as reply:
        assert await reply.read() == (BODY if decompress else packed)
    assert_exact(store.only())


async def test_a_redirect_belongs_to_its_call_and_other_requests_pass(http, server, store):
    server.play(Reply([], status=307, headers={"location": "/b" + CHAT}), Reply())
    for path in (CHAT, "/v1/embeddings"):
        async with http.post(path, json=REQUEST) as reply:
            await reply.read()
    assert_exact(store.only())


async def test_a_call_that_gets_no_response(http, server, store):
    server.play(Reply(ending="mute"))
    with pytest.raises(aiohttp.ServerDisconnectedError):
        await http.post(CHAT, json=REQUEST)
    assert "ServerDisconnectedError" in message_of(*store.so_far(), "stream_interrupted")


async def test_a_reply_that_is_cut(http, server, store):
    server.play(Reply(EVENTS[:3], ending="stall"))
    timeout = aiohttp.ClientTimeout(sock_read=0.1)
    with pytest.raises(TimeoutError):
        await joined((await http.post(CHAT, json=REQUEST, timeout=timeout)).content.iter_any())
    assert_cut(*store.so_far())


async def test_raise_for_status(http, server, store):
    server.play(Reply([b'{"error": {"message": "Busy"}}'], status=429))
    with pytest.raises(aiohttp.ClientResponseError):
        await http.post(CHAT, json=REQUEST, raise_for_status=True)
    assert [(record.status, record.http_status) for record in store.so_far()] == [("error", 429)]


async def test_leaving_early_ends_the_record_and_the_connection(http, server, store):
    server.play(Reply([b"".join(EVENTS[:3])], ending="stall"))
    reply = await http.post(CHAT, json=REQUEST)
    await reply.content.readany()
    with pytest.raises(TimeoutError):  # which does not end it: the read may be tried again
        await asyncio.wait_for(reply.content.readany(), 0.01)
    assert store.so_far() == []
    await reply.__aexit__(None, None, None)
    assert_cut(*store.so_far())
    assert await asyncio.to_thread(server.client_left.wait, 10)
    assert_cut(store.only())
