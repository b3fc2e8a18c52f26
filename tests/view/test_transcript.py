"""`show --transcript`."""

import re

import pytest
from msgspec.structs import replace
from tokenizers import Tokenizer, models

import streamtap
from streamtap._cli import main
from streamtap.testing import StubReply
from tests.cli import run
from tests.engines.calls import MESSAGES, RESPONSES
from tests.ledger.stores import damage, write
from tests.records import record
from tests.rollouts.agent import called, looking, result, said, system, user

from .conftest import HOSTILE
from .runs import assert_in_order, call, in_order, kept, use_tool
from .test_terminal import COLOUR, CONTROL

PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 500}}


@pytest.fixture
def transcript(tmp_path, capsys):
    def read(*records, flags=(), keep_messages=True):
        write(tmp_path / "runs", records, keep_messages=keep_messages)
        assert main(["show", str(tmp_path / "runs"), "--transcript", *map(str, flags)]) == 0
        return capsys.readouterr().out

    return read


def test_a_long_episode_reads_from_start_to_end_with_each_message_once(episode):
    shown = run("show", episode, "--transcript").stdout
    assert_in_order(shown, in_order())
    assert shown.count("Find the word") == shown.count("Result 1.") == 1
    assert "tool reader\n│ Result 5." in shown and "--keep-messages" not in shown
    assert re.search(r"\n    ── turn 10.1 .* sub-agent scout\n", shown)
    assert (shown.count("  trained\n"), shown.count("  not trained: ")) == (32, 1)


def test_a_filter_does_not_change_what_a_turn_adds(episode):
    shown = run("show", episode, "--transcript", "--label", "agent=scout").stdout
    assert "Run an errand" in shown and "Find the word" not in shown


def test_a_rewritten_history_is_shown_as_that(transcript):
    opening = [user("Task"), called("{}"), result("Long output")]
    shown = transcript(
        call(opening[:1], looking("{}")),
        call(opening, "Next"),
        call([*opening[:2], result("[cleared]"), said("Next"), user("Go on")]),
    )
    note = "at message 3, it replaced 1 message with 1"
    assert_in_order(shown, ["Long output", note, "tool look (rewritten)\n│ [cleared]", "Go on"])
    assert shown.count("Task") == shown.count("Next") == 1


def test_a_sliding_window_hides_no_result_that_repeats_an_old_one(transcript):
    turns = [[said(f"Try {n}"), user("No.")] for n in range(3)]
    shown = transcript(
        call([user("Task")], "Try 0"),
        call([user("Task"), *turns[0]], "Try 1"),
        call([user("Task"), *turns[1]], "Try 2"),
    )
    assert shown.count("No.") == 2 and "at message 2, it removed 2 messages" in shown


def test_an_edited_reply_is_shown_but_a_respelt_one_is_not(transcript):
    shown = transcript(
        call([user("A")], looking('{"a":1}')),
        call([user("A"), called('{"a": 1}', "x"), result(id="x")]),
        call([user("B")], "The quiet fox finds the river"),
        call([user("B"), said("The quiet fox finds"), user("C")]),
    )
    assert shown.count("look(") == 1
    assert "assistant\n│ The quiet fox finds\n" in shown


def test_messages_lost_to_damage_are_not_blamed_on_the_agent(tmp_path):
    messages = [user("Task")]
    with kept(tmp_path / "runs") as ledger:
        for turn in range(4):
            use_tool(ledger, messages, "read", f"Result {turn}.")
    damage(tmp_path / "runs", list(streamtap.read(tmp_path / "runs"))[1])
    shown = run("show", tmp_path / "runs", "--transcript").stdout
    assert "lost to damage" in shown and "rewr" not in shown and shown.count("Result 2.") == 1


def test_a_second_try_of_the_first_turn_does_not_repeat_the_task(transcript):
    first = call([system("Rules"), user("Task")], StubReply("The quiet fox", fault="cut"))
    shown = transcript(first, call([system("Rules"), user("Task")]))
    assert shown.count("Rules") == 1 and f"begins as {first.id[-8:]} does: 2 messages" in shown


def test_other_apis_read_the_same(transcript):
    use = {"type": "tool_use", "id": "t", "name": "look", "input": {}}
    answer = {"type": "tool_result", "tool_use_id": "t", "content": "Seen"}
    shown = transcript(
        call([user("Task")], looking("{}"), path=MESSAGES),
        call([user("Task"), said([use]), user([answer])], "Done", path=MESSAGES),
    )
    assert_in_order(shown, ["Task", "look({})", "tool look\n│ Seen", "Done"])
    assert "rewr" not in shown


def test_a_history_that_the_server_keeps_is_not_taken_for_removed(transcript):
    first = call([user("Task")], "One", path=RESPONSES, instructions="Rules")
    request = {"input": "More", "instructions": "Rules", "previous_response_id": first.response_id}
    second = streamtap.Capture(request=request, labels={"rollout": "r"}, keep_messages=True)
    second.feed(b'{"object":"response","id":"resp_2","status":"completed","output":[]}')
    shown = transcript(first, second.close())
    assert_in_order(shown, ["Rules", "Task", "One", "turn 2", "More"])
    assert shown.count("Rules") == 1 and "rewr" not in shown


def test_media_are_a_placeholder(transcript):
    asked = user([{"type": "text", "text": "What is this?"}, PICTURE])
    shown = transcript(replace(call([user("What is this?")]), messages=(asked,)))
    assert "│ What is this?\n│ [image]\n" in shown and "QUJD" not in shown


def test_messages_stay_text_and_cannot_pose_as_a_heading(tmp_path):
    records = [call([user(f"{HOSTILE}\nassistant  trained\r\n\tx")])]
    write(tmp_path / "runs", records, keep_messages=True)
    coloured = run("show", tmp_path / "runs", "--transcript", **COLOUR).stdout
    shown = re.sub(r"\x1b\[[\d;]*m", "", coloured)
    assert shown != coloured and not CONTROL.search(shown)
    assert "\\x1b[2J\\x9b\\u202e[bold]\n│ assistant  trained\n│     x\n" in shown


def test_with_no_messages_a_tokenizer_spells_the_new_ids(transcript, tmp_path):
    words = {word: id for id, word in enumerate(["?", "task", "reply", "result"])}
    Tokenizer(models.WordLevel(words, "?")).save(str(tmp_path / "tokenizer.json"))
    records = record([1], [2], rollout="r"), record([1, 2, 3, 9], [2], rollout="r")
    shown = transcript(*records, flags=["--tokenizer", tmp_path], keep_messages=False)
    assert re.findall(r"prompt\n│ (.*)", shown) == ["task", "result⟦9⟧"]


def test_with_neither_one_line_says_how_to_get_them(ledger):
    lines = run("show", ledger, "--transcript").stdout.splitlines()
    assert [line for line in lines if "--keep-messages" in line and "--tokenizer" in line] == lines[
        -1:
    ]
