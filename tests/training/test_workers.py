import os
import socket
import sys
import threading
from concurrent.futures import Executor, Future, ThreadPoolExecutor

import pytest

import streamtap
from streamtap._core import workers
from streamtap._core.workers import open_executor, ordered_map


class Manual(Executor):
    """Runs only the first task, and keeps every future."""

    def __init__(self):
        self.futures = []

    def submit(self, fn, /, *args):
        self.futures.append(Future())
        if len(self.futures) == 1:
            self.futures[0].set_result(fn(*args))
        return self.futures[-1]


def test_results_come_in_the_order_of_the_tasks():
    second_done = threading.Event()

    def work(number):
        if number == 0:
            assert second_done.wait(30)
        second_done.set()
        return number * 2

    with ThreadPoolExecutor(2) as pool:
        assert list(ordered_map(work, range(20), pool)) == list(range(0, 40, 2))


def test_only_a_few_tasks_run_ahead_and_closing_cancels_them():
    executor = Manual()
    results = ordered_map(str, range(100_000), executor)
    assert next(results) == "0"
    assert 1 < len(executor.futures) <= 2 * os.cpu_count() + 1
    results.close()
    assert all(future.cancelled() for future in executor.futures[1:])


def test_the_error_of_a_task_is_raised_as_it_is():
    with ThreadPoolExecutor(2) as pool, pytest.raises(ValueError, match="'x'"):
        list(ordered_map(int, ["1", "x"], pool))


def test_a_process_that_dies_is_a_clear_error():
    with pytest.raises(streamtap.Error, match="worker died"), open_executor(2) as pool:
        list(ordered_map(os._exit, [1], pool))


def test_what_is_not_an_executor_is_refused():
    with pytest.raises(streamtap.Error, match="Executor, not 4"):
        list(ordered_map(str, [1], 4))


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(streamtap.Error, match="`dask` extra"), open_executor(1, "127.0.0.1:0"):
        pass


def test_a_scheduler_that_does_not_answer_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(workers, "_CONNECT_SECONDS", 0.3)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(streamtap.Error, match="No Dask scheduler"), open_executor(1, address):
            pass
