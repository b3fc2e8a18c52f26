"""What a trainer needs to repeat the sampler's own computation: routed experts and sampling masks.

Both come with each call, and a trainer wants them for a whole sample. A row that the ledger does
not have is counted, and never made up: zeros would be read as "expert 0".
"""

import math
import sys
from array import array
from typing import Any, NamedTuple

from .._core.findings import MASK_INVALID
from .._core.packed import TokenIds
from .selection import Branch, Turn

# Where a request names the first position that it wants routed experts for.
_FIRST_ROW = ("routed_experts_prompt_start", "routed_experts_start_len")
_TYPECODES = {
    "int8": "b",
    "uint8": "B",
    "int16": "h",
    "uint16": "H",
    "int32": "i",
    "uint32": "I",
    "int64": "q",
    "uint64": "Q",
}
_NUMPY_CODES = {f"{name[0]}{array(code).itemsize}": name for name, code in _TYPECODES.items()}


class Experts(NamedTuple):
    """A row for each token of a sample but the last, which the model was never fed."""

    parts: list[memoryview]
    """The rows, little-endian, in runs."""
    dtype: str
    shape: tuple[int, ...]
    """Rows, layers and experts. SGLang does not tell the last two apart, so they are then one."""

    def padded(self) -> "Experts":
        """With a row for the last token too. Nothing is predicted from it, so any will do."""
        size = math.prod(self.shape[1:]) * _item_size(self.dtype)
        shape = (self.shape[0] + 1, *self.shape[1:])
        return Experts([*self.parts, self.parts[-1][-size:]], self.dtype, shape)

    def tobytes(self) -> bytes:
        return b"".join(self.parts)

    def tolist(self) -> list[Any]:
        items = array(_TYPECODES[self.dtype], self.tobytes())
        if sys.byteorder == "big":
            items.byteswap()
        view: Any = memoryview(items).cast("B")
        return list(view.cast(items.typecode, self.shape).tolist())


class Masks(NamedTuple):
    """The ids that each token of a sample was drawn from."""

    ids: TokenIds
    """The rows, one after another."""
    counts: list[int]
    """For each token, the length of its row: 0 where it is masked, or its row is missing."""


class _Rows(NamedTuple):
    """One call's routed experts, with their place in the sample."""

    start: int
    data: memoryview
    dtype: str
    row_shape: tuple[int, ...]


def routed_experts(branch: Branch) -> tuple[Experts | None, int]:
    """A sample's experts, or else how many rows it lacks. With neither, no call had or sought any.

    A call that ends at `end` has rows up to `end - 1`, so the row of its last token comes from the
    call that extends it. Where two calls have a row, the earlier one's is taken: that is the
    routing under which the earlier reply was sampled.
    """
    # Another model's turn is only context here, and its routing is not this model's.
    own = [turn for turn in branch.turns if turn.model == branch.sample.model]
    if not any(map(_has_or_sought_experts, own)):
        return None, 0
    first: _Rows | None = None
    parts, covered, found = [], 0, 0
    for turn in own:
        rows = _rows_of(turn)
        first = first or rows
        if not rows or not first or (rows.dtype, rows.row_shape) != (first.dtype, first.row_shape):
            continue
        start, end = max(covered, rows.start), turn.segment.end - 1
        if start < end:
            size = math.prod(rows.row_shape) * _item_size(rows.dtype)
            parts.append(rows.data[(start - rows.start) * size : (end - rows.start) * size])
            covered, found = end, found + end - start
    wanted = len(branch.sample.token_ids) - 1
    if first is None or found < wanted:
        return None, wanted - found
    return Experts(parts, first.dtype, (wanted, *first.row_shape)), 0


def _has_or_sought_experts(turn: Turn) -> bool:
    if turn.choice.routed_experts is not None:
        return True
    return any(map(turn.settings.get, (*_FIRST_ROW, "return_routed_experts")))


def _rows_of(turn: Turn) -> _Rows | None:
    """`None` unless they fill the positions that they should, as a shifted row is a wrong one."""
    experts = turn.choice.routed_experts
    if experts is None:
        return None
    dtype = _NUMPY_CODES.get(experts.dtype.lstrip("<|="), experts.dtype)
    start = experts.start
    if start is None:
        asked = next((turn.settings[name] for name in _FIRST_ROW if name in turn.settings), 0)
        start = int(asked) if math.isfinite(asked) else -1
    count = turn.segment.end - 1 - start
    if dtype not in _TYPECODES or start < 0 or count <= 0:
        return None
    shape = experts.shape or (count, len(experts.data) // _item_size(dtype) // count)
    fits = shape[0] == count and 0 < math.prod(shape) * _item_size(dtype) == len(experts.data)
    return _Rows(start, memoryview(experts.data), dtype, shape[1:]) if fits else None


def _item_size(dtype: str) -> int:
    return array(_TYPECODES[dtype]).itemsize


def sampling_masks(branch: Branch) -> tuple[Masks | None, int]:
    """A sample's masks if it has any, and how many trained tokens should have one and do not."""
    trained = [turn for turn in branch.turns if turn.segment.trained]
    if not any(map(_has_or_sought_masks, trained)):
        return None, 0
    ids, counts, missing = [], [0] * len(branch.sample.token_ids), 0
    for turn in trained:
        start, end, mask = turn.segment.start, turn.segment.end, turn.choice.sampling_mask
        if mask is not None and len(mask.counts) == end - start:
            counts[start:end] = mask.counts
            ids.append(TokenIds(mask.ids).tobytes())
        missing += counts[start:end].count(0)
    return Masks(TokenIds.frombytes(b"".join(ids)), counts) if any(ids) else None, missing


def _has_or_sought_masks(turn: Turn) -> bool:
    if turn.choice.sampling_mask is not None or turn.settings.get("return_sampling_mask"):
        return True
    return any(finding.code == MASK_INVALID.code for finding in turn.record.findings)
