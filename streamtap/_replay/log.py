"""Reads one log, whatever its form."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .._core.json import Unreadable
from .._core.record import Record
from ..stages._capture import Capture
from .archives import Entry, entries_of, exchange_of
from .decoding import as_utf8, peek
from .events import items_of
from .lines import lines_of
from .notices import LogError, NoStream, Notice
from .sorter import Sorter

Body = Mapping[str, Any] | bytes | str | None
Found = tuple[int, Record] | Notice
"""A record with the line at which its response begins, or trouble with the log."""

_HEAD_BYTES = 4096
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x1a\x1c-\x1f]")
_LEDGER_STARTS = (b'{"format":"streamtap.ledger"', b"SQLite format 3\0")


class Options(NamedTuple):
    request: Body
    labels: Mapping[str, str]
    dialect: str | None
    strict: bool

    def capture(self, http_status: int | None = None, request: Body = None) -> Capture:
        """A request that was saved with its response wins over the one given for all."""
        return Capture(
            request=request or self.request,
            labels=self.labels,
            dialect=self.dialect,
            http_status=http_status,
            strict=self.strict,
        )


def read_log(chunks: Iterator[bytes], name: str, options: Options) -> Iterator[Found]:
    """Raises `LogError` if the log breaks off or holds no stream, after all that could be read."""
    failures: list[LogError] = []
    head, text = peek(_until_failure(as_utf8(chunks), failures), _shows_form)
    if head.startswith(_LEDGER_STARTS):
        raise NoStream(f"{name}, line 1: it is a ledger or database; try `streamtap show`")
    if len(_CONTROL.findall(head[:_HEAD_BYTES])) > _HEAD_BYTES // 50 and b"data:" not in head:
        raise NoStream(f"{name}, line 1: there is no stream here: it is binary data")
    try:
        if (entries := entries_of(head, text)) is not None:
            yield from _read_archive(entries, name, options)
        else:
            yield from Sorter(items_of(lines_of(text)), name, options.capture)
    except NoStream:
        if not failures:
            raise
    except LogError as error:
        failures.append(error)
    if failures:
        raise LogError(f"{name}: {failures[0]}") from failures[0]


def _shows_form(head: bytes) -> bool:
    return len(head) >= _HEAD_BYTES or head.startswith((b"data:", b"event:"))


def _until_failure(chunks: Iterator[bytes], failures: list[LogError]) -> Iterator[bytes]:
    """End quietly, so that the responses before the damage still get their records."""
    try:
        yield from chunks
    except LogError as error:
        failures.append(error)
    except OSError as error:
        failures.append(LogError(error.strerror or str(error)))


def _read_archive(entries: Iterator[Entry], name: str, options: Options) -> Iterator[Found]:
    found = False
    for line, value, damage in entries:
        try:
            if damage is not None:
                raise Unreadable(damage)
            record = _record_of(value, options)
        except Unreadable as reason:
            found = True
            yield Notice(
                f"{name}, line {line}: an exchange is unreadable, because {reason}", "error"
            )
            continue
        if record is not None:
            found = True
            yield line, record
    if not found:
        raise NoStream(f"{name}, line 1: there is no stream here: no exchange is a call to a model")


def _record_of(entry: Any, options: Options) -> Record | None:
    exchange = exchange_of(entry)
    if exchange.generation is False:
        return None
    if exchange.generation is None:
        # Gateways have paths of their own. A named dialect would take any JSON for a reply.
        probe = Capture()
        probe.feed(exchange.body)
        if not probe.close().choices:
            return None
    capture = options.capture(exchange.http_status, exchange.request)
    capture.feed(exchange.body)
    return capture.close()
