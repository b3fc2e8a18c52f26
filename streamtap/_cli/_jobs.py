"""The flags that say where a command's work runs."""

import argparse
from concurrent.futures import Executor
from contextlib import AbstractContextManager

from .._core.workers import open_executor


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "-j", "--jobs", type=_count, default=1, metavar="N", help="work in N processes (default: 1)"
    )
    where.add_argument(
        "--scheduler",
        type=_address,
        metavar="ADDRESS",
        help="work on this Dask cluster, whose workers see the same files at the same paths",
    )


def executor_for(args: argparse.Namespace) -> AbstractContextManager[Executor | None]:
    return open_executor(args.jobs, args.scheduler)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


def _address(text: str) -> str:
    # An unset shell variable gives an empty one, and Dask would then choose a host by itself.
    host, _, port = text.rpartition("://")[2].rpartition(":")
    if not host or not port.isdecimal():
        raise argparse.ArgumentTypeError(f"expected tcp://HOST:PORT, not {text!r}")
    return text
