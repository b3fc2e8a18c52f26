"""A sample as the row that each trainer takes.

Where a trainer splits a sample into prompt and response, the response begins at the first token
that is trained on. Rewards are the user's to add.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from .._core.errors import UsageError
from .._rollouts import Rollout, Sample

Row = dict[str, Any]


class Context(NamedTuple):
    rollout: Rollout
    temperature: float | None
    """For calls whose request named none."""


class Shape(NamedTuple):
    row: Callable[[Sample, Context], Row]
    columns: dict[str, str]
    """Each field's type, in the words of `formats`."""


def _plain(sample: Sample, context: Context) -> Row:
    return {
        **_origin(sample, context),
        "token_ids": sample.token_ids.tolist(),
        "loss_mask": sample.loss_mask,
        "logprobs": sample.logprobs.tolist(),
        "weight_versions": sample.weight_versions,
    }


def _trl(sample: Sample, context: Context) -> Row:
    split = _prompt_length(sample)
    return {
        "prompt_ids": sample.token_ids[:split].tolist(),
        "completion_ids": sample.token_ids[split:].tolist(),
        "logprobs": sample.logprobs[split:].tolist(),
        "env_mask": sample.loss_mask[split:],
        **_key(sample, context),
    }


def _verl(sample: Sample, context: Context) -> Row:
    split, extra = _prompt_length(sample), _origin(sample, context)
    with suppress(UsageError):  # a version such as "default" has no step
        if steps := [-age for age in set(sample.policy_age(0)) if age is not None]:
            extra |= {"min_global_steps": min(steps), "max_global_steps": max(steps)}
    return {
        "prompt_ids": sample.token_ids[:split].tolist(),
        "response_ids": sample.token_ids[split:].tolist(),
        "response_mask": sample.loss_mask[split:],
        "response_logprobs": sample.logprobs[split:].tolist(),
        "num_turns": 2 * len(sample.calls),  # verl counts the user's turns too
        "metrics": {},
        "extra_fields": extra,
    }


def _slime(sample: Sample, context: Context) -> Row:
    split, last = _prompt_length(sample), sample.segments[-1]
    call = next(call for call in context.rollout._calls if call.record.id == last.call)
    choice = next(choice for choice in call.record.choices if choice.index == last.choice)
    cut = choice.finish_reason in ("length", "limit", "max_tokens", "MAX_TOKENS", "incomplete")
    return {
        "tokens": sample.token_ids.tolist(),
        "response_length": len(sample.token_ids) - split,
        "loss_mask": sample.loss_mask[split:],
        "rollout_log_probs": sample.logprobs[split:].tolist(),
        "weight_versions": [v for v in dict.fromkeys(sample.weight_versions) if v is not None],
        "status": "aborted" if call.aborted(choice) else "truncated" if cut else "completed",
        "metadata": _origin(sample, context),
    }


def _prime_rl(sample: Sample, context: Context) -> Row:
    settings = {record.id: record.sampling for record in context.rollout.records}
    temperatures = [1.0] * len(sample.token_ids)
    for part in (part for part in sample.segments if part.trained):
        temperature = settings[part.call].get("temperature", context.temperature)
        if temperature is None:  # engines take the default from the model, so it need not be 1
            raise UsageError(
                f"prime-rl needs each token's temperature, and call {part.call} did not name one. "
                "Give the server's default with --temperature, or temperature= in Python."
            )
        temperatures[part.start : part.end] = [float(temperature)] * (part.end - part.start)
    return {
        "token_ids": sample.token_ids.tolist(),
        "mask": [bool(trained) for trained in sample.loss_mask],
        "logprobs": sample.logprobs.tolist(),
        "temperatures": temperatures,
        "env_name": context.rollout.labels.get("env", "default"),
        **_key(sample, context),
    }


def _nemo_rl(sample: Sample, context: Context) -> Row:
    """It has no mask, so a call that another sample trains on is only a part of the next prompt."""
    output = [
        {
            "prompt_token_ids": sample.token_ids[: part.start].tolist(),
            "generation_token_ids": sample.token_ids[part.start : part.end].tolist(),
            "generation_log_probs": sample.logprobs[part.start : part.end].tolist(),
        }
        for part in sample.segments
        if part.trained
    ]
    return {"response": {"output": output}, **_key(sample, context)}


def _prompt_length(sample: Sample) -> int:
    return next(part.start for part in sample.segments if part.trained)


def _origin(sample: Sample, context: Context) -> Row:
    return {**_key(sample, context), "labels": context.rollout.labels}


def _key(sample: Sample, context: Context) -> Row:
    """What a reward is joined by."""
    choices = [part.choice for part in sample.segments]
    return {"rollout": context.rollout.id, "calls": sample.calls, "choices": choices}


def _columns(**by_type: str) -> dict[str, str]:
    return {name: kind for kind, names in by_type.items() for name in names.split()}


_KEY = _columns(string="rollout", strings="calls", ints="choices")
_VERL = _columns(ints="prompt_ids response_ids response_mask", floats="response_logprobs")
_SLIME = _columns(ints="tokens loss_mask", int="response_length", floats="rollout_log_probs")
_PLAIN = _columns(ints="token_ids loss_mask", floats="logprobs", strings="weight_versions")
_TRL = _columns(ints="prompt_ids completion_ids env_mask", floats="logprobs")
_PRIME = _columns(ints="token_ids", bools="mask", floats="logprobs temperatures", string="env_name")

SHAPES = {
    "sample": Shape(_plain, _KEY | _columns(json="labels") | _PLAIN),
    "trl": Shape(_trl, _TRL | _KEY),
    "verl": Shape(_verl, _VERL | _columns(int="num_turns", json="metrics extra_fields")),
    "slime": Shape(
        _slime, _SLIME | _columns(strings="weight_versions", string="status", json="metadata")
    ),
    "prime-rl": Shape(_prime_rl, _PRIME | _KEY),
    "nemo-rl": Shape(_nemo_rl, _columns(json="response") | _KEY),
}
