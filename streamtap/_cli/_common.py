"""What several commands share."""

import argparse
import sys
from collections.abc import Mapping

from .._view.text import visible

NO_IDS = "the server sent no ids; `streamtap probe URL` shows how to ask for them"


def say(message: object) -> None:
    """Write a line for people, where it does not mix with the output."""
    sys.stdout.flush()
    print(visible(str(message)), file=sys.stderr)


def complain(message: object) -> None:
    say(f"streamtap: {message}")


def listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{number:,} {name}" for name, number in counts.items())


def label(text: str) -> tuple[str, str]:
    name, found, value = text.partition("=")
    if not (name and found):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name, value
