"""Calls with any tokens and settings, made by capturing a whole reply as vLLM sends it."""

import base64
import io
import json
import uuid
from types import SimpleNamespace

import numpy

import streamtap
from streamtap import _cli


def call(prompt, ids, *, model="m", request=None, version=None, id=None, **more):
    """Each logprob is minus its id over 8. `more` has fields of the choice, and then labels."""
    labels = {name: more.pop(name) for name in [*more] if name in ("rollout", "role", "env")}
    choice = {
        "index": 0,
        "text": "",
        "finish_reason": "stop",
        "prompt_token_ids": prompt,
        "token_ids": ids,
        "logprobs": {"tokens": ["t"] * len(ids), "token_logprobs": [-id / 8 for id in ids]},
        "weight_versions": version and [{"version": version, "start": 0, "end": len(ids)}],
    }
    body = {
        "id": id or f"cmpl-{uuid.uuid4().hex}",
        "object": "text_completion",
        "model": model,
        "choices": [choice | more],
        "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(ids)},
    }
    return captured(body, request and {"prompt": prompt, **request}, **labels)


def captured(body, request=None, **labels):
    capture = streamtap.Capture(request=request, labels=labels, strict=True)
    capture.feed(json.dumps(body).encode())
    return capture.close()


def routes(start, end, mark=0):
    """Two layers of two experts for each position, which name that position."""
    return [[[at, mark], [at + 100, mark]] for at in range(start, end)]


def npy(start, end, mark=0):
    numpy.save(file := io.BytesIO(), numpy.array(routes(start, end, mark), numpy.uint8))
    return base64.b64encode(file.getvalue()).decode()


def exported(ledger, **options):
    summary = streamtap.export(ledger, output := io.StringIO(), **options)
    return [json.loads(line) for line in output.getvalue().splitlines()], summary


def main(capsys, *arguments):
    """Runs the command line in this process."""
    status = _cli.main(list(map(str, arguments)))
    out, err = capsys.readouterr()
    return SimpleNamespace(status=status, out=out, err=err, lines=out.splitlines())
