"""`tap` around event sources, and around aiohttp and requests bodies."""

import asyncio
import gzip

import aiohttp
import httpx
import httpx2
import httpx_sse
import openai
import pytest
import requests

import streamtap

from .server import Reply
from .streams import BODY, EVENTS, REQUEST, SECRET, assert_cut, assert_exact

pytestmark = pytest.mark.anyio

DATA = [event.removeprefix(b"data: ").strip().decode() for event in EVENTS]


@pytest.fixture
def url(server):
    server.play(Reply([gzip.compress(BODY)], headers={"content-encoding": "gzip"}))
    return f"{server.url}/v1/chat/completions?key={SECRET}"


def test_httpx_sse(url, store):
    with (
        httpx.Client() as client,
        httpx_sse.connect_sse(client, "POST", url, json=REQUEST) as source,
        streamtap.tap(source, store.ledger) as events,
    ):
        assert [event.data for event in events] == DATA
    assert_exact(events.record)
    assert (store.only().http_status, events.record.sampling != {}) == (200, True)


async def test_httpx_sse_async(url, store):
    async with (
        httpx.AsyncClient() as client,
        httpx_sse.aconnect_sse(client, "POST", url, json=REQUEST) as source,
        streamtap.tap(source, store.ledger) as events,
    ):
        assert [event.data async for event in events] == DATA
    assert_exact(store.only())


def test_an_event_source_s_own_methods_are_recorded_too(url, store):
    with httpx.Client() as client, httpx_sse.connect_sse(client, "POST", url) as source:
        streamtap.tap(source, store.ledger)
        assert [event.data for event in source.iter_sse()] == DATA
        with pytest.raises(streamtap.Error, match="before you read"):
            streamtap.tap(source)
    assert_exact(store.only())


def test_an_event_source_of_an_attached_client_is_recorded_once(url, store):
    client = streamtap.attach(httpx2.Client(), store.ledger)
    with client, client.sse(url, method="POST", json=REQUEST) as source:
        events = streamtap.tap(source, store.ledger)
        assert [event.data for event in events] == DATA
    assert store.only() == events.record


def test_an_sdk_stream(server):
    with openai.OpenAI(base_url=server.url, api_key=SECRET) as client:
        source = client.chat.completions.create(model="m", messages=[], stream=True)
        stream = streamtap.tap(source, strict=True)
        assert len([chunk.id for chunk in stream]) == len(EVENTS) - 1
    assert_exact(stream.record)


def test_requests(url, store):
    with (
        requests.post(url, json=REQUEST, stream=True) as response,
        streamtap.tap(response.iter_content(None), store.ledger, request=REQUEST) as stream,
    ):
        assert b"".join(stream) == BODY
    assert_exact(store.only())


def test_requests_dropped_connection(url, server, store):
    server.play(Reply(EVENTS[:3], ending="cut"))
    with (
        requests.post(url, json=REQUEST, stream=True) as response,
        pytest.raises(requests.exceptions.ChunkedEncodingError),
    ):
        list(streamtap.tap(response.iter_content(None), store.ledger))
    assert_cut(store.only())


def test_aiohttp(url, store):
    async def call():
        async with (
            aiohttp.ClientSession() as session,
            session.post(url, json=REQUEST) as response,
            streamtap.tap(response.content.iter_any(), store.ledger, request=REQUEST) as stream,
        ):
            return b"".join([chunk async for chunk in stream])

    assert asyncio.run(call()) == BODY
    assert_exact(store.only())
