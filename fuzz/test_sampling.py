"""Whatever the server and the agent choose, a logprob in a batch is the one that was drawn with."""

import tempfile

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

import streamtap
from tests.engines.calls import CHAT, HI, MESSAGES, RESPONSES
from tests.engines.sampling_engine import OFF, SamplingEngine

CHOICES = {
    "temperature": [0, 0.6, 1, 1.3],
    "top_p": [0.7, 0.95, 1],
    "top_k": [-1, 1, 2, 20],
    "min_p": [0, 0.2],
    "repetition_penalty": [1, 1.2],
    "presence_penalty": [0, 0.5],
    "frequency_penalty": [0, 0.3],
}
SETTINGS = st.just({}) | st.fixed_dictionaries(
    {}, optional={name: st.sampled_from(values) for name, values in CHOICES.items()}
)
SERVERS = [("vllm", "raw"), ("vllm", "processed"), ("sglang", "tempered"), ("sglang", "raw")]
REQUESTS = {
    CHAT: {"messages": HI},
    MESSAGES: {"messages": HI, "max_tokens": 50},
    RESPONSES: {"input": "Hi"},
}


@settings(max_examples=4 * settings.default.max_examples)
@given(
    server=st.sampled_from(SERVERS),
    defaults=SETTINGS,
    renders=st.booleans(),
    agents=SETTINGS,
    trainers=st.just({}) | SETTINGS,
    path=st.sampled_from(list(REQUESTS)),
    stream=st.booleans(),
)
def test_each_logprob_in_a_batch_is_the_samplers(
    server, defaults, renders, agents, trainers, path, stream
):
    owner, mode = server
    engine = SamplingEngine(mode, defaults, owner=owner, renders=renders)
    with tempfile.TemporaryDirectory() as folder:
        with streamtap.Ledger(folder, strict=True) as ledger:
            http = streamtap.attach(engine.client(), ledger, ask="auto")
            with ledger.episode(sampling=trainers) as episode:
                request = {"model": "m", "stream": stream, **REQUESTS[path], **agents}
                http.post(path, json=request).raise_for_status()
                episode.reward(1.0)
        rollouts = streamtap.rollouts(folder)
        left_out = streamtap.audit(folder).left_out

    named = agents | trainers
    (record,) = rollouts[0].records
    true, in_force = engine.truth[tuple(record.choices[0].token_ids)]
    assert {name: in_force[name] for name in named} == named
    assert {name: record.sampling[name] for name in OFF} == in_force

    event(f"left out: {bool(left_out)}")
    if left_out:
        assert left_out == {"raw_logprobs": 1}
        assert any(value != OFF[name] for name, value in named.items())
        assert mode != "processed" or named.get("temperature") == 0 or named.get("top_k") == 1
        return
    batch = streamtap.collate(streamtap.rows(rollouts))
    trained = batch["loss_mask"][0] == 1
    assert batch["logprobs"][0][trained].tolist() == pytest.approx(true, abs=1e-5)
    assert batch["temperature"][0][trained] == pytest.approx(in_force["temperature"])
