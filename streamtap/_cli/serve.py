"""`streamtap serve`: the gateway, under uvicorn."""

import argparse
import os
from functools import partial
from typing import Any

from .._core.errors import UsageError
from .._core.json import Unreadable, loads
from .._gateway.app import MAX_BODY_BYTES
from .._live.pending import MAX_SILENCE, MAX_WAIT
from .._probe.server import KEY_VARIABLE, Server
from .._probe.startup import try_engine
from ._common import say

_TRIAL_SECONDS = 20  # a paused engine delays the start by this long
_SUPPLY = {"on": True, "same_text": "same_text", "off": False}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", metavar="URL", help="the engine's, such as http://127.0.0.1:8000")
    parser.add_argument("ledger", metavar="LEDGER", help="a directory, or a file ending in .db")
    parser.add_argument("--host", default="127.0.0.1", help="where to listen (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=9000, help="0 for any free one (default: 9000)")
    parser.add_argument("--workers", type=int, default=1, help="how many processes (default: 1)")
    parser.add_argument(
        "--ask",
        default="auto",
        metavar="ENGINE",
        help="whose token flags to set, or `off` to ask for no ids (default: auto)",
    )
    parser.add_argument(
        "--supply",
        choices=_SUPPLY,
        help="whether to send the ids of the call that a request continues (default: on)",
    )
    parser.add_argument(
        "--sampling",
        type=_json_object,
        metavar="JSON",
        help="""settings that override the agent's, such as '{"temperature": 1.0}'""",
    )
    parser.add_argument(
        "--keep-messages", action="store_true", help="also store the requests' messages and tools"
    )
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        metavar="FIELD",
        help="let agents send this field too, such as `priority` or `vllm_xargs.NAME`; repeatable",
    )
    parser.add_argument(
        "--max-wait",
        type=float,
        default=MAX_WAIT,
        metavar="SECONDS",
        help=f"how long a call waits for a paused engine or a slow disk (default: {MAX_WAIT:g})",
    )
    parser.add_argument(
        "--max-silence",
        type=float,
        default=MAX_SILENCE,
        metavar="SECONDS",
        help=f"fail a call if the engine says nothing for so long (default: {MAX_SILENCE:g})",
    )
    parser.add_argument(
        "--max-body-bytes",
        type=int,
        default=MAX_BODY_BYTES,
        metavar="N",
        help=f"refuse a larger request (default: {MAX_BODY_BYTES >> 20} MiB)",
    )


def run(args: argparse.Namespace) -> int:
    try:
        from .._gateway.serving import serve
    except ImportError as error:
        raise UsageError(f"serve needs {error.name}: install streamtap[serve]") from error
    if args.workers < 1:
        raise UsageError(f"--workers must be 1 or more, not {args.workers}")
    if not 0 <= args.port <= 65535:
        raise UsageError(f"--port must be from 0 to 65535, not {args.port}")
    ask = None if args.ask == "off" else args.ask
    supply = _SUPPLY[args.supply or ("on" if ask else "off")]
    if supply and not ask:
        raise UsageError("--supply needs the token flags, so it cannot go with --ask off")
    options = {"ask": ask, "supply": supply}
    for name in ("sampling", "allow", "max_wait", "max_silence", "max_body_bytes"):
        options[name] = getattr(args, name)
    address = (args.host, args.port)
    greet = partial(_greet, args, ask, bool(supply))
    serve(
        args.url,
        args.ledger,
        options,
        address=address,
        workers=args.workers,
        keep_messages=args.keep_messages,
        on_listening=greet,
    )
    return 0


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = loads(text)
    except Unreadable as reason:
        raise argparse.ArgumentTypeError(str(reason)) from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError('it must be a JSON object, such as {"temperature": 1.0}')
    return value


def _greet(args: argparse.Namespace, ask: str | None, supply: bool, url: str) -> None:
    """The engine is tried first, so that a gateway that could give no sample never serves."""
    tried = []
    if ask:
        key, model = os.environ.get(KEY_VARIABLE, ""), (args.sampling or {}).get("model")
        server = Server(args.url, api_key=key, timeout=_TRIAL_SECONDS)
        tried = list(try_engine(server, ask, model, supply=supply))
    say(f"Listening on {url}. Give each agent {url}/rollouts/ID/v1 as its base URL.")
    if not os.environ.get("STREAMTAP_CONTROL_KEY"):
        say("STREAMTAP_CONTROL_KEY is not set, so `start` and `finish` are refused.")
    for line in tried:
        say(line)
