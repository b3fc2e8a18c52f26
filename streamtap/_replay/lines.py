"""A log's lines, without what a logger, `print` or HTTP put around them."""

import ast
import re
import warnings
from codecs import BOM_UTF8
from collections.abc import Iterator

from .._core.limits import MAX_EVENT_BYTES
from .curl import without_asides
from .decoding import Line, split_lines

STATUS_LINE = re.compile(rb"(?:< )?HTTP/[123](?:\.\d)? (\d{3})\b")
_HEADER = re.compile(rb"[*<>](?: |$)|(?!data:|event:)[\w-]+:")
_MAX_PREFIX_BYTES = 512
_FIELDS = (b"data:", b"event:", b"id:", b"retry:")
_LITERAL = re.compile(rb"""b?(?:'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")""")
_OF_A_STREAM = re.compile(rb'data:|event:|":|\\n')
_COLOUR = re.compile(rb"\x1b\[[0-9;]*m")
_CONTENT = re.compile(
    rb"""(?:data:\ ?)? (?: (?:\[\s*)? \{\s*(?:"|$) | \[\s*$ | \[DONE\] )
       | \bevent:\ ?[\w.-]+\s*$
       | (?P<printed> \bb['"] | ['"](?=data:|event:) )""",
    re.VERBOSE,
)


def lines_of(chunks: Iterator[bytes]) -> Iterator[Line]:
    lines = without_asides(enumerate(split_lines(chunks, MAX_EVENT_BYTES), 1))
    unwrapper = _Unwrapper()
    number = 0
    for number, line in lines:
        if line is None or unwrapper.can_skip(line):
            yield number, line
        else:
            for part in line.rstrip(b"\r").split(b"\r"):
                yield from ((number, text) for text in unwrapper.unwrap(part))
    yield from ((number, text) for text in unwrapper.flush())


class _Unwrapper:
    def __init__(self) -> None:
        self._in_headers = False
        self._prefix: re.Pattern[bytes] | None = None
        self._printed: list[bytes] = []
        self._printed_bytes = 0
        self._prints_chunks = False

    @property
    def _printing(self) -> bool:
        return self._prints_chunks or bool(self._printed)

    def can_skip(self, line: bytes) -> bool:
        """Whether `unwrap` would give the line back as it is, as it does for nearly all."""
        if self._in_headers or self._printed or 13 in line:
            return False
        return not line or (line.startswith((b"data: {", b'{"')) and line.endswith(b"}"))

    def unwrap(self, line: bytes) -> list[bytes]:
        line = _COLOUR.sub(b"", line.removeprefix(BOM_UTF8))
        if self._in_headers and _HEADER.match(line):
            return []
        self._in_headers = bool(STATUS_LINE.match(line))
        if not line.startswith(_FIELDS):
            line = self._without_prefix(line)
        if (value := _printed_value(line, any_string=self._printing)) is not None:
            return self._add_printed(value)
        # Chunks end anywhere, so another logger's line between two of them ends nothing.
        if self._prints_chunks and not line.startswith((*_FIELDS, b"{")):
            return [] if self._printed else [line]
        return [*self.flush(), line]

    def flush(self) -> list[bytes]:
        held, self._printed, self._printed_bytes = self._printed, [], 0
        return [b"".join(held)] if held else []

    def _without_prefix(self, line: bytes) -> bytes:
        """Lines that begin no event, such as those of indented JSON, go by the last that did."""
        if self._prefix and (found := self._prefix.match(line)):
            line = line[found.end() :]
        if line.startswith(_FIELDS) or (self._printing and line.startswith(b"'")):
            return line
        if line.lstrip().startswith((b'"', b"{", b"}", b"]", b",", b":")) and line[:5] != b'"data':
            return line
        if line.startswith((b"* ", b"> ", b"< ")) or not (content := _CONTENT.search(line)):
            return line
        prefix, rest = line[: content.start()], line[content.start() :]
        if not prefix.strip() or len(prefix) > _MAX_PREFIX_BYTES or b'":' in prefix:
            return line
        if content["printed"] and _printed_value(rest) is None:
            return line
        if re.search(rb"\d:\d\d|\d{6}|[A-Z]{4}", prefix):  # a time or a level, and not a title
            self._prefix = _shape_of(prefix)
        return rest

    def _add_printed(self, value: bytes) -> list[bytes]:
        """People print both lines, which have lost their ends, and chunks, which have not."""
        self._prints_chunks |= b"\n" in value
        begins_line = not self._prints_chunks and self._ends_a_line_before(value)
        lines = self.flush() if begins_line or self._printed_bytes > MAX_EVENT_BYTES else []
        *ended, rest = value.split(b"\n")
        for line in ended:
            self._printed.append(line)
            lines += self.flush()
        if rest:
            self._printed.append(rest)
            self._printed_bytes += len(rest)
        elif not value and not self._prints_chunks:
            lines.append(b"")
        return [line.removeprefix(BOM_UTF8).rstrip(b"\r") for line in lines]

    def _ends_a_line_before(self, value: bytes) -> bool:
        if not value or value.startswith(_FIELDS) or not self._printed:
            return True
        last = self._printed[-1].rstrip()
        if value.startswith((b"{", b":")) and last.endswith((b"}", b"[DONE]")):
            return True
        return value.startswith(b'{"') and value.endswith(b"}")


def _printed_value(line: bytes, *, any_string: bool = False) -> bytes | None:
    """The value of the Python literal that starts the line, if it can be part of a stream."""
    if not line.startswith((b"b'", b'b"', b"'data:", b"'event:", b'"data: ', b'"event: ')) and not (
        any_string and line.startswith((b"'", b'"'))
    ):
        return None
    literal = _LITERAL.match(line)
    if literal is None or (line[literal.end() :].strip() and not _OF_A_STREAM.search(literal[0])):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes
            value = ast.literal_eval(literal[0].decode())
    except (ValueError, SyntaxError):
        return None
    return value.encode("utf-8", "surrogatepass") if isinstance(value, str) else bytes(value)


def _shape_of(prefix: bytes) -> re.Pattern[bytes]:
    """A pattern for this prefix with any time and any level."""
    runs = re.findall(rb"\d+|[A-Z]{4,}|\s+|.", prefix.rstrip(), re.DOTALL)
    shape = b"".join(map(_shape_of_run, runs))
    return re.compile(shape + (rb"(?:\s|$)" if prefix[-1:].isspace() else b""))


def _shape_of_run(run: bytes) -> bytes:
    if run.isdigit():
        return rb"\d++"
    if run.isspace():
        return rb"\s++"
    return rb"[A-Z]++" if len(run) > 1 else re.escape(run)
