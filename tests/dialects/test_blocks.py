"""The rarer blocks of Messages, and the rarer items of Responses."""

import pytest

from tests.corpus import codes
from tests.wire import sse

from .reading import calls, extras, read, whole

TEXT = {"type": "message", "id": "m", "content": [{"type": "output_text", "text": "Tea"}]}
SEARCH = {"type": "web_search_call", "id": "s"}


def block(start, *changes):
    deltas = ({"type": "content_block_delta", "delta": change} for change in changes)
    opening = {"type": "content_block_start", "content_block": start}
    return read(sse(opening, *deltas, {"type": "ping"}, {"type": "message_stop"})).choices[0]


@pytest.mark.parametrize(("fragments", "input"), [(['{"q"', ":1}"], {"q": 1}), (['{"q"'], '{"q"')])
def test_a_server_tools_input(fragments, input):
    choice = block({"type": "server_tool_use"}, *({"partial_json": text} for text in fragments))
    assert extras(choice) == [("server_tool", {"type": "server_tool_use", "input": input})]


def test_a_block_with_deltas_of_its_own():
    choice = block({"type": "compaction"}, {"type": "compaction_delta", "content": "Short"})
    assert extras(choice) == [("other", {"type": "compaction", "content": "Short"})]


def test_an_unstreamed_message():
    content = [
        {"type": "redacted_thinking", "data": "s"},
        {"type": "tool_use", "id": "a", "name": "ls", "input": {"a": 1}},
    ]
    (choice,) = whole({"type": "message", "content": content, "stop_reason": "tool_use"}).choices
    assert (extras(choice), calls(choice)) == ([("signature", "s")], [("a", "ls", '{"a":1}')])


def event(kind, **fields):
    return {"type": f"response.{kind}", **fields}


def completed(*output):
    return event("completed", response={"output": output})


def test_a_final_item_adds_what_its_deltas_lack_and_must_agree():
    for streamed, text, found in (("T", "Tea", []), ("Co", "Co", ["content_disagrees"])):
        record = read(sse(event("output_text.delta", delta=streamed), completed(TEXT)))
        assert (record.choices[0].text, codes(record)) == (text, found)


def test_a_final_response_that_merged_its_items_adds_nothing():
    deltas = (event("output_text.delta", delta=t, output_index=n) for n, t in enumerate("Te"))
    assert read(sse(*deltas, completed(TEXT))).choices[0].text == "Te"


def test_a_server_run_item_counts_once_however_often_it_comes():
    added, done = (event(f"output_item.{stage}", item=SEARCH) for stage in ("added", "done"))
    for events in ([added], [added, added, done, completed(SEARCH)]):
        assert extras(read(sse(*events)).choices[0]) == [("server_tool", SEARCH)]


def test_an_unstreamed_responses_logprobs_and_encrypted_reasoning():
    part = {"type": "output_text", "text": "T", "logprobs": [{"token": "T", "logprob": -1}]}
    output = [{"type": "reasoning", "encrypted_content": "s"}, TEXT | {"content": [part]}]
    (choice,) = whole({"status": "completed", "output": output}).choices
    assert (choice.logprobs, extras(choice)) == ([-1], [("signature", "s")])


@pytest.mark.parametrize("broken", [event("output_text.delta", delta=7), event("completed")])
def test_an_event_that_lacks_what_its_type_promises(broken):
    assert "event_unreadable" in codes(read(sse(event("output_text.delta", delta="T"), broken)))


def test_a_negative_sequence_number_is_a_placeholder():
    deltas = (event("output_text.delta", delta=text, sequence_number=-1) for text in "Tea")
    record = read(sse(*deltas, completed()))
    assert (record.choices[0].text, codes(record)) == ("Tea", [])
