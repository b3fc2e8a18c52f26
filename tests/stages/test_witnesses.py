"""`exact` needs every witness on the wire to agree, in `Capture` and `replay` alike."""

import json

import pytest

import streamtap
from streamtap.stages import Count, Snapshot
from tests.corpus import codes
from tests.stages.deltas import finish, found, record_of, tokens
from tests.wire import DONE, captured, chat, chunk, sse, usage

A, B = chat(*range(1, 7), id="a"), chat(*range(11, 17), id="b")


def record(*payloads):
    return captured(sse(*payloads) + DONE)


def verdicts(*payloads):
    records = record(*payloads), *streamtap.replay(sse(*payloads) + DONE)
    return {choice.verdict for each in records for choice in each.choices}


def completions(id, first):
    def event(n):
        choice = {"index": 0, "text": "x", "token_ids": [first + n]}
        return {"id": id, "choices": [choice | {"finish_reason": "stop" if n == 5 else None}]}

    return [*map(event, range(6)), usage(6, id=id)]


def vllm_generate(id, first):
    events = completions(None, first)
    return [event | {"request_id": f"generate-tokens-{id}"} for event in events]


def sglang_generate(id, first):
    def event(n):
        finish = {"type": "length"} if n == 5 else None
        meta = {"id": id, "completion_tokens": n + 1, "finish_reason": finish}
        return {"output_ids": [first + n], "meta_info": meta}

    return list(map(event, range(6)))


def gemini(id, first):
    def event(n):
        scores = {"chosenCandidates": [{"tokenId": first + n, "logProbability": -1}]}
        candidate = {"logprobsResult": scores, "finishReason": "STOP" if n == 5 else None}
        count = {"candidatesTokenCount": n + 1}
        return {"responseId": id, "candidates": [candidate], "usageMetadata": count}

    return list(map(event, range(6)))


def scored_chat(entry):
    def stream(id, first):
        def event(n):
            scores = {"content": [{"logprob": -1, **entry(first + n)}]}
            return chunk(text="x", id=id, logprobs=scores, finish="stop" if n == 5 else None)

        return [*map(event, range(6)), usage(6, id=id)]

    return stream


def dynamo(id, first):
    events = scored_chat(lambda id: {})(id, first)
    extensions = [{"nvext": {"completion_token_ids": [first + n]}} for n in range(6)]
    return [event | more for event, more in zip(events, [*extensions, {}], strict=True)]


llamacpp_chat = scored_chat(lambda id: {"id": id})
spelled_chat = scored_chat(lambda id: {"token": f"token_id:{id}"})
STREAMS = [completions, vllm_generate, sglang_generate, gemini, llamacpp_chat, spelled_chat, dynamo]


@pytest.mark.parametrize("stream", STREAMS)
def test_no_dialect_mixes_two_responses_or_takes_ids_after_the_finish(stream):
    one, other = stream("a", 1), stream("b", 11)
    assert verdicts(*one) == {"exact"}
    assert "exact" not in verdicts(*one[:4], *other[4:])
    assert "exact" not in verdicts(*one[:4], other[4], *one[5:])
    assert "exact" not in verdicts(*one[:4], one[5], one[4], *one[6:])


@pytest.mark.parametrize("cut", range(2, 7))
def test_the_head_of_one_response_and_the_tail_of_another(cut):
    assert "exact" not in verdicts(*A[:cut], *B[cut:])
    what = "The tokens came under the ids 'a' and 'b'"
    assert found(record(*A[:cut], *B[cut:])) == [("responses_mixed", 0, None, None, what)]


def test_an_id_may_change_where_no_tokens_are():
    assert record(B[0], *A[1:7], *B[7:]).choices[0].verdict == "exact"
    blank = [event | {"id": ""} if at % 2 else event for at, event in enumerate(A)]
    assert record(*blank).choices[0].verdict == "exact"
    scores = {"content": [{"token": "x", "logprob": -1}]}
    hosted = [chunk(delta={"role": "assistant"}, id=f"c{n}", logprobs=scores) for n in range(5)]
    assert not record(*hosted, chunk(finish="stop"), usage(5), usage(0)).findings


def test_each_choice_may_have_an_id_of_its_own():
    events = [chunk(n, index=n % 2, id="ab"[n % 2]) for n in range(8)]
    ends = [chunk(finish="stop", index=index, id="ab"[index]) for index in (0, 1)]
    lists = {"id": "b", "choices": [], "sglext": {"output_ids": [[0, 2, 4, 6], [1, 3, 5, 7]]}}
    lists["sglext"]["input_ids"] = [9]
    whole = record(*events, *ends, lists, usage(8))
    assert ([c.verdict for c in whole.choices], whole.prompt_token_ids) == (["exact"] * 2, [9])
    events[6]["id"] = "b"
    mixed = record(*events, *ends, lists, usage(8))
    assert [choice.verdict for choice in mixed.choices] == ["conflict", "exact"]


def test_a_closing_list_is_fine_unless_it_is_another_responses():
    def closed_by(id):
        *events, count = scored_chat(lambda id: {})("a", 1)
        closing = {"id": id, "choices": [], "sglext": {"output_ids": [list(range(6))]}}
        return record(*events, closing, count).choices[0].verdict

    assert (closed_by("a"), closed_by("b")) == ("exact", "conflict")


@pytest.mark.parametrize("per_choice", [False, True])
def test_the_prompt_of_another_response_is_not_kept(per_choice):
    prompt = {"prompt_token_ids": [8, 9]}
    opening = chunk(id="b", **prompt) if per_choice else B[0] | prompt
    mixed = record(opening, *A[1:])
    what = "The prompt's ids came under another response's id than the sampled ones"
    assert found(mixed) == [("prompt_foreign", 0 if per_choice else None, None, None, what)]
    assert mixed.choices[0].prompt_token_ids is None
    assert record(opening | {"id": "a"}, *A[1:]).choices[0].prompt_token_ids == [8, 9]


def test_a_running_count_that_falls():
    events = [e | {"usage": {"completion_tokens": n}} for n, e in enumerate(A[:7])] + A[7:]
    assert verdicts(*events) == {"exact"}
    moved = events[2], events[0], events[1], *events[3:]
    assert "exact" not in verdicts(*moved)
    what = "The running count fell from 2 to 0"
    assert found(record(*moved))[0] == ("events_reordered", 0, None, None, what)


def test_a_total_that_falls_counts_against_an_only_choice():
    events = gemini("a", 1)
    assert codes(record(events[1], events[0], *events[2:])) == ["events_reordered"]


def test_a_progress_events_stale_count_is_no_fall():
    progress = A[0] | {"prompt_progress": {}, "timings": {"predicted_n": 50}}
    assert record(progress, *A).choices[0].verdict == "exact"


def test_ids_after_the_finish():
    what = "Token ids came after the finish"
    assert found(record(*A[:6], A[7], A[6], A[8])) == [("events_reordered", 0, None, None, what)]


def test_logprobs_alone_may_follow_the_finish():
    late = chunk(id="a", logprobs={"content": [{"token": "x", "logprob": -1}]})
    (choice,) = record(chunk(id="a", token_ids=[1], finish="stop"), late, usage(1)).choices
    assert (choice.verdict, choice.aligned) == ("exact", True)


def text_chat(id):
    return [chunk(id=id, delta={"role": "assistant"}), *[chunk(text="x", id=id)] * 3]


def messages(id):
    return [
        {"type": "message_start", "message": {"id": id, "content": []}},
        {"type": "content_block_delta", "index": 0, "delta": {"text": "x"}},
    ]


def responses(id, numbered=True):
    events = [
        {"type": "response.created", "response": {"id": id}},
        {"type": "response.output_text.delta", "item_id": "i", "delta": "x"},
    ]
    return [event | {"sequence_number": n} if numbered else event for n, event in enumerate(events)]


@pytest.mark.parametrize(
    "payloads",
    [
        text_chat("a") + text_chat("b"),
        [*text_chat("a"), text_chat("a")[0] | {"prompt_token_ids": [1]}],
        [*completions("a", 1)[:3], {"id": "a", "choices": [{"index": 0, "prompt_token_ids": [1]}]}],
        [chunk(text="x", finish="stop", id=id) for id in "ab"],
        messages("a") + messages("b"),
        messages("a") + messages("a"),
        messages("a")[:1] + messages("b"),
        responses("a") + responses("b"),
        responses("a")[1:] + responses("b"),
        responses("a", numbered=False) * 2,
    ],
)
def test_a_second_message_in_one_body(payloads):
    assert "responses_mixed" in codes(record(*payloads))


@pytest.mark.parametrize(
    "payloads",
    [
        text_chat("a") * 2,
        [chunk(text="x", finish="stop", id="a")] * 2,
        messages("a")[:1] + messages("a"),
        responses("a") + responses("a")[:1],
    ],
)
def test_an_opening_that_is_only_repeated_is_no_second_message(payloads):
    assert "responses_mixed" not in codes(record(*payloads))


def test_a_second_message_under_the_same_id_counts_against_ids():
    message = [chunk(text="x", id="a"), chunk(finish="stop", id="a")]
    closing = {"id": "a", "choices": [], "sglext": {"output_ids": [[7]]}}, usage(1, id="a")
    assert codes(record(*message, *message, *closing)) == ["responses_mixed"]
    for late in message:  # a parser's last text, or the finish again
        assert record(*message, late, *closing).choices[0].verdict == "exact"


def scored_responses(id, label="token_id:{}"):
    def delta(n):
        scores = [{"token": label.format(n), "logprob": -1}]
        place = {"item_id": f"msg_{id}", "output_index": 0}
        return {"type": "response.output_text.delta", "delta": "x", "logprobs": scores, **place}

    final = {"id": id, "status": "completed", "usage": {"output_tokens": 6}}
    opening = {"type": "response.created", "response": {"id": id}}
    return [opening, *map(delta, range(6)), {"type": "response.completed", "response": final}]


def test_responses_are_told_apart_by_their_items_and_their_last_event():
    one, other = scored_responses("a"), scored_responses("b")
    assert verdicts(*one) == {"exact"}
    assert "exact" not in verdicts(*one[:4], *other[4:])
    assert "exact" not in verdicts(*one[:4], other[4], *one[5:])
    next_item = [event | {"output_index": 1} for event in other[4:]]
    assert codes(record(*one[:4], *next_item)) == ["responses_mixed"]
    hosted = [scored_responses(str(at), label="x")[at] for at in range(8)]  # as Copilot's
    assert not record(*hosted).findings


LATE = [
    *STREAMS,
    lambda id, _: scored_responses(id),
    lambda id, _: messages(id) + messages(id)[1:] * 5,
]


@pytest.mark.parametrize("stream", LATE)
def test_a_late_error_counts_in_any_shape(stream):
    events = stream("a", 1)
    beside = events[4] | {"error": {"message": "No"}}
    assert record(*events[:4], beside, *events[5:]).error.message == "No"
    for error in {"detail": "No"}, *({key: "error", "message": "No"} for key in ("type", "object")):
        assert record(*events[:4], error, *events[4:]).error.message == "No"
    assert record(*events[:4], {"type": "ping", "error": None}, *events[4:]).error is None


def test_an_error_is_not_dropped_as_a_repeated_event():
    error = {"type": "error", "message": "No", "sequence_number": 0}
    assert record(*responses("a"), error).error.message == "No"


def test_two_whole_replies_in_one_body():
    def reply(id):
        choice = {"index": 0, "message": {"content": id}, "finish_reason": "stop"}
        return json.dumps({"id": id, "choices": [choice]}).encode() + b"\n"

    what = "Another response follows this one's finish"
    assert found(captured(reply("a"), reply("b"))) == [("responses_mixed", 0, None, None, what)]


def test_a_mixture_counts_against_its_own_choice_alone():
    done = record_of(
        tokens(1),
        Snapshot("change_of_id", "The item changed", 0),
        tokens(2, choice=1),
        *(finish(0), finish(1), Count(None, completion_tokens=2, final=True)),
    )
    assert found(done) == [("responses_mixed", 0, None, None, "The item changed")]
    assert [choice.verdict for choice in done.choices] == ["conflict", "exact"]
