"""`streamtap show PATH`: look at rollouts, conversations and tokens."""

import argparse
import os
import sys
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import get_args

from .._core.errors import UsageError
from .._core.record import Verdict
from .._training.output import open_output
from .._view.filters import Filters, ShownRollout
from .._view.source import Source
from .._view.transcript import HOW_TO_SEE_PROMPTS
from .._view.vocabulary import Vocabulary
from ._common import complain, label, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", metavar="PATH", help="a ledger, or anything that `streamtap replay` reads")
    add("--rollout", metavar="LABEL", help="only this rollout")
    add("--call", metavar="ID", help="only this call, with its tokens; a response id will do")
    add("--step", action="append", help="only episodes of this step, as the page names it")
    add("--label", type=label, action="append", metavar="NAME=VALUE", help="only calls with this")
    add("--verdict", action="append", choices=get_args(Verdict), help="only calls with this")
    add("--finding", action="append", metavar="CODE", help="only calls with this finding")
    add("--cause", action="append", help="only calls whose link drifted or failed for this cause")
    add("--left-out", action="append", metavar="REASON", help="only calls not trained on for this")
    add("--transcript", action="store_true", help="print each whole conversation")
    add("--tokens", action="store_true", help="print the tokens of every call that is shown")
    add("--html", type=Path, metavar="FILE", help="write a web page instead; - for stdout")
    add("--tokenizer", type=Path, metavar="PATH", help="a tokenizer.json, to spell out ids")


def run(args: argparse.Namespace) -> int:
    vocabulary = Vocabulary(args.tokenizer) if args.tokenizer else None
    lists = args.step, args.label, args.verdict, args.finding, args.cause, args.left_out
    filters = Filters(args.rollout, args.call, *(values or () for values in lists))
    source = Source(args.path, messages=bool(args.html or args.transcript))
    if args.html:
        found = _write_page(args.path, args.html, source, filters, vocabulary)
    elif args.transcript:
        found = _print_transcripts(filters.read(source), vocabulary, tokens=args.tokens)
    else:
        in_full = args.tokens or args.call is not None
        found = _print(filters.read(source), vocabulary, in_full=in_full)
    for message in source.damage:
        complain(message)
    if not found:
        complain(f"no call in {args.path} matches" if any(filters) else f"{args.path} has no calls")
    return 1 if any(filters) and not found else 0


def _write_page(
    path: str, output: Path, source: Source, filters: Filters, vocabulary: Vocabulary | None
) -> bool:
    from .._view.page import render_page

    shown = Path(os.path.realpath(path))
    to_stdout = output == Path("-")
    if not to_stdout and shown == Path(os.path.realpath(output)):
        raise UsageError(f"--html {output} would overwrite what it shows: name another file")
    title = "standard input" if path == "-" else shown.name
    page = render_page(title, source, filters, vocabulary)
    if page is not None:
        with open_output(sys.stdout if to_stdout else output, None, binary=False) as file:
            file.write(page.encode())
        if not to_stdout:
            say(f"Wrote {output}")
    return page is not None


def _print_transcripts(
    selections: Iterator[ShownRollout], vocabulary: Vocabulary | None, *, tokens: bool
) -> bool:
    from .._view.terminal import Screen, print_transcript

    screen = Screen(sys.stdout)
    readable = [print_transcript(screen, it, vocabulary, tokens=tokens) for it in selections]
    if not all(readable):
        screen.line((HOW_TO_SEE_PROMPTS, "dim"))
    return bool(readable)


def _print(
    selections: Iterator[ShownRollout], vocabulary: Vocabulary | None, *, in_full: bool
) -> bool:
    from .._view.terminal import Screen, print_call, print_tree

    screen = Screen(sys.stdout)
    first = list(islice(selections, 2))
    in_full = in_full or [len(selection.calls) for selection in first] == [1]
    for selection in chain(first, selections):
        if in_full:
            for call in selection.calls:
                print_call(screen, call, vocabulary)
                screen.line()
        else:
            print_tree(screen, selection)
    return bool(first)
