"""Status, sources of ids, alignment and prompts. `test_counts` has the rest."""

from math import inf, nan

import pytest

import streamtap
from streamtap import Alternative, ServerError, WeightSpan
from streamtap.stages import Count, Snapshot, Step, TokenLogprob, TokenReconciler

from .deltas import finish, found, record_of, scores, tokens, verdicts


def counted(size, *deltas, **options):
    return record_of(*deltas, finish(), Count(0, size), **options)


def named(*ids):
    return Step(0, logprobs=[TokenLogprob("t", -1.0, id) for id in ids])


class TestStatus:
    def test_complete_needs_the_terminal_event_or_every_finish(self):
        assert record_of(Step(0)).status == record_of(finish(), ended=False).status == "complete"
        for deltas in ([], [Step(0)], [finish(0), Step(1)], [finish(1)]):
            record = record_of(*deltas, ended=False)
            what = "The stream stopped before the reply was finished"
            assert record.status == "truncated"
            assert found(record) == [("stream_truncated", None, None, None, what)]

    def test_the_request_says_how_many_choices_to_expect(self):
        request = {"n": 2, "prompt": ["a", "b"]}
        assert record_of(finish(), ended=False, request=request).status == "truncated"
        missing = ("choice_missing", None, None, None, "Only 1 of 4 choices came")
        assert found(record_of(finish(), request=request)) == [missing]
        assert found(record_of(request=request)) == []

    def test_an_error_wins_over_a_proper_ending(self):
        record = counted(1, tokens(1), Snapshot("error", ServerError("x" * 999)), http_status=500)
        assert (record.status, verdicts(record)) == ("error", ["partial"])
        assert record.error == ServerError("x" * 999)
        assert found(record)[0][4] == f"The server reported an error: '{'x' * 300}'"

    def test_an_http_status_from_300_up_is_an_error(self):
        assert record_of(http_status=299).status == "complete"
        assert record_of(http_status=300).error == ServerError("HTTP status 300", code="300")

    def test_the_call_is_described_from_its_request(self):
        request = {"model": "m", "temperature": 0.5, "messages": []}
        record = record_of(Step(0, "a"), request=request, labels={"a": "b"})
        assert (record.model, record.sampling) == ("m", {"temperature": 0.5})
        assert record.labels == {"a": "b"} and len(record.conversation.replies) == 1

    def test_what_is_not_a_reply_is_refused(self):
        with pytest.raises(streamtap.Error, match=r"^TokenReconciler takes a Reply, not int$"):
            TokenReconciler().feed(1)


class TestSources:
    def test_the_fullest_source_is_taken_if_the_others_only_omit(self):
        record = counted(3, Step(0, token_ids=[1, 3]), Snapshot("token_ids", [1, 2, 3], 0))
        assert (record.choices[0].token_ids, verdicts(record)) == ([1, 2, 3], ["exact"])

    @pytest.mark.parametrize(
        ("other", "name"),
        [(Snapshot("token_ids", [1, 9], 0), "a final id list"), (named(1, 9), "the logprob list")],
    )
    def test_origins_that_disagree_are_a_conflict(self, other, name):
        record = counted(3, Step(0, token_ids=[1, 2, 3]), other)
        assert (record.choices[0].token_ids, verdicts(record)) == ([1, 2, 3], ["conflict"])
        what = f"At token 1, the id stream has id 2 but {name} has 9"
        assert found(record)[0] == ("ids_disagree", 0, 1, 2, what)

    def test_final_lists_are_compared_and_never_joined(self):
        same, other = Snapshot("token_ids", [1], 0), Snapshot("token_ids", [2], 0)
        assert verdicts(counted(1, same, same)) == ["exact"]
        assert verdicts(counted(1, same, other, same)) == ["conflict"]

    @pytest.mark.parametrize(
        ("labels", "ids"),
        [
            (["token_id:7", "token_id:2147483647"], [7, 2147483647]),
            (["token_id:7", "seven"], None),
            (["token_id:7", "token_id:2147483648"], None),
        ],
    )
    def test_labels_are_ids_only_if_all_of_them_are(self, labels, ids):
        step = Step(0, logprobs=[TokenLogprob(label, -1.0) for label in labels])
        assert counted(2, step).choices[0].token_ids == ids

    def test_a_final_list_of_logprobs_is_taken_only_if_it_is_fuller(self):
        ids = Step(0, token_ids=[1, 2])
        (choice,) = counted(2, ids, scores(-1), Snapshot("logprobs", [-5, -6], 0)).choices
        assert (choice.logprobs, choice.aligned, choice.tokens) == ([-5, -6], True, None)
        (choice,) = counted(2, ids, scores(-1, -2), Snapshot("logprobs", [-5, -6], 0)).choices
        assert choice.logprobs == [-1, -2]


class TestAlignment:
    def test_lists_of_different_lengths_do_not_pair(self):
        record = counted(2, Step(0, token_ids=[1, 2]), scores(-1))
        what = "There are 1 logprobs for 2 ids"
        assert (verdicts(record), record.choices[0].aligned) == (["exact"], False)
        assert found(record) == [("logprobs_misaligned", 0, None, None, what)]

    def test_ids_or_logprobs_alone_are_not_aligned(self):
        for step in (Step(0, token_ids=[1]), scores(-1)):
            assert counted(1, step).choices[0].aligned is False

    def test_logprobs_that_name_other_ids_do_not_pair(self):
        ids = Step(0, token_ids=[1, 2])
        assert counted(2, ids, named(None, 2)).choices[0].aligned
        record = counted(2, ids, named(2, None))
        assert found(record)[0][4] == "The logprobs name other ids than the choice has"

    def test_short_lists_from_different_events_may_lack_different_tokens(self):
        apart = (Step(0, token_ids=[1]), scores(-2))
        what = "Ids and logprobs came in different events, and neither list is known to be whole"
        assert found(counted(2, *apart))[-1] == ("logprobs_misaligned", 0, None, None, what)
        assert counted(1, *apart).choices[0].aligned
        listed = (Snapshot("token_ids", [1], 0), scores(-2))
        assert record_of(*listed).choices[0].aligned and not record_of(*apart).choices[0].aligned
        assert not counted(2, *listed).choices[0].aligned
        assert counted(3, tokens(1, 2)).choices[0].aligned
        assert counted(3, Step(0, token_ids=[1]), named(1)).choices[0].aligned

    @pytest.mark.parametrize("value", [nan, inf, -inf, -9999.0, -3.4e38])
    def test_a_placeholder_is_not_a_logprob(self, value):
        record = counted(4, Step(0, token_ids=[1, 2, 3, 4]), scores(0.0, value, value, -9998.0))
        what = f"2 of 4 logprobs are placeholders, the first being {value} at token 1"
        assert found(record) == [("logprob_invalid", 0, 1, 3, what)]

    def test_under_speculation_a_bare_zero_is_made_up(self):
        top = (Alternative("a", 0.0),)
        entries = [
            TokenLogprob("a", 0.0, 1, top),
            TokenLogprob("b", -1.0, 2),
            TokenLogprob("c", 0.0, 3),
        ]
        record = counted(3, Step(0, logprobs=entries), Snapshot("zero_means_unknown", True))
        assert [finding[:4] for finding in found(record)] == [("logprob_invalid", 0, 2, 3)]

    @pytest.mark.parametrize(
        ("edges", "expected"),
        [
            ([(0, 1), (1, 1), (1, 3)], None),
            ([(0, 1), (2, 3)], (None, None, "A weight span runs from 2 to 3, after one up to 1")),
            ([(0, 2), (2, 1)], (None, None, "A weight span runs from 2 to 1, after one up to 2")),
            ([(0, 2)], (2, 3, "The weight spans cover 2 tokens, but there are 3")),
            ([(0, 4)], (3, 4, "The weight spans cover 4 tokens, but there are 3")),
        ],
    )
    def test_weight_spans_must_tile_the_tokens(self, edges, expected):
        spans = tuple(WeightSpan("v", *edge) for edge in edges)
        record = counted(3, tokens(1, 2, 3), Snapshot("weight_versions", spans, 0))
        assert record.choices[0].weight_versions == spans
        assert found(record) == ([("spans_invalid", 0, *expected)] if expected else [])


def prompt(ids, choice=None):
    return Snapshot("prompt_token_ids", ids, choice)


class TestPrompts:
    def test_only_a_prompt_that_all_choices_have_is_the_records(self):
        assert record_of(prompt([1], 0), prompt([1], 1)).prompt_token_ids == [1]
        assert record_of(prompt([1]), prompt([1], 0), Step(1)).prompt_token_ids == [1]
        record = record_of(prompt([1]), Step(0), prompt([2], 1))
        assert [choice.prompt_token_ids for choice in record.choices] == [[1], [2]]
        assert record.prompt_token_ids is None

    def test_each_distinct_prompt_is_counted_once(self):
        counts = [Count(index, None, 2) for index in range(4)]
        assert record_of(*counts).usage.prompt_tokens == 2
        assert record_of(*counts, request={"prompt": ["a", "b"], "n": 2}).usage.prompt_tokens == 4
        distinct = (prompt([1, 2], 0), prompt([3, 4], 1))
        assert record_of(*counts[:2], *distinct).usage.prompt_tokens == 4
        assert record_of(counts[0], Count(1, None, 3)).usage.prompt_tokens == 5
        assert record_of(*counts, Count(None, None, 9)).usage.prompt_tokens == 9

    @pytest.mark.parametrize(
        ("deltas", "choice"),
        [
            ([prompt([1, 2]), Count(0, None, 3), Count(None, None, 3)], 0),
            ([prompt([1, 2]), Step(0), Step(1), Count(None, None, 3)], None),
            ([prompt([1], 0), prompt([2], 1), Count(None, None, 3)], None),
            ([prompt([1, 2]), Count(None, None, 3)], None),
        ],
    )
    def test_prompt_ids_are_checked_against_the_count(self, deltas, choice):
        what = "The server counted 3 prompt tokens but sent 2 prompt ids"
        assert found(record_of(*deltas)) == [("prompt_count_mismatch", choice, None, None, what)]

    def test_a_count_with_no_ids_to_check_is_no_finding(self):
        assert found(record_of(Count(None, None, 3))) == []
        assert found(record_of(prompt([1], 0), Step(1), Count(None, None, 3))) == []

    def test_prompt_logprobs_are_the_choices_own_or_else_the_replys(self):
        shared, own = Snapshot("prompt_logprobs", [-1.0]), Snapshot("prompt_logprobs", [-2.0], 1)
        choices = record_of(shared, Step(0), own).choices
        assert [choice.prompt_logprobs for choice in choices] == [[-1.0], [-2.0]]


class TestEcho:
    ECHO = (Snapshot("may_echo_prompt", True, 0), scores(None, -1.0, -7.0))
    ID = Step(0, token_ids=[7])

    @pytest.mark.parametrize(
        "length", [prompt([1, 2]), Count(0, None, 2), Count(None, None, 2)], ids=repr
    )
    @pytest.mark.parametrize("request_body", [None, {"echo": True}])
    def test_the_prompts_logprobs_are_split_off(self, length, request_body):
        (choice,) = counted(1, *self.ECHO, self.ID, length, request=request_body).choices
        assert (choice.logprobs, choice.prompt_logprobs[1:], choice.aligned) == ([-7], [-1], True)

    def test_labels_and_alternatives_are_split_off_with_them(self):
        top = (Alternative("x", -1.0),)
        step = Step(0, logprobs=[TokenLogprob("p"), TokenLogprob("s", -7.0, 7, top)])
        (choice,) = counted(1, self.ECHO[0], step, prompt([1])).choices
        assert (choice.tokens, choice.top_logprobs, choice.token_ids) == (("s",), (top,), [7])

    @pytest.mark.parametrize(
        "deltas", [[], [prompt([1, 2, 3, 4])], [Count(None, None, 2), Step(1)]]
    )
    def test_with_no_sure_length_nothing_is_kept(self, deltas):
        record = counted(1, *self.ECHO, self.ID, *deltas)
        what = "The logprobs begin with those of a prompt of unknown length, so none were kept"
        assert record.choices[0].logprobs is None
        assert found(record)[0] == ("echo_unresolved", 0, None, None, what)

    def test_the_total_gives_the_length_for_several_samples_of_one_prompt(self):
        deltas = (*self.ECHO, self.ID, Count(None, None, 2), Step(1))
        assert counted(1, *deltas, request={"echo": True}).choices[0].logprobs == [-7]

    def test_a_reply_can_be_all_prompt(self):
        (choice,) = counted(0, *self.ECHO, prompt([1, 2, 3])).choices
        assert (len(choice.prompt_logprobs), choice.logprobs) == (3, [])

    def test_a_sampled_token_with_no_logprob_is_no_echo(self):
        hint, step = self.ECHO[0], Step(0, token_ids=[7], logprobs=[TokenLogprob()])
        for record in (
            counted(1, hint, step, prompt([1])),
            counted(1, hint, scores(None), prompt([1])),
            counted(1, *self.ECHO, prompt([1]), request={"echo": False}),
        ):
            assert record.choices[0].prompt_logprobs is None


def test_a_logit_among_the_alternatives_condemns_every_logprob():
    rival = streamtap.Alternative("u", 3.0)
    entries = [TokenLogprob("t", -1.0), TokenLogprob("t", -2.0, top_logprobs=(rival,))]
    record = record_of(Step(0, token_ids=[1, 2], logprobs=entries), finish())
    assert ("logprob_invalid", 0, 0, 2) in [finding[:4] for finding in found(record)]
