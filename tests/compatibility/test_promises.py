import json
import shutil
from pathlib import Path

import pytest

import streamtap
from streamtap.testing import StubEngine
from tests.corpus import CASES, assert_as_expected, capture
from tests.episodes.playing import groups, reasons, trained
from tests.messages.apis import Model, Results, User, chat, record_of, stored, tool_loop

from .surface import promised, surface

V1 = Path(__file__).with_name("v1")
V1_EPISODES = Path(__file__).with_name("v1-episodes")
V1_MESSAGES = Path(__file__).with_name("v1-messages")
TURNS = [f"vllm-conv-drifts-turn{number}" for number in (1, 2, 3)]


def test_nothing_public_has_gone_away():
    assert sorted(promised() - surface()) == []


def test_nothing_has_become_public_by_accident():
    assert sorted(surface() - promised()) == [], "run `python -m tests.compatibility.surface`"


@pytest.fixture(params=["runs", "runs.db"])
def frozen(request, tmp_path):
    shutil.copytree(V1, tmp_path / "v1")
    return tmp_path / "v1" / request.param


def by_name(path):
    return {record.labels["name"]: record for record in streamtap.read(path)}


@pytest.mark.filterwarnings("error")
def test_a_version_1_ledger_opens_whole(frozen):
    records = by_name(frozen)
    assert list(records) == json.loads((V1 / "names.json").read_text())
    for name in records.keys() & CASES.keys():
        assert_as_expected(records[name], CASES[name])
    assert records["long-5"].prompt_token_ids == list(range(1000))
    assert [finding.code for finding in records["hole"].findings] == ["record_missing"]
    (odd,) = records["odd"].choices
    assert repr((odd.token_ids, odd.logprobs)) == "([2147483647, 0, 1], [nan, -inf, -0.1])"
    assert (odd.text, odd.extras[0].data) == ("\ud83e", {"$big": 2**80, "pair": (1, 2)})
    ((record, request, body),) = streamtap.read_raw(frozen)
    case = CASES[record.labels["name"]]
    assert (json.loads(request), body) == (case.request, case.body)


def test_a_version_1_ledger_takes_new_calls_that_link_to_its_old_ones(frozen):
    case = CASES[TURNS[2]]
    with streamtap.Ledger(frozen) as ledger:
        ledger.write(capture(case.body, request=case.request, labels={"rollout": "drifts"}))
    (rollout,) = streamtap.rollouts(streamtap.read(frozen, rollout="drifts"))
    assert [link.kind for link in rollout.links] == ["root", "drifted", "drifted"]


@pytest.fixture(params=["runs", "runs.db"])
def with_episodes(request, tmp_path):
    """A frozen ledger, and two cursors that were saved on it: before its prune, and at it."""
    shutil.copytree(V1_EPISODES, tmp_path / "v1")
    cursors = json.loads((V1_EPISODES / "cursors.json").read_text())
    return tmp_path / "v1" / request.param, *cursors[request.param]


@pytest.mark.filterwarnings("error")
def test_a_version_1_ledger_with_episodes_opens_whole(with_episodes):
    found = {
        one.id: (one.status, one.group, one.rewards, one.complete, trained(one), reasons(one))
        for one in streamtap.rollouts(with_episodes[0])
    }
    rewards = {"reward": 0.5, "format": -1.0, "reward@turn-2": 0.25}
    assert found == {
        "half": ("finished", "a", rewards, True, [11, 12], ["after_end"]),
        "open": ("open", "a", {"reward": 1.0}, True, [], ["episode_open"]),
        "failed": ("failed", "b", {}, True, [], ["episode_failed"]),
        "disputed": ("failed", "b", {}, True, [], ["episode_failed"]),
        "empty": ("finished", None, {}, True, [], []),
        "labelled": (None, None, {}, True, [17], []),
    }


def test_its_saved_cursors_go_on_from_where_they_stood(with_episodes):
    path, too_old, cursor = with_episodes
    with pytest.raises(streamtap.Error, match="older than a prune"):
        streamtap.follow(path, after=too_old)
    with streamtap.Ledger(path) as ledger:
        for name in ("open", "pruned-1"):
            ledger.episode(rollout=name).finish()
    found = groups(path, group_size=2, after=cursor)
    assert {group.id: ([one.id for one in group.rollouts], group.dropped) for group in found} == {
        "a": (["half", "open"], {}),
        "b": ([], {"failed": "episode_failed", "disputed": "episode_failed"}),
        "empty": ([], {"empty": "no_tokens"}),
    }
    assert streamtap.prune(path, before=found[-1].cursor) == 5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["runs", "runs.db"])
def test_a_version_1_ledger_with_messages_opens_whole_and_goes_on(tmp_path, name):
    path = shutil.copytree(V1_MESSAGES, tmp_path / "v1") / name
    cursor = json.loads((V1_MESSAGES / "cursors.json").read_text())[name]
    second, served = groups(path, after=cursor)
    assert second.dropped == {"second": "no_tokens"}
    assert StubEngine.decode(trained(served.rollouts[0])).startswith("Hello")
    assert [(one.id, one.status, one.train) for one in streamtap.rollouts(path)] == [
        ("first", "finished", True),
        ("evaluation", "finished", False),
        ("retried", "failed", True),
        ("second", "finished", True),
        ("served", "finished", True),
    ]
    task = User("Look", "AAAA")
    rows = streamtap.rows(streamtap.rollouts(path)[:-1], shape="messages")
    assert [row["messages"] for row in rows] == [tool_loop(["again"] * 2, task=task)[1]] * 2

    turns = [task, Model("Step 0.", calls=(("c0", {"path": "0.txt"}),)), Results((("c0", "new"),))]
    stored(path, [record_of(*chat("Be brief.", turns, Model("Done."), "new"), "first")])
    (rollout,) = streamtap.rollouts(streamtap.read(path, rollout="first"))
    assert rollout.links[-1].parent == rollout.records[0].id
