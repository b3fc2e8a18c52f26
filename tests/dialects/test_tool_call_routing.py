"""Which call a fragment belongs to, for each way that providers number and name them."""

import pytest

from tests.dialects.reading import calls, streamed, whole


def fragment(index, id, name, arguments):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


def calls_of(fragments, choice=0):
    deltas = [{"tool_calls": [fragment(*fields)]} for fields in fragments]
    record = streamed(*({"choices": [{"index": choice, "delta": delta}]} for delta in deltas))
    return calls(record.choices[-1])


CASES = {
    "calls that begin out of order": (
        [(1, "b", "cat", "{"), (0, "a", "ls", "["), (1, None, None, "}"), (0, None, None, "]")],
        [("a", "ls", "[]"), ("b", "cat", "{}")],
    ),
    "one index for every call": (
        [(0, "a", "ls", "["), (0, "b", "cat", "{"), (0, None, None, "}")],
        [("a", "ls", "["), ("b", "cat", "{}")],
    ),
    "a known id goes back to its call": (
        [(0, "a", "ls", "["), (0, "b", "cat", "{"), (0, "a", None, "1"), (0, None, None, "]")],
        [("a", "ls", "[1]"), ("b", "cat", "{")],
    ),
    "a known id under a new index": (
        [(0, "a", "ls", "["), (1, "a", None, "]")],
        [("a", "ls", "[]")],
    ),
    "a new id on every fragment": (
        [(0, "a", "ls", "["), (0, "b", None, "1"), (0, "c", None, "]")],
        [("a", "ls", "[1]")],
    ),
    "one id for every call": (
        [(0, "a", "ls", "["), (1, "a", "cat", "{"), (0, "a", None, "]"), (1, "a", None, "}")],
        [("a", "ls", "[]"), ("a", "cat", "{}")],
    ),
    "an id that comes late": (
        [(0, None, "ls", "["), (0, "a", "ls", "]")],
        [("a", "ls", "[]")],
    ),
    "no index means the call last written to": (
        [(0, "a", "ls", "["), (1, "b", "cat", "{"), (0, None, None, "1"), (None, None, None, "]")],
        [("a", "ls", "[1]"), ("b", "cat", "{")],
    ),
    "a call with no index follows the last": (
        [(2, "a", "ls", "1"), (None, "b", "cat", "2"), (3, "c", "rm", "3"), (1, "d", "cp", "4")],
        [("d", "cp", "4"), ("a", "ls", "1"), ("b", "cat", "2"), ("c", "rm", "3")],
    ),
    "a first call with no index comes first": (
        [(None, "a", "ls", "1"), (0, "b", "cat", "2")],
        [("a", "ls", "1"), ("b", "cat", "2")],
    ),
    "a name in pieces": (
        [(0, "a", "get", ""), (0, None, "_time", ""), (0, None, "get_time", "{}")],
        [("a", "get_time", "{}")],
    ),
    "a name that comes again with more": (
        [(0, "a", "get", ""), (0, None, "get_time", "{}")],
        [("a", "get_time", "{}")],
    ),
    "another name after whole arguments": (
        [(0, "a", "ls", '{"a":'), (0, None, None, "1} "), (0, None, "cat", "")],
        [("a", "ls", '{"a":1} '), ("", "cat", "")],
    ),
    "the same name and a brace after whole arguments": (
        [(0, "a", "ls", "{}"), (0, None, None, ""), (0, None, "ls", ' {"a":1}')],
        [("a", "ls", "{}"), ("", "ls", ' {"a":1}')],
    ),
    "the name on every fragment": (
        [(0, "a", "ls", '{"a":'), (0, None, "ls", "1}"), (0, None, "ls", "")],
        [("a", "ls", '{"a":1}')],
    ),
    "a brace that does not end the arguments": (
        [(0, "a", "ls", '{"a":"}'), (0, None, "ls", '{"}')],
        [("a", "ls", '{"a":"}{"}')],
    ),
    "arguments as an object": (
        [(0, "a", "ls", None), (0, None, None, {"a": 1})],
        [("a", "ls", '{"a":1}')],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_fragments_make_these_calls(name):
    fragments, expected = CASES[name]
    assert calls_of(fragments) == expected
    assert calls_of(fragments, choice=1) == expected


def test_each_item_of_a_whole_message_is_a_call_of_its_own():
    items = [
        fragment(0, "a", "ls", "["),
        fragment(0, None, None, "]"),
        {"id": "a", "custom": {"name": "sh", "input": "pwd"}},
    ]
    record = whole({"choices": [{"message": {"tool_calls": items}, "finish_reason": "stop"}]})
    assert calls(record.choices[0]) == [("a", "ls", "["), ("", "", "]"), ("a", "sh", "pwd")]
