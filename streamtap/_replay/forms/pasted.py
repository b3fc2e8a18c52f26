"""What a message or a terminal adds to a log."""

import re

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
