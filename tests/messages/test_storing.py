import base64
import json
import os

import httpx
import pytest
from msgspec.structs import replace

import streamtap
from streamtap.stages import BodyParser, DeltaMerger, DialectDetector, LedgerSink, TokenReconciler
from streamtap.testing import StubEngine
from tests.cli import run
from tests.episodes.playing import groups

from .apis import CHAT_TOOLS, Model, User, chat, in_chat_form, record_of, stored, tool_loop

SECRET = "the word is marmalade"


@pytest.fixture(params=["runs", "runs.db"])
def path(request, tmp_path):
    return tmp_path / request.param


def noise(size=500):
    return base64.b64encode(os.urandom(size)).decode()


def size_of(folder):
    return sum(file.stat().st_size for file in folder.glob("*.jsonl"))


def test_records_come_back_with_their_messages(path):
    odd = ["again", "again", "\ud83e alone", '{"$str": "no tag"}']
    records = [*tool_loop(odd)[0], *tool_loop(odd, rollout=None)[0]]
    assert list(streamtap.read(stored(path, records))) == records
    assert records[-1].tools == tuple(CHAT_TOOLS)
    assert streamtap.Record.from_json(records[-1].to_json()) == records[-1]


@pytest.mark.anyio
@pytest.mark.parametrize("keep", [False, True])
async def test_a_tap_keeps_messages_only_if_its_ledger_does(path, keep):
    async with streamtap.Ledger(path, keep_messages=keep) as ledger:
        client = httpx.AsyncClient(transport=httpx.ASGITransport(StubEngine()))
        streamtap.attach(client, ledger, ask="vllm", supply=True)
        asked = [{"role": "user", "content": SECRET}]
        await client.post("http://e/v1/messages", json={"messages": asked, "max_tokens": 9})
    (record,) = streamtap.read(path)
    assert record.messages == (tuple(asked) if keep else None)


@pytest.mark.anyio
async def test_a_pipe_into_such_a_ledger_keeps_them(path):
    request, body = chat(None, [User("Hi")], Model("Hello"), "1")

    async def chunks():
        yield json.dumps(body).encode()

    with streamtap.Ledger(path, keep_messages=True) as ledger:
        stages = BodyParser(), DialectDetector(), DeltaMerger(), TokenReconciler(request=request)
        async for _ in streamtap.stages.pipe(chunks(), *stages, LedgerSink(ledger)):
            pass
    assert [record.messages for record in streamtap.read(path)] == [tuple(request["messages"])]


def test_a_record_that_was_made_without_them_is_stored_with_a_warning(path):
    records, _ = tool_loop([], keep_messages=False)
    with pytest.warns(UserWarning, match="pass keep_messages=True"):
        assert list(streamtap.read(stored(path, records))) == records


def test_a_stage_redacts_them_and_leaves_the_agents_own_alone(path):
    class Redact:
        def feed(self, record):
            for message in record.messages:
                message["content"] = message["content"].replace("marmalade", "***")
            return [record]

        def close(self):
            return []

    request, body = chat(None, [User(SECRET)], Model("Noted"), "1")
    record = record_of(request, body, stages=lambda stages: [*stages, Redact()])
    (read,) = streamtap.read(stored(path, [record]))
    assert read.messages[0]["content"] == "the word is ***"
    assert request["messages"][0]["content"] == SECRET


def test_replay_keeps_them_where_a_log_has_the_requests(tmp_path, path):
    request, body = chat("Be brief.", [User("Hi")], Model("Hello"), "1")
    entry = {
        "request": {"method": "POST", "url": "http://e/v1/chat/completions"},
        "response": {"status": 200, "content": {"text": json.dumps(body)}},
    }
    entry["request"]["postData"] = {"text": json.dumps(request)}
    (log := tmp_path / "calls.har").write_text(json.dumps({"log": {"entries": [entry]}}))
    assert [record.messages for record in streamtap.replay(log)] == [None]
    run("replay", log, "--ledger", path, "--keep-messages")
    (row,) = streamtap.rows(streamtap.rollouts(path), shape="messages")
    assert row["messages"] == in_chat_form("Be brief.", [User("Hi"), Model("Hello")])


@pytest.mark.parametrize("habit", ["plain", "repeats", "clock", "no label"])
def test_space_follows_the_length_and_not_its_square(tmp_path, habit):
    def size(turns):
        results = [noise()] * turns if habit == "repeats" else [noise() for _ in range(turns)]
        records, _ = tool_loop(results, rollout=None if habit == "no label" else "r")
        if habit == "clock":  # a system prompt that is new in each request
            now = ({"role": "system", "content": f"It is {at} o'clock."} for at in range(999))
            records = [replace(it, messages=(next(now), *it.messages[1:])) for it in records]
        return size_of(stored(tmp_path / str(turns), records))

    assert size(100) / size(10) < 11


def test_an_image_is_kept_once(tmp_path):
    image = noise(100_000)
    turns, records = [], []
    for number in range(5):
        turns += [User(f"Look again, {number}", image), Model(f"Seen {number}")]
        records.append(record_of(*chat(None, turns[:-1], turns[-1], str(number))))
    assert size_of(stored(tmp_path, records)) < 1.5 * len(image)
    assert list(streamtap.read(tmp_path)) == records


@pytest.mark.parametrize("damaged", range(4))
def test_a_damaged_line_costs_only_the_messages_that_it_held(tmp_path, damaged):
    records, _ = tool_loop(["a", "b", "c", "d"])
    (file,) = stored(tmp_path, records).glob("*.jsonl")
    victim = records[damaged]
    file.write_text(file.read_text().replace(f'"Step {damaged}."', '"Step X."'))
    held = victim.messages[len(records[damaged - 1].messages) if damaged else 0 :]

    with pytest.warns(streamtap.LedgerWarning):
        read = [it for it in streamtap.read(tmp_path) if it.id != victim.id]
    assert read[:damaged] == records[:damaged]
    for later, was in zip(read[damaged:], records[damaged + 1 :], strict=True):
        assert later.messages == tuple(it for it in was.messages if it not in held)
        assert later.findings[-1].code == "messages_lost"
    whole = streamtap.rows(streamtap.rollouts(read), shape="messages")
    assert [row["calls"][-1] for row in whole] == [it.id for it in records[:damaged][-1:]]


def test_what_a_prune_leaves_keeps_its_messages(path):
    with streamtap.Ledger(path, keep_messages=True) as ledger:
        episodes = [ledger.episode(rollout=name) for name in ("gone", "kept")]
        loops = [tool_loop(["a", "b"], rollout=episode.id) for episode in episodes]
        for pair in zip(*(records for records, _ in loops), strict=True):
            for record in pair:
                ledger.write(record)
        episodes[0].reward(1.0)
        episodes[0].finish()
    (group,) = groups(path)
    assert streamtap.prune(path, before=group.cursor) == 1
    assert list(streamtap.read(path)) == loops[1][0]
