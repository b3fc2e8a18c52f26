"""From an agent to a training batch, on the stub engine. It needs no model and no network.

    python examples/demo.py [FOLDER]

With a folder, the ledger is kept there for `streamtap audit` and `streamtap show`.
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

import httpx

import streamtap
from streamtap.testing import StubEngine

GROUP_SIZE = 4


async def agent(client, seed):
    """An ordinary two-turn agent, which knows nothing of tokens. Its reward favours brevity."""
    messages = []
    for question in ("Tell me a story.", "And then?"):
        messages.append({"role": "user", "content": question})
        body = {"model": "stub", "messages": messages, "seed": seed}
        reply = await client.post("/v1/chat/completions", json=body)
        messages.append(reply.json()["choices"][0]["message"])
    return round(10 / len(messages[-1]["content"]), 2)


async def main(folder):
    stub = httpx.AsyncClient(transport=httpx.ASGITransport(StubEngine()), base_url="http://stub")
    async with streamtap.Ledger(folder) as ledger, stub:
        client = streamtap.attach(stub, ledger, ask="vllm", supply=True)
        print(f"1. The agent plays {GROUP_SIZE} episodes, and streamtap records each call.")
        for seed in range(GROUP_SIZE):
            async with ledger.episode(group="step0/story") as episode:
                episode.reward(await agent(client, seed))

    print("2. The trainer gets each group of episodes exactly once.")
    for group in streamtap.follow(folder, group_size=GROUP_SIZE, timeout=0):
        for rollout in group.rollouts:
            turns = zip(rollout.links, rollout.records, strict=True)
            told = ", ".join(f"{link.kind} ({call.choices[0].verdict})" for link, call in turns)
            print(f"   {group.id}: reward {rollout.reward:.2f}, turns: {told}")
        batch, cursor = streamtap.collate(streamtap.rows(group.rollouts)), group.cursor

    print("3. A group becomes the arrays of one training step.")
    for name, array in batch.items():
        print(f"   {name:<15}{array.shape}")
    ids, mask = batch["input_ids"][0], batch["loss_mask"][0]
    print(f"   The first row trains on {StubEngine.decode(ids[mask == 1].tolist())!r}")

    again = list(streamtap.follow(folder, group_size=GROUP_SIZE, after=cursor, timeout=0))
    print(f"4. A trainer that resumes from its cursor gets {len(again)} of those groups again.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", nargs="?", type=Path, help="a new folder, to keep the ledger in")
    folder = parser.parse_args().folder
    if folder and any(folder.glob("*")):
        parser.error(f"{folder} is not empty: name a new folder")
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(main(folder or scratch))
