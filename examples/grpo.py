"""Trains SmolLM2 by GRPO to answer with digits. Kill it at any time, and run it again to resume.

    VLLM_SERVER_DEV_MODE=1 vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 \\
        --dtype float32 --logprobs-mode processed_logprobs
    python examples/grpo.py http://127.0.0.1:8000 run/

It needs torch, transformers, openai, `streamtap[httpx,numpy]`, and a folder that vLLM can read.
"""

import argparse
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import streamtap

QUESTIONS = ("How many days are in a week?", "And one more than that?")
GROUP_SIZE = 8
TEMPERATURE = 0.8


def agent(client, model):
    """An ordinary agent, which knows nothing of tokens. Each reply with a digit earns 0.5."""
    messages, reward = [{"role": "system", "content": "Be brief."}], 0.0
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        reply = client.chat.completions.create(
            model=model, messages=messages, temperature=TEMPERATURE, max_tokens=4
        )
        text = reply.choices[0].message.content or ""
        messages.append({"role": "assistant", "content": text})
        reward += 0.5 * any(character.isdigit() for character in text)
    return reward


def play(ledger, client, model, group, episodes):
    def one_episode(_):
        with ledger.episode(group=group) as episode:
            episode.reward(agent(client, model))

    with ThreadPoolExecutor(GROUP_SIZE) as pool:
        list(pool.map(one_episode, range(episodes)))


def learn(policy, optimiser, rollouts):
    """One step. Returns the largest gap between the captured logprobs and the trainer's own."""
    arrays = streamtap.collate(streamtap.rows(rollouts))
    batch = {name: torch.from_numpy(array) for name, array in arrays.items()}
    logits = policy(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    # The logits at one position predict the token at the next.
    trained = batch["loss_mask"][:, 1:].bool()
    scores = (logits[:, :-1][trained] / TEMPERATURE).log_softmax(-1)
    own = scores.gather(1, batch["input_ids"][:, 1:][trained, None])[:, 0]
    captured = batch["logprobs"][:, 1:][trained]

    rewards = [rollout.reward for rollout in rollouts]
    advantage = (batch["reward"] - statistics.mean(rewards)) / (statistics.pstdev(rewards) + 1e-6)
    loss = -((own - captured).exp() * advantage[:, None].expand_as(trained)[trained]).mean()
    optimiser.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
    optimiser.step()
    return (own - captured).abs().max().item()


def publish(url, weights, folder, version):
    """Have the engine sample with these weights from now on."""
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder.resolve())}}
    with httpx.Client(base_url=url, timeout=600) as engine:
        engine.post("/pause?mode=keep").raise_for_status()
        engine.post("/collective_rpc", json=reload).raise_for_status()
        engine.post("/reset_prefix_cache").raise_for_status()
        engine.post("/update_weight_version", json={"new_version": version}).raise_for_status()
        engine.post("/resume").raise_for_status()


def train(url, folder, model, steps):
    runs, checkpoint = folder / "ledger", folder / "checkpoint.pt"
    policy = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    policy.requires_grad_(False).model.layers[-4:].requires_grad_(True)
    trained = {name: it for name, it in policy.named_parameters() if it.requires_grad}
    weights = {name: it.data for name, it in trained.items()}
    optimiser = torch.optim.Adam(trained.values(), lr=1e-4)
    done, cursor = 0, None
    if checkpoint.exists():
        done, cursor, saved_weights, saved_optimiser = torch.load(checkpoint)
        policy.load_state_dict(saved_weights, strict=False)
        optimiser.load_state_dict(saved_optimiser)

    with streamtap.Ledger(runs) as ledger:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="-")
        client = streamtap.attach(client, ledger, ask="vllm", supply=True)
        served = client.models.list().data[0].id
        groups = iter(streamtap.follow(runs, group_size=GROUP_SIZE, after=cursor))
        for step in range(done, steps):
            publish(url, weights, folder / "weights", f"v{step}")
            # The episodes that ended before a kill still count, so only the others are played.
            name = f"step{step}/days"
            ended = [r for r in streamtap.rollouts(runs) if r.group == name and r.status != "open"]
            play(ledger, client, served, name, GROUP_SIZE - len(ended))

            group = next(groups)
            if group.rollouts:  # it has none if they all failed, as when the engine went down
                gap = learn(policy, optimiser, group.rollouts)
                assert gap < 1e-3, f"the engine and the trainer differ by {gap}"
                reward = statistics.mean(rollout.reward for rollout in group.rollouts)
                print(f"{group.id}: reward {reward:.2f}, gap {gap:.0e}")
            # One file holds the cursor and the weights, so a kill leaves both old or both new.
            state = step + 1, group.cursor, weights, optimiser.state_dict()
            torch.save(state, checkpoint.with_suffix(".new"))
            checkpoint.with_suffix(".new").replace(checkpoint)
            streamtap.prune(runs, before=group.cursor)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("url", help="the vLLM server")
    parser.add_argument("folder", type=Path, help="for the ledger and the checkpoint")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=12)
    train(**vars(parser.parse_args()))
