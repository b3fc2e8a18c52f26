"""`streamtap audit LEDGER`: sum up a run."""

import argparse
import json
from collections.abc import Iterator

import msgspec

from .._training.auditing import audit
from .._training.summary import Summary
from .._view.text import count, percent, visible
from ._common import complain
from ._jobs import add_job_arguments, executor_for
from ._reasons import left_out

_TABLES = {
    "statuses": "Calls by status",
    "verdicts": "Choices by verdict",
    "findings": "Calls by finding",
    "links": "Links",
    "drift": "Drift by cause",
    "unresolved": "Unresolved links by reason",
    "weight_versions": "Tokens by weight version",
    "left_out_tokens": "Tokens that cannot be trained on",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ledger", metavar="LEDGER", help="a ledger's folder or .db file")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    add_job_arguments(parser)


def run(args: argparse.Namespace) -> int:
    with executor_for(args) as executor:
        summary = audit(args.ledger, executor=executor)
    if args.json:
        figures = msgspec.structs.asdict(summary) | {"trainable_share": summary.trainable_share}
        print(json.dumps(figures))
    else:
        print("\n".join(map(visible, _lines(summary))))
    for message in summary.damage:
        complain(message)
    return 0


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
    if summary.left_out:
        yield ""
        yield from (f"An export leaves out {line}" for line in left_out(summary))
