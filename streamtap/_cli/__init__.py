"""The command line. Each command is a module here with `add_arguments(parser)` and `run(args)`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from .._core.errors import Error
from .._view.text import visible
from ._progress import showing_indexing

COMMANDS = {
    "replay": "read saved streams and print or store their records",
    "show": "look at calls, rollouts and tokens, in the terminal or as a web page",
    "audit": "sum up a ledger: verdicts, findings, drift and weight versions",
    "export": "write a ledger's training samples",
    "prune": "free the space of the episodes that a cursor has passed",
    "verify": "have the engine score a ledger's samples, and compare the logprobs",
    "serve": "relay an agent's calls to an engine, and record them",
    "probe": "ask a server whether exact capture is possible, and with which flags",
}


def build_parser(commands: Sequence[str]) -> argparse.ArgumentParser:
    """A parser that knows the arguments of `commands`. The others are not even imported."""
    parser = argparse.ArgumentParser(
        prog="streamtap", description="Record exactly which tokens an LLM server sampled."
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        # An abbreviation would stop working as soon as a second flag began the same way.
        subparser = subparsers.add_parser(
            name, help=summary, description=summary, allow_abbrev=False
        )
        if name in commands:
            module = import_module(f".{name}", __name__)
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = build_parser(argv[:1])
    args = parser.parse_args(argv)
    if args.version:
        print("streamtap", import_module("importlib.metadata").version("streamtap"))
        return 0
    if args.command is None:
        parser.error("name a command: " + ", ".join(COMMANDS))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model can write any character
    try:
        with showing_indexing():
            status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has all it wants, as with `| head`. Python would complain again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (Error, OSError) as error:
        print(visible(f"streamtap: {error}"), file=sys.stderr)
        return 2
    return status
