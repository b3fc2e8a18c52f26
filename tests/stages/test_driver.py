"""`stages=`, a user's dialect, and what a failure of either does, in `Capture` and in `pipe`."""

import asyncio
import re

import pytest
from msgspec.structs import replace

import streamtap
from streamtap import stages
from streamtap._wire.paths import dialect_at, dialect_to_force, is_generation
from streamtap.stages._hosted import HostedCapture
from tests.corpus import codes, timeless
from tests.wire import DONE, captured, chat, sse

EVENTS = [*map(sse, chat(1, 2, 3, 4)), DONE]
BODY = b"".join(EVENTS)


class Probe:
    """Passes items on, through `change`, and notes what it is given."""

    def __init__(self, change=lambda item: [item], at_close=list):
        self.change, self.at_close, self.seen, self.closed = change, at_close, [], 0

    def feed(self, item):
        self.seen.append(item)
        return self.change(item)

    def close(self):
        self.closed += 1
        return self.at_close()


def fail(*_):
    raise KeyError("a secret")


def fail_at_token_3(item):
    is_it = b"<3>" in item if isinstance(item, bytes) else "<3>" in repr(item)
    return fail() if is_it else [item]


def at(place, *own):
    return lambda default: [*default[:place], *own, *default[place:]]


def with_choice(**fields):
    return lambda record: [replace(record, choices=(replace(record.choices[0], **fields),))]


def said(record):
    return [finding.message.split(". ")[0] for finding in record.findings]


def test_the_hook_gets_four_new_stages_for_each_call():
    given = []
    records = [captured(BODY, stages=lambda line: given.append(line) or line) for _ in range(2)]
    kinds = [stages.BodyParser, stages.DialectDetector, stages.DeltaMerger, stages.TokenReconciler]
    assert [type(stage) for stage in given[0]] == kinds
    assert not set(given[0]) & set(given[1])
    assert timeless(records[0]) == timeless(captured(BODY))


@pytest.mark.parametrize("place", range(5))
def test_a_stage_fits_anywhere_and_is_closed_once_at_the_terminal_event(place):
    probe = Probe(lambda item: iter([item]))
    capture = streamtap.Capture(stages=at(place, probe), strict=True)
    capture.feed(BODY)
    assert probe.closed == 1 and timeless(capture.record) == timeless(captured(BODY))
    capture.feed(BODY)
    assert capture.close() is capture.record and probe.closed == 1


def test_a_stage_sees_the_same_deltas_however_the_bytes_are_cut():
    probes = Probe(), Probe()
    captured(BODY, stages=at(2, probes[0])), captured(*EVENTS, stages=at(2, probes[1]))
    assert probes[0].seen == probes[1].seen
    ids = [d.token_ids for d in probes[0].seen if isinstance(d, stages.Step) and d.token_ids]
    assert ids == [[1], [2], [3], [4]]


def test_a_subclass_of_a_default_stage_has_its_own_feed_called():
    class Deaf(stages.DeltaMerger):
        def feed(self, delta):
            return [] if getattr(delta, "token_ids", None) == [3] else super().feed(delta)

    record = captured(BODY, stages=lambda line: [*line[:2], Deaf(), line[3]])
    assert record.choices[0].token_ids == [1, 2, 4]


def test_a_last_stage_replaces_the_record_but_not_its_id():
    probe = Probe(lambda record: [replace(record, id="other", model="redacted")])
    record = captured(BODY, stages=at(4, probe))
    assert (record.id, record.model) == (probe.seen[0].id, "redacted")


def test_a_last_stage_may_hold_the_record_until_it_is_closed():
    probe = Probe(lambda record: [], lambda: probe.seen)
    assert captured(BODY, stages=at(4, probe)).choices[0].verdict == "exact"


def test_a_reconciler_of_ones_own_gives_the_begin_mark():
    own = stages.TokenReconciler(labels={"by": "me"})
    capture = HostedCapture(stages=lambda line: [*line[:3], own])
    capture.feed(BODY)
    assert capture.begin_mark.labels == capture.close().labels == {"by": "me"}


@pytest.mark.parametrize("reads", [[BODY], EVENTS], ids=["one read", "many"])
@pytest.mark.parametrize("place", [1, 2])
def test_a_stage_that_fails_keeps_what_came_before(place, reads, caplog):
    probe = Probe(fail_at_token_3)
    record = captured(*reads, stages=at(place, probe), strict=False)
    assert (record.choices[0].token_ids, record.choices[0].verdict) == ([1, 2], "partial")
    assert said(record)[1] == "The stage Probe failed with KeyError"
    assert codes(record) == ["stream_truncated", "stage_failed", "count_absent"]
    assert "<3>" in repr(probe.seen[-1]) and probe.closed == 1
    assert [entry.exc_info[0] for entry in caplog.records] == [KeyError]


def test_a_failure_reaches_a_merger_inside_a_wrapper():
    def wrapped(line):
        merger = Probe(line[2].feed, line[2].close)
        return [line[0], Probe(at_close=fail), line[1], merger, line[3]]

    record = captured(*EVENTS[:-1], stages=wrapped, strict=False)
    assert (record.choices[0].verdict, codes(record)) == ("partial", ["stage_failed"])


def test_a_stage_that_fails_to_close_after_the_end_only_adds_a_finding():
    record = captured(BODY, stages=at(1, Probe(at_close=fail)), strict=False)
    assert (record.choices[0].verdict, codes(record)) == ("exact", ["stage_failed"])


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        (at(4, Probe(fail)), "The stage Probe failed with KeyError"),
        (at(4, Probe(at_close=fail)), "The stage Probe failed with KeyError"),
        (at(3, Probe(fail)), "The stage Probe failed with KeyError"),
        (at(4, Probe(lambda record: record)), "must return a list of items, not Record"),
        (at(4, Probe(lambda record: asyncio.sleep(0))), "it is async, which only `pipe` allows"),
        (at(4, Probe(lambda record: [])), "must give one Record, not nothing"),
        (at(4, Probe(lambda record: [record] * 2)), "not Record, Record"),
        (at(4, Probe(lambda record: [replace(record, labels={"n": 1})])), "`$.labels["),
        (at(4, Probe(lambda record: [replace(record, model=3)])), "`$.model`"),
        (at(4, Probe(lambda record: [replace(record, sampling=None)])), "`$.sampling`"),
        (at(4, Probe(with_choice(text=None))), "`$.choices[0].text`"),
        (at(4, Probe(with_choice(token_ids=range(4)))), "is malformed"),
        (lambda line: line[:3], "not Reply"),
        (fail, "The `stages` function failed with KeyError"),
    ],
)
def test_no_record_gets_past_a_last_stage_that_fails(hook, message, caplog):
    record = captured(BODY, stages=hook, labels={"rollout": "r"}, strict=False)
    assert (record.choices, record.labels, codes(record)) == (
        (),
        {"rollout": "r"},
        ["stage_failed"],
    )
    assert message in record.findings[0].message and "secret" not in record.to_json()
    assert record.ended_at >= record.started_at and len(caplog.records) == 1
    with pytest.raises(streamtap.Error, match=re.escape(message)) as raised:
        captured(BODY, stages=hook)
    assert raised.value.__cause__ is not None


def test_a_strict_capture_raises_at_once_and_then_still_gives_its_record():
    capture = streamtap.Capture(stages=at(1, Probe(fail_at_token_3)), strict=True)
    with pytest.raises(streamtap.Error, match="KeyError"):
        capture.feed(BODY)
    assert capture.record is None and capture.close().choices[0].token_ids == [1, 2]


def test_bytes_are_not_taken_for_a_list_of_items():
    record = captured(BODY, stages=at(0, Probe(lambda chunk: chunk)), strict=False)
    assert "must return a list of items, not bytes" in " ".join(said(record))


class Waits(Probe):
    async def feed(self, item):
        return super().feed(item)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ([Probe()], "plain function .* this is a list"),
        (Waits().feed, "plain function"),
        (lambda line: None, "must return a list of stages, not None"),
        (lambda line: [], r"must return a list of stages, not \[\]"),
        (at(2, Probe), "must be an instance, not the class Probe"),
        (at(2, len), "needs `feed` and `close`; builtin_function_or_method lacks one"),
        (at(2, Waits()), "Waits is async, which only `pipe` allows"),
    ],
)
def test_stages_that_cannot_work_are_refused(option, message):
    with pytest.raises(streamtap.Error, match=message):
        streamtap.Capture(stages=option)


@pytest.mark.parametrize("place", range(5))
def test_replay_feeds_a_stage_in_any_place(place):
    probe = Probe()
    log = BODY.replace(b"data: ", b"event: chunk\ndata: ").replace(
        b'"choices"', b'\ndata: "choices"'
    )
    (record,) = streamtap.replay(log, stages=at(place, probe))
    assert timeless(record) == timeless(captured(BODY))
    assert (b"<4>" in b"".join(probe.seen)) if place == 0 else ("<4>" in repr(probe.seen))


# A user's dialect


class Numbers(stages.Dialect):
    """Each event is a token's id."""

    name = "numbers"
    paths = ("/numbers",)

    def read(self, event):
        return [stages.Step(0, token_ids=[6 // int(event.data)])]

    def close(self):
        return [stages.Count(0, 2, final=True)]


def test_a_dialect_needs_only_a_name_and_read():
    noise = b"event: ping\ndata: 0\n\ndata: \n\n"
    record = captured(b"data: 6\n\n", noise, b"data: 3\n\n", DONE, dialect=Numbers)
    assert (record.dialect, record.status, record.findings) == ("numbers", "complete", ())
    assert (record.choices[0].token_ids, record.choices[0].verdict) == ([1, 2], "exact")


def test_its_value_error_costs_one_event_and_any_other_ends_the_reading():
    def read(middle):
        body = b"data: 6\n\n%b\n\ndata: 3\n\n" % middle
        record = captured(body + DONE, dialect=Numbers, strict=False)
        return list(record.choices[0].token_ids), codes(record)

    assert read(b"data: x") == ([1, 2], ["event_unreadable"])
    assert read(b"event: error\ndata: 0") == ([1, 2], ["server_error"])
    assert read(b"data: 0") == ([1], ["stream_truncated", "stage_failed", "tokens_missing"])


def test_a_request_that_it_cannot_translate_is_a_finding():
    class Picky(Numbers):
        request_as_chat = staticmethod(lambda request: {"temperature": request["heat"]})

    def record(request):
        return captured(
            b"data: 6\n\ndata: 3\n\n", DONE, dialect=Picky, request=request, strict=False
        )

    assert record(b'{"heat": 0.5}').sampling == {"temperature": 0.5}
    assert said(record({})) == ["Picky.request_as_chat failed with KeyError"]
    assert codes(record(b"[")) == ["request_unreadable"] and not record(None).findings
    with pytest.raises(streamtap.Error, match="KeyError"):
        streamtap.Capture(dialect=Picky, request={}, strict=True)


@pytest.mark.parametrize(
    ("dialect", "message"),
    [
        (Numbers(), "not an instance"),
        (dict, "not <class 'dict'>"),
        (stages.Dialect, "needs a method `read`"),
        (type("Nameless", (stages.Dialect,), {"read": fail}), "Nameless needs a `name`"),
        (type("OnePath", (Numbers,), {"paths": "/numbers"}), "must be a tuple"),
    ],
)
def test_a_dialect_that_cannot_work_is_refused(dialect, message):
    with pytest.raises(streamtap.Error, match=message):
        streamtap.Capture(dialect=dialect)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/openai/v1/chat/completions/", "openai.chat"),
        ("/v1/completions", "openai.completions"),
        ("/inference/v1/generate", "vllm.generate"),
        ("/api/generate", "ollama"),
        ("/generate", "sglang.generate"),
        ("/v1beta/models/g:streamGenerateContent", "gemini"),
        ("/publishers/anthropic/models/claude:streamRawPredict", "anthropic.messages"),
        ("/publishers/anthropic/models/count-tokens:rawPredict", None),
        ("/v1/threads/t/messages", None),
        ("/v1/responses/resp_1/cancel", None),
        ("/numbers", None),
    ],
)
def test_a_path_leads_to_the_dialect_with_the_longest_ending(path, name):
    assert getattr(dialect_at(path), "name", None) == name
    assert is_generation("POST", path) == bool(name) and not is_generation("GET", path)


def test_a_chosen_dialect_holds_for_its_own_paths_or_else_for_all():
    pathless = type("Pathless", (Numbers,), {"paths": ()})
    assert is_generation("POST", "/a/numbers", Numbers)
    assert dialect_to_force("/a/numbers", Numbers) is Numbers
    assert dialect_to_force("/generate", Numbers) is dialect_to_force("/generate", None) is None
    assert dialect_to_force("/generate", pathless) is pathless


def test_a_bug_in_a_dialect_of_ours_is_not_taken_for_an_unreadable_event(monkeypatch):
    def bug(*_):
        raise ValueError("x" * 300)

    capture = streamtap.Capture(dialect="openai.chat")
    capture.feed(EVENTS[0])
    monkeypatch.setattr(type(capture._detector._dialect), "read", bug)
    capture.feed(DONE)
    record = capture.close()
    assert codes(record) == ["stream_truncated", "capture_fault"]
    assert said(record)[1] == "streamtap failed with ValueError('" + "x" * 188


def test_a_dialect_that_cannot_close_costs_only_that_part():
    broken = type("Broken", (Numbers,), {"close": lambda self: [int("x")]})
    record = captured(b"data: 6\n\n", DONE, dialect=broken)
    assert said(record)[0].startswith("An unfinished part is unreadable, because invalid literal")


# What the taps and `replay` ask of a capture


def test_a_tap_can_add_to_the_record_before_a_last_stage_sees_it():
    probe = Probe()
    capture = HostedCapture(stages=at(4, probe), http_status=100)
    capture.change_begin_mark(http_status=200)
    capture.amend_with(lambda record: replace(record, supply="supplied"))
    capture.add_fault(stages.Fault(streamtap.Finding("late", "")))
    capture.feed(BODY)
    (seen,) = probe.seen
    assert (seen.http_status, seen.supply) == (200, "supplied")
    assert codes(seen) == ["late"]


@pytest.mark.parametrize(("place", "waits"), [(2, False), (4, True)])
def test_reads_may_be_put_off_only_if_no_stage_of_a_users_would_notice(place, waits):
    capture = HostedCapture(stages=at(place, Probe()))
    capture.feed(EVENTS[0])
    assert not capture.waits_for_done
    capture.feed(EVENTS[1])
    assert capture.waits_for_done == waits

    events = [stages.Event(sse(payload)[6:-2]) for payload in chat(*range(300))]
    assert capture.feed_run(events, 3) == (301 if waits else 3)
    assert len(capture.close().choices[0].token_ids) == (299 if waits else 1)
    assert capture.feed_run(events, 3) == 3


def test_a_first_stage_gets_replayed_events_as_bytes():
    probe = Probe()
    capture = HostedCapture(stages=lambda line: iter([probe, *line]), strict=True)
    capture.feed_events([stages.Event(b"{\n}"), stages.Event(b"{}", "ping")])
    assert probe.seen == [b"data: {\ndata: }\n\nevent: ping\ndata: {}\n\n"]


def test_a_second_stage_gets_them_as_they_are():
    probe, event = Probe(), stages.Event(b"{}", id="7")
    HostedCapture(stages=at(1, probe), strict=True).feed_events([event])
    assert probe.seen == [event]


def test_a_stage_that_has_failed_is_fed_nothing_more(caplog):
    probe = Probe(fail)
    captured(b"data: {}\n\ndata: {}", stages=at(1, probe), strict=False)
    assert len(probe.seen) == 1
    assert [entry.message for entry in caplog.records] == ["Capture failed; the stream goes on"]


def test_a_dialect_need_not_expect_done():
    read = {b"6": [stages.Step(0, token_ids=[1, 2])]}
    narrow = type("Narrow", (Numbers,), {"read": lambda self, event: read[event.data]})
    assert captured(b"data: 6\n\n", DONE, dialect=narrow).choices[0].verdict == "exact"


def test_any_kind_of_bytes_is_taken_and_nothing_else():
    assert captured(bytearray(BODY[:9]), memoryview(BODY[9:])).choices[0].verdict == "exact"
    with pytest.raises(streamtap.Error, match="takes the body's bytes, not str"):
        captured("data: {}")
