"""A sample as the row that each trainer takes.

Where a trainer splits a sample into prompt and response, the response begins at the first token
that is trained on.
"""

from base64 import b64encode
from collections.abc import Callable
from hashlib import sha256
from itertools import accumulate, groupby
from typing import Any, NamedTuple

from .._core.episodes import MAIN_REWARD
from .._core.errors import UsageError
from .._core.numbers import little_endian
from .._core.packed import TokenIds
from .._core.values import text_to_bytes
from .._rollouts import Rollout
from .._rollouts.samples import step_of
from .._wire.finish_reasons import CUT_SHORT
from .._wire.sampling import LEAST_TEMPERATURE, temperature_of
from .replay_data import Experts, Masks, routed_experts, sampling_masks
from .selection import Branch, Choices, Policy, Turn, select

Row = dict[str, Any]


class Shape(NamedTuple):
    row: Callable[[Any, float | None], Row]
    """It is also given the temperature of calls whose request named none."""
    columns: dict[str, str]
    """Each field's type, in the words of `formats`."""
    optional: dict[str, str] = {}
    """The fields that only some rows have."""
    select: Callable[[Rollout, Policy, str | None], Choices[Any]] = select
    """What of a rollout becomes a row."""


def _plain(branch: Branch, temperature: float | None) -> Row:
    sample, rollout = branch.sample, branch.rollout
    row = {
        **_origin(branch),
        "reward": rollout.reward,
        "rewards": dict(rollout.rewards),
        "model": sample.model,
        "sampling": [dict(turn.settings) for turn in branch.turns],
        "media": list(branch.media),
        "token_ids": sample.token_ids.tolist(),
        "loss_mask": sample.loss_mask,
        "logprobs": branch.logprobs(),
        "weight_versions": sample.weight_versions,
        "spans": _spans(branch, temperature),
        **_media(branch),
    }
    if experts := _experts(branch, row):
        row["routed_experts"] = experts.tolist()
    if masks := _masks(branch, row):
        row |= {"sampling_mask": masks.ids.tolist(), "sampling_mask_counts": masks.counts}
    return row


def _trl(branch: Branch, temperature: float | None) -> Row:
    sample, split = branch.sample, _prompt_length(branch)
    return {
        "prompt_ids": sample.token_ids[:split].tolist(),
        "completion_ids": sample.token_ids[split:].tolist(),
        "logprobs": branch.logprobs(split),
        "env_mask": sample.loss_mask[split:],
        "spans": _spans(branch, temperature),
        "reward": branch.rollout.reward,
        "rewards": dict(branch.rollout.rewards),
        "group": branch.rollout.group,
        **_key(branch),
        **_media(branch),
    }


def idle_trl_row(rollout: Rollout) -> Row:
    """Holds a rollout's place and trains nothing. TRL fails on an empty prompt or completion."""
    return {
        "prompt_ids": [0],
        "completion_ids": [0],
        "logprobs": [0.0],
        "env_mask": [0],
        "spans": [],
        "reward": rollout.reward,
        "rewards": dict(rollout.rewards),
        "group": rollout.group,
        "rollout": rollout.id,
        "calls": [],
        "choices": [],
    }


def _verl(branch: Branch, temperature: float | None) -> Row:
    sample, rollout, split = branch.sample, branch.rollout, _prompt_length(branch)
    steps = [_step(version) for version in _versions(branch)] or [0]
    extra = _origin(branch) | {
        # verl casts these to int at every step, so they cannot be left out.
        "min_global_steps": min(steps),
        "max_global_steps": max(steps),
        "reward_extra_info": _named_rewards(rollout),
        "spans": _spans(branch, temperature),
    }
    if rollout.group is not None:
        extra["uid"] = rollout.group
    row = {
        "prompt_ids": sample.token_ids[:split].tolist(),
        "response_ids": sample.token_ids[split:].tolist(),
        "response_mask": sample.loss_mask[split:],
        "response_logprobs": branch.logprobs(split),
        "reward_score": rollout.reward,
        "num_turns": 2 * len(sample.calls),  # verl counts the user's turns too
        "metrics": {},
        "extra_fields": extra,
    }
    if experts := _experts(branch, extra):
        row["routed_experts"] = experts.tolist()
    if parts := branch.media_parts:
        row["multi_modal_data"] = _by_modality(parts)
        extra["media_parts"] = parts
    return row


def _by_modality(parts: list[Row]) -> dict[str, list[str]]:
    """Each medium's address or `data:` URL, under verl's name for its kind."""
    found: dict[str, list[str]] = {}
    for part in parts:
        if (kind := part.get("type")) in ("image_url", "video_url", "audio_url"):
            url = part[kind]["url"] if isinstance(part[kind], dict) else part[kind]
            found.setdefault(kind.replace("_url", "s"), []).append(url)
    return found


def _step(version: str) -> int:
    """A label with no number, such as a fresh vLLM's `default`, is the weights before any step."""
    return step_of(version) or 0


def _slime(branch: Branch, temperature: float | None) -> Row:
    sample, rollout, split = branch.sample, branch.rollout, _prompt_length(branch)
    last, metadata = branch.turns[-1], _origin(branch)
    metadata |= {"rewards": dict(rollout.rewards), "spans": _spans(branch, temperature)}
    metadata |= _media(branch)
    cut = last.choice.finish_reason in CUT_SHORT
    row = {
        "tokens": sample.token_ids.tolist(),
        "response_length": len(sample.token_ids) - split,
        "loss_mask": sample.loss_mask[split:],
        "rollout_log_probs": branch.logprobs(split),
        "weight_versions": _versions(branch),
        "status": "aborted" if last.aborted else "truncated" if cut else "completed",
        "reward": rollout.reward,
        # slime weighs the samples that share this as one rollout, so a fork is not counted twice.
        "rollout_id": _number(rollout.id),
        "group_index": None if rollout.group is None else _number(rollout.group),
        "metadata": metadata,
    }
    if experts := _experts(branch, metadata):
        row["rollout_routed_experts"] = experts.tolist()
    if masks := _masks(branch, metadata):
        row["rollout_top_p_token_ids"] = masks.ids.tolist()
        row["rollout_top_p_token_offsets"] = list(accumulate(masks.counts[split:], initial=0))
    return row


def _number(name: str) -> int:
    """The same in every process and export, and small enough for any JSON reader."""
    return int.from_bytes(sha256(text_to_bytes(name)).digest()[:8]) >> 11


def _prime_rl(branch: Branch, temperature: float | None) -> Row:
    sample, rollout = branch.sample, branch.rollout
    # prime-rl divides the logits at position i by `temperatures[i]`, and they predict token i + 1.
    temperatures = [1.0] * len(sample.token_ids)
    for turn in branch.turns:
        if turn.segment.trained:
            start, end = turn.segment.start, turn.segment.end
            temperatures[start - 1 : end - 1] = [_divisor(turn, temperature)] * (end - start)
    row = {
        "token_ids": sample.token_ids.tolist(),
        "mask": list(map(bool, sample.loss_mask)),
        "logprobs": branch.logprobs(),
        "temperatures": temperatures,
        "env_name": branch.labels.get("env", "default"),
        **_key(branch),
        **_media(branch),
    }
    # `TrainingSample` has no place for these, and refuses an argument that it does not know.
    if rollout.status is not None:
        row |= {"reward": rollout.reward, "group": rollout.group}
    if experts := _experts(branch, row):
        experts = experts.padded()
        data = b64encode(experts.tobytes()).decode()
        row["routed_experts"] = {"data": data, "shape": [*experts.shape], "dtype": experts.dtype}
    if masks := _masks(branch, row):
        row["sampling_mask"] = {
            "ids": _base64(masks.ids),
            "counts": _base64(TokenIds(masks.counts)),
        }
    return row


def _divisor(turn: Turn, default: float | None) -> float:
    if default is None and "temperature" not in turn.settings:
        # Engines take the default from the model, so it need not be 1.
        raise UsageError(
            f"prime-rl needs each token's temperature, and call {turn.segment.call} did not name "
            "one. Give the server's default with --temperature, or temperature= in Python."
        )
    return _temperature(turn, default)


def _temperature(turn: Turn, default: float | None) -> float:
    """What divides the logits of a turn's tokens."""
    temperature = temperature_of(turn.record, turn.choice)
    if default is not None and "temperature" not in turn.settings:
        temperature = default
    # At 0 an engine takes the likeliest token, and does not scale its logprob. 0 would give NaN.
    return float(temperature) if temperature >= LEAST_TEMPERATURE else 1.0


def _base64(numbers: TokenIds) -> str:
    return b64encode(little_endian(numbers.tobytes(), "i")).decode()


def _nemo_rl(branch: Branch, temperature: float | None) -> Row:
    """It has no mask, so a call that another sample trains on is only a part of the next prompt."""
    sample, rollout = branch.sample, branch.rollout
    output: list[Row] = []
    row = {
        "response": {"output": output},
        "responses_create_params": {"input": []},
        "reward": rollout.reward,
        "group": rollout.group,
        **_key(branch),
        **_media(branch),
    }
    routes = experts.padded().tolist() if (experts := _experts(branch, row)) else []
    ids = sample.token_ids.tolist()
    for part in sample.segments:
        if part.trained:
            item = {
                "prompt_token_ids": ids[: part.start],
                "generation_token_ids": ids[part.start : part.end],
                "generation_log_probs": sample.logprobs[part.start : part.end].tolist(),
            }
            output.append(item | {"routed_experts": routes[: part.end]} if routes else item)
    return row


def _media(branch: Branch) -> Row:
    return {"media_parts": parts} if (parts := branch.media_parts) else {}


def _experts(branch: Branch, row: Row) -> Experts | None:
    """A sample's routed experts. If rows are missing, their number is put in `row`."""
    experts, missing = routed_experts(branch)
    if missing:
        row["routed_experts_missing"] = missing
    return experts


def _masks(branch: Branch, row: Row) -> Masks | None:
    """A sample's sampling masks. If rows are missing, their number is put in `row`."""
    masks, missing = sampling_masks(branch)
    if missing:
        row["sampling_mask_missing"] = missing
    return masks


def _spans(branch: Branch, default_temperature: float | None) -> list[Row]:
    """How each run of trained tokens was drawn. Positions count from the start of the prompt."""
    spans = []
    for turn in branch.turns:
        if not turn.segment.trained:
            continue
        start, temperature = turn.segment.start, _temperature(turn, default_temperature)
        for version, run in groupby(branch.sample.weight_versions[start : turn.segment.end]):
            end, step = start + len(list(run)), None if version is None else step_of(version)
            drawn = {"temperature": temperature, "weight_step": -1 if step is None else step}
            spans.append({"start": start, "end": end, **drawn})
            start = end
    return spans


def _prompt_length(branch: Branch) -> int:
    return next(part.start for part in branch.sample.segments if part.trained)


def _versions(branch: Branch) -> list[str]:
    return [v for v in dict.fromkeys(branch.sample.weight_versions) if v is not None]


def episode_rewards(rollout: Rollout) -> dict[str, float]:
    """Not those of single calls, whose names differ from row to row."""
    return {name: value for name, value in rollout.rewards.items() if "@" not in name}


def _named_rewards(rollout: Rollout) -> dict[str, float]:
    """verl wants the same names in every row, and has the main reward apart."""
    return {name: it for name, it in episode_rewards(rollout).items() if name != MAIN_REWARD}


def _origin(branch: Branch) -> Row:
    return {**_key(branch), "labels": branch.labels, "group": branch.rollout.group}


def _key(branch: Branch) -> Row:
    """What anything of the user's own is joined by."""
    choices = [part.choice for part in branch.sample.segments]
    return {"rollout": branch.rollout.id, "calls": branch.sample.calls, "choices": choices}


def columns_of(**by_type: str) -> dict[str, str]:
    return {name: kind for kind, names in by_type.items() for name in names.split()}


_KEY = columns_of(string="rollout", strings="calls", ints="choices")
_EPISODE = columns_of(float="reward", string="group")
_MISSING = columns_of(int="routed_experts_missing sampling_mask_missing")
_MEDIA = columns_of(json="media_parts")

TOKEN_SHAPES = {
    "sample": Shape(
        _plain,
        _KEY
        | _EPISODE
        | columns_of(json="labels rewards sampling spans", string="model", strings="media")
        | columns_of(ints="token_ids loss_mask", floats="logprobs", strings="weight_versions"),
        columns_of(json="routed_experts", ints="sampling_mask sampling_mask_counts")
        | _MISSING
        | _MEDIA,
    ),
    "trl": Shape(
        _trl,
        columns_of(ints="prompt_ids completion_ids env_mask", floats="logprobs")
        | columns_of(json="rewards spans")
        | _EPISODE
        | _KEY,
        _MEDIA,
    ),
    "verl": Shape(
        _verl,
        columns_of(ints="prompt_ids response_ids response_mask", floats="response_logprobs")
        | columns_of(float="reward_score", int="num_turns", json="metrics extra_fields"),
        columns_of(json="routed_experts multi_modal_data"),
    ),
    "slime": Shape(
        _slime,
        columns_of(ints="tokens loss_mask", int="response_length", floats="rollout_log_probs")
        | columns_of(strings="weight_versions", string="status", float="reward")
        | columns_of(int="rollout_id group_index", json="metadata"),
        columns_of(
            json="rollout_routed_experts",
            ints="rollout_top_p_token_ids rollout_top_p_token_offsets",
        ),
    ),
    "prime-rl": Shape(
        _prime_rl,
        columns_of(
            ints="token_ids", bools="mask", floats="logprobs temperatures", string="env_name"
        )
        | _KEY,
        _EPISODE | columns_of(json="routed_experts sampling_mask") | _MISSING | _MEDIA,
    ),
    "nemo-rl": Shape(
        _nemo_rl,
        columns_of(json="response responses_create_params") | _EPISODE | _KEY,
        _MISSING | _MEDIA,
    ),
}
