"""Scores exported samples with transformers: teacher_forced.py MODEL_FOLDER SAMPLES.jsonl

It runs in an interpreter that has torch, and knows nothing of streamtap. For each unmasked token it
prints the logprob under the settings that its row states, less the recorded one, as one JSON list.
"""

import json
import sys
from pathlib import Path


def logprobs_under(settings, logits):
    logits = logits / settings.get("temperature", 1)
    ranked, order = logits.sort(descending=True)
    if settings.get("top_k", -1) > 0:
        ranked[settings["top_k"] :] = -float("inf")
    if settings.get("top_p", 1) < 1:
        shares = ranked.softmax(-1)
        ranked[shares.cumsum(-1) - shares >= settings["top_p"]] = -float("inf")
    return logits.scatter(0, order, ranked).log_softmax(-1)


def main(folder, samples):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, local_files_only=True)
    errors = []
    for row in map(json.loads, Path(samples).read_text().splitlines()):
        ids = row["token_ids"]
        with torch.no_grad():
            logits = model(torch.tensor([ids])).logits[0]
        settings = row["sampling"][0]
        assert all(turn == settings for turn in row["sampling"])
        for at in (at for at, unmasked in enumerate(row["loss_mask"]) if unmasked):
            score = logprobs_under(settings, logits[at - 1])[ids[at]].item()
            errors.append(score - row["logprobs"][at])
    print(json.dumps(errors))


if __name__ == "__main__":
    main(*sys.argv[1:])
