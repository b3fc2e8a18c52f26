"""Small made-up response bodies."""

import json

import streamtap

DONE = b"data: [DONE]\n\n"


def captured(*reads, strict=True, **options):
    capture = streamtap.Capture(strict=strict, **options)
    for read in reads:
        capture.feed(read)
    return capture.close()


def sse(*payloads):
    return "".join(f"data: {json.dumps(payload)}\n\n" for payload in payloads).encode()


def chunk(*ids, text="", index=0, finish=None, id="c1", delta=None, **choice):
    """A vLLM chat chunk. Each token's logprob is minus its id over 8."""
    entries = [{"token": f"<{token}>", "logprob": -token / 8} for token in ids]
    tokens = {"token_ids": list(ids), "logprobs": {"content": entries}} if ids else {}
    fields = {"index": index, "delta": delta or {"content": text}, "finish_reason": finish}
    return {"id": id, "choices": [{**fields, **tokens, **choice}]}


def usage(completion, prompt=None, id="c1"):
    counts = {"completion_tokens": completion, "prompt_tokens": prompt}
    return {"id": id, "choices": [], "usage": counts}


def chat(*ids, id="c1"):
    """The payloads of a whole, exact chat stream, with one token to a chunk."""
    opening = chunk(id=id, delta={"role": "assistant"})
    tokens = [chunk(token, text=f"<{token}>", id=id) for token in ids]
    return [opening, *tokens, chunk(finish="stop", id=id), usage(len(ids), id=id)]
