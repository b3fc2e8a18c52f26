"""Runs the loop of `examples/grpo.py` around a policy with no model, which may kill its process.

Its "weights" are the batches that it has learnt from, so a checkpoint shows each loss or repeat.
"""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

import httpx

EXAMPLE = Path(__file__).parents[2] / "examples/grpo.py"


class Policy:
    def __init__(self, dies_at):
        self.batches, self.dies_at = [], dies_at

    def learn(self, batch):
        self.batches.append({name: array.tolist() for name, array in batch.items()})
        if len(self.batches) == self.dies_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def export(self, folder):
        (folder / "steps").write_text(str(len(self.batches)))

    def save(self, file, progress):
        file.write_text(json.dumps([progress, self.batches]))

    def load(self, file):
        progress, self.batches = json.loads(file.read_text())
        return progress


if __name__ == "__main__":
    engine, gateway, folder, steps, dies_at = sys.argv[1:]
    example = runpy.run_path(EXAMPLE)
    example["SAMPLING"]["temperature"] = 1  # The stub's logprobs are from before the temperature.
    with (
        httpx.Client(base_url=engine) as engine,
        httpx.Client(base_url=gateway, headers={"Authorization": "Bearer key"}) as gateway,
    ):
        example["train"](Policy(int(dies_at)), engine, gateway, Path(folder), int(steps), "keep")
