"""Loads rows in verl's `AgentLoopOutput`, and reads them as its trainer does. Starts no Ray."""

import io
import json

import numpy
from verl.experimental.agent_loop.agent_loop import AgentLoopOutput

import streamtap
from tests.training.calls import call, npy

with streamtap.Ledger("runs/") as ledger:
    with ledger.episode(group="task") as episode:
        ledger.write(call([1, 2], [3, 4], version="default", routed_experts=npy(0, 3)))
        ledger.write(call([1, 2, 3, 4, 5], [6], version="2", routed_experts=npy(0, 5)))
        episode.reward(0.5)
    ledger.write(call([7], [8], logprobs=None, rollout="plain"))

streamtap.export("runs/", file := io.StringIO(), shape="verl", include_unaligned=True)
rows = [json.loads(line) for line in file.getvalue().splitlines()]
assert all(row.keys() <= AgentLoopOutput.model_fields.keys() for row in rows)
first, second = fields = [AgentLoopOutput(**row).as_dict() for row in rows]
assert first["rm_scores"].tolist() == [0, 0, 0, 0.5] and "rm_scores" not in second
assert first["routed_experts"].shape == (6, 2, 2) and second["rollout_log_probs"].isnan().all()
for name, steps in {"min_global_steps": [0, 0], "max_global_steps": [2, 0]}.items():
    assert numpy.array([f["extra_fields"].get(name) for f in fields], dtype=int).tolist() == steps
print("verl loads both rows")
