"""Property 1: the record equals the truth, and each logprob stays with its id."""

from dataclasses import replace
from math import inf, nan

from hypothesis import given
from hypothesis import strategies as st

from .calls import calls, each_wire
from .encoders import WIRES
from .encoders.wire import every
from .framing import cut, read_sizes
from .oracle import assert_equals_truth
from .truth import ids_of

_CARRY_EVERYTHING = [w for w in WIRES.values() if w.ids is w.logprobs is every and w.counts]


def test_every_dialect_has_an_encoder():
    assert {wire.dialect for wire in WIRES.values()} == {
        *("openai.chat", "openai.completions", "openai.responses", "anthropic.messages"),
        *("vllm.generate", "sglang.generate", "llamacpp.completion", "ollama", "gemini"),
    }


@each_wire()
@given(data=st.data(), sizes=read_sizes)
def test_the_record_equals_the_truth(wire, data, sizes):
    call = data.draw(calls(wire))
    assert_equals_truth(call.record(cut(call.body, sizes)), call)


@given(
    calls(*_CARRY_EVERYTHING),
    st.sampled_from([nan, inf, -inf, -9999.0, -3.4028235e38]),
    st.integers(0, 20),
)
def test_one_placeholder_logprob_unaligns_its_choice_and_no_other(call, placeholder, at):
    spoiled = call.generation.samples[-1]
    at %= len(spoiled.tokens)
    spoiled.tokens[at] = replace(spoiled.tokens[at], logprob=placeholder)
    for choice, sample in zip(call.record().choices, call.generation.samples, strict=True):
        assert (choice.verdict, choice.token_ids) == ("exact", ids_of(sample.tokens))
        assert len(choice.logprobs) == len(sample.tokens)
        assert choice.aligned == (sample is not spoiled)
