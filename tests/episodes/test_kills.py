import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import streamtap

KILLS = os.environ.get("STREAMTAP_TEST_KILLS", "15")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
@pytest.mark.filterwarnings("ignore:.*(torn tail|damaged line)")
def test_each_episode_is_trained_on_once_whoever_is_killed(path):
    command = [sys.executable, "-m", "tests.episodes.killing", str(path), KILLS, "0"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    cursor, seen = json.loads(path.with_name("checkpoint").read_text())
    trained = [episode for rollouts, _ in seen for episode in rollouts]
    dropped = [pair for _, reasons in seen for pair in reasons.items()]
    assert set(Counter([*trained, *(episode for episode, _ in dropped)]).values()) == {1}
    assert set(path.with_name("ended").read_text().split()) <= set(trained)
    assert {reason for _, reason in dropped} <= {"episode_abandoned"}
    streamtap.prune(path, before=cursor)
    assert {rollout.id: rollout.status for rollout in streamtap.rollouts(path)} == {
        episode: "open" for episode, _ in dropped
    }
