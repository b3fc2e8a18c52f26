import anyio
import pytest

import streamtap
from streamtap import stages
from tests.corpus import codes
from tests.wire import DONE, chat, sse

pytestmark = pytest.mark.anyio

EVENTS = [*map(sse, chat(1, 2)), DONE]


def recording():
    return (
        stages.SSEParser(),
        stages.DialectDetector(),
        stages.DeltaMerger(),
        stages.TokenReconciler(),
    )


async def source(chunks, then=None):
    for chunk in chunks:
        yield chunk
    if then:
        await then()


async def test_five_stages_store_a_record(tmp_path):
    async with streamtap.Ledger(tmp_path, strict=True) as ledger:
        pipe = stages.pipe(source(EVENTS), *recording(), stages.LedgerSink(ledger))
        (record,) = [record async for record in pipe]
    assert record.choices[0].token_ids == [1, 2]
    assert list(streamtap.read(tmp_path)) == [record]


async def test_a_users_async_stage_fits_anywhere():
    class DropSecondToken:
        async def feed(self, event):
            await anyio.lowlevel.checkpoint()
            return [] if b"<2>" in event.data else [event]

        async def close(self):
            return []

    parser, *rest = recording()
    (record,) = [r async for r in stages.pipe(source(EVENTS), parser, DropSecondToken(), *rest)]
    assert (record.choices[0].token_ids, record.choices[0].verdict) == ([1], "partial")


async def test_a_failing_source_gives_its_record_and_then_its_error():
    async def fail():
        raise ConnectionResetError

    pipe = stages.pipe(source(EVENTS[:2], fail), *recording())
    assert (await anext(pipe)).status == "truncated"
    with pytest.raises(ConnectionResetError):
        await anext(pipe)


async def test_a_cancelled_pipe_still_stores_its_record(tmp_path):
    async def cancel():
        scope.cancel()
        await anyio.sleep_forever()

    async with streamtap.Ledger(tmp_path, strict=True) as ledger:
        with anyio.CancelScope() as scope:
            await anext(
                stages.pipe(source(EVENTS[:2], cancel), *recording(), stages.LedgerSink(ledger))
            )
    (record,) = streamtap.read(tmp_path)
    assert (record.status, record.choices[0].token_ids) == ("truncated", [1])


class Fails:
    def __init__(self, method):
        setattr(self, method, lambda *_: 1 / 0)

    def feed(self, item):
        return [item]

    def close(self):
        return []


async def test_a_running_pipe_shows_as_a_hole(tmp_path):
    async with streamtap.Ledger(tmp_path, strict=True) as ledger:
        pipe = stages.pipe(source(EVENTS), *recording(), stages.LedgerSink(ledger))
        ledger.write(streamtap.Record(id="z"))  # returns once what came before it is stored
        mark, _ = sorted(streamtap.read(tmp_path), key=lambda record: record.id)
        assert codes(mark) == ["record_missing"]
        (record,) = [record async for record in pipe]
    assert record.id == mark.id and record in streamtap.read(tmp_path)


@pytest.mark.parametrize("place", range(4))
async def test_a_stage_that_fails_to_close_loses_nothing(place, tmp_path):
    line, given = list(recording()), []
    line.insert(place, Fails("close"))
    async with streamtap.Ledger(tmp_path, strict=True) as ledger:
        with pytest.raises(ZeroDivisionError):
            async for record in stages.pipe(source(EVENTS[:3]), *line, stages.LedgerSink(ledger)):
                given.append(record)
    assert list(streamtap.read(tmp_path)) == given
    assert given[0].choices[0].token_ids == [1, 2]


@pytest.mark.parametrize(
    ("place", "found"), [(1, ["stream_truncated", "stage_failed", "dialect_unknown"]), (4, None)]
)
async def test_a_stage_that_fails_to_feed_leaves_its_finding(place, found, tmp_path):
    line = list(recording())
    line.insert(place, Fails("feed"))
    async with streamtap.Ledger(tmp_path, strict=True) as ledger:
        with pytest.raises(ZeroDivisionError):
            [_ async for _ in stages.pipe(source(EVENTS), *line, stages.LedgerSink(ledger))]
    (record,) = streamtap.read(tmp_path)
    assert (record.choices, codes(record)) == ((), found or ["stage_failed"])


async def test_what_a_failed_stage_still_holds_is_not_stored(tmp_path):
    class Redact:
        def feed(self, record):
            self.close = lambda: [record]
            raise KeyError

    async with streamtap.Ledger(tmp_path, strict=True) as ledger:
        with pytest.raises(KeyError):
            await anext(
                stages.pipe(source(EVENTS), *recording(), Redact(), stages.LedgerSink(ledger))
            )
    assert [record.choices for record in streamtap.read(tmp_path)] == [()]


async def test_leaving_early_raises_what_a_stage_raised_in_closing():
    with pytest.raises(ZeroDivisionError):
        async with stages.pipe(source(EVENTS), stages.SSEParser(), Fails("close")) as pipe:
            assert b"role" in (await anext(pipe)).data
    await pipe.aclose()


async def test_items_come_out_in_order():
    pipe = stages.pipe(source([b"data: 1\n\ndata: 2\n\n", b"data: 3\n\n"]), stages.SSEParser())
    assert [event.data async for event in pipe] == [b"1", b"2", b"3"]


async def test_a_record_that_a_stage_drops_leaves_its_mark_and_the_reason(tmp_path):
    drops = Fails("feed")
    drops.feed = lambda record: []
    async with streamtap.Ledger(tmp_path, strict=True) as ledger:
        pipe = stages.pipe(source(EVENTS), *recording(), drops, stages.LedgerSink(ledger))
        assert [record async for record in pipe] == []
    (record,) = streamtap.read(tmp_path)
    assert record.findings[0].message.startswith("The stages gave no record. ")
    assert record.ended_at >= record.started_at


class Closable:
    """A source that notes each time it is closed. With `inner`, that is its iterator."""

    def __init__(self, closed, inner=None):
        self.closed, self.inner, self.given = closed, inner, 0

    def __aiter__(self):
        return self.inner or self

    async def __anext__(self):
        self.given += 1
        return b"data: 1\n\ndata: 2\n\n"

    async def aclose(self):
        await anyio.lowlevel.checkpoint()
        self.closed.append(self)


@pytest.mark.parametrize("nested", [False, True])
async def test_the_source_is_read_on_demand_and_closed_once_even_when_cancelled(nested):
    closed = []
    iterator = Closable(closed)
    outer = Closable(closed, iterator) if nested else iterator
    with anyio.CancelScope() as scope:
        async with stages.pipe(outer, stages.SSEParser()) as pipe:
            await anext(pipe), await anext(pipe)
            scope.cancel()
    assert iterator.given == 1 and closed == [iterator, outer][: 1 + nested]
