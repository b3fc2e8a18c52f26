"""`streamtap prune LEDGER --before CURSOR`: free the space of what has been trained on."""

import argparse

from .._feed.pruning import prune_and_measure
from .._view.text import count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ledger", metavar="LEDGER", help="a ledger's folder or .db file")
    cursor = parser.add_mutually_exclusive_group(required=True)
    cursor.add_argument(
        "--before", metavar="CURSOR", help="the oldest cursor that any follower may resume from"
    )
    cursor.add_argument("cursor", metavar="CURSOR", nargs="?", help="the same, without the flag")


def run(args: argparse.Namespace) -> int:
    pruned = prune_and_measure(args.ledger, args.cursor if args.before is None else args.before)
    print(f"Pruned {count(pruned.episodes, 'episode')}: {count(pruned.freed_bytes, 'byte')} freed.")
    return 0
