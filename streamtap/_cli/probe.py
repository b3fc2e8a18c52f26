"""`streamtap probe URL`: is exact capture possible on this server, and with which flags?"""

import argparse
import json
import os
import textwrap
from collections.abc import Iterator

import msgspec

from .._core.errors import UsageError
from .._probe.endpoints import Result
from .._probe.probe import Report, probe
from .._probe.server import KEY_VARIABLE, Server
from .._probe.steered import Steered

_IDS = {
    "exact": "every id arrived this time",
    "unverified": "ids arrived, but no count to check them by",
    "partial": "ids were lost",
    "conflict": "its ids contradict each other or the count",
    "absent": "no ids",
}
_LOGPROBS = {
    "before_temperature": "Logprobs come before temperature.",
    "after_temperature": "Logprobs come after temperature.",
    None: "Whether logprobs come before or after temperature could not be found out.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"If the server needs an API key, put it in {KEY_VARIABLE}."
    parser.add_argument("url", metavar="URL", help="the server, with or without /v1")
    parser.add_argument("--model", help="the model to ask (default: the first that it lists)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--timeout",
        type=float,
        default=60,
        metavar="SECONDS",
        help="how long to wait for each reply (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    if not 0 < args.timeout <= 86400:
        raise UsageError("--timeout must be above 0 seconds, and at most a day")
    server = Server(args.url, api_key=os.environ.get(KEY_VARIABLE, ""), timeout=args.timeout)
    report = probe(server, args.model)
    print(json.dumps(msgspec.to_builtins(report)) if args.json else "\n".join(_lines(report)))
    return 0


def _lines(report: Report) -> Iterator[str]:
    engine = " ".join(filter(None, [report.engine or "an unknown engine", report.version]))
    yield f"{report.url} runs {engine}, with model {report.model}."
    yield _conclusion(report)
    yield f"Samples {'can' if report.samples else 'cannot'} be had with ask=."
    yield "Supply works." if report.supply else "Supply does not work."
    yield _LOGPROBS[report.logprobs]
    if report.steered:
        yield ""
    yield from map(_steered_line, report.steered)
    for result in report.endpoints:
        yield ""
        yield f"{_name(result)}: {_outcome(result)}"
        if result.error is None and result.caveat:
            yield textwrap.indent(textwrap.fill(f"It {result.caveat}.", 96), "    ")
        if result.verdict not in (None, "absent"):
            yield f"    flags: {json.dumps(result.flags)}"
    for paragraph in [*report.advice, *_usage(report)]:
        yield ""
        yield textwrap.fill(paragraph, 100, break_on_hyphens=False)


def _conclusion(report: Report) -> str:
    exact = [result for result in report.endpoints if result.exact]
    if any(result.stream for result in exact):
        return "Exact capture is possible."
    lucky = report.engine is None and any(result.verdict == "exact" for result in report.endpoints)
    settled = not (lucky or any(result.error for result in report.endpoints))
    no = "Exact capture is not possible" if settled else "Exact capture could not be shown to work"
    if not exact:
        return f"{no}."
    paths = " and ".join(result.path for result in exact)
    return f"{no} on streams. Every id arrives only from {paths}, not streamed."


def _steered_line(api: Steered) -> str:
    samples = "samples" if api.samples else f"no samples ({api.why_no_samples})"
    supply = "supply" if api.supply else f"no supply ({api.why_no_supply})"
    return f"With ask=, {_name(api)}: {samples}; {supply}"


def _name(result: Result | Steered) -> str:
    return f"{result.path}, {'streamed' if result.stream else 'not streamed'}"


def _outcome(result: Result) -> str:
    if result.verdict is None:
        return f"unavailable ({result.error})"
    if not result.exact:
        return f"not exact ({_IDS[result.verdict]})"
    extras = {
        "aligned logprobs": result.aligned,
        "prompt ids": result.prompt_ids,
        "weight versions": result.weight_versions,
    }
    given = ", ".join(name for name, present in extras.items() if present)
    lacking = ", ".join(f"no {name}" for name, present in extras.items() if not present)
    return "; ".join(filter(None, [f"exact, with {given}" if given else "exact", lacking]))


def _usage(report: Report) -> Iterator[str]:
    if report.engine and any(result.verdict not in (None, "absent") for result in report.endpoints):
        chat = report.endpoints[0]
        spans = ", weight_versions=True" if chat.weight_versions else ""
        yield f'To add the flags: streamtap.with_token_flags(body, "{report.engine}"{spans})'
