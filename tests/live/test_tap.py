"""`tap` around plain sources: every way a stream can end."""

import asyncio
import gc
import os
import threading
from collections.abc import AsyncIterable, Iterable

import anyio
import pytest

import streamtap
from tests.corpus import CASES, capture, codes, timeless

from .streams import EVENTS, REQUEST, SECRET, Store, assert_cut, assert_exact, message_of

pytestmark = pytest.mark.anyio

STALL = object()


class _Source:
    """Gives its items, but raises those that are exceptions, and counts reads and closes."""

    def __init__(self, items=EVENTS):
        self.items, self.reads, self.closes = list(items), 0, 0

    def _take(self, end):
        if self.reads == len(self.items):
            raise end
        self.reads += 1
        if isinstance(item := self.items[self.reads - 1], BaseException):
            raise item
        return item


class Source(_Source):
    def __iter__(self):
        return self

    def __next__(self):
        return self._take(StopIteration)

    def close(self):
        self.closes += 1


class AsyncSource(_Source):
    def __aiter__(self):
        return self

    async def __anext__(self):
        if (item := self._take(StopAsyncIteration)) is STALL:
            await anyio.sleep_forever()
        return item

    async def aclose(self):
        await anyio.lowlevel.checkpoint()
        self.closes += 1


class DualSource(Source, AsyncSource):
    pass


def test_the_very_same_chunks_pass_with_no_read_ahead(store):
    source = Source([bytearray(EVENTS[0]), b"", memoryview(EVENTS[1]), *EVENTS[2:], b": late"])
    with streamtap.tap(source, store.ledger, request=REQUEST) as stream:
        assert source.reads == 0
        for n, chunk in enumerate(stream, 1):
            assert chunk is source.items[n - 1]
            assert source.reads == n
    assert (n, source.closes) == (len(source.items), 1)
    assert_exact(stream.record)
    assert store.only() == stream.record


async def test_the_very_same_chunks_pass_with_no_read_ahead_async(store):
    source, seen = AsyncSource(), 0
    async with streamtap.tap(source, store.ledger, request=REQUEST) as stream:
        async for chunk in stream:
            assert chunk is source.items[seen]
            assert source.reads == (seen := seen + 1)
        assert [chunk async for chunk in stream] == []
    assert (seen, source.closes) == (len(EVENTS), 1)
    assert_exact(store.only())


def test_every_recorded_stream_gives_the_record_that_capture_gives():
    for case in CASES.values():
        stream = streamtap.tap(case.body.splitlines(True), request=case.request, strict=True)
        assert b"".join(stream) == case.body
        assert repr(timeless(stream.record)) == repr(
            timeless(capture(case.body, request=case.request))
        )


def test_options_reach_the_record():
    with streamtap.labels(rollout="1", step="2"):
        stream = streamtap.tap(
            [b"{}"], labels={"step": "3"}, dialect="openai.chat", http_status=500
        )
    list(stream)
    record = stream.record
    assert record.labels == {"rollout": "1", "step": "3"}
    assert (record.dialect, record.status, record.http_status) == ("openai.chat", "error", 500)


async def test_a_tap_offers_the_protocols_of_its_source():
    assert not isinstance(streamtap.tap(Source()), AsyncIterable)
    assert not isinstance(streamtap.tap(AsyncSource()), Iterable)
    assert list(streamtap.tap(DualSource())) == EVENTS
    async with streamtap.tap(source := DualSource()) as stream:
        assert [chunk async for chunk in stream] == EVENTS
    assert source.closes == 1
    assert_exact(stream.record)


def test_without_with_the_end_of_the_body_seals_and_closes(store):
    source = Source(EVENTS[:3])
    assert list(streamtap.tap(source, store.ledger)) == EVENTS[:3]
    assert source.closes == 1
    assert_cut(*store.so_far())


@pytest.mark.parametrize("reads", [0, 3])
def test_closing_early(store, reads):
    source = Source()
    with streamtap.tap(source, store.ledger) as stream:
        assert [next(stream) for _ in range(reads)] == EVENTS[:reads]
        assert stream.record is None
    stream.close()
    assert (list(stream), source.closes) == ([], 1)
    assert [record.status for record in store.so_far()] == ["truncated"]
    assert store.only() == stream.record


@pytest.mark.parametrize("reads", [0, 3])
async def test_closing_early_async(store, reads):
    source = AsyncSource()
    async with streamtap.tap(source, store.ledger) as stream:
        assert [await anext(stream) for _ in range(reads)] == EVENTS[:reads]
    await stream.aclose()
    assert source.closes == 1
    assert [record.status for record in store.so_far()] == ["truncated"]
    assert store.only() == stream.record


async def test_both_the_iterator_and_its_owner_are_closed():
    closed = []

    class Owner:
        async def __aiter__(self):
            try:
                yield EVENTS[0]
            finally:
                closed.append("iterator")

        def close(self):
            closed.append("owner")

    async with streamtap.tap(Owner()) as stream:
        await anext(stream)
    assert closed == ["iterator", "owner"]


@pytest.mark.parametrize("kind", [ConnectionError, KeyboardInterrupt])
def test_a_source_s_exception_passes_through_and_only_its_type_is_kept(store, kind):
    error = kind(f"http://host/?key={SECRET}")
    source = Source([*EVENTS[:3], error])
    with pytest.raises(kind) as raised:
        list(streamtap.tap(source, store.ledger))
    assert raised.value is error
    assert source.closes == 1
    assert_cut(record := store.only())
    assert kind.__name__ in message_of(record, "stream_interrupted")


async def test_a_source_s_exception_wins_over_a_failure_to_close(store):
    class Broken(AsyncSource):
        async def aclose(self):
            raise OSError

    error = ValueError(SECRET)
    with pytest.raises(ValueError) as raised:
        async with streamtap.tap(Broken([*EVENTS[:3], error]), store.ledger) as stream:
            [chunk async for chunk in stream]
    assert raised.value is error
    assert_cut(store.only())


def test_an_exception_after_the_terminal_event_changes_nothing(store):
    with pytest.raises(OSError):
        list(streamtap.tap(Source([*EVENTS, OSError()]), store.ledger))
    assert_exact(record := store.only())
    assert codes(record) == []


def test_the_reader_s_own_exception(store):
    source = Source()
    with pytest.raises(KeyError), streamtap.tap(source, store.ledger) as stream:
        for _ in range(3):
            next(stream)
        raise KeyError
    assert source.closes == 1
    assert_cut(store.only())


@pytest.mark.parametrize("entered", [True, False])
async def test_cancellation(store, entered):
    source = AsyncSource([*EVENTS[:3], STALL])
    stream = streamtap.tap(source, store.ledger)
    with anyio.move_on_after(0.01) as scope:
        if entered:
            async with stream:
                [chunk async for chunk in stream]
        else:
            [chunk async for chunk in stream]
    assert scope.cancelled_caught
    assert source.closes == 1
    assert_cut(*store.so_far())
    assert "Cancelled" in message_of(store.only(), "stream_interrupted")


def test_cancelling_an_asyncio_task(store):
    source = AsyncSource([*EVENTS[:3], STALL])

    async def read():
        async with streamtap.tap(source, store.ledger) as stream:
            [chunk async for chunk in stream]

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(read(), 0.05))
    assert source.closes == 1
    assert_cut(store.only())


async def test_a_read_that_timed_out_can_be_tried_again(store):
    async with streamtap.tap(AsyncSource([STALL, *EVENTS]), store.ledger) as stream:
        with anyio.move_on_after(0.01):
            await anext(stream)
        assert [chunk async for chunk in stream] == EVENTS
    assert_exact(store.only())


def test_an_abandoned_tap_is_sealed_when_collected(store):
    stream = streamtap.tap(Source(), store.ledger)
    for _ in range(3):
        next(stream)
    cycle = [stream]
    cycle.append(cycle)
    del stream, cycle
    gc.collect()
    assert_cut(store.only())


def test_closing_the_ledger_seals_a_tap_and_its_stream_goes_on(store):
    stream = streamtap.tap(Source(), store.ledger)
    first = [next(stream) for _ in range(3)]
    assert_cut(store.only())
    assert [*first, *stream] == EVENTS
    assert store.only() == stream.record


def test_closing_the_ledger_while_threads_read_gives_one_record_each(store):
    body = [EVENTS[0], *[EVENTS[1]] * 2000]
    streams = [streamtap.tap(body, store.ledger) for _ in range(4)]
    seen = []
    threads = [threading.Thread(target=lambda s=s: seen.append(list(s))) for s in streams]
    for thread in threads:
        thread.start()
    store.ledger.close()
    for thread in threads:
        thread.join()
    assert seen == [body] * 4
    assert sorted(store.records(), key=lambda r: r.id) == [stream.record for stream in streams]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_does_not_seal_its_parent_s_tap(store):
    stream = streamtap.tap(Source(), store.ledger)
    next(stream)
    if (child := os.fork()) == 0:
        try:
            del stream
            store.ledger.close()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    list(stream)
    assert_exact(store.only())


@pytest.mark.parametrize("odd", [EVENTS[3].decode(), None, {"choices": []}])
def test_a_chunk_that_is_not_bytes(tmp_path, caplog, odd):
    store = Store(tmp_path / "ledger", strict=False)
    chunks = [*EVENTS[:3], odd, odd, *EVENTS[3:]]
    assert list(streamtap.tap(chunks, store.ledger)) == chunks
    assert_cut(record := store.only())
    assert "chunk_not_bytes" in codes(record)
    assert len(caplog.records) == 1
    with pytest.raises(streamtap.Error, match="not bytes"):
        list(streamtap.tap(chunks, strict=True))


@pytest.mark.parametrize(
    "place",
    [
        "streamtap.Capture.feed",
        "streamtap.Capture.close",
        "streamtap.stages.DeltaMerger.feed",
        "streamtap.stages.TokenReconciler.feed",
    ],
)
def test_a_fault_in_capture_breaks_the_stream_only_if_strict(tmp_path, monkeypatch, place):
    monkeypatch.setattr(place, lambda *args: 1 / 0)
    store = Store(tmp_path / "ledger", strict=False)
    assert list(streamtap.tap(EVENTS, store.ledger, request=REQUEST)) == EVENTS
    record = store.only()
    assert "capture_fault" in codes(record)
    assert all(choice.verdict != "exact" for choice in record.choices)
    with pytest.raises(streamtap.Error, match="ZeroDivisionError"):
        list(streamtap.tap(EVENTS, request=REQUEST, strict=True))


def test_so_does_a_fault_in_reading_the_request(tmp_path):
    class Hostile(dict):
        def items(self):
            raise ZeroDivisionError

    store = Store(tmp_path / "ledger", strict=False)
    assert list(streamtap.tap(EVENTS, store.ledger, request=Hostile(REQUEST))) == EVENTS
    assert "capture_fault" in codes(store.only())
    with pytest.raises(streamtap.Error, match="ZeroDivisionError"):
        list(streamtap.tap(EVENTS, request=Hostile(REQUEST), strict=True))


@pytest.mark.parametrize(
    ("arguments", "options", "complaint"),
    [
        ((b"data: [DONE]",), {}, "iterable of bytes"),
        ((None,), {}, "iterable of bytes"),
        (([], "runs/"), {}, "must be a streamtap.Ledger"),
        (([],), {"labels": {"rollout": 7}}, "must be strings"),
        (([],), {"dialect": "klingon"}, "klingon"),
    ],
)
def test_misuse_is_named(arguments, options, complaint):
    with pytest.raises(streamtap.Error, match=complaint):
        streamtap.tap(*arguments, **options)
