import json
import subprocess
import sys

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamtap

from .apis import (
    APIS,
    CHAT_TOOLS,
    Model,
    Results,
    User,
    chat,
    in_chat_form,
    record_of,
    stateful_responses,
    stored,
    tool_loop,
)

TEXT = st.text('ab <>\n"é$', max_size=6)


def rows_of(source, shape="messages", **options):
    return streamtap.rows(streamtap.rollouts(source), shape=shape, **options)


def parsed(messages):
    """An API that sends arguments as an object does not say how they were spaced."""
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return messages


@given(st.data(), st.sampled_from(APIS), st.sampled_from([None, "Be brief."]), st.booleans())
def test_a_branch_has_its_last_requests_messages_and_its_reply(
    tmp_path_factory, data, api, system, labelled
):
    conversations, records, ends = {None: []}, [], {}
    for number in range(data.draw(st.integers(1, 7))):
        parent, id = data.draw(st.sampled_from(list(conversations))), f"reply-{number}"
        turns = conversations[parent]
        if turns and turns[-1].calls:
            told = Results(tuple((call, json.dumps({"n": number})) for call, _ in turns[-1].calls))
        else:
            told = User(f"Q{data.draw(TEXT)}", data.draw(st.sampled_from([None, "AAAA", "BBBB"])))
        count = data.draw(st.integers(0, 2))
        calls = tuple((f"c{number}-{at}", {"path": f"p{at}"}) for at in range(count))
        reply = Model(f"A{number}{data.draw(TEXT)}", data.draw(TEXT), calls)
        request, body = api(system, [*turns, told], reply, id, parent=parent)
        records.append(record_of(request, body, "r" if labelled else None))
        conversations[id] = [*turns, told, reply]
        ends.pop(parent, None)
        ends[id] = records[-1].id

    path = stored(tmp_path_factory.mktemp("runs"), records)
    found = {row["calls"][-1]: (parsed(row["messages"]), row["tools"]) for row in rows_of(path)}
    assert found == {
        call: (parsed(in_chat_form(system, conversations[id])), CHAT_TOOLS)
        for id, call in ends.items()
    }


def test_ollamas_own_fields_take_chats_form():
    call = {"function": {"name": "read", "arguments": {"path": "a"}}}
    asked = [
        {"role": "user", "content": "Look", "images": ["AAAA"]},
        {"role": "assistant", "content": "", "thinking": "Hm", "tool_calls": [call]},
        {"role": "tool", "content": "Text", "tool_name": "read"},
    ]
    body = {"model": "m", "message": {"role": "assistant", "content": "Done"}, "done": True}
    look, thought, result = record_of({"messages": asked}, body).messages
    assert look["content"][1]["image_url"]["url"].endswith(";base64,AAAA")
    assert thought["reasoning_content"] == "Hm"
    assert thought["tool_calls"][0]["function"]["arguments"] == '{"path": "a"}'
    assert (result["role"], result["content"]) == ("tool", "Text")


NAMES = "role type content parts name tool_calls source text tools"
JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["user", "assistant", "function_call", "image"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(NAMES.split()),
            inner,
        )
    ),
)


@given(JSON, JSON, JSON)
def test_no_request_costs_a_call_its_record(messages, system, tools):
    _, body = chat(None, [], Model("Hi"), "1")
    request = {"messages": [messages], "system": system, "tools": tools}
    assert record_of(request, body, strict=True).choices[0].text == "Hi"


def test_a_history_that_is_not_in_the_ledger_gives_no_row():
    records, _ = tool_loop(["a", "b"], stateful_responses)
    assert rows_of(records[1:]) == []


@pytest.fixture
def run(tmp_path):
    """Two episodes to train on, and one of each other kind."""
    with streamtap.Ledger(tmp_path / "runs", keep_messages=True) as ledger:
        for name, step in [("good", 1), ("poor", 2), ("test", 2), ("failed", 2), ("open", 2)]:
            labels = {"step": str(step)}
            episode = ledger.episode(rollout=name, group="g", labels=labels, train=name != "test")
            for record in tool_loop(["a"] * step, rollout=name)[0]:
                ledger.write(record)
            judge = chat(None, [User("Grade it")], Model("Fine"), f"judge-{name}")
            with streamtap.aside():
                ledger.write(record_of(*judge, name))
            episode.reward(1.0 if name == "good" else 0.25)
            episode.reward(0.5, name="format")
            if name == "failed":
                episode.finish(failed=True)
            elif name != "open":
                episode.finish()
        ledger.episode(rollout="idle", labels={"env": "x"}).finish()
    return tmp_path / "runs"


def test_asides_evaluations_and_unfinished_episodes_give_no_messages(run, tmp_path):
    summary = streamtap.export(run, tmp_path / "rows.jsonl", shape="messages")
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert [(it["rollout"], it["reward"], it["rollout_labels"]["step"]) for it in rows] == [
        ("good", 1.0, "1"),
        ("poor", 0.25, "2"),
    ]
    assert rows[1]["messages"] == tool_loop(["a", "a"])[1]
    left_out = {"aside": 5, "evaluation": 3, "episode_failed": 3, "episode_open": 3}
    assert (summary.samples, summary.left_out) == (2, left_out)


def test_an_export_by_groups_does_not_call_dropped_what_it_wrote(run):
    command = ["export", run, "--shape", "messages", "--group-size", "1", "-o", "-"]
    done = subprocess.run([sys.executable, "-m", "streamtap", *command], capture_output=True)
    assert [json.loads(line)["rollout"] for line in done.stdout.splitlines()] == ["good", "poor"]
    assert b"dropped" not in done.stderr


def test_a_row_is_its_users_to_change(run):
    rollouts = streamtap.rollouts(run)
    streamtap.rows(rollouts, shape="messages")[0]["messages"][1]["content"] = "changed"
    assert streamtap.rows(rollouts, shape="messages")[0]["messages"] == tool_loop(["a"])[1]


def test_a_judge_that_is_no_aside_needs_a_decision():
    request, body = chat(None, [User("Grade it")], Model("Fine"), "judge")
    records = [*tool_loop([])[0], record_of(request, body | {"model": "judge"})]
    with pytest.raises(streamtap.Error, match="several models"):
        rows_of(records)
    assert [row["model"] for row in rows_of(records, models=["m"])] == ["m"]


def test_a_cut_reply_ends_no_branch():
    (first, _), conversation = tool_loop(["a"])
    request, body = chat(None, [], Model("Half"), "cut")
    request["messages"] = conversation[:-1]
    body["choices"][0]["finish_reason"] = "abort"
    (row,) = rows_of([first, record_of(request, body)])
    assert row["messages"] == conversation[:3]


def test_a_ledger_with_no_messages_says_how_to_keep_them():
    with pytest.raises(streamtap.Error, match="keep_messages=True"):
        rows_of(tool_loop(["a"], keep_messages=False)[0])


@pytest.mark.parametrize("name", ["episodes.jsonl", "episodes.parquet"])
def test_episodes_group_by_their_labels_and_rewards_in_duckdb(run, tmp_path, name):
    streamtap.export(run, tmp_path / name, shape="episodes")
    columns = "rollout, status, train, labels.step, rewards.format, calls, tool_calls, seconds >= 0"
    assert duckdb.sql(f"SELECT {columns} FROM '{tmp_path / name}' ORDER BY 1").fetchall() == [
        ("failed", "failed", True, "2", 0.5, 4, 2, True),
        ("good", "finished", True, "1", 0.5, 3, 1, True),
        ("idle", "finished", True, None, None, 0, 0, True),
        ("open", "open", True, "2", 0.5, 4, 2, None),
        ("poor", "finished", True, "2", 0.5, 4, 2, True),
        ("test", "finished", False, "2", 0.5, 4, 2, True),
    ]


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet"])
def test_messages_load_in_datasets_as_they_are(tmp_path, name, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    datasets = pytest.importorskip("datasets")
    loops = [
        tool_loop([], rollout="plain", system=None),
        tool_loop(["a"], rollout="tools"),
        tool_loop(["a"], rollout="image", task=User("Look", "AAAA")),
    ]
    ledger = stored(tmp_path / "runs", [record for records, _ in loops for record in records])
    streamtap.export(ledger, tmp_path / name, shape="messages")
    load = datasets.Dataset.from_json if name.endswith("jsonl") else datasets.Dataset.from_parquet
    loaded = load(str(tmp_path / name), cache_dir=tmp_path / "cache")
    assert [row["messages"] for row in loaded] == [messages for _, messages in loops]
    assert [row["tools"] for row in loaded] == [CHAT_TOOLS] * 3


def with_image(**options):
    request, body = chat(None, [User("Look", "AAAA")], Model("A cat"), "1")
    logprobs = {"content": [{"token": "x", "logprob": -0.5}]}
    body["choices"][0] |= {"token_ids": [7], "logprobs": logprobs}
    body |= {"prompt_token_ids": [1, 2], "usage": {"prompt_tokens": 2, "completion_tokens": 1}}
    return record_of(request | {"temperature": 1}, body, **options), request["messages"][0]


@pytest.mark.parametrize("shape", ["sample", "trl", "verl", "slime", "prime-rl", "nemo-rl"])
def test_rows_with_media_carry_them(tmp_path, shape):
    record, asked = with_image()
    ledger = stored(tmp_path / "runs", [record])
    (row,) = rows_of(ledger, shape, include_media=True)
    nest = row.get("extra_fields") or row.get("metadata") or row
    assert nest["media_parts"] == asked["content"][1:]
    if shape == "verl":
        assert row["multi_modal_data"] == {"images": ["data:image/png;base64,AAAA"]}
    summary = streamtap.export(ledger, tmp_path / "a.parquet", shape=shape, include_media=True)
    assert summary.samples == 1
