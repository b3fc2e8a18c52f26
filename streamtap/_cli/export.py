"""`streamtap export LEDGER`: write a ledger's training samples."""

import argparse
import sys

from .._training.exporting import export
from .._training.formats import FORMATS
from .._training.shapes import SHAPES
from .._training.summary import Summary
from .._view.text import count
from ._common import complain, say
from ._jobs import add_job_arguments, executor_for
from ._reasons import left_out

_INCLUDES = {
    "incomplete": "rollouts in which a call's record is missing",
    "aborted": "calls that the engine or the client stopped",
    "unverified": "choices whose ids no count confirms",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ledger", metavar="LEDGER", help="a ledger's folder or .db file")
    add("-o", "--output", default="-", metavar="FILE", help="default: standard output")
    add("--shape", choices=list(SHAPES), default="sample", help="the trainer to write rows for")
    add("--format", choices=list(FORMATS), help="default: parquet for a .parquet file, else jsonl")
    add("--temperature", type=float, metavar="T", help="the server's default, for prime-rl rows")
    for name, what in _INCLUDES.items():
        add(f"--include-{name}", action="store_true", help=f"also take {what}")
    add_job_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with executor_for(args) as executor:
        summary = export(
            args.ledger,
            sys.stdout if args.output == "-" else args.output,
            shape=args.shape,
            format=args.format,
            temperature=args.temperature,
            include_incomplete=args.include_incomplete,
            include_aborted=args.include_aborted,
            include_unverified=args.include_unverified,
            executor=executor,
        )
    _report(summary)
    return 0


def _report(summary: Summary) -> None:
    for message in summary.damage:
        complain(message)
    say(
        f"Wrote {count(summary.samples, 'sample')} from {count(summary.rollouts, 'rollout')}, "
        f"with {summary.trainable_tokens:,} of {count(summary.sampled_tokens, 'sampled token')}."
    )
    if summary.incomplete_rollouts:
        say(f"Found {count(summary.incomplete_rollouts, 'incomplete rollout')}.")
    for line in left_out(summary):
        say(f"Left out {line}")
