"""A second recording of a call is the same call."""

import json

import pytest
from msgspec.structs import replace

import streamtap
from streamtap._core.episodes import EpisodeState
from streamtap._rollouts import is_random, mark_repeats
from streamtap._rollouts.rollout import rollouts

from .agent import said
from .scenes import (
    ASIDE,
    END,
    HI,
    MORE,
    SERVED,
    UPSTREAM,
    again,
    chat,
    finding,
    generate,
    one,
    picture,
    reasons,
    request,
    served,
    trained,
    with_choice,
)

BARE = {"rollout": None}
OUTER, FROM_OUTER = SERVED | {"exchange": "0"}, UPSTREAM | {"exchange": "0"}


def copies(*records):
    return [call.copies for rollout in streamtap.rollouts(records) for call in rollout._calls]


def cut(record, text, size):
    ids = record.choices[0].token_ids
    return with_choice(record, text=text, token_ids=ids and ids[:size], verdict="partial")


def test_a_log_that_is_replayed_twice():
    choice = {"text": "A", "token_ids": [2], "prompt_token_ids": [1], "finish_reason": "stop"}
    log = json.dumps({"id": "c1", "choices": [choice]}).encode()
    assert copies(*streamtap.replay(log), *streamtap.replay(log), *streamtap.replay(log)) == [2]


def test_a_record_that_is_given_twice_or_with_its_begin_mark():
    record = chat([HI], "A")
    mark = streamtap.Record(
        id=record.id, labels=record.labels, findings=(finding("record_missing"),)
    )
    for records in ((record, record), (mark, record), (record, mark)):
        assert one(*records).complete and one(*records).records == [record]
    assert not one(mark).complete


@pytest.mark.parametrize("given", ["runs/", 7, [{"id": "a"}]])
def test_what_is_not_records_is_refused(given):
    with pytest.raises(streamtap.Error, match=r"^Expected records.* (str|int|dict)$"):
        rollouts(given)


@pytest.mark.parametrize(
    "lacks",
    [
        {"token_ids": None, "logprobs": None, "verdict": "absent", "aligned": False},
        {"logprobs": None, "aligned": False},
        {"prompt_token_ids": None},
        {"weight_versions": None},
        {"verdict": "unverified"},
    ],
)
def test_the_fullest_recording_is_used(lacks):
    full = chat([HI], "A", version="7")
    lean = again(with_choice(full, **lacks), {"env": "e"}, started_at=0)
    lean = replace(lean, prompt_token_ids=lean.choices[0].prompt_token_ids)
    for other in (lean, replace(lean, labels=lean.labels | SERVED)):
        rollout = one(full, other)
        assert [sample.weight_versions[-1] for sample in rollout.samples()] == ["7"]
        assert rollout.labels == {"rollout": "r", "env": "e"} and not rollout.left_out()


def test_the_recording_with_the_request_is_used():
    record = chat([HI], "A")
    assert one(again(record, conversation=None, started_at=0), record).records == [record]


def test_a_server_that_numbers_its_responses_does_not_make_calls_one():
    first = chat([HI], "A", id="1", prompt=[1], version="1")
    same = {"id": "1", "prompt": [1]}
    for other in (
        chat([HI], "B", **same),
        chat([HI], "A", "A", **same),
        chat([HI], "A", **same, ids=[5]),
        chat([HI], "A", **same, logprob=-1),
        chat([HI], "A", **same, version="2"),
        chat([HI], "A", **same, status="truncated"),
        chat([HI], "A", id="1", prompt=[2]),
        chat([HI], "A", id="2", prompt=[1]),
        chat([MORE], "A", **same),
        chat(request(HI, model="other"), "A", **same),
        chat([HI], "A", **same, labels={"rollout": "s"}),
        served([HI], "B", id="1", labels=None),
        served([HI], said("A", reasoning="hm"), id="1", labels=None),
        served([HI], "A", "A", id="1", labels=None),
    ):
        assert copies(first, other) == [0, 0]
    shown = (
        generate([1], "A", labels=None, asked={"image_data": d}, response_id="1") for d in "xy"
    )
    assert copies(*shown) == [0, 0]


def test_with_no_response_id_only_the_same_log_or_connection_shows_a_copy():
    record = chat([HI], "A", response_id=None)
    assert copies(again(record, source="a:1"), again(record, source="a:1")) == [1]
    assert copies(record, again(record, SERVED)) == [1]
    assert sorted(copies(record, again(record), again(record, SERVED))) == [0, 1]
    for twins in ([record, again(record)], [again(record, source=place) for place in "ab"]):
        assert copies(*twins) == [0, 0] and one(*twins)._lookalikes == 1
    others = chat([HI], "A", response_id=None, logprob=-1), chat([HI], "A"), chat([HI], "A")
    assert one(record, *others)._lookalikes == 0


class TestTiers:
    def test_two_tapped_servers(self):
        inner = chat([HI], "A", labels=SERVED | BARE)
        rollout = one(outer := again(inner, OUTER), inner)
        assert [sample.calls for sample in rollout.samples()] == [[outer.id]]
        assert copies(outer, inner) == [1]

    def test_a_tier_that_replaces_the_response_id_can_only_be_suspected(self):
        outer = chat([HI], "A", labels=OUTER, started_at=1, ended_at=4)
        for start, suspected in [(2, 1), (4, 0)]:
            rollout = one(outer, chat([HI], "A", labels=SERVED, started_at=start))
            assert (len(rollout.samples()), rollout._lookalikes) == (2, suspected)

    def test_a_relay_with_both_sides_tapped_is_no_duplicate(self):
        record = chat([HI], "A", labels=UPSTREAM)
        assert copies(record, again(record, SERVED)) == [0]

    def test_the_outer_request_links_and_the_inner_one_has_the_settings(self):
        engine = chat(request(MORE, temperature=0.1), "A", labels=UPSTREAM, started_at=1)
        between = chat(request(MORE, temperature=0.5), "A").conversation
        hop = {"conversation": between, "sampling": {"temperature": 0.5}}
        outer = again(engine, OUTER, conversation=chat([HI], "A").conversation, started_at=9)
        records = engine, again(engine, SERVED, **hop), again(engine, FROM_OUTER, **hop), outer
        rollout = one(*records)
        assert [(r.id, r.sampling) for r in rollout.records] == [(outer.id, {"temperature": 0.1})]
        assert copies(*records) == [2] and not rollout.left_out(include_raw_logprobs=True)

    def test_a_clients_copy_of_a_converted_reply_gives_it_the_label(self):
        front = served([HI], "A", labels=SERVED | BARE)
        records = front, chat([HI], "A", labels=UPSTREAM | BARE), again(front)
        assert (one(*records).id, trained(*records), reasons(*records)) == ("r", ["A|"], [])

    def test_a_copy_that_is_an_aside_makes_the_call_one(self):
        front = chat([HI], "A", labels=SERVED | BARE)
        assert reasons(front, again(front, ASIDE)) == ["aside"]

    def test_a_guard_behind_a_tapped_server_is_not_served_either(self):
        verdict = chat([MORE], "UNSAFE", labels=SERVED)
        records = served([HI], "Sorry.", labels=OUTER), again(verdict, FROM_OUTER), verdict
        assert reasons(*records) == ["absent", "not_served"] and copies(*records) == [1]

    def test_a_relay_in_front_of_a_converter(self):
        inner = served([HI], "A")
        tiers = again(inner, OUTER), again(inner, FROM_OUTER), inner
        rival = chat([HI], "A", labels=FROM_OUTER, logprob=-1)
        records = *tiers, rival, generate("Hi", f"A{END}")
        assert [sample.logprobs[-1] for sample in one(*records).samples()] == [-0.5]
        assert reasons(*records) == ["not_served"] and one(*tiers)._calls[0].no_upstream

    def test_a_converter_in_front_of_a_server_with_no_upstream_side(self):
        inner = served([HI], "A")
        rollout = one(served([HI], "A", labels=OUTER), again(inner, FROM_OUTER), inner)
        assert rollout._calls[0].no_upstream

    def test_ids_with_no_text_are_not_guessed_across_tiers(self):
        inner = served([HI], "A")
        assert not trained(again(inner, OUTER), inner, generate("Safe?", "Yes", labels=FROM_OUTER))

    def test_a_cached_reply_is_trained_once_and_leaves_no_other_call_as_the_only_one(self):
        cached = generate("Hi", "A")
        second = served([HI], "A", labels=OUTER), again(cached, FROM_OUTER)
        records = served([HI], "A", started_at=0), cached, *second
        assert trained(*records, generate("Safe?", "Yes", labels=FROM_OUTER)) == ["A"]

    def test_exchanges_that_are_each_others_upstream_lose_no_call(self):
        a, b = chat([HI], "A", labels=SERVED), chat([HI], "B", labels=OUTER)
        rollout = one(a, b, again(a, FROM_OUTER), again(b, UPSTREAM))
        assert len(rollout.samples()) + len(rollout.left_out()) == 2

    def test_a_client_whose_stream_broke_did_not_get_the_reply(self):
        for front in (chat([HI], "Hello", labels=SERVED), served([HI], "Hello")):
            part = again(cut(front, "He", 1), status="truncated")
            assert reasons(front, part) == ["not_served"]
            other = again(cut(front, "Ho", 1), status="truncated")
            assert copies(front, other) == [0, 0]

    def test_a_broken_stream_is_no_copy_within_one_exchange_or_between_two_clients(self):
        whole = chat([HI], "Hello")
        assert trained(whole, again(cut(whole, "He", 1), status="truncated")) == ["Hello|"]
        part = again(cut(whole, "He", 1), SERVED, status="truncated")
        assert reasons(part, again(whole, UPSTREAM)) == ["aborted"]

    def test_the_clients_part_may_hold_more_than_the_servers_whole(self):
        part = again(cut(record := chat([HI], "Hello"), "He", 1), status="truncated")
        assert copies(served([HI], "Hello", id=record.response_id), part) == [1]

    def test_copies_of_a_text_prompt_are_known_by_their_side_or_their_lack_of_ids(self):
        front = served({"prompt": "Hi"}, "A", labels=None)
        assert copies(front, again(front)) == [1]
        engine = chat({"prompt": "Hi"}, "A", prompt=[1], labels=SERVED, id=front.response_id)
        assert copies(front, engine) == [1]

    def test_a_broken_stream_of_other_tokens_is_another_call(self):
        front = chat([HI], "Hello", labels=SERVED, id="1")
        for other in (chat([HI], "He", ids=[5], id="1"), chat([HI], "Hello", prompt=[1], id="1")):
            assert trained(front, again(cut(other, "He", 1), status="truncated")) == ["Hello|"]

    def test_nor_did_one_that_had_left_any_tier(self):
        inner = chat([HI], "A", labels=SERVED)
        left = again(inner, OUTER | BARE, findings=(finding("client_left"),))
        assert reasons(inner, left) == ["not_served"]

    def test_a_proxy_may_rewrite_the_request(self):
        inner = chat([picture("QQ==")], "A", labels=SERVED, prompt=[1])
        assert copies(inner, again(inner, conversation=chat([HI], "A").conversation)) == [1]


class TestOneCallInTwoRollouts:
    def pair(self):
        return (first := chat([HI], "A")), again(first, {"rollout": "s"})

    def test_it_is_trained_in_the_first_and_is_context_in_the_other(self):
        records = *self.pair(), chat([HI, said("A"), MORE], "B", labels={"rollout": "s"})
        assert (trained(*records), reasons(*records)) == (["A|", "B|"], ["duplicate"])
        assert copies(*records) == [0, 1, 0]

    @pytest.mark.parametrize(
        ("states", "owner"),
        [
            ({"s": "finished"}, "s"),
            ({"r": "failed"}, "s"),
            ({"r": "finished", "s": "finished"}, "r"),
        ],
    )
    def test_a_finished_episode_has_the_best_claim(self, states, owner):
        records = self.pair()
        calls = frozenset(record.id for record in records)
        episodes = [EpisodeState(id=id, status=s, calls=calls) for id, s in states.items()]
        assert [r.id for r in rollouts(records, episodes) if r.samples()] == [owner]

    def test_a_labelled_rollout_has_a_better_claim_than_unlabelled_calls(self):
        first, second = self.pair()
        found = rollouts([again(first, BARE, started_at=0), first, second])
        assert [rollout.id for rollout in found if rollout.samples()] == ["r"]

    def test_a_reply_that_only_one_of_them_got_is_that_ones(self):
        first, second = self.pair()
        assert trained(
            again(first, SERVED, findings=(finding("client_left"),), started_at=0), second
        )

    def test_other_tokens_under_one_id_are_two_calls(self):
        first = chat([HI], "A")
        other = chat([HI], "B", id=first.response_id, labels={"rollout": "s"})
        assert trained(first, other, again(other, {"rollout": "t"})) == ["A|", "B|"]

    @pytest.mark.parametrize(("status", "left_out"), [("finished", ["duplicate"]), ("failed", [])])
    def test_of_episodes_that_are_read_one_at_a_time_the_first_has_it(self, status, left_out):
        first, second = self.pair()
        earlier = rollouts(
            [first], [EpisodeState(id="r", status=status, calls=frozenset([first.id]))]
        )
        mark_repeats(later := one(second), earlier)
        mark_repeats(later, earlier)
        assert [left.reason for left in later.left_out()] == left_out
        assert later._calls[0].copies == len(left_out) and not earlier[0]._calls[0].is_repeat

    def test_only_a_random_id_shows_it(self):
        assert is_random("chatcmpl-9f86d081884c7d65") and is_random(
            "123e4567-e89b-12d3-a456-426614174000"
        )
        assert not any(map(is_random, ["chatcmpl-17", "chatcmpl-stub-1", f"resp_{1234:032}"]))
