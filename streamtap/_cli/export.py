"""`streamtap export LEDGER`: write a ledger's training samples, or those that are new."""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator

from .._core.errors import UsageError
from .._feed import Group
from .._feed.drops import DROPS
from .._feed.follower import ABANDON_SECONDS
from .._feed.following import Following, new_follower
from .._feed.notices import half_filled
from .._training.exporting import SHAPES, export, export_groups
from .._training.formats import FORMATS
from .._training.reading_shapes import READING_SHAPES
from .._training.selection import policy_of
from .._training.summary import Summary
from .._view.text import count
from ._common import complain, listed, say
from ._jobs import add_job_arguments, executor_for
from ._selection import add_selection_arguments, left_out, selection_of, warnings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("ledger", metavar="LEDGER", help="a ledger's folder or .db file")
    add("-o", "--output", default="-", metavar="FILE", help="default: standard output")
    add("--shape", choices=list(SHAPES), default="sample", help="a trainer's rows, or others")
    add("--format", choices=list(FORMATS), help="default: parquet for a .parquet file, else jsonl")
    add("--temperature", type=float, metavar="T", help="the server's default, for prime-rl rows")
    add_selection_arguments(parser)
    add_job_arguments(parser)
    add = parser.add_argument_group(
        "new episodes only",
        "With --after or --group-size, write the groups that have ended, and print the next "
        "cursor: on standard output, or as the last line of standard error if the rows go there.",
    ).add_argument
    add("--after", metavar="CURSOR", help="start where an earlier export stopped; '' is the start")
    add("--group-size", type=int, metavar="N", help="how many episodes make a group")
    add(
        "--abandon-after",
        type=float,
        metavar="SECONDS",
        help="give up on silent episodes (default: 3600)",
    )


def run(args: argparse.Namespace) -> int:
    output = sys.stdout if args.output == "-" else args.output
    form = {"shape": args.shape, "format": args.format, "temperature": args.temperature}
    if args.after is None and args.group_size is None:
        if args.abandon_after is not None:
            raise UsageError("--abandon-after needs --after or --group-size")
        with executor_for(args) as executor:
            _report(
                args.shape,
                export(args.ledger, output, **form, **selection_of(args), executor=executor),
            )
        return 0
    patience = ABANDON_SECONDS if args.abandon_after is None else args.abandon_after
    follower = new_follower(args.ledger, args.group_size, args.after, patience)
    dropped: Counter[str] = Counter()

    def groups() -> Iterator[Group]:
        for group in Following(follower, timeout=0, notices=None):
            if args.shape not in READING_SHAPES:  # those take an episode that has no ids
                dropped.update(group.dropped.values())
            yield group

    _report(
        args.shape,
        export_groups(args.ledger, groups(), output, policy_of(**selection_of(args)), **form),
    )
    if dropped:
        say(f"Episodes dropped from their groups: {listed(dropped)}.")
    for reason in dropped:
        say(f"An episode is dropped as {reason} if {DROPS[reason]}.")
    if follower.position.filling:
        say(half_filled(follower.position, args.group_size))
    # Last of all: whoever has the cursor may take it that the rows before it are safe.
    print(follower.cursor(), file=sys.stderr if output is sys.stdout else sys.stdout)
    return 0


def _report(shape: str, summary: Summary) -> None:
    for message in summary.damage:
        complain(message)
    rollouts, tokens = (
        count(summary.rollouts, "rollout"),
        count(summary.sampled_tokens, "sampled token"),
    )
    if shape in READING_SHAPES:
        say(f"Wrote {count(summary.samples, 'row')} from {rollouts}.")
    else:
        samples = count(summary.samples, "sample")
        say(f"Wrote {samples} from {rollouts}, with {summary.trainable_tokens:,} of {tokens}.")
    if summary.incomplete_rollouts:
        say(f"Found {count(summary.incomplete_rollouts, 'incomplete rollout')}.")
    for line in left_out(summary):
        say(f"Left out {line}")
    for line in warnings(summary):
        say(line)
