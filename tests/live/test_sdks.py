"""`attach` on the official SDKs, over loopback sockets."""

import anthropic
import anyio
import httpx
import openai
import pytest

import streamtap
from tests.corpus import CASES, assert_as_expected

from .server import Reply
from .streams import CASE, EVENTS, SECRET, WHOLE, assert_cut, assert_exact

pytestmark = pytest.mark.anyio

ASK = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9}
TEXT = CASE.expected["record"]["choices"][0]["text"]
MESSAGES = CASES["vllm-messages-text"]
RESPONSES = CASES["vllm-responses-text"]
JSON = {"content-type": "application/json"}


@pytest.fixture
def connect(server, store):
    def connect(sdk, **options):
        client = sdk(base_url=f"{server.url}/base", api_key=SECRET, **options)
        assert streamtap.attach(client, store.ledger) is client
        return client

    return connect


def text_of(chunks):
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


@pytest.mark.parametrize("own_client", [None, httpx.Client])
def test_openai_chat(connect, store, own_client):
    with connect(openai.OpenAI, http_client=own_client and own_client()) as client:
        assert text_of(client.chat.completions.create(**ASK, stream=True)) == TEXT
        assert_exact(*store.so_far())
    assert store.only().sampling == {"max_tokens": 9}


async def test_openai_chat_async_keeps_its_connection(connect, server, store):
    async with connect(openai.AsyncOpenAI) as client:
        for _ in range(2):
            stream = await client.chat.completions.create(**ASK, stream=True)
            assert text_of([chunk async for chunk in stream]) == TEXT
    first, second = store.records()
    assert_exact(first)
    assert_exact(second)
    assert len({address for address, _, _ in server.requests}) == 1


def test_openai_responses(connect, server, store):
    server.play(Reply([RESPONSES.body]))
    with connect(openai.OpenAI) as client:
        events = list(client.responses.create(model="m", input="Hi", stream=True))
    assert events[-1].type == "response.completed"
    assert_as_expected(store.only(), RESPONSES)


def test_openai_retries_and_copies(connect, server, store):
    busy = Reply([b'{"error":{"message":"Busy"}}'], status=503, headers={"retry-after-ms": "1"})
    server.play(busy, Reply([WHOLE], headers=JSON))
    with connect(openai.OpenAI, max_retries=0) as client:
        copy = streamtap.attach(client.with_options(max_retries=1), store.ledger)
        assert copy.chat.completions.create(**ASK).choices
        assert client.with_options(timeout=9).chat.completions.create(**ASK).choices
    outcomes = [(record.status, record.http_status) for record in store.records()]
    assert outcomes == [("error", 503), ("complete", 200), ("complete", 200)]


def test_openai_error_in_band(connect, server, store):
    server.play(Reply([CASES["vllm-chat-error-mid-stream"].body]))
    with connect(openai.OpenAI) as client, pytest.raises(openai.APIError):
        list(client.chat.completions.create(**ASK, stream=True))
    assert store.only().status == "error"


def test_openai_break(connect, server, store):
    server.play(Reply([b"".join(EVENTS[:3])], ending="stall"))
    with connect(openai.OpenAI) as client:
        with client.chat.completions.create(**ASK, stream=True) as stream:
            next(stream)
        assert server.client_left.wait(10)
    assert_cut(store.only())


async def test_openai_cancellation(connect, server, store):
    server.play(Reply([b"".join(EVENTS[:3])], ending="stall"))
    async with connect(openai.AsyncOpenAI) as client:
        with anyio.CancelScope() as scope:
            async for _ in await client.chat.completions.create(**ASK, stream=True):
                scope.cancel()
        assert await anyio.to_thread.run_sync(server.client_left.wait, 10)
    assert_cut(store.only())


async def test_openai_stream_left_open_is_sealed_by_the_ledger(connect, server, store):
    server.play(Reply([b"".join(EVENTS[:3])], ending="stall"))
    async with connect(openai.AsyncOpenAI) as client:
        stream = await client.chat.completions.create(**ASK, stream=True)
        await anext(stream)
        assert_cut(store.only())
        await stream.close()


def test_anthropic(connect, server, store):
    server.play(Reply([MESSAGES.body]), Reply([b'{"input_tokens":3}'], headers=JSON))
    with connect(anthropic.Anthropic) as client:
        with client.with_options(timeout=9).messages.stream(**ASK) as stream:
            text = stream.get_final_text()
        assert client.messages.count_tokens(model="m", messages=ASK["messages"]).input_tokens == 3
    assert_as_expected(record := store.only(), MESSAGES)
    assert record.choices[0].text == text


async def test_anthropic_async(connect, server, store):
    server.play(Reply([MESSAGES.body]))
    async with connect(anthropic.AsyncAnthropic) as client, client.messages.stream(**ASK) as stream:
        text = await stream.get_final_text()
    assert_as_expected(record := store.only(), MESSAGES)
    assert record.choices[0].text == text


async def test_anthropic_dropped_connection(connect, server, store):
    server.play(Reply([MESSAGES.body[: len(MESSAGES.body) // 2]], ending="cut"))
    async with connect(anthropic.AsyncAnthropic) as client:
        with pytest.raises(Exception, match=r"(?i)connection"):
            [event async for event in await client.messages.create(**ASK, stream=True)]
    assert store.only().status == "truncated"
