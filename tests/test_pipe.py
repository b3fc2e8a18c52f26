import anyio
import pytest

import streamtap
from streamtap import stages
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
