"""Replays logs, in this process or in many, with the same records in the same order."""

import os
import time
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from .._core.labels import current_labels
from .._core.record import Record
from .._wire.dialects import DialectOption
from ..stages._capture import StagesHook, check_options
from .decoding import chunks_of
from .log import read_log
from .notices import LogError, LogWarning, NoStream, Notice
from .options import Body, Options
from .sources import Log, Source, logs_in

if TYPE_CHECKING:
    from concurrent.futures import Executor

T = TypeVar("T")

_TASK_BYTES = 1 << 20
_MAX_SENT_BYTES = 256 << 20  # a worker returns a file's results all at once


def replay(
    source: Source,
    *,
    request: Body = None,
    labels: Mapping[str, str] | None = None,
    dialect: DialectOption = None,
    strict: bool = False,
    stages: StagesHook | None = None,
    keep_messages: bool = False,
    executor: "Executor | None" = None,
) -> Iterator[Record]:
    """Yield a record for each response in a saved log, lazily, in the order in which they begin.

    The form of the log is found from its content; `docs/replay.md` lists the forms. A part that is
    skipped gives a `LogWarning`. The options are those of `Capture`.

    Args:
        source: A file or a folder, `"-"` for standard input, bytes, or a binary file.
        request: The request body of every response that the log holds none for.
        executor: Reads a folder's files in parallel. With processes, `stages` and a `dialect` of
            yours run in those, and must be picklable.

    Raises:
        Error: The source is missing, unreadable or holds no stream. If it is damaged part of the
            way through, the records before the damage come first.
    """
    logs = logs_in(source)
    options = Options(
        request, current_labels(labels), dialect, strict, stages, keep_messages=keep_messages
    )
    return _records(replay_all(logs, options, _as_it_is, executor), source)


def _as_it_is(record: Record) -> Record:
    return record


def _records(results: Iterator[Record | Notice | LogError], source: Source) -> Iterator[Record]:
    found, reason = False, ""
    for result in results:
        if isinstance(result, LogError):
            raise result
        if not isinstance(result, Notice):
            found = True
            yield result
        elif result.level != "aside":
            warnings.warn(result.message, LogWarning, stacklevel=2)
            reason = reason or f" ({result.message})"
    if not found:
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the log"
        raise NoStream(f"{name}: there is no stream here that can be read{reason}")


def replay_all(
    logs: Sequence[Log],
    options: Options,
    digest: Callable[[Record], T],
    executor: "Executor | None" = None,
    on_read: Callable[[int], object] = int,
) -> Iterator[T | Notice | LogError]:
    """`digest` of each record, computed where it is read, and the trouble with each log."""
    # Refuse bad options now, and not on first use. `stages` is called only for a real response.
    check_options(stages=options.stages)
    options._replace(stages=None).capture()
    run = _Run(options, digest, time.time_ns(), os.urandom(4))
    return run.everywhere(logs, executor, on_read)


class _Run(NamedTuple, Generic[T]):
    options: Options
    digest: Callable[[Record], T]
    began_ns: int
    salt: bytes

    def everywhere(
        self, logs: Sequence[Log], executor: "Executor | None", on_read: Callable[[int], object]
    ) -> Iterator[T | Notice | LogError]:
        def can_send(numbered: tuple[int, Log]) -> bool:
            size = numbered[1].size
            return executor is not None and size is not None and size <= _MAX_SENT_BYTES

        for send, group in groupby(enumerate(logs), can_send):
            if not send:
                for number, log in group:
                    yield from self._read(number, log, on_read)
                continue
            from .._core.workers import batched, ordered_map

            tasks = batched(group, _cost, _TASK_BYTES)
            for size, results in ordered_map(self.task, tasks, executor):
                yield from results
                on_read(size)

    def task(self, batch: list[tuple[int, Log]]) -> tuple[int, list[T | Notice | LogError]]:
        results = [result for number, log in batch for result in self._read(number, log, int)]
        return sum(log.size or 0 for _, log in batch), results

    def _read(
        self, number: int, log: Log, on_read: Callable[[int], object]
    ) -> Iterator[T | Notice | LogError]:
        try:
            with log.open() as file:
                found = read_log(chunks_of(file, on_read), log.name, self.options)
                for serial, result in enumerate(found):
                    if isinstance(result, Notice):
                        yield result
                    else:
                        yield self.digest(self._stamp(*result, log.name, number, serial))
        except LogError as error:
            notice = Notice(str(error), "warning" if isinstance(error, NoStream) else "error")
            yield notice if log.in_folder else error

    def _stamp(self, line: int, record: Record, name: str, number: int, serial: int) -> Record:
        """A log has no times. Ids sort in the log's order, and a retried task gives the same."""
        place = f"{self.began_ns:016x}{number:06x}{serial:08x}"
        return replace(
            record,
            id=f"{place}{zlib.crc32(place.encode() + self.salt):08x}",
            source=f"{name}:{line}",
            started_at=self.began_ns / 1e9,
            first_token_at=None,
            ended_at=None,
        )


def _cost(numbered: tuple[int, Log]) -> int:
    """In bytes, with an allowance for opening the file."""
    return (numbered[1].size or 0) + 4096
