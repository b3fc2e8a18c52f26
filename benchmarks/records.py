"""Records to measure on."""

import random
from array import array

from msgspec.structs import replace

import streamtap
from streamtap._core.packed import Logprobs, TokenIds


def rollout(name, turns, added, sampled):
    """Calls that each extend the one before. Logprobs are float32 values, as engines send."""
    draw, ids = random.Random(name), TokenIds()
    for turn in range(turns):
        prompt = ids + draw.choices(range(150_000), k=added)
        choice = streamtap.Choice(
            index=0,
            text="word" * sampled,
            finish_reason="stop",
            verdict="exact",
            aligned=True,
            token_ids=TokenIds(draw.choices(range(150_000), k=sampled)),
            logprobs=Logprobs(array("f", (-draw.expovariate(1) for _ in range(sampled))).tolist()),
            prompt_token_ids=prompt,
        )
        call = streamtap.Record(id=f"{name}-{turn}", labels={"rollout": name}, started_at=turn)
        yield replace(call, status="complete", choices=(choice,), prompt_token_ids=prompt)
        ids = prompt + choice.token_ids


def write(path, records, commit_timeout=60):
    with streamtap.Ledger(path, strict=True, commit_timeout=commit_timeout) as ledger:
        for record in records:
            ledger.write(record)
