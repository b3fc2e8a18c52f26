"""Routed experts and sampling masks, from the wire to each trainer's row."""

import base64
import io
import json

import numpy
import pyarrow.parquet
import pytest
from msgspec.structs import replace

import streamtap
from tests.ledger.stores import write

from .calls import call, captured, exported, npy, routes

FIRST, SECOND = ([1, 2], [3, 4]), ([1, 2, 3, 4, 5], [6, 7])


def row_of(*records, **options):
    (row,) = streamtap.rows(streamtap.rollouts(records), temperature=1, **options)
    return row


def skipping(start, rows, **more):
    request = {"routed_experts_prompt_start": start}
    return call(*SECOND, request=request, routed_experts=rows, **more)


@pytest.mark.parametrize("start", [0, 2, 3])
def test_the_parents_rows_are_kept_and_its_last_comes_from_the_child(start):
    row = row_of(call(*FIRST, routed_experts=npy(0, 3, 1)), skipping(start, npy(start, 6, 2)))
    assert row["routed_experts"] == routes(0, 3, 1) + routes(3, 6, 2)
    assert "routed_experts_missing" not in row


def test_a_child_with_every_row_makes_up_for_a_parent_with_none():
    assert row_of(call(*FIRST), skipping(0, npy(0, 6)))["routed_experts"] == routes(0, 6)


@pytest.mark.parametrize(
    ("first", "second", "missing"),
    [
        (npy(0, 3), skipping(4, npy(4, 6)), 1),  # neither has the row of the parent's last token
        (None, skipping(3, npy(3, 6)), 3),
        (npy(0, 3), call(*SECOND), 3),
        (npy(0, 3), skipping(0, npy(0, 5)), 3),  # one is lost, and nothing says which
        (None, skipping(3, None), 6),
    ],
)
def test_a_sample_with_rows_missing_says_so(tmp_path, first, second, missing):
    write(tmp_path, [call(*FIRST, routed_experts=first), second])
    (row,), summary = exported(tmp_path)
    assert "routed_experts" not in row and row["routed_experts_missing"] == missing
    assert summary.warnings == {"routed_experts_missing": 1}
    for shape, place in {"verl": "extra_fields", "slime": "metadata", "nemo-rl": None}.items():
        (row,), _ = exported(tmp_path, shape=shape)
        assert (row[place] if place else row)["routed_experts_missing"] == missing


def test_another_models_routing_is_never_taken():
    teacher = call(*FIRST, model="teacher", routed_experts=npy(0, 3, 1))
    row = row_of(teacher, skipping(0, npy(0, 6, 2)), models=["m"])
    assert row["routed_experts"] == routes(0, 6, 2)
    assert row_of(teacher, skipping(3, npy(3, 6)), models=["m"])["routed_experts_missing"] == 3
    assert "routed_experts_missing" not in row_of(teacher, call(*SECOND), models=["m"])


def test_each_trainer_gets_experts_in_its_own_form():
    records = call(*FIRST, routed_experts=npy(0, 3)), skipping(3, npy(3, 6))
    assert row_of(*records, shape="verl")["routed_experts"] == routes(0, 6)
    assert row_of(*records, shape="slime")["rollout_routed_experts"] == routes(0, 6)
    packed = row_of(*records, shape="prime-rl")["routed_experts"]
    array = numpy.frombuffer(base64.b64decode(packed["data"]), packed["dtype"])
    assert array.reshape(packed["shape"]).tolist() == routes(0, 6) + routes(5, 6)
    first, second = row_of(*records, shape="nemo-rl")["response"]["output"]
    assert first["routed_experts"] == routes(0, 4)
    assert len(second["routed_experts"]) == 7 and second["routed_experts"][:6] == routes(0, 6)


def sglang(prompt, ids, request=(), **meta):
    meta |= {
        "id": f"id-{ids}",
        "finish_reason": {"type": "stop"},
        "prompt_tokens": len(prompt),
        "completion_tokens": len(ids),
        "output_token_logprobs": [[-0.5, id, None] for id in ids],
    }
    body = {"text": "", "output_ids": ids, "meta_info": meta}
    return captured(body, {"input_ids": prompt, **dict(request)})


def test_sglangs_experts_have_no_shape_but_are_cut_into_the_right_rows():
    def bare(start, end):
        return base64.b64encode(numpy.array(routes(start, end), "<i4").tobytes()).decode()

    first = sglang(*FIRST, routed_experts=bare(0, 3))
    second = sglang(*SECOND, {"routed_experts_start_len": 3}, routed_experts=bare(3, 6))
    assert row_of(first, second)["routed_experts"] == [[n, 0, n + 100, 0] for n in range(6)]
    short = sglang(*SECOND, routed_experts=bare(0, 3))  # this would divide into six rows too
    assert row_of(first, short)["routed_experts_missing"] == 3


def masked(turn, mask):
    request = {"sampling_params": {"top_k": 3}}
    return replace(
        sglang(*turn, request, output_token_sampling_mask=mask), logprobs_mode="processed"
    )


def test_masks_lie_at_their_tokens_positions(tmp_path):
    records = masked(FIRST, [[3, 9], [4]]), masked(SECOND, [[8, 6, 9], [7]])
    ids, counts = [3, 9, 4, 8, 6, 9, 7], [0, 0, 2, 1, 0, 3, 1]
    write(tmp_path, records)
    (row,), summary = exported(tmp_path)
    assert (row["sampling_mask"], row["sampling_mask_counts"]) == (ids, counts)
    assert not summary.warnings
    row = row_of(*records, shape="slime")
    assert row["rollout_top_p_token_ids"] == ids
    assert row["rollout_top_p_token_offsets"] == [0, 2, 3, 3, 6, 7]
    packed = row_of(*records, shape="prime-rl")["sampling_mask"]
    unpacked = {k: numpy.frombuffer(base64.b64decode(v), "<i4").tolist() for k, v in packed.items()}
    assert unpacked == {"ids": ids, "counts": counts}


@pytest.mark.parametrize("second", [None, [[8], [7]]], ids=["absent", "lacks the sampled id"])
def test_a_sample_with_masks_missing_says_so(tmp_path, second):
    write(tmp_path, [masked(FIRST, [[3, 9], [4]]), masked(SECOND, second)])
    (row,), summary = exported(tmp_path)
    assert (row["sampling_mask_counts"], row["sampling_mask_missing"]) == ([0, 0, 2, 1, 0, 0, 0], 2)
    assert summary.warnings == {"filtered_sampling": 1, "sampling_mask_missing": 1}


@pytest.mark.parametrize(
    ("setting", "warned"),
    [({"regex": "a+"}, 0), ({"repetition_penalty": 1.2}, 1), ({"logit_bias": {"9": 2}}, 1)],
)
def test_a_mask_does_not_make_up_for_what_moves_logits(tmp_path, setting, warned):
    request = {"sampling_params": {"top_k": 3, **setting}}
    write(tmp_path, [sglang(*FIRST, request, output_token_sampling_mask=[[3, 9], [4]])])
    assert (
        streamtap.audit(tmp_path, include_raw_logprobs=True).warnings.get("filtered_sampling", 0)
        == warned
    )


def test_parquet_has_an_optional_column_if_even_the_last_row_does(tmp_path):
    plain = [call([n], [n], rollout=str(n)) for n in range(1, 131)]
    write(tmp_path, [*plain, call(*FIRST, routed_experts=npy(0, 3), rollout="last")])
    streamtap.export(tmp_path, file := io.BytesIO(), format="parquet")
    table = pyarrow.parquet.read_table(file)
    *others, last = table["routed_experts"].to_pylist()
    assert json.loads(last) == routes(0, 3) and others == [None] * 130
    assert "sampling_mask" not in table.column_names
