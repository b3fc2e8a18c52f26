"""The ids against the server's counts."""

import pytest

from streamtap import Finding, Usage
from streamtap.stages import Count, Fault, Snapshot, Step, TokenLogprob

from .deltas import finish, found, record_of, tokens, verdicts

MISSING = "The server counted 3 tokens but sent 2 ids"
SURPLUS = "The server counted 1 tokens but sent 2 ids"
NOT_FINAL = "The server sent running counts but no final one to check 2 ids against"


@pytest.mark.parametrize("whose", [0, None])
@pytest.mark.parametrize(
    ("count", "verdict", "expected"),
    [
        (2, "exact", []),
        (3, "partial", [("tokens_missing", 0, None, None, MISSING)]),
        (1, "conflict", [("tokens_surplus", 0, None, None, SURPLUS)]),
    ],
)
def test_the_final_count_decides(whose, count, verdict, expected):
    record = record_of(tokens(1, 2), finish(), Count(whose, count))
    assert (verdicts(record), found(record)) == ([verdict], expected)
    assert record.usage == Usage(None, count)


def test_with_no_count_the_ids_are_unverified():
    record = record_of(tokens(1, 2), finish(), Count(0, None, 5))
    assert verdicts(record) == ["unverified"]
    assert found(record) == [
        ("count_absent", 0, None, None, "No count came to check 2 ids against")
    ]
    assert record.usage == Usage(5, None)
    assert record_of(tokens(1)).usage is None


@pytest.mark.parametrize("whose", [0, None])
def test_a_count_before_the_finish_is_not_final(whose):
    record = record_of(tokens(1, 2), Count(whose, 2), finish())
    assert verdicts(record) == ["partial"]
    assert found(record) == [("count_not_final", 0, None, None, NOT_FINAL)]


@pytest.mark.parametrize("whose", [0, None])
def test_the_wire_can_call_a_count_final(whose):
    assert verdicts(record_of(tokens(1, 2), Count(whose, 2, final=True))) == ["exact"]


def test_a_total_is_running_if_it_repeats_or_a_finish_follows():
    total = Count(None, 2, final=True)
    assert verdicts(record_of(tokens(1), Count(None, 1), tokens(2), total)) == ["partial"]
    assert verdicts(record_of(tokens(1, 2), total, finish())) == ["partial"]
    assert verdicts(record_of(Count(None, 0), tokens(1, 2), total)) == ["exact"]


def two_choices(*counts):
    return record_of(tokens(1), tokens(2, 3, choice=1), finish(0), finish(1), *counts)


def test_a_sum_that_does_not_add_up_marks_every_choice():
    assert verdicts(two_choices(Count(None, 3))) == ["exact", "exact"]
    record = two_choices(Count(None, 4))
    what = "The server counted 4 tokens over 2 choices but sent 3 ids"
    assert found(record) == [("tokens_missing", index, None, None, what) for index in (0, 1)]


def test_a_choice_with_its_own_count_is_cleared():
    record = two_choices(Count(0, 1), Count(None, 4))
    assert verdicts(record) == ["exact", "partial"]
    assert found(record) == [("tokens_missing", 1, None, None, MISSING)]


def test_counts_that_contradict_each_other_clear_nobody():
    own = (Count(0, 1), Count(1, 2))
    assert verdicts(two_choices(*own, Count(None, 4))) == ["partial", "partial"]
    assert verdicts(two_choices(*own)) == verdicts(two_choices(*own, Count(None, 3)))
    assert two_choices(*own).usage == Usage(None, 3)


def test_a_choice_with_no_ids_is_absent_and_leaves_the_sum_short():
    steps = (Step(0, "a"), tokens(1, choice=1), finish(0), finish(1))
    assert verdicts(record_of(*steps, Count(None, 2))) == ["absent", "partial"]
    assert verdicts(record_of(*steps, Count(1, 2))) == ["absent", "partial"]


def test_running_counts_place_a_gap():
    steps = [tokens(1), Count(0, 1), tokens(2), Count(0, 4), tokens(3), finish(), Count(0, 5)]
    gap = "2 of the sampled tokens from position 1 up to 4 never came"
    assert found(record_of(*steps))[1:] == [("token_gap", 0, 1, 4, gap)]


def test_ids_inside_logprobs_are_counted_too():
    def step(id):
        return Step(0, logprobs=[TokenLogprob("t", -1.0, id)])

    record = record_of(step(1), Count(0, 2), step(2), finish(), Count(0, 3))
    assert [finding[:4] for finding in found(record)[1:]] == [("token_gap", 0, 0, 2)]


def test_ids_that_lag_the_count_and_catch_up_are_exact():
    record = record_of(tokens(1), Count(0, 2), tokens(2, 3), finish(), Count(0, 3))
    assert (verdicts(record), found(record)) == (["exact"], [])


def test_running_counts_show_a_repeat_that_hides_a_loss():
    steps = [tokens(1), Count(0, 1), tokens(1), Count(0, 1), tokens(3), finish(), Count(0, 3)]
    what = "The running count went from 1 to 1 while 1 ids came, so an event was repeated or "
    record = record_of(*steps)
    assert verdicts(record) == ["conflict"]
    assert found(record) == [("tokens_surplus", 0, 1, 2, what + "reordered")]


def test_ids_that_run_ahead_of_the_count_are_a_conflict():
    record = record_of(tokens(1, 1), Count(0, 1), tokens(3), finish(), Count(0, 3))
    assert [finding[:4] for finding in found(record)] == [("tokens_surplus", 0, 0, 2)]


def test_a_cut_stream_says_what_was_missing_so_far():
    record = record_of(Step(0, token_ids=[]), Count(0, 2), ended=False)
    what = "The server counted 2 tokens so far but sent 0 ids"
    assert [finding[0] for finding in found(record)[:3]] == [
        *("stream_truncated", "count_not_final", "token_gap")
    ]
    assert found(record)[3] == ("tokens_missing", 0, None, None, what)


def test_running_counts_say_nothing_of_a_final_list():
    steps = [tokens(1), Count(0, 2), Snapshot("token_ids", [1, 2], 0), finish(), Count(0, 3)]
    assert "token_gap" not in [finding[0] for finding in found(record_of(*steps))]


def test_a_fault_marks_its_own_choice_or_else_all_and_conflict_wins():
    def fault(choice, verdict):
        return Fault(Finding("code", "message", choice), verdict)

    assert verdicts(two_choices(Count(None, 3), fault(1, "partial"))) == ["exact", "partial"]
    both = two_choices(Count(None, 3), fault(None, "partial"), fault(0, "conflict"))
    assert verdicts(both) == ["conflict", "partial"]
