"""Made-up records, in the stub engine's tokens, and short ways to say what comes of them."""

import json
import uuid

from msgspec.structs import replace

import streamtap
from streamtap.testing import StubEngine
from tests.corpus import capture

from .agent import said, user

encode, decode = StubEngine.encode, StubEngine.decode
HI, MORE = user("Hi"), user("More")
END = "<|end|>"
ASIDE = {"streamtap.aside": "true"}
SERVED, UPSTREAM = {"exchange": "1", "side": "served"}, {"exchange": "1", "side": "upstream"}


def request(*messages, model="m", **fields):
    return {"model": model, "messages": list(messages), **fields}


def picture(data):
    return user([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}])


def calling(name, arguments, id="call_1", text=None):
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return said(text, tool_calls=[call])


def stored(asked, body, labels=None, **fields):
    """In the rollout `r`, unless `labels` say otherwise. `fields` are set on the record."""
    labels = {k: v for k, v in ({"rollout": "r"} | (labels or {})).items() if v is not None}
    return replace(capture(json.dumps(body).encode(), request=asked, labels=labels), **fields)


def _choice(index, ids, logprob, finish, version):
    scores = {"content": [{"token": "", "logprob": logprob} for _ in ids]}
    return {
        "index": index,
        "token_ids": ids,
        "logprobs": None if logprob is None else scores,
        "finish_reason": finish,
        "weight_versions": version and [{"version": version, "start": 0, "end": len(ids)}],
    }


def _usage(prompt, choices):
    sampled = sum(len(choice["token_ids"]) for choice in choices)
    return {"prompt_tokens": len(prompt), "completion_tokens": sampled}


def chat(asked, *replies, labels=None, prompt=None, ids=None, id=None, **options):
    """An engine's reply, with a choice for each text or message. `asked` may be its messages."""
    asked = request(*asked) if isinstance(asked, list) else asked
    prompt = StubEngine.render(asked) if prompt is None else prompt
    logprob, finish = options.pop("logprob", -0.5), options.pop("finish", "stop")
    version, more = options.pop("version", None), options.pop("choice", {})
    choices = []
    for index, reply in enumerate(replies):
        message = said(reply) if isinstance(reply, str) else reply
        whole = StubEngine.render(request(message, HI))
        sampled = ids or whole[1 : whole.index(encode(END)[0]) + 1]
        choices.append(
            _choice(index, sampled, logprob, finish, version) | {"message": message} | more
        )
    body = {"id": id or uuid.uuid4().hex, "model": asked and asked.get("model"), "choices": choices}
    body |= {"prompt_token_ids": prompt, "usage": _usage(prompt, choices)}
    return stored(asked, body, labels, **options)


def generate(prompt, *replies, labels=UPSTREAM, finish="stop", asked=None, logprob=-0.5, **fields):
    """The reply of a token-in endpoint, which has no text."""
    prompt = encode(prompt) if isinstance(prompt, str) else prompt
    choices = [_choice(n, encode(text), logprob, finish, None) for n, text in enumerate(replies)]
    body = {"request_id": uuid.uuid4().hex, "prompt_token_ids": prompt, "choices": choices}
    asked = {"model": "m", "token_ids": prompt} | (asked or {})
    return stored(asked, body | {"usage": _usage(prompt, choices)}, labels, **fields)


def served(asked, *replies, labels=SERVED, usage=None, id=None, finish="stop", **fields):
    """A proxy's reply, which has no ids."""
    asked = request(*asked) if isinstance(asked, list) else asked
    messages = [said(reply) if isinstance(reply, str) else reply for reply in replies]
    choices = [{"index": n, "message": m, "finish_reason": finish} for n, m in enumerate(messages)]
    counts = usage and {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    body = {"id": id or uuid.uuid4().hex, "object": "chat.completion", "choices": choices}
    return stored(asked, body | {"usage": counts}, labels, **fields)


def again(record, labels=None, **fields):
    """Another recording of the same bytes, with other labels beside the rollout."""
    labels = {k: v for k, v in ({"rollout": "r"} | (labels or {})).items() if v is not None}
    fields = {"id": uuid.uuid4().hex, "started_at": record.started_at + 1e-5} | fields
    return replace(record, labels=labels, **fields)


def with_choice(record, **fields):
    return replace(record, choices=tuple(replace(choice, **fields) for choice in record.choices))


def finding(code, choice=None):
    return streamtap.Finding(code, "", choice)


def with_fewer_digests(record):
    """Without the digests that a stored record may lack."""
    added = {"media": None, "verbatim": None, "cuts": (), "earlier_echoes": (), "thread": None}
    return replace(record, conversation=replace(record.conversation, **added))


def one(*records):
    (rollout,) = streamtap.rollouts(records)
    return rollout


def text_of(sample):
    return decode(id for id, on in zip(sample.token_ids, sample.loss_mask, strict=True) if on)


def trained(*records, **options):
    """The text that each sample trains on, with `|` for the token that closes a turn."""
    samples = (s for rollout in streamtap.rollouts(records) for s in rollout.samples(**options))
    return [text_of(sample).replace(END, "|") for sample in samples]


def reasons(*records, **options):
    found = streamtap.rollouts(records)
    return sorted(left.reason for rollout in found for left in rollout.left_out(**options))


def codes(record):
    return [finding.code for finding in record.findings]
