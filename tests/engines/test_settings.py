"""`ask=` makes every sampling setting known, and `sampling=` lets the trainer choose them."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import streamtap
from streamtap.testing import StubReply

from .calls import CHAT, GENERATE, HI, MESSAGES, RESPONSES
from .sampling_engine import OFF, SamplingEngine
from .steered import Host, stub

QWEN3 = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}


@pytest.fixture
def ledger(tmp_path):
    with streamtap.Ledger(tmp_path, strict=True) as ledger:
        yield ledger


def say(http, **settings):
    http.post(CHAT, json={"model": "m", "messages": HI, **settings}).raise_for_status()


def trials(engine):
    return sum(body.get("max_tokens") == 1 for body in engine.generations)


def in_force(engine):
    return {name: engine.generations[-1][name] for name in OFF}


@pytest.mark.parametrize(
    ("engine", "kept"),
    [
        (SamplingEngine("processed", QWEN3), QWEN3),
        (SamplingEngine("raw", QWEN3), {}),
        (SamplingEngine("processed", QWEN3, renders=False), {}),
        (SamplingEngine("tempered", QWEN3, owner="sglang"), {}),
        (SamplingEngine("processed", {"temperature": 0, "top_p": 0.5}), {"top_p": 0.5}),
    ],
)
def test_a_default_is_kept_only_if_it_is_known_and_logprobs_follow_it(ledger, engine, kept):
    say(streamtap.attach(engine.client(), ledger, ask="auto"))
    assert in_force(engine) == OFF | kept


@pytest.mark.parametrize(("defaults", "named"), [({}, {}), (QWEN3, OFF), ({}, {"temperature": 0})])
def test_no_trial_is_made_where_its_answer_could_change_nothing(ledger, defaults, named):
    engine = SamplingEngine("processed", defaults)
    say(streamtap.attach(engine.client(), ledger, ask="vllm"), **named)
    assert len(engine.generations) == 1


def test_calls_that_come_together_share_one_trial(ledger):
    engine = SamplingEngine("processed", QWEN3)

    def slowly(request):
        time.sleep(0.01)
        return engine(request)

    client = httpx.Client(transport=httpx.MockTransport(slowly), base_url="http://127.0.0.1")
    http = streamtap.attach(client, ledger, ask="vllm")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: say(http), range(16)))
    assert trials(engine) == 2
    assert [body["temperature"] for body in engine.generations[2:]] == [0.6] * 16


@pytest.mark.parametrize("sign", ["a broken connection", "a quiet spell"])
def test_a_server_that_was_started_again_is_tried_again(ledger, tmp_path, monkeypatch, sign):
    engines, down = [SamplingEngine("processed")], []

    def restartable(request):
        if down:
            raise down.pop()
        return engines[-1](request)

    client = httpx.Client(transport=httpx.MockTransport(restartable), base_url="http://127.0.0.1")
    http = streamtap.attach(client, ledger, ask="vllm")
    with streamtap.labels(rollout="r"):
        say(http, temperature=0.7)
        engines.append(SamplingEngine("raw"))
        if sign == "a broken connection":
            down += [httpx.ConnectError("refused")] * 2
        else:
            monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 30)
        say(http, temperature=0.7)
    assert [record.logprobs_mode for record in streamtap.read(tmp_path)] == ["processed", "raw"]


def test_what_will_be_left_out_is_logged_once_with_its_remedies(ledger, caplog):
    http = streamtap.attach(SamplingEngine("raw").client(), ledger, ask="vllm")
    for _ in range(3):
        say(http, top_p=0.8)
    (message,) = caplog.messages
    assert "--logprobs-mode processed_logprobs" in message and "{'top_p': 1.0}" in message


def test_a_greedy_evaluation_gets_no_advice_on_training(ledger, caplog):
    http = streamtap.attach(SamplingEngine("raw").client(), ledger, ask="vllm")
    with ledger.episode(train=False, sampling={"temperature": 0}):
        say(http)
    assert caplog.messages == []


@pytest.mark.parametrize(("aborted", "modes"), [(6, ["processed"] * 2), (10, [None, "processed"])])
def test_a_trial_that_an_update_aborts_is_no_answer(tmp_path, aborted, modes):
    inner, left = SamplingEngine("processed").client(), iter(range(aborted))

    def handle(request):
        if b'"max_tokens":1,' in request.content and next(left, None) is not None:
            choice = {"index": 0, "message": {"content": ""}, "finish_reason": "abort"}
            return httpx.Response(200, json={"object": "chat.completion", "choices": [choice]})
        return inner.send(request)

    with streamtap.Ledger(tmp_path) as ledger:
        http = httpx.Client(transport=httpx.MockTransport(handle), base_url=inner.base_url)
        streamtap.attach(http, ledger, ask="vllm")
        for _ in modes:
            say(http, temperature=0.7)
    assert [record.logprobs_mode for record in streamtap.read(tmp_path)] == modes


def test_an_aside_keeps_its_own_settings_and_its_servers(ledger):
    engine = SamplingEngine("raw", QWEN3)
    http = streamtap.attach(engine.client(), ledger, ask="vllm")
    with ledger.episode(sampling={"top_k": 3, "model": "policy"}), streamtap.aside():
        say(http, temperature=0.2)
    (sent,) = engine.generations
    assert (sent["model"], sent["temperature"], sent.keys() & OFF) == ("m", 0.2, {"temperature"})


def test_an_episodes_settings_steer_a_client_that_has_no_ask(ledger):
    engine = SamplingEngine()
    http = streamtap.attach(engine.client(), ledger)
    with ledger.episode(sampling={"temperature": 0.5, "model": "policy"}):
        say(http, temperature=0.2)
    assert engine.generations == [{"model": "policy", "messages": HI, "temperature": 0.5}]


def overruled(path, request, sampling, ask=None):
    host = Host(lambda at, body: (200, b"{}"), ask=ask, sampling=sampling)
    return host.post(path, request).sent


@pytest.mark.parametrize(
    ("path", "own", "sent"),
    [
        (CHAT, {}, {"max_tokens": 10}),
        (CHAT, {"max_tokens": 4}, {"max_tokens": 4}),
        (CHAT, {"max_completion_tokens": 99}, {"max_completion_tokens": 10}),
        (CHAT, {"max_completion_tokens": 99.0}, {"max_completion_tokens": 10}),
        (CHAT, {"max_completion_tokens": "99"}, {"max_completion_tokens": 10}),
        (CHAT, {"max_tokens": 4.0}, {"max_tokens": 4}),
        (RESPONSES, {"max_output_tokens": 99}, {"max_output_tokens": 10}),
        (
            MESSAGES,
            {"max_tokens": 4000, "thinking": {"type": "enabled", "budget_tokens": 2000}},
            {"max_tokens": 10, "thinking": {"type": "adaptive"}},
        ),
        (GENERATE, {}, {"sampling_params": {"max_tokens": 10}}),
        (
            "/generate",
            {"sampling_params": [{}, {"max_new_tokens": 3}]},
            {"sampling_params": [{"max_new_tokens": 10}, {"max_new_tokens": 3}]},
        ),
        ("/completion", {"n_predict": -1}, {"n_predict": 10}),
        ("/api/chat", {}, {"options": {"num_predict": 10}}),
    ],
)
def test_max_tokens_is_a_cap_on_every_api(path, own, sent):
    assert overruled(path, own, {"max_tokens": 10}) == sent


def test_native_endpoints_get_every_setting_where_they_read_it():
    sent = overruled("/generate", {"text": "Hi"}, {"temperature": 0.5}, ask="sglang")
    assert sent["sampling_params"] == OFF | {"temperature": 0.5}
    sent = overruled("/completion", {"prompt": "Hi"}, None, ask="llamacpp")
    assert [sent[name] for name in ("temperature", "top_k", "top_p", "min_p")] == [1, 0, 1, 0]


@pytest.mark.parametrize(
    "sampling", [{"temprature": 1}, {"top_p": 0}, {"max_tokens": 1.5}, {"temperature": "1"}, [1]]
)
def test_settings_that_could_not_work_are_refused_at_once(ledger, sampling):
    with pytest.raises(streamtap.Error, match="sampling"):
        ledger.episode(sampling=sampling)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (MESSAGES, {"messages": HI, "thinking": {"type": "enabled", "budget_tokens": 20}}),
        (RESPONSES, {"input": "Hi", "thinking_token_budget": 20}),
    ],
)
@pytest.mark.parametrize(("thought", "reasons"), [("zq " * 20, ["not_sampled"]), ("Hm", [])])
def test_a_spent_thinking_budget_is_not_sampling(path, fields, thought, reasons):
    done = Host(stub(StubReply("Done", reasoning=thought))).post(path, fields | {"max_tokens": 999})
    assert done.sent["thinking_token_budget"] == 20
    assert [out.reason for out in streamtap.rollouts([done.record])[0].left_out()] == reasons


@pytest.mark.parametrize(
    ("fields", "model"),
    [
        ({"lora_path": "teacher"}, "m:teacher"),
        ({"lora_path": "teacher", "model": "m:teacher"}, "m:teacher"),
        ({"lora": [{"id": 1, "scale": 0.5}]}, "m:lora1*0.5"),
        ({"lora_path": None}, "m"),
    ],
)
def test_an_adapter_is_another_model(fields, model):
    assert (
        Host(stub(), ask=None).post(CHAT, {"model": "m", "messages": HI} | fields).record.model
        == model
    )


@pytest.mark.parametrize(
    ("fields", "reasons"),
    [
        ({"response_format": {"type": "json_object"}}, []),
        ({"logit_bias": {"5": 9}}, ["raw_logprobs"]),
    ],
)
def test_vllm_masks_with_a_grammar_before_it_takes_logprobs(fields, reasons):
    done = Host(stub()).chat(*HI, **fields)
    assert json.loads(done.body)["choices"]
    assert [out.reason for out in streamtap.rollouts([done.record])[0].left_out()] == reasons
