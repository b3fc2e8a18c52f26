"""Scores exported samples with transformers: teacher_forced.py MODEL_FOLDER SAMPLES.jsonl

It runs in an interpreter that has torch, and knows nothing of streamtap. For each unmasked token it
prints the recomputed logprob less the recorded one, as one JSON list.
"""

import json
import sys
from pathlib import Path


def main(folder, samples):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, local_files_only=True)
    errors = []
    for row in map(json.loads, Path(samples).read_text().splitlines()):
        ids = row["token_ids"]
        with torch.no_grad():
            scores = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        trained = (at for at, unmasked in enumerate(row["loss_mask"]) if unmasked)
        errors += [scores[at - 1, ids[at]].item() - row["logprobs"][at] for at in trained]
    print(json.dumps(errors))


if __name__ == "__main__":
    main(*sys.argv[1:])
