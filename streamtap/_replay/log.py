"""Reads one log, whatever its form."""

import re
from collections.abc import Iterator

from .._core.record import Record
from .._wire.other_apis import may_hold_a_reply
from .archives import archived_items
from .decoding import as_utf8, peek
from .items import Item
from .notices import READABLE, LogError, NoStream, Notice, Notices, refusal
from .options import Options
from .reader import LogReader
from .sorter import Sorter

Found = tuple[int, Record] | Notice
"""A record with the line at which its response begins, or trouble with the log."""

_HEAD_BYTES = 4096
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x1a\x1c-\x1f]")
_LEDGER_STARTS = (b'{"format":"streamtap.ledger"', b"SQLite format 3\0")


def read_log(chunks: Iterator[bytes], name: str, options: Options) -> Iterator[Found]:
    """Raises `LogError` if the log breaks off or holds no stream, after all that could be read."""
    failures: list[LogError] = []
    head, text = peek(_until_failure(as_utf8(chunks), failures), _shows_form)
    if head.startswith(_LEDGER_STARTS):
        raise NoStream(f"{name}, line 1: it is a ledger or database; try `streamtap show`")
    if _is_binary(head):
        if may_hold_a_reply(head) or b"choices" in head:
            raise LogError(f"{name}: {refusal('binary data', 'export the responses as text')}")
        raise NoStream(f"{name}, line 1: there is no stream here: it is binary data ({READABLE})")
    archive, notices = archived_items(head, text), Notices(name)
    sorter = Sorter(archive or LogReader(text, options), options, notices)
    try:
        yield from sorter
    except LogError as error:
        raise LogError(f"{name}: {failures[0] if failures else error}") from error
    yield from notices
    if failure := next(iter(failures), sorter.failure):
        raise type(failure)(f"{name}: {failure}") from failure
    if not (sorter.found or notices.have_errors):
        line, why = (1, "no exchange is a call to a model") if archive else _instead(sorter.noise)
        raise NoStream(f"{name}, line {line}: there is no stream here: {why}")


def _is_binary(head: bytes) -> bool:
    return len(_CONTROL.findall(head[:_HEAD_BYTES])) > _HEAD_BYTES // 50 and b"data:" not in head


def _shows_form(head: bytes) -> bool:
    return len(head) >= _HEAD_BYTES or head.startswith((b"data:", b"event:"))


def _until_failure(chunks: Iterator[bytes], failures: list[LogError]) -> Iterator[bytes]:
    """End quietly, so that the lines before the damage are still read."""
    try:
        yield from chunks
    except LogError as error:
        failures.append(error)
    except OSError as error:
        failures.append(LogError(error.strerror or str(error)))


def _instead(noise: Item | None) -> tuple[int, str]:
    """What a log has in place of a stream, and where."""
    if noise is None:
        return 1, "it holds no event"
    text = noise.event.data
    what = "an HTML or XML page" if text.startswith(b"<") else "neither an event nor a reply"
    return noise.line, f"{text[:60].decode(errors='replace')!r} is {what} ({READABLE})"
