"""`streamtap replay FILE...`: read saved streams, and print or store their records."""

import argparse
import sys
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._core.errors import Error, UsageError
from .._core.findings import LOG_AMBIGUOUS
from .._core.json import Unreadable, loads
from .._core.record import Record
from .._replay import Log, LogError, Notice, Options, logs_in, replay_all
from .._replay.decoding import read_text
from .._view.text import count
from .._wire.dialects import DIALECTS
from ._common import NO_IDS, complain, label, listed, say
from ._jobs import add_job_arguments, executor_for
from ._progress import Progress
from ._record_json import record_json
from ._record_text import record_text

_NO_CHOICE = "no choice"


class _Result(NamedTuple):
    """All that is needed of a record, so that a worker does the rendering and sends back little."""

    output: bytes
    verdicts: list[str]
    exact: bool
    aligned: bool
    ambiguity: str | None
    record: Record | None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="a saved log, a folder, or - for standard input")
    add("--json", action="store_true", help="print one record a line, as JSON")
    add("-q", "--quiet", action="store_true", help="print only the final count")
    add("--ledger", metavar="PATH", help="store the records in this folder, or this .db file")
    add("--request", type=Path, metavar="FILE", help="the request body, where a log has none")
    add("--keep-messages", action="store_true", help="also keep the requests' messages and tools")
    add("--label", type=label, action="append", metavar="NAME=VALUE", help="label each record")
    add(
        "--dialect",
        choices=sorted(dialect.name for dialect in DIALECTS),
        metavar="NAME",
        help="read as this dialect instead of detecting it",
    )
    add(
        "--require",
        choices=["exact", "aligned"],
        help="exit with 1 unless every choice is exact, or exact and aligned",
    )
    add_job_arguments(parser)


def run(args: argparse.Namespace) -> int:
    options = Options(
        _request(args.request),
        dict(args.label or ()),
        args.dialect,
        strict=False,
        keep_messages=args.keep_messages,
    )
    tally = _Tally(args.require)
    logs = [log for name in args.files for log in _logs(name, tally)]
    form = None if args.quiet else "json" if args.json else "text"
    digest = partial(_digest, form, args.ledger is not None, sys.stdout.encoding)
    with ExitStack() as stack:
        progress = stack.enter_context(closing(_progress(logs, printing=form is not None)))
        executor = stack.enter_context(executor_for(args))
        ledger = None
        for result in replay_all(logs, options, digest, executor, progress.advance):
            if isinstance(result, Notice | LogError):
                tally.add_trouble(result)
                continue
            if result.record is not None:
                ledger = ledger or stack.enter_context(_open_ledger(args.ledger))
                ledger.write(result.record)
            sys.stdout.buffer.write(result.output)
            tally.add(result)
    return tally.finish(summarise=not args.json or args.quiet or sys.stderr.isatty())


def _logs(name: str, tally: "_Tally") -> list[Log]:
    try:
        return logs_in(name)
    except Error as error:
        tally.add_trouble(error)
        return []


def _request(path: Path | None) -> dict[str, Any] | None:
    if path is None:
        return None
    try:
        request = loads(read_text(path))
    except Unreadable as reason:
        raise UsageError(f"the request {path} is unreadable, because {reason}") from None
    if not isinstance(request, dict):
        raise UsageError(f"the request {path} is not a JSON object")
    return request


def _progress(logs: list[Log], *, printing: bool) -> Progress:
    sizes = [log.size for log in logs if log.size is not None]
    total = sum(sizes) if len(sizes) == len(logs) else None
    return Progress(total, shares_terminal=printing and sys.stdout.isatty())


def _open_ledger(path: str) -> Any:
    from .._ledger import Ledger

    # No client is waiting, so a slow disk is waited for and a failing one stops the command.
    return Ledger(path, commit_timeout=60, strict=True)


def _digest(form: str | None, keep: bool, encoding: str, record: Record) -> _Result:
    output = record_json(record) if form == "json" else b""
    if form == "text":
        output = record_text(record).encode(encoding, "backslashreplace")
    verdicts: list[str] = [choice.verdict for choice in record.choices] or [_NO_CHOICE]
    ambiguities = (f.message for f in record.findings if f.code == LOG_AMBIGUOUS.code)
    return _Result(
        output,
        verdicts,
        exact=set(verdicts) == {"exact"},
        aligned=all(choice.aligned for choice in record.choices),
        ambiguity=next(ambiguities, None) if form != "text" else None,
        record=record if keep else None,
    )


class _Tally:
    def __init__(self, require: str | None) -> None:
        self._require = require
        self._verdicts: Counter[str] = Counter()
        self._responses = self._short = 0
        self._failed = False

    def add(self, result: _Result) -> None:
        self._responses += 1
        self._verdicts.update(result.verdicts)
        self._short += not (result.exact and (result.aligned or self._require != "aligned"))
        if result.ambiguity is not None:
            complain(result.ambiguity)

    def add_trouble(self, trouble: Notice | Error) -> None:
        complain(trouble.message if isinstance(trouble, Notice) else trouble)
        self._failed |= not isinstance(trouble, Notice) or trouble.level == "error"

    def finish(self, *, summarise: bool) -> int:
        if not self._responses:
            return 2
        responses = count(self._responses, "response")
        if summarise or self._responses > 1:
            say(f"{responses}: {listed(dict(self._verdicts.most_common()))}")
        if summarise and self._verdicts.keys() == {"absent"}:
            say(f"absent: {NO_IDS}")
        if self._require and self._short:
            complain(f"{self._short:,} of {responses} fell short of --require {self._require}")
        return 2 if self._failed else int(bool(self._require and self._short))
