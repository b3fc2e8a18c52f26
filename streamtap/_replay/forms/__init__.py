"""A log's lines, without what people and programs put around them.

To read another form, write a `Form` and add it to `FORMS`. JSON records, such as Docker's, can
span lines and so come later, in `records`; the lines inside them pass through these forms again.
"""

from codecs import BOM_UTF8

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


class Unwrapper:
    """Passes each line of one log through all the forms."""

    def __init__(self) -> None:
        self._forms = [form() for form in FORMS]
        self.busy = False

    def unwrap(self, line: bytes) -> Unwrapped:
        line = line.rstrip(b"\r").removeprefix(BOM_UTF8)
        if not self.busy and _is_plain(line):
            return [line]
        lines: Unwrapped = [line]
        for form in self._forms:
            lines = _through(form, lines)
        self.busy = any(form.busy for form in self._forms)
        return lines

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


def _is_plain(line: bytes) -> bool:
    """Whether every form would give the line back as it is, as they do for nearly all."""
    if line.startswith((b"data: {", b'{"')):
        return line.endswith(b"}") and b"\r" not in line
    return not line or (line.startswith(b"event: ") and line[-1:].isalpha() and 13 not in line)
