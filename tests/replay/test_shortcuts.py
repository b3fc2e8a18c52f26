"""Runs of events, and prefixes that are known, read just as each line alone does."""

import json
import warnings

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import streamtap
from streamtap._replay.forms import Unwrapper
from tests.corpus import timeless
from tests.wire import DONE, chat, sse

from .forms import Trickle

patient = settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])

PREFIXES = [
    b"",
    b"2026-03-04 05:06:%02d INFO ",
    b"2026-03-04 05:06:%02d WARNING ",
    b"[05:06:%02d] other ",
    b"2026-03-04T05:06:%02dZ stdout F ",
    b"2026-03-04T05:06:%02dZ stdout P ",
    b"\x1b[32m05:06:%02d\x1b[0m ",
    b"web-%d  | ",
    b"title %d ",
    b"> ",
]
LINES = [b"", b'data: {"a": 1}', b'{"a": 1}', b"event: ping", b"data: x", b"b'data: {'", b"[", b"}"]


def prefixed(prefix, number, line):
    return (prefix % (number % 60) if b"%" in prefix else prefix) + line


@patient
@given(st.lists(st.tuples(*map(st.sampled_from, (PREFIXES, LINES, (1, 3)))), max_size=20))
def test_a_known_prefix_comes_off_as_the_forms_would_take_it(runs):
    quick, plain = Unwrapper(), Unwrapper(most_prefixes=0)
    lines = [prefixed(prefix, n * 7, line) for prefix, line, times in runs for n in range(times)]
    assert list(map(quick.unwrap, lines * 2)) == list(map(plain.unwrap, lines * 2))


def docker(**fields):
    def wrap(number, line):
        record = {"log": line.decode() + "\n", "time": f"2026-03-04T05:06:{number % 60:02}Z"}
        return json.dumps(record | fields).encode()

    return wrap


WRAPPERS = [
    *(lambda number, line, prefix=prefix: prefixed(prefix, number, line) for prefix in PREFIXES),
    docker(),
    docker(stream="stderr"),
    docker(request_id="1700000000001"),
    docker(request_id="1700000000002"),
    docker(time='data: {"choices": []}'),
    lambda number, line: docker()(number, prefixed(PREFIXES[1], number, line)),
    lambda number, line: docker()(number, line[:-9]),
]
LOG = b"".join(sse(*chat(*range(12), id=id)) + DONE for id in "ab").splitlines()


def outcome(source):
    records = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            records += map(timeless, streamtap.replay(source, strict=True))
        except streamtap.Error as error:
            records.append(str(error))
    return repr(records), [str(warning.message) for warning in caught]


@patient
@example(docker(request_id="1700000000001"), {16: docker(request_id="1700000000002")})
@given(
    st.sampled_from(WRAPPERS),
    st.dictionaries(st.integers(0, len(LOG)), st.sampled_from(WRAPPERS), max_size=3),
)
def test_a_run_of_events_reads_as_its_lines_do_one_by_one(usual, odd):
    lines = (odd.get(number, usual)(number, line) for number, line in enumerate(LOG))
    log = b"data: [DONE]\n" + b"\n".join(lines) + b"\n"
    # A run lies within one read, and these reads are shorter than any event.
    assert outcome(Trickle(log, len(log))) == outcome(Trickle(log, 40))
