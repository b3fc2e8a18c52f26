"""Takes out what curl says of itself. With `2>&1`, that can land in the middle of a line."""

import re
from collections.abc import Iterator

from .._core.limits import MAX_EVENT_BYTES
from .decoding import Line

_TIME = rb"(?:\d\d:\d\d:\d\d\.\d{6}\ )?"  # from --trace-time
_OPENING = re.compile(rb"(?:\xef\xbb\xbf)?(?:%b\* |  %% Total)" % _TIME)
_REMARK = re.compile(rb"%b(?=[*<>] )" % _TIME)
_ASIDE = re.compile(
    _TIME
    + rb"""(?: \*\ (?:Connection\ \#\d+\ to\ host\ \S+\ left\ intact | Closing\ connection[ \#\d]*)
             | [{}]\ \[\d+\ bytes\ data\] ) \r?$""",
    re.VERBOSE,
)
_METER = re.compile(rb"\r[ \d]{2}\d (?:[ \d.:kMGT-]{74}|[ \d.:kMGT-]{60,}$)")


def without_asides(lines: Iterator[Line]) -> Iterator[Line]:
    for number, line in lines:
        yield number, line
        if line and _OPENING.match(line):
            yield from _mended(lines)


def _mended(lines: Iterator[Line]) -> Iterator[Line]:
    start, number = b"", 0
    for number, line in lines:
        if line is None:
            yield number, line
            continue
        interrupted = bool(_METER.fullmatch(line, max(line.rfind(b"\r"), 0)))
        line = _METER.sub(b"", line)
        if aside := _ASIDE.search(line, max(len(line) - 400, 0)):
            line, interrupted = line[: aside.start()], True
        if remark := _REMARK.match(line):
            yield from [(number, start)] if start else []  # a body with no line end
            start, line = b"", line[remark.end() :]
        if interrupted and len(start) < MAX_EVENT_BYTES:
            start += line
        else:
            yield number, start + line
            start = b""
    yield number, start
