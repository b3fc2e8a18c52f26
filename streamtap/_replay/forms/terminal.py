"""What a terminal session adds to a body: curl's own output, colours, and a paste's quoting."""

import re

from ..._core.limits import MAX_EVENT_BYTES
from .base import Form, Unwrapped

_QUOTE = re.compile(rb" {0,3}>(?: ?>)* ?")
_OF_A_LOG = re.compile(rb"data: ?[{\[]|^(?:event:|[{\[]|b['\"]|(?:< )?HTTP/|: )| std(?:out|err) ")
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")


class Quote(Form):
    """`> data: {...}`, as in Markdown and mail.

    `curl -v` and a shell's second prompt put the same sign before a request, which must not be
    taken for a damaged reply. So a quote begins only at a line that is plainly of a log.
    """

    def __init__(self) -> None:
        self._quoting = False

    def state(self) -> object:
        return self._quoting

    def unwrap(self, line: bytes) -> Unwrapped:
        if (quote := _QUOTE.match(line)) is None:
            self._quoting = False
            return [line]
        quoted = line[quote.end() :]
        self._quoting = self._quoting or bool(_OF_A_LOG.search(quoted))
        return [quoted if self._quoting else line]


class Terminal(Form):
    """Colours, and carriage returns that start a line again."""

    def unwrap(self, line: bytes) -> Unwrapped:
        return _COLOUR.sub(b"", line).rstrip(b"\r").split(b"\r")


STATUS_LINE = re.compile(rb"(?:< )?HTTP/[123](?:\.\d)? (\d{3})\b")
_HEADER = re.compile(rb"[*<>](?: |$)|(?!data:|event:)[\w-]+:")

_TIME = rb"(?:\d\d:\d\d:\d\d\.\d{6}\ )?"  # from --trace-time
_OPENING = re.compile(rb"%b\* |  %% Total" % _TIME)
_REMARK = re.compile(rb"%b(?=[*<>] )" % _TIME)
_ASIDE = re.compile(
    _TIME
    + rb"""(?: \*\ (?:Connection\ \#\d+\ to\ host\ \S+\ left\ intact | Closing\ connection[ \#\d]*)
             | [{}]\ \[\d+\ bytes\ data\] ) \r?$""",
    re.VERBOSE,
)
_METER = re.compile(rb"\r[ \d]{2}\d (?:[ \d.:kMGT-]{74}|[ \d.:kMGT-]{60,}$)")


class CurlAsides(Form):
    """What curl says of itself. With `2>&1`, that can land in the middle of a body's line."""

    def __init__(self) -> None:
        self._start = bytearray()  # of a line that was interrupted

    def unwrap(self, line: bytes) -> Unwrapped:
        if not self.busy:
            self.busy = bool(_OPENING.match(line))
            return [line]
        interrupted = bool(_METER.fullmatch(line, max(line.rfind(b"\r"), 0)))
        line = _METER.sub(b"", line)
        if aside := _ASIDE.search(line, max(len(line) - 400, 0)):
            line, interrupted = line[: aside.start()], True
        before: Unwrapped = []
        if remark := _REMARK.match(line):
            before, line = self.flush(), line[remark.end() :]  # a body with no line end
        self._start += line
        if interrupted and len(self._start) < MAX_EVENT_BYTES:
            return before
        return [*before, *(self.flush() or [b""])]

    def flush(self) -> Unwrapped:
        start, self._start = self._start, bytearray()
        return [bytes(start)] if start else []


class Headers(Form):
    """The headers after a status line. Some hold JSON, which is no part of the body."""

    def unwrap(self, line: bytes) -> Unwrapped:
        if self.busy and _HEADER.match(line):
            return []
        self.busy = bool(STATUS_LINE.match(line))
        return [line]
