"""The model that `grpo.py` trains: all that needs torch, and nothing that needs streamtap."""

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM


class Policy:
    """Only the last four layers are trained, so that a CPU is enough."""

    def __init__(self, name):
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.model.requires_grad_(False).model.layers[-4:].requires_grad_(True)
        trained = {name: it for name, it in self.model.named_parameters() if it.requires_grad}
        self.weights = {name: it.data for name, it in trained.items()}
        self.optimiser = torch.optim.Adam(trained.values(), lr=1e-4)

    def learn(self, arrays):
        """One step on the clipped objective, which allows for tokens from older weights."""
        batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
        logits = self.model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        # The logits at one position predict the token at the next.
        trained = batch["loss_mask"][:, 1:].bool()
        ids, temperature, sampled = (
            batch[name][:, 1:][trained] for name in ("input_ids", "temperature", "logprobs")
        )
        scores = (logits[:, :-1][trained] / temperature[:, None]).log_softmax(-1)
        ratio = (scores.gather(1, ids[:, None])[:, 0] - sampled).exp()
        advantage = batch["advantage"][:, None].expand_as(trained)[trained]
        loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage).mean()
        self.optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimiser.step()

    def export(self, folder):
        save_file(self.weights, folder / "model.safetensors")

    def save(self, file, progress):
        torch.save((progress, self.weights, self.optimiser.state_dict()), file)

    def load(self, file):
        """Returns the `progress` that was saved with the weights."""
        progress, weights, optimiser = torch.load(file)
        self.model.load_state_dict(weights, strict=False)
        self.optimiser.load_state_dict(optimiser)
        return progress
