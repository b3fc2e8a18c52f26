"""Property 7: in any tree of calls, each sampled token is trained once, in its own context."""

import json
import tempfile
from collections import Counter
from io import BytesIO

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import streamtap
from tests.ledger.stores import write
from tests.records import record

_FEW_IDS = st.lists(st.integers(1, 3), min_size=1, max_size=3)  # so that sequences often coincide


@st.composite
def trees(draw):
    """Records, and each trainable token with all the ids before it."""
    labels = draw(st.sampled_from([{}, {"rollout": "r"}]))
    ends, records, trainable = [([], [])], [], Counter()
    for _ in range(draw(st.integers(1, 10))):
        ids, messages = draw(st.sampled_from(ends))
        if ids and draw(st.integers(0, 3)) == 0:  # drift
            ids = [*ids]
            ids[draw(st.integers(0, len(ids) - 1))] = 9
        added, sampled = draw(_FEW_IDS), draw(_FEW_IDS)
        prompt, messages = ids + added, [*messages, {"role": "user", "content": str(added)}]
        fault = draw(st.sampled_from([{}, {}, {}, {"count": 9}, {"finish": "abort"}]))
        request = draw(st.sampled_from([None, {"messages": messages}]))
        text = draw(st.sampled_from([str(sampled), "same"]))
        made = record(prompt, sampled, text=text, request=request, **fault, **labels)
        records.append(replace(made, response_id=f"c{len(records)}"))
        ends.append((prompt + sampled, [*messages, {"role": "assistant", "content": text}]))
        if not fault:
            trainable.update(tuple(prompt + sampled[: at + 1]) for at in range(len(sampled)))
    return draw(st.permutations(records)), trainable


def _samples(records):
    return [sample for rollout in streamtap.rollouts(records) for sample in rollout.samples()]


@settings(max_examples=settings().max_examples * 4)
@given(trees())
def test_each_token_is_trained_once_in_its_own_context(tree):
    records, trainable = tree
    trained = Counter()
    for sample in _samples(records):
        ids = list(sample.token_ids)
        for at, (on, logprob) in enumerate(zip(sample.loss_mask, sample.logprobs, strict=True)):
            assert logprob == (-ids[at] / 8 if on else 0)
            trained[tuple(ids[: at + 1])] += on
    assert +trained == trainable


@given(trees())
def test_an_export_that_streams_has_the_samples_of_one_that_holds_everything(tree):
    records, output = tree[0], BytesIO()
    with tempfile.TemporaryDirectory() as folder:
        write(folder, records)
        streamtap.export(folder, output)
    rows = [json.loads(line) for line in output.getvalue().splitlines()]
    exported = sorted((row["calls"], row["loss_mask"]) for row in rows)
    assert exported == sorted((sample.calls, sample.loss_mask) for sample in _samples(records))
