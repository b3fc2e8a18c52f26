"""Pads rows into the arrays of one batch."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

from .._core.errors import UsageError
from .shapes import TOKEN_SHAPES


class _Names(NamedTuple):
    """A shape's names. Its mask and logprobs cover the end of its ids, or all of them."""

    ids: tuple[str, ...]
    mask: str
    logprobs: str
    reward: str = "reward"
    nest: str | None = None
    """The field that holds what the trainer's own class has no place for."""


_NAMES = {
    "sample": _Names(("token_ids",), "loss_mask", "logprobs"),
    "trl": _Names(("prompt_ids", "completion_ids"), "env_mask", "logprobs"),
    "verl": _Names(
        ("prompt_ids", "response_ids"),
        "response_mask",
        "response_logprobs",
        "reward_score",
        "extra_fields",
    ),
    "slime": _Names(("tokens",), "loss_mask", "rollout_log_probs", nest="metadata"),
    "prime-rl": _Names(("token_ids",), "mask", "logprobs"),
}


class _Row(NamedTuple):
    """A row of any shape."""

    ids: list[int]
    mask: Sequence[int]
    logprobs: Sequence[float]
    spans: Sequence[Mapping[str, Any]]
    rollout: object
    reward: float | None
    has_named_rewards: bool
    added: dict[str, Any]
    """The fields that its shape does not have."""


def collate(rows: Iterable[Mapping[str, Any]], *, pad_id: int = 0) -> dict[str, Any]:
    """Rows as numpy arrays, padded on the right to the longest. It needs the `numpy` extra.

    Args:
        rows: As `rows` gives them or `export` writes them, in any shape but `nemo-rl`.
        pad_id: The id to pad with.

    Returns:
        Of shape (rows, tokens), where `[i, j]` is about `input_ids[i, j]`: `input_ids`,
        `attention_mask`, `loss_mask`, `logprobs`, `weight_step` (the number in its weight version,
        or -1) and `temperature` (what it was drawn at, or 1). Of shape (rows,): `reward`, which is
        NaN if no row has one, and `rollout_index`, which counts the rollouts from 0. A number that
        you added to each row is kept under its name, and so is a list of one for each token.

    Raises:
        Error: Only some rows have a reward, or they have only named ones.
    """
    numpy = _numpy()
    if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
        raise UsageError(f"collate takes a list of rows, not {type(rows).__name__}")
    found = [_read(row, number) for number, row in enumerate(rows)]
    size = len(found), max((len(row.ids) for row in found), default=0)
    batch = {
        "input_ids": numpy.full(size, pad_id, numpy.int64),
        "attention_mask": numpy.zeros(size, numpy.int64),
        "loss_mask": numpy.zeros(size, numpy.int64),
        "logprobs": numpy.zeros(size, numpy.float64),
        "reward": numpy.array(_rewards(found), numpy.float64),
        "rollout_index": numpy.array(_rollout_indices(found), numpy.int64),
        "weight_step": numpy.full(size, -1, numpy.int64),
        "temperature": numpy.ones(size, numpy.float64),
    }
    for at, row in enumerate(found):
        start, end = len(row.ids) - len(row.mask), len(row.ids)
        batch["input_ids"][at, :end] = row.ids
        batch["attention_mask"][at, :end] = 1
        batch["loss_mask"][at, start:end] = row.mask
        batch["logprobs"][at, start:end] = row.logprobs
        for span in row.spans:
            tokens = slice(span["start"], min(span["end"], end))
            batch["weight_step"][at, tokens] = span["weight_step"]
            batch["temperature"][at, tokens] = span["temperature"]
    return batch | _added_numbers(found, size)


def _read(row: object, number: int) -> _Row:
    if not isinstance(row, Mapping):
        raise UsageError(f"collate takes what `streamtap.rows` gives, not {type(row).__name__}")
    shape, names = _shape_of(row, number)
    mask, logprobs = row[names.mask], row[names.logprobs]
    if not len(logprobs) == len(mask) == row.get("response_length", len(row[names.ids[-1]])):
        raise UsageError(f"The ids, mask and logprobs of row {number} differ in length")
    about = _nested(row, names.nest) or row
    own = TOKEN_SHAPES[shape].columns | TOKEN_SHAPES[shape].optional
    reward = row.get(names.reward)
    return _Row(
        ids=[id for name in names.ids for id in row[name]],
        mask=mask,
        logprobs=logprobs,
        spans=_prime_rl_spans(row) if shape == "prime-rl" else _nested(about, "spans") or (),
        rollout=about.get("rollout", number),
        reward=None if reward is None or math.isnan(reward) else reward,  # pandas' None is NaN
        has_named_rewards=bool(_nested(about, "rewards") or about.get("reward_extra_info")),
        added={name: value for name, value in row.items() if name not in own},
    )


def _shape_of(row: Mapping[str, Any], number: int) -> tuple[str, _Names]:
    for shape, names in _NAMES.items():
        if all(name in row for name in (*names.ids, names.mask, names.logprobs)):
            return shape, names
    raise UsageError(f'Row {number} has no ids, mask and logprobs: use rows(shape="sample")')


def _nested(row: Mapping[str, Any], name: str | None) -> Any:
    """In Parquet, a nested value is a string of JSON."""
    value = None if name is None else row.get(name)
    return json.loads(value) if isinstance(value, str) else value


def _prime_rl_spans(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Its `temperatures[i]` is that of token `i + 1`, and it has no place for weight versions."""
    return [
        {"start": token, "end": token + 1, "temperature": temperature, "weight_step": -1}
        for token, temperature in enumerate(row.get("temperatures", ()), 1)
        if temperature != 1
    ]


def _rewards(rows: Sequence[_Row]) -> list[float]:
    """One NaN among them would make every advantage of its group NaN."""
    lacking = [row for row in rows if row.reward is None]
    if any(row.has_named_rewards for row in lacking):
        raise UsageError(
            f"Rollout {lacking[0].rollout!r} has only named rewards, and a batch has one for each "
            "row. Give the episode a reward with no name too, or set each row's reward yourself."
        )
    if 0 < len(lacking) < len(rows):
        raise UsageError(
            f"Only {len(rows) - len(lacking)} of {len(rows)} rows have a reward: rollout "
            f"{lacking[0].rollout!r} has none. Leave such rows out, as `follow` does."
        )
    return [math.nan if row.reward is None else row.reward for row in rows]


def _rollout_indices(rows: Sequence[_Row]) -> list[int]:
    indices: dict[object, int] = {}
    return [indices.setdefault(row.rollout, len(indices)) for row in rows]


def _added_numbers(rows: Sequence[_Row], size: tuple[int, int]) -> dict[str, Any]:
    """The caller's own fields, such as an advantage. Those that hold no numbers are passed over."""
    arrays = {}
    for name in dict.fromkeys(name for row in rows for name in row.added):
        values = [_as_numbers(row.added.get(name), row) for row in rows]
        ranks = {None if value is None else value.ndim for value in values}
        if ranks == {0}:
            arrays[name] = _numpy().array(values)
        elif ranks == {1}:
            arrays[name] = _padded(values, rows, size)
        elif 0 in ranks:
            raise UsageError(f"Only some rows have a number as {name!r}: give each row one")
    return arrays


def _as_numbers(value: Any, row: _Row) -> Any:
    """`value` as an array, if it is a number or has one for each token. Else `None`."""
    plain = value.tolist() if hasattr(value, "tolist") else value  # numpy's and torch's
    if isinstance(plain, Real):
        return _numpy().array(plain if isinstance(plain, int) else float(plain))
    is_per_token = isinstance(plain, list | tuple) and len(plain) in (len(row.ids), len(row.mask))
    if is_per_token and all(isinstance(item, int | float) for item in plain):
        return _numpy().array(plain)
    return None


def _padded(values: Sequence[Any], rows: Sequence[_Row], size: tuple[int, int]) -> Any:
    numpy = _numpy()
    padded = numpy.zeros(size, numpy.result_type(*{value.dtype for value in values}))
    for at, (value, row) in enumerate(zip(values, rows, strict=True)):
        padded[at, len(row.ids) - len(value) : len(row.ids)] = value
    return padded


def _numpy() -> Any:
    try:
        import numpy
    except ImportError as error:
        raise UsageError("collate needs numpy: install streamtap's `numpy` extra") from error
    return numpy
