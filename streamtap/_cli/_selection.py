"""What audit and export share: the flags that choose what to train on, and the account of it."""

import argparse
from collections.abc import Iterator
from typing import Any

from .._training.advice import REASONS, WARNINGS
from .._training.summary import Summary
from .._view.text import count

_INCLUDES = {
    "incomplete": "rollouts in which a call is, or may be, missing",
    "aborted": "calls that the engine or the client stopped",
    "unverified": "choices whose ids no count confirms",
    "unaligned": "exact ids that lack logprobs, with NaN for those",
    "media": "samples whose prompt has images, audio or files",
    "raw_logprobs": "tokens whose logprobs may not be the sampler's",
}


def add_selection_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        action="append",
        metavar="NAME",
        help="train only this model, or * for all; may be repeated",
    )
    for name, what in _INCLUDES.items():
        add(f"--include-{name.replace('_', '-')}", action="store_true", help=f"also take {what}")
    add("--last-branch", action="store_true", help="take only the branch that ends each rollout")


def selection_of(args: argparse.Namespace) -> dict[str, Any]:
    """The flags, as the options of `audit` and `export`."""
    includes = {f"include_{name}": getattr(args, f"include_{name}") for name in _INCLUDES}
    return {"models": args.model, "last_branch": args.last_branch, **includes}


def left_out(summary: Summary) -> Iterator[str]:
    for reason, choices in summary.left_out.items():
        tokens = count(summary.left_out_tokens.get(reason, 0), "token")
        why = REASONS[reason]
        if reason == "other_model":  # a misspelt name is the likely cause
            why += f"; the ledger has {', '.join(summary.models) or 'no names'}"
        yield f"{count(choices, 'choice')} ({tokens}) as {reason}: {why}."


def warnings(summary: Summary) -> Iterator[str]:
    for code, number in summary.warnings.items():
        yield f"Warning: {code} ({number:,}). {WARNINGS[code]}"
