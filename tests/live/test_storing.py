"""A record is stored before its client is done, and storage never breaks a stream."""

import gzip
import json
import threading
import time

import anyio
import httpx
import pytest

import streamtap
from tests.corpus import capture, codes, timeless
from tests.wire import DONE, chat, sse

from .asgi import app_sending, call, response
from .server import Reply
from .streams import BODY, EVENTS, REQUEST, WHOLE, Store, assert_exact
from .test_tap import AsyncSource

pytestmark = pytest.mark.anyio

# When each chunk, and then the end, reaches the reader: is the record stored by then?
ENDINGS = {
    "terminal event": (EVENTS, [False] * (len(EVENTS) - 1) + [True, True]),
    "cut": (EVENTS[:3], [False, False, False, True]),
}


class SlowSink:
    """So slow that a reader who was not made to wait would find nothing stored."""

    def __init__(self):
        self.records, self.failure, self.gate = [], None, threading.Event()
        self.gate.set()

    def write(self, marks, records):
        if records:
            time.sleep(0.02)
            self.gate.wait()
            if self.failure:
                raise self.failure
            self.records += records

    def read(self, rollout=None):
        return self.records

    def close(self):
        pass


@pytest.fixture
def sink():
    return SlowSink()


@pytest.fixture
def ledger(sink):
    with streamtap.Ledger(sink, commit_timeout=30, strict=True) as ledger:
        yield ledger


@pytest.mark.parametrize("ending", ENDINGS)
def test_only_the_ending_waits(sink, ledger, ending):
    chunks, expected = ENDINGS[ending]
    stored = [bool(sink.records) for _ in streamtap.tap(chunks, ledger)]
    assert [*stored, bool(sink.records)] == expected


@pytest.mark.parametrize("ending", ENDINGS)
async def test_only_the_ending_waits_async(sink, ledger, ending):
    chunks, expected = ENDINGS[ending]
    stored = [bool(sink.records) async for _ in streamtap.tap(AsyncSource(chunks), ledger)]
    assert [*stored, bool(sink.records)] == expected


@pytest.mark.parametrize("ending", ENDINGS)
async def test_only_the_ending_waits_in_the_middleware(sink, ledger, ending):
    (chunks, expected), stored = ENDINGS[ending], []
    app = streamtap.TapMiddleware(app_sending(response(chunks)), ledger)
    await call(app, on_send=lambda message: stored.append(bool(sink.records)))
    assert stored == [False, *expected]


async def test_the_last_byte_of_a_content_length_waits(sink, ledger):
    cut, stored = WHOLE[:-9], []  # only its length says that this body is over
    messages = response([cut[:9], cut[9:]], headers=[(b"content-length", b"%d" % len(cut))])
    app = streamtap.TapMiddleware(app_sending(messages), ledger)
    await call(app, on_send=lambda message: stored.append(bool(sink.records)))
    assert stored == [False, False, True, True]


async def test_an_attached_client_waits_at_the_terminal_chunk(library, server, sink, ledger):
    server.play(Reply([gzip.compress(BODY)], headers={"content-encoding": "gzip"}, ending="stall"))
    url = f"{server.url}/v1/completions"
    with streamtap.attach(library.Client(), ledger) as client, client.stream("POST", url) as reply:
        chunks = reply.iter_bytes()
        assert (next(chunks), len(sink.records)) == (BODY, 1)
    client = streamtap.attach(library.AsyncClient(), ledger)
    async with client, client.stream("POST", url) as reply:
        chunks = reply.aiter_raw()
        assert (gzip.decompress(await anext(chunks)), len(sink.records)) == (BODY, 2)
        await chunks.aclose()


async def test_the_loop_runs_during_the_wait_and_a_timeout_loses_no_chunk(sink, ledger):
    sink.gate.clear()
    async with streamtap.tap(AsyncSource([BODY]), ledger) as stream:
        with anyio.move_on_after(0.01) as scope:
            await anext(stream)
        sink.gate.set()
        assert scope.cancelled_caught
        assert [chunk async for chunk in stream] == [BODY]
    assert_exact(*sink.records)


def test_a_stalled_disk_holds_the_stream_only_until_the_timeout(sink):
    sink.gate.clear()
    with streamtap.Ledger(sink, commit_timeout=0.01, strict=True) as ledger:
        assert (list(streamtap.tap(EVENTS, ledger)), sink.records) == (EVENTS, [])
        sink.gate.set()
    assert_exact(*sink.records)


async def test_a_full_disk_breaks_only_a_strict_stream(sink):
    sink.failure = OSError("No space left on device")
    ledger = streamtap.Ledger(sink, commit_timeout=30)
    assert list(streamtap.tap(EVENTS, ledger)) == EVENTS
    assert await call(streamtap.TapMiddleware(app_sending(response()), ledger)) == response()
    source = AsyncSource()
    with pytest.raises(streamtap.Error, match="No space"):
        [chunk async for chunk in streamtap.tap(source, ledger, strict=True)]
    assert (ledger.lost, source.closes) == (3, 1)
    with pytest.raises(streamtap.Error):
        ledger.close()


def test_a_client_outlives_its_ledger(server, tmp_path):
    with streamtap.Ledger(tmp_path) as ledger:
        client = streamtap.attach(httpx.Client(), ledger)
    with client:
        assert client.post(f"{server.url}/v1/completions").content == BODY
    assert ledger.lost == 1


def test_a_call_in_flight_shows_as_a_hole(store):
    with streamtap.tap(EVENTS, store.ledger, labels={"rollout": "7"}) as stream:
        list(streamtap.tap(EVENTS, store.ledger))  # its commit comes after the first one's mark
        (hole,) = streamtap.read(store.path, rollout="7")
        list(stream)
    assert (hole.id, codes(hole)) == (stream.record.id, ["record_missing"])


def test_raw_bytes_replay_to_the_same_record(server, tmp_path):
    store = Store(tmp_path / "ledger", keep_raw=True)
    server.play(Reply([gzip.compress(BODY)], headers={"content-encoding": "gzip"}))
    with streamtap.attach(httpx.Client(), store.ledger) as client:
        client.post(f"{server.url}/v1/completions", json=REQUEST)
    list(streamtap.tap([*EVENTS, b"late"], store.ledger, request=REQUEST, http_status=200))
    store.ledger.close()
    stored = list(streamtap.read_raw(store.path))
    assert len(stored) == 2
    for record, request, body in stored:
        assert (json.loads(request), body) == (REQUEST, BODY)
        again = capture(body, request=request, http_status=200)
        assert timeless(again) == timeless(record)


@pytest.mark.parametrize("cut", range(1, 14))
def test_a_long_stream_is_stored_at_its_terminal_event_wherever_that_is_cut(sink, ledger, cut):
    chunks = [*map(sse, chat(*range(500))), DONE[:cut], DONE[cut:]]
    stored = [bool(sink.records) for _ in streamtap.tap(chunks, ledger)]
    assert stored == [False] * (len(chunks) - 1) + [True]
    assert sink.records[0].choices[0].token_ids == list(range(500))
