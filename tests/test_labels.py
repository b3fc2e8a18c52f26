import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import anyio
import pytest

import streamtap

# Python warns of a fork beside the threads that other tests have left.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
FORK = multiprocessing.get_context("fork")


def rollout_here():
    return streamtap.Capture().close().labels.get("rollout")


def test_an_executors_worker_does_not_keep_the_labels_of_its_first_task():
    with ProcessPoolExecutor(1, FORK) as pool, streamtap.labels(rollout="A"):
        assert pool.submit(rollout_here).result() is None


def test_a_pools_worker_does_not_keep_the_labels_under_which_it_was_made():
    with streamtap.labels(rollout="A"), FORK.Pool(1) as pool:
        assert pool.apply(rollout_here) is None


def test_a_plain_child_process_keeps_the_labels():
    with streamtap.labels(rollout="A"):
        child = FORK.Process(target=lambda: sys.exit(rollout_here() != "A"))
        child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("make", [ThreadPoolExecutor, lambda n: ProcessPoolExecutor(n, FORK)])
def test_bind_carries_labels_into_a_pool_for_one_task(make):
    with make(1) as pool:
        for name in "AB":
            with streamtap.labels(rollout=name):
                bound = streamtap.bind(rollout_here)
            assert pool.submit(bound).result() == name
        assert pool.submit(rollout_here).result() is None


def test_bind_holds_the_labels_while_a_coroutine_runs():
    async def later():
        await anyio.sleep(0)
        return rollout_here()

    with streamtap.labels(rollout="A"):
        bound = streamtap.bind(later)
    with streamtap.labels(rollout="B"):
        assert anyio.run(bound) == "A"


def test_bind_refuses_what_cannot_be_called():
    with pytest.raises(streamtap.Error, match="bind takes a function, not int"):
        streamtap.bind(1)
