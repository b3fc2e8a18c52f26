"""A user's stages and dialect in `replay`, and the witnesses that deny `exact` there too."""

import json

import pytest
from msgspec.structs import replace

import streamtap
from streamtap.stages import Count, Dialect, End, Snapshot, Step
from tests.corpus import codes
from tests.wire import DONE, chat, chunk, sse, usage

from .test_archives import PLAIN, call, har
from .test_wrapped import docker, jsonl

BODY = sse(*chat(*range(8))) + DONE


class Redact:
    def feed(self, record):
        return [replace(record, choices=tuple(replace(c, text="") for c in record.choices))]

    def close(self):
        return []


class Tally(Redact):
    def __init__(self, seen):
        self.seen = seen

    def feed(self, item):
        self.seen.append(item)
        return [item]


@pytest.mark.parametrize("log", [BODY * 2, docker(BODY * 2), har(PLAIN, call("/x", BODY.decode()))])
def test_stages_run_once_for_each_response(log):
    calls = []

    def stages(default):
        calls.append(default)
        return [*default, Redact()]

    records = list(streamtap.replay(log, stages=stages))
    assert [(r.choices[0].text, r.choices[0].verdict) for r in records] == [("", "exact")] * 2
    assert len(calls) == 2


def test_a_stage_between_the_others_sees_every_event():
    seen = []
    (record,) = streamtap.replay(
        BODY, stages=lambda default: [default[0], Tally(seen), *default[1:]]
    )
    assert len(seen) == 12 and record.choices[0].verdict == "exact"


def test_a_stage_that_fails_leaves_a_finding_and_bad_stages_are_refused_at_once():
    (record,) = streamtap.replay(BODY, stages=lambda default: [*default, Tally(None)])
    assert (codes(record), record.choices) == (["stage_failed"], ())
    with pytest.raises(streamtap.Error, match="stages must be"):
        streamtap.replay(BODY, stages=[Redact()])


class Toy(Dialect):
    name = "toy"
    paths = ("/v2/chat",)

    def read(self, event):
        match json.loads(event.data):
            case {"begin": id}:
                return [Snapshot("response_id", id)]
            case {"token": token}:
                return [Step(0, "x", token_ids=[token])]
            case {"end": count}:
                return [Snapshot("finish_reason", "stop", 0), Count(0, count), End()]
        return []


def toy(id, *tokens):
    return [{"begin": id}, *({"token": token} for token in tokens), {"end": len(tokens)}]


@pytest.mark.parametrize(
    "save", [sse, jsonl, lambda *p: docker(sse(*p)), lambda *p: jsonl(*({"data": x} for x in p))]
)
def test_a_users_dialect_splits_a_log_into_its_responses(save):
    log = save(*toy("a", 1, 2), *toy("cut", 3)[:-1], *toy("b", 4))
    found = [
        (c.token_ids, c.verdict) for r in streamtap.replay(log, dialect=Toy) for c in r.choices
    ]
    assert found == [([1, 2], "exact"), ([3], "partial"), ([4], "exact")]


def test_in_an_archive_a_users_dialect_holds_for_its_own_paths():
    own = call("https://h/v2/chat", sse(*toy("a", 1)).decode())
    log = har(own, PLAIN, call("/gateway", BODY.decode()))
    found = [(r.dialect, r.choices[0].verdict) for r in streamtap.replay(log, dialect=Toy)]
    assert found == [("toy", "exact"), ("openai.chat", "exact"), ("openai.chat", "exact")]


A, B = chat(*range(8), id="a"), chat(*range(10, 18), id="b")
COUNTED = [chunk(n) | {"usage": {"completion_tokens": n}} for n in range(1, 7)]


@pytest.mark.parametrize(
    "events",
    [
        [*A[:5], *B[5:]],
        [*A[:5], B[5], *A[6:]],
        [*A[:7], A[9], *A[7:9], A[10]],
        [*COUNTED[:3], COUNTED[4], COUNTED[3], COUNTED[5], chunk(finish="stop"), usage(6)],
        [*A[:6], A[6] | {"x_groq": {"error": "busy"}}, *A[7:]],
    ],
    ids=["head and tail", "one stranger", "after the finish", "count falls", "late error"],
)
@pytest.mark.parametrize("save", [bytes, docker])
def test_a_witness_that_disagrees_denies_exact(events, save):
    records = list(streamtap.replay(save(sse(*events) + DONE)))
    assert records and "exact" not in [c.verdict for record in records for c in record.choices]
