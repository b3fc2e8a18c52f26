"""`streamtap audit LEDGER`: sum up a run."""

import argparse
import json
import math
from collections.abc import Iterator

import msgspec

from .._training.auditing import FEED, audit
from .._training.summary import Summary
from .._view.text import count, percent, visible
from ._common import complain, say
from ._jobs import add_job_arguments, executor_for
from ._selection import add_selection_arguments, left_out, selection_of, warnings

_TABLES = {
    "episodes": "Episodes by status",
    "evaluations": "Evaluations by status",
    "statuses": "Calls by status",
    "verdicts": "Choices by verdict",
    "findings": "Calls by finding",
    "links": "Links",
    "drift": "Drift by cause",
    "unresolved": "Unresolved links by reason",
    "supply": "Calls by what came of supply",
    "models": "Tokens by model",
    "weight_versions": "Tokens by weight version",
    "left_out_tokens": "Tokens that cannot be trained on",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ledger", metavar="LEDGER", help="a ledger's folder or .db file")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument(
        "--min-trainable",
        type=_share,
        metavar="SHARE",
        help="exit with 1 if less than this share of the tokens, from 0 to 1, can be trained on",
    )
    add_selection_arguments(parser)
    add_job_arguments(parser)
    add = parser.add_argument_group(
        "how the run is going",
        "Also say what is open, what waits, and what a trainer has yet to take.",
    ).add_argument
    add("--group-size", type=int, metavar="N", help="how many episodes make a group")
    add("--after", metavar="CURSOR", help="the trainer's cursor; by default, the start")


def run(args: argparse.Namespace) -> int:
    with executor_for(args) as executor:
        summary = audit(
            args.ledger,
            group_size=args.group_size,
            after=args.after,
            **selection_of(args),
            executor=executor,
        )
    if args.json:
        figures = msgspec.structs.asdict(summary) | {"trainable_share": summary.trainable_share}
        print(json.dumps(figures))
        for line in warnings(summary):
            say(line)
    else:
        print("\n".join(map(visible, _lines(summary))))
    for message in summary.damage:
        complain(message)
    # A run that sampled nothing has nothing to train on, so it does not pass either.
    if args.min_trainable and (summary.trainable_share or 0) < args.min_trainable:
        complain(
            f"only {summary.trainable_tokens:,} of {summary.sampled_tokens:,} tokens can be "
            f"trained on, which is below --min-trainable {args.min_trainable:g}"
        )
        return 1
    return 0


def _share(text: str) -> float:
    try:
        share = float(text)
    except ValueError:
        share = math.nan
    if not 0 <= share <= 1:
        raise argparse.ArgumentTypeError(f"expected a share from 0 to 1, such as 0.9, not {text!r}")
    return share


def _rewards(title: str, rewards: dict[str, dict[str, float]]) -> Iterator[str]:
    if rewards:
        yield ""
        yield title
    for name, it in rewards.items():
        spread = f"from {it['min']:g} to {it['max']:g}"
        yield f"{it['count']:>12,}  {name}: mean {it['mean']:g}, {spread}"


def _lines(summary: Summary) -> Iterator[str]:
    incomplete = f" ({summary.incomplete_rollouts:,} incomplete)" * bool(
        summary.incomplete_rollouts
    )
    yield (
        f"{count(summary.calls, 'call')} in {count(summary.rollouts, 'rollout')}{incomplete}: "
        f"{count(summary.samples, 'sample')}."
    )
    if (share := summary.trainable_share) is not None:
        sampled = count(summary.sampled_tokens, "sampled token")
        yield f"{summary.trainable_tokens:,} of {sampled} can be trained on ({percent(share)})."
    for name, title in _TABLES.items():
        if table := getattr(summary, name):
            yield ""
            yield title
            yield from (f"{number:>12,}  {key}" for key, number in table.items())
    yield from _rewards("Rewards of finished episodes", summary.rewards)
    yield from _rewards("Rewards of finished evaluations", summary.evaluation_rewards)
    if summary.feed:
        yield ""
        yield "From the cursor on"
        yield from (f"{number:>12,}  {FEED[name]}" for name, number in summary.feed.items())
        for reason, number in summary.dropped.items():
            yield f"{number:>12,}  episodes in those are dropped as {reason}"
    for message, number in summary.server_findings.items():
        yield ""
        yield f"In {count(number, 'call')}: {message}"
    if summary.left_out:
        yield ""
        yield from (f"An export leaves out {line}" for line in left_out(summary))
    if summary.warnings:
        yield ""
        yield from warnings(summary)
