"""Writes a ledger's samples."""

import os
from collections.abc import Mapping
from concurrent.futures import Executor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from .._core.errors import UsageError
from .._ledger import read
from .._ledger.reading import StrPath, as_path
from .._rollouts import Rollout, Sample
from .formats import FORMATS
from .output import Output, open_output
from .shapes import SHAPES, Context
from .summary import Policy, Summary
from .sweep import sweep

T = TypeVar("T")


def export(
    ledger: StrPath,
    output: Output,
    *,
    shape: str = "sample",
    format: str | None = None,
    temperature: float | None = None,
    include_incomplete: bool = False,
    include_aborted: bool = False,
    include_unverified: bool = False,
    executor: Executor | None = None,
) -> Summary:
    """Write one row for each sample, and return figures that account for all that was left out.

    Args:
        output: A path, which is replaced only once the export is whole, or an open file.
        shape: `sample`, `trl`, `verl`, `slime`, `prime-rl` or `nemo-rl`.
        format: `jsonl` or `parquet`. By default, Parquet if the path ends in `.parquet`.
        temperature: The server's default, for `prime-rl` rows of calls that named none.
        include_incomplete: Also take rollouts in which a call's record is missing.
        include_aborted: Also take calls that the engine or the client stopped.
        include_unverified: Also take choices whose ids no count confirms.
        executor: Reads and links the rollouts in parallel.
    """
    format = format or _format_of(output)
    kind, columns = _pick(FORMATS, format, "format"), _pick(SHAPES, shape, "shape").columns
    path = as_path(ledger)
    read(path)  # a bad ledger is refused before the output is touched
    policy = Policy(include_incomplete, include_aborted, include_unverified)
    with (
        open_output(output, Path(os.path.realpath(path)), binary=kind.binary) as file,
        closing(kind(file, columns)) as writer,
    ):
        write: Any = writer.write
        return sweep(path, policy, executor, partial(_render, shape, format, temperature), write)


def _format_of(output: Output) -> str:
    suffix = Path(output).suffix.lower() if isinstance(output, str | os.PathLike) else ""
    if suffix in (".csv", ".tsv", ".arrow", ".pt", ".npz", ".pkl", ".gz", ".zst", ".zip"):
        raise UsageError(f"An export cannot be a {suffix} file: name a .jsonl or .parquet file")
    return "parquet" if suffix in (".parquet", ".pq") else "jsonl"


def _pick(known: Mapping[str, T], name: str, what: str) -> T:
    if name not in known:
        raise UsageError(f"Unknown {what} {name!r}; the {what}s are {', '.join(known)}")
    return known[name]


def _render(
    shape: str, format: str, temperature: float | None, rollout: Rollout, sample: Sample
) -> Any:
    row, columns = SHAPES[shape]
    return FORMATS[format].encode(row(sample, Context(rollout, temperature)), columns)
