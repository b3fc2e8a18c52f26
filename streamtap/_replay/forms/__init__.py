"""A log's lines, without what people and programs put around them.

To read another form, write a `Form` and add it to `FORMS`. JSON records, such as Docker's, can
span lines and so come later, in `records`; the lines inside them pass through these forms again.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator

from ..pieces import ANY_DIGIT
from .base import Form, Unread, Unwrapped
from .loggers import ContainerName, Kubernetes, LinePrefix, Logfmt
from .printed import Printed
from .refused import Misleading
from .terminal import CurlAsides, Headers, Quote, Terminal

__all__ = ["Unread", "Unwrapped", "Unwrapper"]

# From the outside in: a paste may quote a pod's log, in which a logger printed some bytes.
FORMS: tuple[type[Form], ...] = (
    Quote,
    Kubernetes,
    CurlAsides,
    Terminal,
    ContainerName,
    Headers,
    Misleading,
    Logfmt,
    LinePrefix,
    Printed,
)

# Up to where a plain line could begin. A prefix with one of these signs could be part of some form.
_PREFIX = re.compile(rb"""[^"'{\r]{1,200}?(?=data: \{"|event: |\{"|$)""")
_RETURN, _ESCAPE = b"\r\x1b"  # as numbers, which are quicker to search for


class Unwrapper:
    """Passes each line of one log through all the forms.

    That is slow, and nearly all of a log's lines are alike, so two kinds go round the forms:

        data: {"id": ...}                     a plain line, which no form would change
        10:04:59 INFO data: {"id": ...}       a plain line after a prefix that is known

    A prefix is known once the forms have taken it off a line, and learnt nothing from that. They
    would then do the same at any other time of day, so its digits do not count. It is forgotten
    as soon as a form does learn something.
    """

    def __init__(self, most_prefixes: int = 64) -> None:
        self._most_prefixes = most_prefixes
        self._forms = [form() for form in FORMS]
        self._states = [form.state() for form in self._forms]
        self._known_prefixes: set[bytes] = set()
        self.busy = False

    @property
    def knows_prefixes(self) -> bool:
        return bool(self._known_prefixes)

    def unwrap(self, line: bytes) -> Unwrapped:
        line = line.rstrip(b"\r").removeprefix(BOM_UTF8)
        if not self.busy and (plain := self._plain_line_in(line)) is not None:
            return [plain]
        lines: Unwrapped = [line]
        for form in self._forms:
            lines = _through(form, lines)
        self.busy = any(form.busy for form in self._forms)
        self._learn_prefix(line, lines)
        return lines

    def plain_lines(self, lines: Iterable[bytes | None]) -> Iterator[bytes]:
        """What `unwrap` would give for each line, up to the first that needs the forms."""
        for line in lines:
            if line is None or (plain := self._plain_line_in(line)) is None:
                return
            yield plain

    def _plain_line_in(self, line: bytes) -> bytes | None:
        if _is_plain(line):
            return line
        if not self._known_prefixes or (prefix := _PREFIX.match(line)) is None:
            return None
        rest = line[prefix.end() :]
        if _key(prefix[0], rest) in self._known_prefixes and _is_plain(rest):
            return rest
        return None

    def _learn_prefix(self, line: bytes, unwrapped: Unwrapped) -> None:
        before, self._states = self._states, [form.state() for form in self._forms]
        if self._states != before or len(self._known_prefixes) >= self._most_prefixes:
            self._known_prefixes.clear()
        elif not self.busy and (prefix := _PREFIX.match(line)):
            rest = line[prefix.end() :]
            if unwrapped == [rest] and _is_plain(rest):
                self._known_prefixes.add(_key(prefix[0], rest))

    def flush(self) -> Unwrapped:
        lines: Unwrapped = []
        for form in self._forms:
            lines = [*_through(form, lines), *form.flush()]
        return lines


def _through(form: Form, lines: Unwrapped) -> Unwrapped:
    if len(lines) == 1 and isinstance(only := lines[0], bytes):
        return form.unwrap(only)
    unwrapped = (form.unwrap(line) if isinstance(line, bytes) else [line] for line in lines)
    return [line for some in unwrapped for line in some]


def _key(prefix: bytes, rest: bytes) -> bytes:
    """With the kind of line: a title before `data:` comes off, but alone on a line it stays."""
    return prefix.translate(ANY_DIGIT) + b"\n" + rest[:1]


def _is_plain(line: bytes) -> bool:
    """Whether every form would give the line back as it is."""
    if not line:
        return True
    if _RETURN in line or _ESCAPE in line:
        return False
    if line.startswith((b"data: {", b'{"')):
        return line.endswith(b"}")
    return line.startswith(b"event: ") and line[-1:].isalpha()
