"""The soak, with each fault once. `make soak` is the long one."""

import asyncio
import sys

import pytest

from .runs import soak


@pytest.mark.skipif(sys.platform != "linux", reason="it fills a disk with prlimit")
def test_each_episode_comes_once_and_is_what_its_agent_received_or_is_dropped(path):
    run = soak(path, seed=1, rounds=4, round_size=32, trouble_share=0.05, prune_every=4)
    figures, wrongs = asyncio.run(asyncio.wait_for(run, 300))
    assert not wrongs
    assert figures["episodes"]["yielded"] and figures["prunes"] and figures["engine"]["abort"]
