"""Token ids that a gateway or an older engine puts in a place of its own."""

import base64
import math

import pytest

from tests.corpus import capture, codes
from tests.replay.forms import Trickle, replay_within
from tests.wire import DONE, chunk, sse, usage

from .reading import calls, streamed, whole

SCORES = {"content": [{"token": "a", "logprob": -0.5}, {"token": "b", "logprob": -0.25}]}
GYM = {
    "prompt_token_ids": [5],
    "generation_token_ids": [1, 2],
    "generation_log_probs": [-0.5, -0.25],
}
MOVED = {"token_ids": [1, 2], "prompt_token_ids": [5]}
TRIPLES = {"output_token_logprobs": [[-0.5, 1, "a"], [-0.25, 2, None]]}


def reply(message=(), count=2, **choice):
    choice = {"message": {"content": "ab", **dict(message)}, "finish_reason": "stop", **choice}
    return {"id": "c1", "choices": [choice], "usage": usage(count, 1)["usage"]}


def assert_exact(record):
    (choice,) = record.choices
    assert (choice.token_ids, choice.logprobs) == ([1, 2], [-0.5, -0.25])
    assert (choice.verdict, choice.aligned, record.prompt_token_ids) == ("exact", True, [5])
    assert not record.findings


@pytest.mark.parametrize(
    "payload",
    [
        reply(provider_specific_fields=MOVED, logprobs=SCORES),
        reply(provider_specific_fields=MOVED, logprobs=SCORES, token_ids=[1, 2]),
        reply({"provider_specific_fields": MOVED}, logprobs=SCORES),
        reply(provider_specific_fields={"meta_info": TRIPLES, "prompt_token_ids": [5]}),
        reply(GYM),
        reply(GYM | {"generation_token_ids": ["1", "2"]}),
        reply({"provider_specific_fields": GYM}),
        reply(meta_info=TRIPLES, prompt_token_ids=[5]),
        reply(meta_info=TRIPLES, prompt_token_ids=[5], logprobs=SCORES),
        {
            "object": "response",
            "status": "completed",
            "output": [{"type": "reasoning"}, {"type": "message", "content": "ab", **GYM}],
            "usage": {"input_tokens": 1, "output_tokens": 2},
        },
    ],
)
def test_an_unstreamed_reply(payload):
    assert_exact(whole(payload))


@pytest.mark.parametrize("place", ["choice", "delta", "gym"])
def test_a_stream(place):
    def step(id, logprob):
        scores = {"content": [{"token": "a", "logprob": logprob}]}
        moved = {"provider_specific_fields": {"token_ids": [id]}}
        if place == "gym":
            return chunk(delta={"generation_token_ids": [id], "generation_log_probs": [logprob]})
        return chunk(logprobs=scores, **(moved if place == "choice" else {"delta": moved}))

    opening = chunk() | {"provider_specific_fields": {"prompt_token_ids": [5]}}
    steps = step(1, -0.5), step(2, -0.25)
    assert_exact(streamed(opening, *steps, chunk(finish="stop"), usage(2, 1)))


@pytest.mark.parametrize(
    "payload",
    [
        reply(provider_specific_fields=MOVED, token_ids=[1, 3]),
        reply(GYM, token_ids=[1, 3]),
        reply(meta_info=TRIPLES, response_token_ids=[1, 3]),
    ],
)
def test_two_places_that_disagree(payload):
    record = whole(payload)
    assert (record.choices[0].verdict, codes(record)[0]) == ("conflict", "ids_disagree")


def test_such_ids_are_still_checked():
    assert whole(reply(GYM, count=3)).choices[0].verdict == "partial"
    short = whole(reply(GYM | {"generation_log_probs": [-0.5]})).choices[0]
    assert (short.verdict, short.aligned) == ("exact", False)
    assert math.isnan(
        whole(reply(GYM | {"generation_log_probs": [None, 0]})).choices[0].logprobs[0]
    )
    wrong = capture(sse(reply(GYM | {"generation_token_ids": ["1", "x"]})))
    assert "event_unreadable" in codes(wrong)


def test_vllms_generate_with_parsed_deltas():
    def step(id, finish=None, **delta):
        choice = {"index": 0, "delta": delta, "token_ids": [id], "finish_reason": finish}
        return {"request_id": "r", "output_mode": "derender", "choices": [choice]}

    def fragment(arguments, **more):
        return [
            {"index": 0, "id": more.pop("id", None), "function": more | {"arguments": arguments}}
        ]

    (choice,) = streamed(
        step(1, reasoning="Hm"),
        step(2, content="Look"),
        step(3, tool_calls=fragment('{"a"', id="c", name="ls")),
        step(4, "tool_calls", tool_calls=fragment(":1}")),
        usage(4, id="r"),
    ).choices
    assert (choice.reasoning, choice.text, calls(choice)) == (
        "Hm",
        "Look",
        [("c", "ls", '{"a":1}')],
    )
    assert (choice.token_ids, choice.verdict) == ([1, 2, 3, 4], "exact")


@pytest.mark.parametrize("frame", [b"data: %b\n\n" + DONE, b"%b", b"[%b]"])
def test_routed_experts_may_pass_the_usual_limit_and_nothing_else_may(frame, monkeypatch):
    for module in ("stages._sse", "stages._json_body"):
        monkeypatch.setattr(f"streamtap.{module}.MAX_EVENT_BYTES", 1000)
    routes = base64.b64encode(bytes(3000)).decode()
    body = frame % sse(reply(token_ids=[1, 2], routed_experts=routes))[6:-2]
    (replayed,) = replay_within(Trickle(body, 9), event_bytes=1000)
    for record in (replayed, capture(*(body[at : at + 9] for at in range(0, len(body), 9)))):
        (choice,) = record.choices
        assert (choice.verdict, choice.routed_experts.data) == ("exact", bytes(3000))
    assert "event_unreadable" in codes(capture(body.replace(b"routed_experts", b"other")))
