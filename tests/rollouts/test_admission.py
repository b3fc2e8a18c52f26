"""Which choices a sample trains on, and why it leaves the others out."""

import math

import pytest
from msgspec.structs import replace

import streamtap
from streamtap._core.episodes import EpisodeState
from streamtap._core.record import with_episode
from streamtap._rollouts.admission import Admission
from streamtap._rollouts.rollout import rollouts

from .agent import said, system, user
from .scenes import (
    ASIDE,
    HI,
    MORE,
    SERVED,
    UPSTREAM,
    again,
    chat,
    finding,
    generate,
    one,
    reasons,
    request,
    served,
    text_of,
    trained,
    with_choice,
)

NEXT = [HI, said("A"), MORE]
THIRD = [*NEXT, said("B"), MORE]


class TestModels:
    def turns(self):
        return (
            chat(request(HI, model="policy"), "A"),
            chat(request(*NEXT, model="teacher"), "B"),
            chat(request(*THIRD, model="policy"), "C"),
        )

    def test_one_sample_trains_one_model_and_has_the_others_turns_as_context(self):
        teacher, policy = one(*self.turns()).samples()
        assert (teacher.model, [part.trained for part in teacher.segments]) == (
            "teacher",
            [False, True],
        )
        assert (policy.model, [part.trained for part in policy.segments]) == (
            "policy",
            [True, False, True],
        )

    def test_others_can_be_left_out(self):
        records = self.turns()
        assert trained(*records, models=["policy"]) == ["A|C|"]
        assert reasons(*records, models=["policy"]) == ["other_model"]
        assert [s.calls for s in one(*records[:2]).samples(models=iter(["policy"]))] == [
            [records[0].id]
        ]
        assert trained(*records, models=[]) == []

    def test_a_model_with_no_name_is_not_given_the_served_one(self):
        records = served([HI], "A"), generate("Hi", "A", asked={"model": None})
        assert [sample.model for sample in one(*records).samples(models=[None])] == [None]

    @pytest.mark.parametrize("models", ["policy", b"policy", 7, [7]])
    def test_anything_but_a_list_of_names_is_refused(self, models):
        with pytest.raises(streamtap.Error, match=r"^models must be a list of names"):
            one(chat([HI], "A")).samples(models=models)


def test_an_aside_is_context_at_most_and_never_the_end_of_a_sample():
    first, judge = chat([HI], "A"), chat(NEXT, "B", labels=ASIDE)
    assert [sample.calls for sample in one(first, judge).samples()] == [[first.id]]
    assert one(first, judge).left_out() == [streamtap.LeftOut(judge.id, 0, "aside", 2)]
    assert trained(first, judge, chat(THIRD, "C")) == ["A|C|"]


@pytest.mark.parametrize("setting", [{"use_beam_search": True}, {"guided_choice": ["A"]}])
def test_a_reply_that_was_searched_for_or_forced_is_not_sampled(setting):
    assert reasons(chat(request(HI, **setting), "A")) == ["not_sampled"]
    assert reasons(served([HI], "A"), chat(request(HI, **setting), "A", labels=UPSTREAM)) == [
        "not_sampled"
    ]


@pytest.mark.parametrize("finish", [None, "abort", "cancelled", "timeout", "not_finished"])
def test_a_reply_that_may_have_been_aborted_is_left_out_unless_it_is_asked_for(finish):
    record = with_choice(chat([HI], "A"), finish_reason=finish)
    assert (reasons(record), reasons(record, include_aborted=True)) == (["aborted"], [])


@pytest.mark.parametrize("logprobs", [None, [-1.0], [17.25, -1.0], [0.002, -1.0]])
def test_ids_with_no_logprobs_to_trust_can_be_taken_with_nan(logprobs):
    aligned = len(logprobs or ()) == 2  # a stored record may call logits aligned
    logprobs = logprobs and streamtap.Logprobs(logprobs)
    records = (
        with_choice(chat([HI], "A"), logprobs=logprobs, aligned=aligned),
        chat(NEXT, "B", logprob=0.001),
    )
    assert (trained(*records), reasons(*records)) == (["B|"], ["misaligned"])
    (sample,) = one(*records).samples(include_unaligned=True)
    values = [value for value, on in zip(sample.logprobs, sample.loss_mask, strict=True) if on]
    assert all(map(math.isnan, values[:2])) and values[2:] == [0.001, 0.001]
    assert not reasons(*records, include_unaligned=True)


def test_a_choice_with_no_prompt_or_no_tokens_gives_no_sample():
    record, zeros = chat([HI], "A", "B"), streamtap.TokenIds([0, 0])
    assert reasons(with_choice(record, prompt_token_ids=zeros)) == ["prompt_missing"] * 2
    assert reasons(with_choice(record, token_ids=streamtap.TokenIds())) == ["empty"] * 2
    assert reasons(replace(record, findings=(finding("prompt_count_mismatch", 1),))) == [
        "prompt_miscounted"
    ]
    unverified = with_choice(record, verdict="unverified")
    assert reasons(unverified) == ["unverified"] * 2 and not reasons(
        unverified, include_unverified=True
    )


@pytest.mark.parametrize(
    ("spans", "versions"),
    [
        ([("a", 0, 1), ("b", 1, 1), ("c", 1, 3)], ["a", "c", "c"]),
        ([("a", 0, 1), ("b", 2, 3)], [None] * 3),
        ([("a", 0, 2)], [None] * 3),
        ([("a", 0, 4)], [None] * 3),
    ],
)
def test_weight_versions_are_believed_only_if_they_cover_the_reply(spans, versions):
    spans = tuple(streamtap.WeightSpan(*span) for span in spans)
    (sample,) = one(with_choice(chat([HI], "xy", prompt=[1]), weight_versions=spans)).samples()
    assert sample.weight_versions == [None, *versions]


def test_a_branch_that_is_left_out_does_not_take_the_shared_tokens():
    records = chat([HI], "A"), chat(NEXT, "B", finish="abort"), chat(NEXT, "C")
    assert trained(*records) == ["A|C|"] and trained(*records[:2]) == ["A|"]


def test_rollouts_are_in_the_order_in_which_they_began():
    labels = [{"rollout": "z"}, {"rollout": None}, {"rollout": ""}]
    records = [chat([user(str(n))], "A", labels=each) for n, each in enumerate(labels)]
    found = rollouts(records[::-1], [EpisodeState(id="empty", started_at=math.inf)])
    assert [rollout.id for rollout in found] == ["z", records[1].id, "", "empty"]
    assert repr(found[0]) == "Rollout(id='z', calls=1, complete=True)"


class TestTheBranchThatEndsTheEpisode:
    def last(self, *records, **options):
        sample = one(*records)._final_sample(Admission(**options))
        return sample and text_of(sample).replace("<|end|>", "|")

    def test_it_has_all_its_tokens_though_a_fork_came_first(self):
        assert self.last(chat([HI], "A"), chat(NEXT, "B"), chat(NEXT, "C", "D")) == "A|C|"

    def test_links_outweigh_clocks(self):
        drifted = chat([system("New"), *THIRD], "C", started_at=0)
        assert self.last(chat([HI], "A"), chat(NEXT, "B"), drifted) == "C|"

    def test_a_judge_does_not_end_it(self):
        assert self.last(chat([HI], "A"), chat([MORE], "Ten", labels=ASIDE)) == "A|"
        teacher = chat(request(HI, model="teacher"), "A")
        assert self.last(teacher, chat(NEXT, "B", logprob=None), unaligned=True) == "B|"

    def test_a_last_call_that_is_left_out_does_not_pass_it_to_a_helper(self):
        helper = chat([system("Helper"), MORE], "x")
        assert self.last(chat([HI], "z", "A"), helper, chat(NEXT, "B", finish="abort")) == "A|"
        assert self.last(helper, chat([HI], "A", finish="abort")) is None


class TestEpisodes:
    def episode(self, records, status="finished", late=(), **fields):
        calls = frozenset(record.id for record in records)
        state = EpisodeState(id="r", status=status, calls=calls, **fields)
        (rollout,) = rollouts([with_episode(record, state) for record in (*records, *late)])
        return rollout

    def test_a_label_alone_is_no_episode(self):
        rollout = one(chat([HI], "A", labels={"group": "g"}))
        assert (rollout.status, rollout.group, rollout.reward, rollout.rewards) == (
            None,
            None,
            None,
            {},
        )

    def test_a_finished_one_has_its_group_and_rewards(self):
        rewards = {"reward": 0.0, "style": 1.0}
        rollout = self.episode([chat([HI], "A")], group="g", rewards=rewards)
        assert (rollout.status, rollout.group, rollout.reward, rollout.rewards) == (
            "finished",
            "g",
            0.0,
            rewards,
        )
        assert rollout.samples() and rollout.complete and rollout.labels == {"rollout": "r"}

    @pytest.mark.parametrize("status", ["open", "failed"])
    def test_any_other_is_left_out(self, status):
        rollout = self.episode([chat([HI], "A")], status)
        assert not rollout.samples() and rollout.reward is None
        assert [left.reason for left in rollout.left_out()] == [f"episode_{status}"]

    def test_a_call_after_the_end_changes_nothing_before_it(self):
        twin, tail = chat([HI], "A", logprob=-1), chat(THIRD, "C")
        own = [chat([HI], "A"), chat(NEXT, "B")]
        rollout = self.episode(own, late=[twin, tail])
        assert [sample.calls for sample in rollout.samples()] == [[record.id for record in own]]
        assert [left.reason for left in rollout.left_out()] == ["after_end"] * 2
        assert [link.kind for link in rollout.links if link.call == tail.id] == ["extends"]

    def test_the_clients_side_of_a_call_decides_whether_it_was_in_time(self):
        front, source = served([HI], "A"), chat([HI], "A", labels=UPSTREAM)
        assert self.episode([front], late=[source]).samples()
        assert not self.episode([source], late=[front]).samples()
        assert self.episode([source], late=[again(front, SERVED | {"rollout": None})]).samples()
        guard, bare = (
            chat([MORE], "SAFE", labels=UPSTREAM),
            again(front, SERVED | {"rollout": None}),
        )
        assert not self.episode([guard], late=[bare, source]).samples()
        record = chat([HI], "A")
        assert self.episode([again(record)], late=[record]).samples()

    def test_its_twins_are_still_dealt_out_beside_a_later_call(self):
        own = [chat([HI], "A"), chat([HI], "A"), chat(NEXT, "B")]
        assert [link.kind for link in self.episode(own, late=[chat([MORE], "C")]).links][
            2
        ] == "extends"

    def test_only_its_own_lost_calls_make_it_incomplete(self):
        record = chat([HI], "A")
        hole = streamtap.Record(
            id="h", labels={"rollout": "r"}, findings=(finding("record_missing"),)
        )
        assert self.episode([record], late=[hole]).complete
        assert not self.episode([record], "open", late=[hole]).complete
        assert not self.episode([record], late=[hole], running=frozenset("h")).complete
        assert not self.episode([record, hole]).complete
        assert not self.episode([record], missing=frozenset("x")).complete

    def test_of_two_states_the_later_holds(self):
        states = [EpisodeState(id="r", status=status) for status in ("finished", "failed", "open")]
        assert [rollout.status for rollout in rollouts([], states)] == ["failed"]

    def test_one_with_no_calls_is_a_rollout_until_it_is_pruned(self):
        state = EpisodeState(id="e", status="finished", labels={"rollout": "e", "env": "x"})
        (rollout,) = rollouts([], [state, replace(state, id="old", pruned=True)])
        assert (rollout.id, rollout.labels, rollout.records) == ("e", state.labels, [])
        assert rollout._select(Admission()) == ([], []) and not rollout._final_sample(Admission())
