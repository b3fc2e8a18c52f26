"""Pads rows into the arrays of one batch."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._core.errors import UsageError


class _Fields(NamedTuple):
    """A shape's names. Its mask and logprobs cover the end of its ids, or all of them."""

    ids: tuple[str, ...]
    mask: str
    logprobs: str
    reward: str = "reward"


_SHAPES = (
    _Fields(("token_ids",), "loss_mask", "logprobs"),
    _Fields(("prompt_ids", "completion_ids"), "env_mask", "logprobs"),
    _Fields(("prompt_ids", "response_ids"), "response_mask", "response_logprobs", "reward_score"),
    _Fields(("tokens",), "loss_mask", "rollout_log_probs"),
    _Fields(("token_ids",), "mask", "logprobs"),
)


def collate(rows: Iterable[Mapping[str, Any]], *, pad_id: int = 0) -> dict[str, Any]:
    """Rows as numpy arrays, padded on the right to the longest. It needs the `numpy` extra.

    Args:
        rows: As `rows` gives them or `export` writes them, in any shape but `nemo-rl`.
        pad_id: The id to pad with.

    Returns:
        `input_ids`, `attention_mask`, `loss_mask` (int64) and `logprobs` (float64), each of shape
        (rows, tokens), where `logprobs[i, j]` is that of `input_ids[i, j]`; and `reward` (float64),
        with one value for each row, which is NaN where none was given.
    """
    numpy = _numpy()
    if isinstance(rows, Mapping | str | bytes) or not isinstance(rows, Iterable):
        raise UsageError(f"collate takes a list of rows, not {type(rows).__name__}")
    found = [_columns(row, number) for number, row in enumerate(rows)]
    size = len(found), max((len(ids) for ids, *_ in found), default=0)
    batch = {
        "input_ids": numpy.full(size, pad_id, numpy.int64),
        "attention_mask": numpy.zeros(size, numpy.int64),
        "loss_mask": numpy.zeros(size, numpy.int64),
        "logprobs": numpy.zeros(size, numpy.float64),
        "reward": numpy.array([reward for *_, reward in found], numpy.float64),
    }
    for at, (ids, mask, logprobs, _) in enumerate(found):
        start, end = len(ids) - len(mask), len(ids)
        batch["input_ids"][at, :end] = ids
        batch["attention_mask"][at, :end] = 1
        batch["loss_mask"][at, start:end] = mask
        batch["logprobs"][at, start:end] = logprobs
    return batch


def _columns(row: object, number: int) -> tuple[list[int], Sequence[int], Sequence[float], float]:
    if not isinstance(row, Mapping):
        raise UsageError(f"collate takes what `streamtap.rows` gives, not {type(row).__name__}")
    for names in _SHAPES:
        if all(name in row for name in (*names.ids, names.mask, names.logprobs)):
            ids = [id for name in names.ids for id in row[name]]
            mask, logprobs, reward = row[names.mask], row[names.logprobs], row.get(names.reward)
            masked = row.get("response_length", len(row[names.ids[-1]]))
            if not len(logprobs) == len(mask) == masked:
                raise UsageError(f"The ids, mask and logprobs of row {number} differ in length")
            return ids, mask, logprobs, math.nan if reward is None else reward
    raise UsageError(f'Row {number} has no ids, mask and logprobs: use rows(shape="sample")')


def _numpy() -> Any:
    try:
        import numpy
    except ImportError as error:
        raise UsageError("collate needs numpy: install streamtap's `numpy` extra") from error
    return numpy
