"""Samples as a trainer's rows: written to a file, or listed in memory."""

import logging
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import closing, contextmanager
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

from .._core.errors import UsageError
from .._feed import Group
from .._ledger import Sink, read
from .._ledger.errors import noting_damage
from .._ledger.reading import StrPath, as_path
from .._rollouts import Rollout
from .advice import REASONS
from .census import Census
from .decisions import NEED_AN_OPTION, require_one_branch, require_one_model, require_samples
from .formats import FORMATS
from .output import Output, open_output
from .reading_shapes import READING_SHAPES
from .selection import Branch, Policy, policy_of
from .shapes import TOKEN_SHAPES, Row, idle_trl_row
from .summary import Summary
from .sweep import Render, Write, sweep

T = TypeVar("T")

log = logging.getLogger("streamtap")

SHAPES = TOKEN_SHAPES | READING_SHAPES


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
    include_media: bool = False,
    include_raw_logprobs: bool = False,
    last_branch: bool = False,
    executor: Executor | None = None,
) -> Summary:
    """Write one row for each sample, and return figures that account for all that was left out.

    Args:
        ledger: A ledger's path, or a `Sink`.
        output: A path, which is replaced only once the export is whole, or an open file.
        shape: `sample`, `trl`, `verl`, `slime`, `prime-rl` or `nemo-rl`; or, with no token
            ids, `messages` (a row for each branch) or `episodes` (a row for each episode).
        format: `jsonl` or `parquet`. By default, Parquet if the path ends in `.parquet`.
        temperature: The server's default, for `prime-rl` rows of calls that named none.
        models: Train only these models. The others' choices are left out as `other_model`.
            It is needed if there are several, and `["*"]` names them all.
        include_incomplete: Also take rollouts in which a call is, or may be, missing.
        include_aborted: Also take calls that the engine or the client stopped, and episodes
            that such a call interrupted.
        include_unverified: Also take choices whose ids no count confirms.
        include_unaligned: Also take exact ids that lack logprobs, with NaN for those.
        include_media: Also take samples whose prompt has images, audio or files.
        include_raw_logprobs: Also take tokens whose logprobs may not be the sampler's.
        last_branch: Take only the branch that ends each rollout.
        executor: Reads and links the rollouts in parallel.

    Raises:
        Error: There are several models and `models` names none, or `raw_logprobs`, `media` or
            `no_messages` leave nothing to write.
    """
    policy = policy_of(
        models=models,
        include_incomplete=include_incomplete,
        include_aborted=include_aborted,
        include_unverified=include_unverified,
        include_unaligned=include_unaligned,
        include_media=include_media,
        include_raw_logprobs=include_raw_logprobs,
        last_branch=last_branch,
    )
    source = ledger if isinstance(ledger, Sink) else as_path(ledger)
    with _writing(source, output, shape, format, temperature) as (render, write):
        summary = sweep(source, policy, executor, render, write, SHAPES[shape].select)
        require_samples(summary.samples, summary.left_out)
    return summary


def export_groups(
    ledger: StrPath,
    groups: Iterable[Group],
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
            for rollout in group._all:
                # Only the group shows a missing reward. The rollout itself shows all else.
                lacks_reward = group.dropped.get(rollout.id) == "no_reward"
                chosen = SHAPES[shape].select(
                    rollout, policy, "no_reward" if lacks_reward else None
                )
                census.add(rollout, chosen)
                require_one_model(census.models)
                write([render(branch) for branch in chosen.branches])
        so_far = census.summary()
        require_samples(so_far.samples, so_far.left_out)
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
    include_media: bool = False,
    include_raw_logprobs: bool = False,
    last_branch: bool = False,
) -> list[dict[str, Any]]:
    """The rows that `export` would write for these rollouts, in their order. It has its options.

    TRL pairs rows with prompts by position. So the shape `trl` gives exactly one row for each
    rollout, which trains nothing if the rollout has nothing to train on.

    Raises:
        Error: As `export` does; or the shape is `trl`, a rollout forks, and `last_branch` is off.
    """
    form = _pick(SHAPES, shape, "shape")
    _check_temperature(temperature)
    policy = policy_of(
        models=models,
        include_incomplete=include_incomplete,
        include_aborted=include_aborted,
        include_unverified=include_unverified,
        include_unaligned=include_unaligned,
        include_media=include_media,
        include_raw_logprobs=include_raw_logprobs,
        last_branch=last_branch,
    )
    selected = [(rollout, form.select(rollout, policy, None)) for rollout in _checked(rollouts)]
    require_one_model({model for _, chosen in selected for model in chosen.models})
    left_out = Counter(reason for _, chosen in selected for reason, _ in chosen.left_out)
    if any(chosen.branches for _, chosen in selected):
        _tell_of_losses(left_out)
    else:
        _explain_no_rows(set(left_out))
    found: list[Row] = []
    for rollout, chosen in selected:
        own = [form.row(branch, temperature) for branch in chosen.branches]
        if shape == "trl":
            require_one_branch(rollout, len(own))
            own = own or [idle_trl_row(rollout)]
        found += own
    return found


def _tell_of_losses(left_out: Counter[str]) -> None:
    """The rows look sound, and may be only an agent's side calls, with all of its reward."""
    for reason in (*NEED_AN_OPTION, "messages_lost"):
        if count := left_out[reason]:
            log.warning("Choices left out as %s (%d): %s.", reason, count, REASONS[reason])


def _explain_no_rows(reasons: set[str]) -> None:
    require_samples(0, reasons)
    for reason in sorted(reasons - {"aside"}):
        log.warning("No row trains anything. Left out as %s: %s.", reason, REASONS[reason])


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


def _render(shape: str, format: str, temperature: float | None, branch: object) -> Any:
    row = SHAPES[shape].row(branch, temperature)
    has_nan = isinstance(branch, Branch) and branch.has_nan
    return FORMATS[format].encode(row, SHAPES[shape], has_nan=has_nan)
