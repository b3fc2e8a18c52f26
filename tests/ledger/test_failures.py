"""Kills, forks, exits, and disks that fill up or stall."""

import importlib.util
import threading
import time
import warnings

import pytest

import streamtap
from tests.corpus import codes
from tests.records import chain, record

from .stores import limited, program, python, write, write_to
from .writer import prompt_of


def test_three_writers_killed_100_times_lose_no_released_call(path):
    released = python("-m", "tests.ledger.writer", path).stdout.splitlines()
    with warnings.catch_warnings(action="ignore"):  # of torn tails
        stored = [record for record in streamtap.read(path) if record.choices]
    names = [f"{record.labels['rollout']} {record.labels['turn']}" for record in stored]
    assert len(released) > 100 and len(names) == len(set(names))
    assert set(released) <= set(names)
    assert all(r.prompt_token_ids == prompt_of(int(r.labels["turn"])) for r in stored)


FULL_DISK = """
import resource, signal
from tests.wire import DONE, chat, sse
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
chunks = [*map(sse, chat(*range(300))), DONE]
ledger = streamtap.Ledger(path, commit_timeout=60)

def call(when):
    assert list(streamtap.tap(chunks, ledger, labels={"when": when})) == chunks

call("before")
unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (1, unlimited[1]))
for _ in range(3):
    call("full")
resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
call("after")
try:
    ledger.close()
except streamtap.Error as error:
    print(ledger.lost, error)
"""


def test_a_full_disk_breaks_no_stream_and_leaves_holes_that_show(path):
    done = program(FULL_DISK, path)
    assert done.stdout.startswith("3 3 records were lost")
    assert done.stderr.count("losing records") == 1
    found = sorted((record.labels["when"], codes(record)) for record in streamtap.read(path))
    assert found == [("after", []), ("before", []), *[("full", ["record_missing"])] * 3]


def test_a_ledger_that_is_never_closed_is_drained_at_exit(path):
    program("ledger = streamtap.Ledger(path, commit_timeout=0)\n"
            "for call in list(chain(200)): ledger.write(call)", path)  # fmt: skip
    assert [record.status for record in streamtap.read(path)] == ["complete"] * 200


FORKS = """
import multiprocessing
ledger = streamtap.Ledger(path, commit_timeout=0)

def work(name):
    for call in chain(20, step=100, rollout=name):
        ledger.write(call)

work("before")
children = [multiprocessing.get_context("fork").Process(target=work, args=[n]) for n in "ab"]
for child in children:
    child.start()
work("beside")
ledger.close()
for child in children:
    child.join()
"""


def test_forked_children_write_through_their_parents_ledger(path):
    program(FORKS, path)
    found = {
        r.id: [link.kind for link in r.links] for r in streamtap.rollouts(streamtap.read(path))
    }
    assert found == dict.fromkeys(["before", "a", "b", "beside"], ["root"] + ["extends"] * 19)


class StalledSink:
    def __init__(self):
        self.stored, self.gate = {}, threading.Event()

    def write(self, marks, records):
        self.gate.wait()
        self.stored = {r.id: r for r in marks} | self.stored | {r.id: r for r in records}

    def read(self, rollout=None):
        return list(self.stored.values())

    def close(self):
        pass


class Clock:
    """Only the writer's clock jumps: an event loop in another thread would sleep for that long."""

    ahead = 0

    def __call__(self):
        return time.monotonic() + self.ahead


def test_the_queue_before_a_stalled_disk_is_bounded_and_what_it_drops_shows():
    sink, clock = StalledSink(), Clock()
    ledger = streamtap.Ledger(limited(sink, queue_bytes=5000, clock=clock), commit_timeout=0)
    for call in chain(20):
        ledger.write(call)
        clock.ahead += 60
    sink.gate.set()
    while not sink.stored:
        time.sleep(0.01)
    with pytest.raises(streamtap.Error, match="behind"):
        ledger.close()
    holes = [record for record in streamtap.read(sink) if not record.choices]
    assert len(sink.stored) == 20 and 10 < len(holes) == ledger.lost < 20


def test_close_gives_up_on_a_disk_that_never_answers():
    ledger = streamtap.Ledger(limited(sink := StalledSink(), stall_seconds=0.05), commit_timeout=0)
    ledger.write(*chain(1))
    with pytest.raises(streamtap.Error, match=r"1 record was lost.*did not answer"):
        ledger.close()
    sink.gate.set()


class SlowSink(StalledSink):
    """It never stops, and takes its time over each record."""

    def write(self, marks, records):
        time.sleep(0.02 * len(records))
        self.stored |= {record.id: record for record in records}


def test_a_slow_sink_loses_nothing_however_long_the_queue_and_the_close():
    store = limited(sink := SlowSink(), queue_bytes=5000, stall_seconds=1.0)
    records = [record([1], [2]) for _ in range(90)]
    with streamtap.Ledger(store, commit_timeout=0) as ledger:
        write_to(ledger, records)
        assert ledger.stats().queued_bytes > 5000
    assert sink.read() == records


def test_a_burst_far_beyond_the_queues_bound_is_kept_on_a_healthy_disk(path):
    write(limited(path, queue_bytes=1), records := list(chain(50)), commit_timeout=0)
    assert list(streamtap.read(path)) == records


def test_a_quiet_spell_is_no_stall():
    records, sink, clock = list(chain(4)), StalledSink(), Clock()
    with streamtap.Ledger(limited(sink, queue_bytes=1, clock=clock), commit_timeout=0) as ledger:
        sink.gate.set()
        ledger.write(records[0])  # the writer starts with its first record
        ledger._flush().wait_stored()
        sink.gate.clear()
        for seconds, call in zip((3600, 3602, 3604), records[1:], strict=True):
            clock.ahead = seconds
            ledger.write(call)
        sink.gate.set()
    assert sink.stored == {call.id: call for call in records}


def test_a_process_that_was_suspended_has_not_stalled():
    call, sink, clock = record([1], [2]), StalledSink(), Clock()
    with streamtap.Ledger(limited(sink, clock=clock), commit_timeout=0) as ledger:
        ledger.write(call)
        clock.ahead = 3600
        threading.Timer(0.3, sink.gate.set).start()
        ledger._flush().wait_stored()
    assert sink.read() == [call]


GEVENT = """
streamtap.Ledger, streamtap.tap
import gevent.monkey
gevent.monkey.patch_all()
with streamtap.Ledger(path, commit_timeout=60, strict=True) as ledger:
    gevent.joinall([gevent.spawn(ledger.write, call) for call in chain(5)], raise_error=True)
    gevent.sleep(0.2)
    ledger.write(record([1], [2]))
"""


def test_gevent_may_patch_after_the_import(path):
    if importlib.util.find_spec("gevent") is None:
        pytest.skip("gevent is not installed")
    program(GEVENT, path)
    assert [call.status for call in streamtap.read(path)] == ["complete"] * 6


def test_writing_resumes_after_a_read_only_spell(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(30, "Read-only file system")

    first, second = chain(2)
    ledger = streamtap.Ledger(tmp_path, commit_timeout=60)
    with monkeypatch.context() as patch:
        patch.setattr("os.write", refuse)
        ledger.write(first)
    ledger.write(second)
    with pytest.raises(streamtap.Error, match="Read-only"):
        ledger.close()
    assert [codes(record) for record in streamtap.read(tmp_path)] == [[], ["record_missing"]]


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class FullSink(StalledSink):
    is_full = True

    def write(self, marks, records):
        if self.is_full:
            raise OSError(28, "No space left on device")
        self.stored |= {r.id: r for r in (*marks, *records)}


def test_the_mark_of_a_lost_call_is_stored_when_a_sink_is_back_with_no_call_to_prompt_it():
    ledger = streamtap.Ledger(sink := FullSink(), commit_timeout=60)
    ledger.write(record([1], [2]))
    time.sleep(0.15)  # the first retry fails too
    sink.is_full = False
    wait_for(sink.read)
    assert [codes(hole) for hole in sink.read()] == [["record_missing"]]
    with pytest.raises(streamtap.Error, match="1 record was lost"):
        ledger.close()


OWED = """
import resource, signal, time
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
ledger = streamtap.Ledger(path, commit_timeout=60)
ledger.write(record([1], [2]))
unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (1, unlimited[1]))
ledger.write(record([1], [3]))
resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)
while len(list(streamtap.read(path))) < 2:
    time.sleep(0.05)
os._exit(0)
"""


def test_and_when_a_disk_is_back(path):
    program(OWED, path)
    assert [codes(call) for call in streamtap.read(path)] == [[], ["record_missing"]]
