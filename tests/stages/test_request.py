"""What a record takes from its request: settings, and a prompt that was sent as ids."""

import json

import numpy
import pytest

from streamtap import Alternative, Record, SamplingMask, TokenIds
from streamtap._wire.sampling import filters, not_sampled, settings_of
from streamtap.stages import Count, Snapshot, Step, TokenLogprob
from tests.corpus import capture

from .deltas import found, record_of, tokens


def prompts(record):
    return [choice.prompt_token_ids for choice in record.choices]


def codes(record):
    return [finding.code for finding in record.findings]


class TestAPromptSentAsIds:
    @pytest.mark.parametrize("field", ["prompt", "token_ids", "input_ids"])
    @pytest.mark.parametrize("whose", [None, 0])
    @pytest.mark.parametrize(("count", "prompt"), [(3, [0, 2, 3]), (4, None), (None, None)])
    def test_is_the_prompt_if_the_count_agrees(self, field, whose, count, prompt):
        record = record_of(tokens(7), Count(whose, 1, count, True), request={field: [0, 2, 3]})
        assert (record.prompt_token_ids, prompts(record), codes(record)) == (prompt, [prompt], [])

    @pytest.mark.parametrize(
        "request_body",
        [
            {"input_ids": [1, 2], "messages": [{"role": "user", "content": "Hi"}]},
            {"input_ids": [1, 2], "text": "Hi"},
            {"prompt": [1, "Hi"]},
            {"prompt": [1, True]},
            {"prompt": [1, -2]},
            {"prompt": [1, 2**31]},
            {"prompt": "Hi"},
            {"input": [1, 2]},
        ],
    )
    def test_is_not_taken_if_the_server_may_have_used_something_else(self, request_body):
        assert prompts(record_of(tokens(7), Count(None, 1, 2), request=request_body)) == [None]

    @pytest.mark.parametrize(
        ("truncated", "cached", "prompt"),
        [(False, None, [1, 2]), (True, 2, [1, 2]), (True, 1, None), (True, None, None)],
    )
    def test_is_not_taken_if_llamacpp_dropped_some_of_its_context(self, truncated, cached, prompt):
        counts = {"tokens_predicted": 1, "tokens_evaluated": 2, "tokens_cached": cached}
        counts["truncated"] = truncated
        body = {"content": "a", "tokens": [7], "stop": True, **counts}
        record = capture(json.dumps(body).encode(), request={"prompt": [1, 2]})
        assert (prompts(record), record.choices[0].verdict) == ([prompt], "exact")

    def test_gives_way_to_the_servers_own_ids(self):
        wire = Snapshot("prompt_token_ids", [5, 6])
        record = record_of(wire, tokens(7), Count(None, 1, 2), request={"prompt": [1, 2]})
        assert record.prompt_token_ids == [5, 6]

    def test_in_a_batch_goes_to_its_own_choices(self):
        steps = [tokens(7, choice=index) for index in range(4)]
        record = record_of(*steps, Count(None, 4, 3), request={"prompt": [[1], [2, 3]], "n": 2})
        assert (record.prompt_token_ids, prompts(record)) == (None, [[1], [1], [2, 3], [2, 3]])

    def test_in_a_batch_is_checked_against_its_own_count(self):
        steps = tokens(7), tokens(8, choice=1), Count(0, 1, 1, True), Count(1, 1, 3, True)
        assert prompts(record_of(*steps, request={"input_ids": [[1], [2, 3]]})) == [[1], None]

    def test_beside_a_text_is_not_shown_by_their_sum(self):
        steps = tokens(7), tokens(8, choice=1), Count(None, 2, 1)
        assert prompts(record_of(*steps, request={"prompt": [[1], "Hi"]})) == [None, None]

    def test_is_not_taken_if_there_are_more_choices_than_were_asked_for(self):
        steps = [tokens(7, choice=index) for index in range(3)]
        record = record_of(*steps, Count(None, 3, 2), request={"prompt": [[1], [2]]})
        assert prompts(record) == [None] * 3


@pytest.mark.parametrize(
    ("request_body", "ids", "kept"),
    [
        ({"prompt_embeds": "AAAA"}, [0, 0], False),
        ({"input_embeds": [[0.5], [0.5]]}, [1, 1], False),
        (None, [0, 0], False),
        (None, [0, 1], True),
        (None, [0], True),
        ({"prompt": [0, 0]}, [0, 0], True),
    ],
)
def test_ids_that_stand_for_embeddings_are_no_prompt(request_body, ids, kept):
    wire = Snapshot("prompt_token_ids", ids), tokens(7), Count(None, 1, len(ids), True)
    record = record_of(*wire, request=request_body)
    prompt = ids if kept else None
    assert (record.prompt_token_ids, prompts(record)) == (prompt, [prompt])
    assert (codes(record), record.choices[0].verdict) == (["prompt_invented"] * (not kept), "exact")


class TestSettings:
    @pytest.mark.parametrize(
        ("asked", "stored", "filtered"),
        [
            ({"top_p": 1.0, "top_k": -1, "logit_bias": {}}, {"top_p": 1.0, "top_k": -1}, []),
            ({"options": {"top_k": 40}}, {"top_k": 40}, ["top_k"]),
            ({"temperature": "0.5", "seed": "secret"}, {"temperature": 0.5}, []),
            ({"beam_width": "nan", "structured_outputs": {"json": None}}, {}, []),
            ({"tools": [{"function": {"strict": True}}]}, {"tools.strict": True}, ["tools.strict"]),
            ({"tools": [{"name": "ls", "strict": True}]}, {"tools.strict": True}, ["tools.strict"]),
            ({"tools": [{"function": {"strict": False}}, "ls"]}, {}, []),
            ({"logit_bias": {"5": 100}}, {"logit_bias": True}, ["logit_bias"]),
            ({"sampling_params": {"regex": "secret"}}, {"regex": True}, ["regex"]),
            ({"tool_choice": "auto", "response_format": {"type": "text"}}, {}, []),
            ({"tool_choice": {"type": "any"}}, {"tool_choice": True}, ["tool_choice"]),
            ({"function_call": {"name": "ls"}}, {"function_call": True}, ["function_call"]),
            ({"text": {"format": {"type": "json_schema"}}}, {"text.format": True}, ["text.format"]),
        ],
    )
    def test_constraints_are_named_without_their_content(self, asked, stored, filtered):
        record = record_of(tokens(7), request=asked)
        assert (record.sampling, filters(record.sampling)) == (stored, filtered)

    def test_each_prompt_can_have_its_own(self):
        each = [{"temperature": 0.3, "n": 2}, {"temperature": 0.7, "n": 2}]
        steps = [tokens(7, choice=index) for index in range(4)]
        record = record_of(*steps, request={"text": ["a", "b"], "sampling_params": each})
        temperatures = [settings_of(record, choice)["temperature"] for choice in record.choices]
        assert temperatures == [0.3, 0.3, 0.7, 0.7]

    @pytest.mark.parametrize(
        ("asked", "searched_or_forced"),
        [
            ({"temperature": 0, "use_beam_search": False}, False),
            ({"use_beam_search": True}, True),
            ({"sampling_params": {"beam_width": 2}}, True),
            ({"sampling_params": [{"beam_width": 2}]}, True),
            ({"sampling_params": {"trace_decode_token_ids": [7, 8]}}, True),
            ({"structured_outputs": {"choice": ["yes"]}}, True),
            ({"structured_outputs": {"choice": ["yes", "no"]}}, False),
            ({"allowed_token_ids": [7]}, True),
            ({"best_of": 2}, True),
            ({"best_of": 1}, False),
            ({"thinking_token_budget": 1}, True),
            ({"thinking_token_budget": 2}, False),
            ({"custom_params": {"thinking_budget": 1}}, True),
            ({"nvext": {"max_thinking_tokens": 1}}, True),
            ({"reasoning_budget_tokens": 1}, True),
        ],
    )
    def test_a_search_or_a_forced_reply_was_not_sampled(self, asked, searched_or_forced):
        record = record_of(Step(0, "a", "hmm"), tokens(7, 8), request=asked)
        assert not_sampled(record, record.choices[0]) is searched_or_forced

    @pytest.mark.parametrize(
        ("text", "reasoning", "may_be_forced"),
        [("<think>a thought</think>a", "", True), ("a", "é" * 12, True), ("a", "short", False)],
    )
    def test_only_a_short_thought_shows_a_budget_to_be_unspent(
        self, text, reasoning, may_be_forced
    ):
        steps = Step(0, text, reasoning), tokens(*range(50))
        record = record_of(*steps, request={"thinking_token_budget": 40})
        assert not_sampled(record, record.choices[0]) is may_be_forced

    def test_numpys_numbers_and_lists_are_read(self):
        asked = {"temperature": numpy.float32(0.5), "top_k": numpy.int64(3)}
        record = record_of(tokens(7), request=asked | {"allowed_token_ids": numpy.array([7, 8])})
        stored = Record.from_json(record.to_json()).sampling
        assert stored == {"temperature": 0.5, "top_k": 3, "allowed_token_ids": True}


@pytest.mark.parametrize(
    ("logprob", "best", "aligned"),
    [(1e-3, -1.0, True), (2e-3, -1.0, False), (-2.0, 1e-3, True), (-2.0, 9.0, False)],
)
def test_a_logit_is_no_logprob(logprob, best, aligned):
    top = (Alternative("t", -2.0), Alternative("u", best))
    step = Step(0, token_ids=[7], logprobs=[TokenLogprob("t", logprob, 7, top)])
    record = record_of(step, Count(None, 1, final=True))
    assert (record.choices[0].aligned, codes(record)) == (
        aligned,
        ["logprob_invalid"] * (not aligned),
    )


@pytest.mark.parametrize(
    ("candidates", "counts", "fault"),
    [
        ([1, 7, 8], [2, 1], None),
        ([1, 7, 8], [1, 2], (0, 1, "Token 0 has id 7, which its row of the sampling mask lacks")),
        ([7, 8, 1], [2, 1], (1, 2, "Token 1 has id 8, which its row of the sampling mask lacks")),
        ([7, 8], [2], (None, None, "The sampling mask has 1 rows for 2 ids")),
    ],
)
def test_a_sampling_mask_is_kept_only_if_each_row_holds_its_token(candidates, counts, fault):
    mask = SamplingMask(TokenIds(candidates), TokenIds(counts))
    record = record_of(tokens(7, 8), Snapshot("sampling_mask", mask, 0), Count(None, 2, final=True))
    assert record.choices[0].sampling_mask == (None if fault else mask)
    assert found(record) == ([("mask_invalid", 0, *fault)] if fault else [])
