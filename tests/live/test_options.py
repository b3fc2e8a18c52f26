"""`Recording`, `stages=` on each live entry point, and what `attach` and `tap` say to the user."""

import gzip
import threading
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest
from msgspec.structs import replace

import streamtap
from streamtap._live import NotRecordedWarning
from tests.corpus import codes

from .asgi import app_sending, call, response
from .engine import CHAT
from .streams import BODY, EVENTS, REQUEST, SECRET, Store, assert_cut, assert_exact, message_of


class Edit:
    def __init__(self, edit):
        self.feed = lambda record: [edit(record)]

    def close(self):
        return []


def renaming(default):
    return [*default, Edit(lambda record: replace(record, model=f"{record.model}!"))]


def test_a_recording_shows_as_a_hole_and_is_stored_by_its_close(store):
    recording = streamtap.Recording(store.ledger, request=REQUEST, stages=renaming)
    recording.start_response(200, content_encoding="gzip")
    store.ledger.write(streamtap.Record(id="after the mark"))
    assert ["record_missing"] in map(codes, streamtap.read(store.path))
    recording.feed(gzip.compress(BODY))
    assert recording.record is recording.close() is recording.close()
    assert recording.record in store.so_far()
    assert_exact(recording.record)
    assert recording.record.model.endswith("!")


@pytest.mark.anyio
async def test_a_recording_that_broke(store):
    recording = streamtap.Recording(store.ledger)
    recording.feed(bytearray(b"".join(EVENTS[:3])))
    record = await recording.aclose(error=TimeoutError(SECRET))
    assert store.so_far() == [record] == store.records()
    assert_cut(record)
    assert "TimeoutError" in message_of(record, "stream_interrupted")


def test_a_recording_names_a_wrong_argument_and_goes_on(store):
    recording = streamtap.Recording(store.ledger, request=REQUEST)
    with pytest.raises(streamtap.Error, match="content_encoding must be a string"):
        recording.start_response(200, content_encoding=b"gzip")
    with pytest.raises(streamtap.Error, match="error must be an exception"):
        recording.close(error="reset")
    recording.feed(BODY)
    assert_exact(recording.close())


def test_closing_the_ledger_waits_for_a_call_that_another_thread_is_ending(store):
    ending, closing = threading.Event(), threading.Event()

    def slowly(record):
        ending.set()
        closing.wait(0.1)
        return record

    recording = streamtap.Recording(store.ledger, stages=lambda line: [*line, Edit(slowly)])
    recording.feed(b"".join(EVENTS[:3]))
    (thread := threading.Thread(target=recording.close)).start()
    ending.wait()
    store.ledger.close()
    closing.set()
    thread.join()
    assert_cut(store.only())


@pytest.mark.anyio
@pytest.mark.parametrize("stages", [renaming, lambda default: None, lambda default: 1 / 0])
async def test_stages_run_everywhere_and_never_break_a_call(tmp_path, server, stages):
    store = Store(tmp_path / "ledger", strict=False)
    with streamtap.attach(httpx.Client(), store.ledger, stages=stages) as client:
        assert client.post(server.url + CHAT, json=REQUEST).content == BODY
    app = streamtap.TapMiddleware(app_sending(response()), store.ledger, stages=stages)
    assert await call(app) == response()
    records = store.records()
    if stages is renaming:
        assert [record.model[-1] for record in records] == ["!", "!"]
    else:
        assert [(codes(r), r.choices) for r in records] == [(["stage_failed"], ())] * 2


@pytest.mark.parametrize("same_ledger", [True, False])
def test_a_tap_on_an_attached_stream_keeps_the_labels_and_stages_of_both(
    server, store, same_ledger
):
    client = openai.OpenAI(base_url=server.url, api_key=SECRET)
    with streamtap.attach(client, store.ledger, stages=renaming):
        with streamtap.labels(rollout="7", step="made"):
            stream = client.chat.completions.create(model="m", messages=[], stream=True)
        ledger = store.ledger if same_ledger else None
        with streamtap.tap(stream, ledger, labels={"step": "tapped"}, stages=renaming) as events:
            list(events)
    assert_exact(events.record)
    assert events.record.labels == {"rollout": "7", "step": "tapped"}
    assert (store.only() == events.record) == events.record.model.endswith("!!") == same_ledger


@pytest.mark.parametrize("name", ["runs", "runs.db"])
def test_a_tap_that_gives_an_attached_call_its_rollout_leaves_no_hole(server, tmp_path, name):
    with (
        streamtap.Ledger(path := tmp_path / name, strict=True) as ledger,
        streamtap.attach(openai.OpenAI(base_url=server.url, api_key="-"), ledger) as client,
    ):
        stream = client.chat.completions.create(model="m", messages=[], stream=True)
        list(streamtap.tap(stream, ledger, labels={"rollout": "new"}))
    assert_exact(*streamtap.read(path, rollout="new"))
    assert [rollout.id for rollout in streamtap.rollouts(streamtap.read(path))] == ["new"]
    assert streamtap.audit(path).calls == 1


def test_a_client_whose_calls_are_not_recorded_is_warned_of_once(server, store):
    keys = {"aws_access_key": "-", "aws_secret_key": "-", "aws_region": "-"}
    with pytest.warns(NotRecordedWarning, match="Bedrock") as warned:
        streamtap.attach(anthropic.AnthropicBedrock(base_url=server.url, **keys), store.ledger)
    assert warned[0].filename == __file__
    with (
        pytest.warns(NotRecordedWarning, match="Cohere") as warned,
        streamtap.attach(httpx.Client(base_url=server.url), store.ledger) as client,
    ):
        for path in ("/v2/chat", "/v2/chat", "/v1/embeddings"):
            assert client.post(path, json=REQUEST).content == BODY
    assert (len(warned), store.records()) == (1, [])


def test_a_frameworks_model_is_told_which_of_its_clients_to_attach(store):
    with pytest.raises(streamtap.Error, match=r"holds: `\.root_client`$"):
        streamtap.attach(SimpleNamespace(root_client=openai.OpenAI(api_key="-")), store.ledger)
