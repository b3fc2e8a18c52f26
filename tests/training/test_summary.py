"""What audit and export count, warn of and exit with."""

import json

import pytest
from msgspec.structs import replace

import streamtap
from streamtap._training.advice import WARNINGS
from tests.ledger.stores import write

from .calls import call, captured, exported, main


def test_models_are_counted_and_can_be_chosen(path, capsys):
    write(path, [call([1], [2, 3], model="policy"), call([4], [5], model="judge")])
    summary = streamtap.audit(path)
    assert (summary.models, summary.warnings) == ({"policy": 2, "judge": 1}, {"several_models": 2})
    (row,), chosen = exported(path, models=["policy"])
    assert (row["model"], chosen.left_out, chosen.warnings) == ("policy", {"other_model": 1}, {})
    assert chosen == streamtap.audit(path, models=iter(["policy"]))
    assert chosen.models == summary.models
    assert len(main(capsys, "export", path, "--model", "*").lines) == 2
    assert len(main(capsys, "export", path, "--model", "policy", "--model", "judge").lines) == 2
    assert "the ledger has policy, judge" in main(capsys, "export", path, "--model", "polcy").err


def test_a_judge_beside_a_policy_with_no_name_is_a_second_model(tmp_path):
    write(tmp_path, [call([1], [2], model=None), call([4], [5], model="judge")])
    assert streamtap.audit(tmp_path).warnings == {"several_models": 2}
    with pytest.raises(streamtap.Error, match="'judge', one with no name"):
        streamtap.rows(streamtap.rollouts(tmp_path))


def test_a_judge_that_is_set_aside_causes_no_warning(tmp_path):
    with streamtap.aside():
        judge = call([4], [5], model="judge", request={"temperature": 0.2, "top_p": 0.5})
    write(tmp_path, [call([1], [2], rollout="r"), judge])
    assert streamtap.audit(tmp_path).warnings == {}


def served_without_ids():
    choice = {"index": 0, "message": {"content": "Hi"}, "finish_reason": "stop"}
    body = {"id": "c", "object": "chat.completion", "choices": [choice]}
    return captured(body, exchange="1", side="served")


CAUSES = {
    "unlabelled_calls": lambda: [call([1], [2], rollout="r"), call([3], [4])],
    "duplicate_calls": lambda: [call([1], [2], id="same") for _ in range(2)],
    "filtered_sampling": lambda: [
        replace(call([1], [2], request={"top_p": 0.9}), logprobs_mode="processed")
    ],
    "no_upstream": lambda: [served_without_ids()],
}


@pytest.mark.parametrize("code", CAUSES)
def test_each_warning_is_printed_with_its_remedy(tmp_path, capsys, code):
    write(tmp_path, CAUSES[code]())
    assert streamtap.audit(tmp_path).warnings == {code: 1}
    audit, export = (main(capsys, command, tmp_path) for command in ("audit", "export"))
    for printed in (audit.out, export.err, main(capsys, "audit", "--json", tmp_path).err):
        assert code in printed and WARNINGS[code] in printed


def test_settings_that_change_nothing_cause_no_warning(tmp_path):
    idle = {"temperature": 1, "top_p": 1, "top_k": -1, "max_tokens": 5}
    write(tmp_path, [call([1], [2], request=idle), call([3], [4], request={"temperature": 0})])
    assert streamtap.audit(tmp_path).warnings == {}


def test_ids_with_no_logprobs_are_taken_only_on_request_and_get_nan(path, capsys):
    write(path, [call([1], [2], logprobs=None), call([1, 2], [8])])
    assert streamtap.audit(path).left_out == {"misaligned": 1}
    assert streamtap.audit(path, include_unaligned=True).trainable_share == 1
    (line,) = main(capsys, "export", path, "--include-unaligned").lines
    assert '"loss_mask":[0,1,1],"logprobs":[0.0,NaN,-1.0]' in line


def test_what_came_of_supply_is_counted(tmp_path):
    outcomes = ["supplied", "ignored", "supplied", None]
    write(tmp_path, [replace(call([n], [n]), supply=it) for n, it in enumerate(outcomes, 1)])
    assert streamtap.audit(tmp_path).supply == {"supplied": 2, "ignored": 1}


def test_episodes_are_counted_by_status_with_the_rewards_of_the_finished(path, capsys):
    with streamtap.Ledger(path) as ledger:
        for reward in (1, 0, None):
            with ledger.episode() as episode:
                ledger.write(call([1], [2]))
                if reward is not None:
                    episode.reward(reward)
                    episode.reward(4 * reward, name="style")
        (failed := ledger.episode()).reward(9)
        failed.finish(failed=True)
        ledger.write(call([1], [2], rollout=ledger.episode().id))
        ledger.write(call([1], [2], rollout="only labelled"))
    summary = streamtap.audit(path)
    assert (summary.rollouts, summary.episodes) == (6, {"finished": 3, "failed": 1, "open": 1})
    assert summary.left_out == {"episode_open": 1}
    assert summary.rewards == {
        "reward": {"count": 2, "mean": 0.5, "min": 0, "max": 1},
        "style": {"count": 2, "mean": 2, "min": 0, "max": 4},
    }
    printed = main(capsys, "audit", path).out
    assert "3  finished" in printed and "reward: mean 0.5, from 0 to 1" in printed
    assert json.loads(main(capsys, "audit", "--json", path).out)["episodes"] == summary.episodes


@pytest.mark.parametrize(("least", "status"), [(0, 0), (0.75, 0), (0.76, 1)])
def test_min_trainable(tmp_path, capsys, least, status):
    write(tmp_path, [call([1], [2, 3, 4]), call([5], [6], finish_reason="abort")])
    done = main(capsys, "audit", tmp_path, "--json", "--min-trainable", least)
    assert (done.status, json.loads(done.out)["trainable_share"]) == (status, 0.75)
    assert ("only 3 of 4 tokens" in done.err) == bool(status)


def test_a_run_that_sampled_nothing_does_not_pass_min_trainable(tmp_path, capsys):
    write(tmp_path, [served_without_ids()])
    assert main(capsys, "audit", tmp_path, "--min-trainable", 0.1).status == 1


@pytest.mark.parametrize("share", ["90", "nan", "-0.1", "most"])
def test_min_trainable_takes_only_a_share(tmp_path, capsys, share):
    with pytest.raises(SystemExit, match="2"):
        main(capsys, "audit", tmp_path, f"--min-trainable={share}")
    assert "from 0 to 1" in capsys.readouterr().err
