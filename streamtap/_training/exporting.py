"""Samples as a trainer's rows: written to a file, or listed in memory."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

from .._core.errors import UsageError
from .._ledger import Sink, read
from .._ledger.errors import noting_damage
from .._ledger.reading import StrPath, as_path
from .._rollouts import Rollout
from .advice import WARNINGS
from .census import Census
from .formats import FORMATS
from .output import Output, open_output
from .selection import Branch, Policy, final_branch, policy_of, select
from .shapes import SHAPES, Row, idle_trl_row
from .summary import Summary
from .sweep import Render, Write, render_all, sweep

T = TypeVar("T")


def export(
    ledger: StrPath | Sink,
    output: Output,
    *,
    shape: str = "sample",
    format: str | None = None,
    temperature: float | None = None,
    models: Iterable[str] | None = None,
    include_incomplete: bool = False,
    include_aborted: bool = False,
    include_unverified: bool = False,
    include_unaligned: bool = False,
    executor: Executor | None = None,
) -> Summary:
    """Write one row for each sample, and return figures that account for all that was left out.

    Args:
        ledger: A ledger's path, or a `Sink`.
        output: A path, which is replaced only once the export is whole, or an open file.
        shape: `sample`, `trl`, `verl`, `slime`, `prime-rl` or `nemo-rl`.
        format: `jsonl` or `parquet`. By default, Parquet if the path ends in `.parquet`.
        temperature: The server's default, for `prime-rl` rows of calls that named none.
        models: Train only these models. The others' choices are left out as `other_model`.
        include_incomplete: Also take rollouts in which a call's record is missing.
        include_aborted: Also take calls that the engine or the client stopped.
        include_unverified: Also take choices whose ids no count confirms.
        include_unaligned: Also take exact ids that lack logprobs, with NaN for those.
        executor: Reads and links the rollouts in parallel.
    """
    policy = policy_of(
        models=models,
        include_incomplete=include_incomplete,
        include_aborted=include_aborted,
        include_unverified=include_unverified,
        include_unaligned=include_unaligned,
    )
    source = ledger if isinstance(ledger, Sink) else as_path(ledger)
    with _writing(source, output, shape, format, temperature) as (render, write):
        return sweep(source, policy, executor, render, write)


def export_groups(
    ledger: StrPath,
    groups: Iterable[Iterable[Rollout]],
    output: Output,
    policy: Policy,
    *,
    shape: str,
    format: str | None,
    temperature: float | None,
) -> Summary:
    """Like `export`, for rollouts that are taken from the ledger a group at a time."""
    census = Census()
    with (
        _writing(as_path(ledger), output, shape, format, temperature) as (render, write),
        noting_damage() as damage,
    ):
        for group in groups:
            write(render_all(group, policy, render, census))
    census.add_damage(damage)
    return census.summary()


def rows(
    rollouts: Iterable[Rollout],
    *,
    shape: str = "sample",
    temperature: float | None = None,
    models: Iterable[str] | None = None,
    include_incomplete: bool = False,
    include_aborted: bool = False,
    include_unverified: bool = False,
    include_unaligned: bool = False,
) -> list[dict[str, Any]]:
    """The rows that `export` would write for these rollouts, in their order. It has its options.

    TRL pairs rows with prompts by position. So the shape `trl` gives exactly one row for each
    rollout: the branch that ends it, or else a row that trains nothing.

    Warns if the rollouts have samples of more than one model, and `models` did not name them.
    """
    to_row = _pick(SHAPES, shape, "shape").row
    _check_temperature(temperature)
    policy = policy_of(
        models=models,
        include_incomplete=include_incomplete,
        include_aborted=include_aborted,
        include_unverified=include_unverified,
        include_unaligned=include_unaligned,
    )
    found: list[Row] = []
    trained_models: set[str | None] = set()
    for rollout in _checked(rollouts):
        branches = select(rollout, policy).branches
        # Of all the branches: if a judge ends every episode, TRL's rows have that one model.
        trained_models.update(branch.sample.model for branch in branches)
        if shape != "trl":
            found += [to_row(branch, temperature) for branch in branches]
        elif last := final_branch(rollout, policy):
            found.append(to_row(last, temperature))
        else:
            found.append(idle_trl_row(rollout))
    if models is None and len(trained_models) > 1:
        names = sorted(name or "one with no name" for name in trained_models)
        warnings.warn(f"{WARNINGS['several_models']} They are {', '.join(names)}.", stacklevel=2)
    return found


def _checked(rollouts: object) -> Iterator[Rollout]:
    expected = "rows takes rollouts, such as `group.rollouts` or `streamtap.rollouts(path)`"
    if isinstance(rollouts, str | bytes) or not isinstance(rollouts, Iterable):
        raise UsageError(f"{expected}, not {type(rollouts).__name__}")
    for rollout in rollouts:
        if not isinstance(rollout, Rollout):
            raise UsageError(f"{expected}, but one is {type(rollout).__name__}")
        yield rollout


@contextmanager
def _writing(
    ledger: Path | Sink, output: Output, shape: str, format: str | None, temperature: float | None
) -> Iterator[tuple[Render[Any], Write[Any]]]:
    """How to encode a row, in any process, and how to write those. Bad options touch no output."""
    format = format or _format_of(output)
    kind, columns = _pick(FORMATS, format, "format"), _pick(SHAPES, shape, "shape")
    _check_temperature(temperature)
    path = None
    if isinstance(ledger, Path):
        read(ledger)  # refuses what is not a ledger
        path = Path(os.path.realpath(ledger))
    with (
        open_output(output, path, binary=kind.binary) as file,
        closing(kind(file, columns)) as writer,
    ):
        yield partial(_render, shape, format, temperature), writer.write
        writer.finish()


def _format_of(output: Output) -> str:
    suffix = Path(output).suffix.lower() if isinstance(output, str | os.PathLike) else ""
    if suffix in (".csv", ".tsv", ".arrow", ".pt", ".npz", ".pkl", ".gz", ".zst", ".zip"):
        raise UsageError(f"An export cannot be a {suffix} file: name a .jsonl or .parquet file")
    return "parquet" if suffix in (".parquet", ".pq") else "jsonl"


def _pick(known: Mapping[str, T], name: str, what: str) -> T:
    if not isinstance(name, str) or name not in known:
        raise UsageError(f"Unknown {what} {name!r}; the {what}s are {', '.join(known)}")
    return known[name]


def _check_temperature(value: object) -> None:
    if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise UsageError(f"temperature must be a number from 0 up, not {value!r}")


def _render(shape: str, format: str, temperature: float | None, branch: Branch) -> Any:
    row = SHAPES[shape].row(branch, temperature)
    return FORMATS[format].encode(row, SHAPES[shape], has_nan=branch.has_nan)
