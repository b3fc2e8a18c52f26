"""What the detector does for every dialect, and before it knows which one it has."""

import pytest

from streamtap import ServerError
from streamtap.stages import DialectDetector, End, Event, Fault, Snapshot, Step
from tests.wire import captured, chunk, sse

TOKEN = Event(sse(chunk(7))[6:-2])
NAMED = Snapshot("dialect", "openai.chat")


def read(*events, dialect=None):
    """The deltas of each event, and last those of the close. A fault is shown as what happened."""
    detector = DialectDetector(dialect=dialect)
    given = [*map(detector.feed, events), detector.close()]
    return [[_what(d) if isinstance(d, Fault) else d for d in deltas] for deltas in given]


def _what(fault):
    return fault.finding.code, fault.finding.message.rpartition(". Check")[0]


def test_events_are_held_until_one_shows_the_dialect():
    first, second, _ = read(Event(b'{"id": "c0"}'), TOKEN)
    assert first == [] and second[:2] == [NAMED, Snapshot("response_id", "c0")]
    assert [delta.token_ids for delta in second if isinstance(delta, Step)] == [[7]]


def test_only_so_many_events_are_held():
    sizes = [len(deltas) for deltas in read(*[Event(b"{}")] * 259)]
    assert sizes == [0] * 256 + [257, 0, 0, 2]


def test_only_so_many_bytes_are_held(monkeypatch):
    monkeypatch.setattr("streamtap.stages._detector.MAX_EVENT_BYTES", 4)
    assert [len(deltas) for deltas in read(*[Event(b"{}")] * 6)] == [0, 0, 3, 0, 0, 3, 0]


def test_an_empty_body_keeps_the_dialect_that_was_named():
    empty = ("dialect_unknown", "The body is empty")
    assert (read(), read(dialect="openai.chat")) == ([[empty]], [[NAMED, empty]])


def unknown(what):
    return [("dialect_unknown", what)]


@pytest.mark.parametrize(
    ("event", "deltas"),
    [
        (Event(b"[1]"), unknown("No known dialect has a payload like '[1]'")),
        (Event(b"1" * 60), unknown(f"No known dialect has a payload like '{'1' * 60}'")),
        (Event(b"1" * 61), unknown(f"No known dialect has a payload like '{'1' * 60}...'")),
        (Event(b"<p>", "streamtap.noise"), unknown("The body is an HTML or XML page: '<p>'")),
        (Event(b"hi", "streamtap.noise"), unknown("The body holds no event and no JSON: 'hi'")),
        (Event(b"\x1f\x8b", "streamtap.noise"), unknown("The body is still compressed: '\\x1f�'")),
        (Event(b"(\xb5/\xfd", "streamtap.noise"), unknown("The body is still compressed: '(�/�'")),
        (
            Event(b"", "streamtap.oversized"),
            [("event_unreadable", "An event is larger than 64 MiB")],
        ),
        (Event(b"{}", "ping"), []),
        (Event(b" "), []),
        (Event(b'{"error": "full"}'), [Snapshot("error", ServerError("full"))]),
        (Event(b'{"message": "full"}', "error"), [Snapshot("error", ServerError("full"))]),
        (Event(b" full\xff ", "error"), [Snapshot("error", ServerError("full�"))]),
    ],
)
def test_an_event_of_no_dialect(event, deltas):
    assert read(event) == [[], deltas]


@pytest.mark.parametrize("before", [[], [TOKEN]])
def test_an_unreadable_event_is_quoted_with_the_reason(before):
    *_, at_once, at_close = read(*before, Event(b"\xff"))
    what = "The event '�' is unreadable, because it is not UTF-8"
    assert at_once + at_close == [("event_unreadable", what)]


@pytest.mark.parametrize("before", [[], [TOKEN]])
def test_done_ends_the_stream_at_once(before):
    assert read(*before, Event(b" [DONE] "))[-2] == [End()]


def test_done_first_releases_what_the_dialect_holds():
    block = {"type": "tool_use", "id": "t", "name": "f", "input": {"a": 1}}
    body = sse({"type": "content_block_start", "index": 0, "content_block": block})
    assert captured(body, b"data: [DONE]\n\n").choices[0].tool_calls[0].arguments == '{"a":1}'


def test_a_keep_alive_need_not_be_json():
    assert read(TOKEN, Event(b"still here", "ping"), Event(b""))[1:] == [[], [], []]
