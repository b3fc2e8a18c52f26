"""Lines or chunks that were printed as literals: `b'data: ...'`, alone or in a list.

    b'data: {"id": ...}'                from `print(line)`
    [b'data: {"id', b'": ...}\\n\\n']     from `print(chunks)`, or over many lines from `pprint`

The second looks much like a JSON array of strings, and one line of it like a line of any JSON. So
literals are unquoted only once one of them plainly opens a stream.
"""

import ast
import re
from contextlib import suppress

from ..._core.json import Unreadable, is_json, loads
from ..._wire.other_apis import may_hold_a_reply
from ..pieces import Pieces
from .base import Form, Unread, Unwrapped

LITERAL = re.compile(rb"""b?(?:'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")""")
_GAP = re.compile(rb"[\s,\[\]()]*+")
_OPENS_A_STREAM = re.compile(rb"""b['"]|'(?:data:|event:|\{")|"(?:data: |event: |\{\\"|\{\\x22)""")
_OF_A_STREAM = re.compile(rb'data:|event:|":|\\n')
_DOUBLE_QUOTE = re.compile(rb'"|\\x22')
_HIGH_BYTE = re.compile(rb"\\x([89a-fA-F][0-9a-fA-F])|\\.", re.DOTALL)
_ESCAPE = re.compile(rb"\\.", re.DOTALL)
_BYTES_ESCAPES = b"\\'\"abfnrtvx0123"
_TEXT_ESCAPES = _BYTES_ESCAPES + b"uU"
_MAX_BRACKETS = 4


class Printed(Form):
    def __init__(self) -> None:
        self._pieces = Pieces()
        self._printing = False
        """A stream has been printed, so any string that starts a line may be more of it."""
        self._brackets: list[bytes] = []
        """Lines of only `[`. The next shows whether they open a list of literals or of objects."""
        self._listing = False

    def state(self) -> object:
        return self.busy, self._printing, self._listing

    def unwrap(self, line: bytes) -> Unwrapped:
        if self._may_open_a_list(line):
            self._brackets.append(line)
            self.busy = True
            return []
        lines = self._read(line)
        self.busy = self._pieces.holding
        return lines

    def flush(self) -> Unwrapped:
        return [*self._pieces.flush(), *self._brackets]

    def _may_open_a_list(self, line: bytes) -> bool:
        """A bracket that is indented is inside some JSON, unless it follows one that is held."""
        if not self._brackets:
            return line == b"["
        return line.strip() == b"[" and len(self._brackets) < _MAX_BRACKETS

    def _read(self, line: bytes) -> Unwrapped:
        brackets, self._brackets = self._brackets, []
        in_list = bool(brackets) or self._listing or line.startswith(b"[")
        if in_list or line[:1] in b"b'\"":
            literals, rest = _literals(line)
            if self._are_of_a_stream(literals, rest, in_list=in_list):
                self._printing = True
                self._listing = in_list and not line.rstrip().endswith(b"]")
                return self._unquote(line, literals, rest)
        return [*self._pass_over(line), *brackets, line]

    def _pass_over(self, line: bytes) -> Unwrapped:
        """For a line that is not printed. Returns the text that was held, if this ends it."""
        if line.strip(b" [],") or line.startswith(b"]"):
            self._listing = False
        # Chunks end anywhere, so another logger's line between two of them ends nothing.
        if self._pieces.are_chunks and not line.startswith((b"data:", b"event:", b"{")):
            return []
        return self._pieces.flush()

    def _unquote(self, line: bytes, literals: list[bytes], rest: bytes) -> Unwrapped:
        if _has_doubled_quotes(line, literals):
            return [Unread(line, "text whose quotes are doubled, as in YAML or SQL")]
        lines: list[bytes | Unread] = []
        for literal in literals:
            value = literal[1:-1] if _stands_as_it_is(literal) else value_of(literal)
            if value is None:
                lines.append(Unread(literal, "quoted text with a broken escape"))
            else:
                lines += self._pieces.add(value)
        if may_hold_a_reply(rest):
            lines.append(Unread(rest, "the rest of a printed list, which is cut or not text"))
        return lines

    def _are_of_a_stream(self, literals: list[bytes], rest: bytes, *, in_list: bool) -> bool:
        if not literals or rest.startswith(b":"):  # a key of some JSON
            return False
        if rest and not _OF_A_STREAM.search(literals[0]):  # a remark may follow: `(9 bytes)`
            return False
        if self._printing and (self._listing or not in_list):
            return True  # the middle of a stream, which need not look like anything
        is_comment = literals[0][1:3] == b": "
        return is_comment or any(map(_OPENS_A_STREAM.match, literals))


def _has_doubled_quotes(line: bytes, literals: list[bytes]) -> bool:
    """`'It''s'` would be read as two literals, and lose its quote."""
    if len(literals) < 2 or b"''" not in line:
        return False
    return any(literal + b"'" in line for literal in literals[:2])


def _literals(line: bytes) -> tuple[list[bytes], bytes]:
    """The literals that the line starts with, and the rest of it."""
    literals, at = [], 0
    while (gap := _GAP.match(line, at)) and (literal := LITERAL.match(line, at := gap.end())):
        literals.append(literal[0])
        at = literal.end()
    return literals, line[at:]


def _stands_as_it_is(literal: bytes) -> bool:
    """Whether this is JSON that was only put between quotes, as in a shell, and not by `repr`."""
    if not literal.startswith(b"'{"):
        return False
    # `repr` would have doubled the backslash of these. To undo them would break the JSON.
    escapes = _ESCAPE.findall(literal)
    if b'\\"' not in escapes and b"\\n" not in escapes:
        return False
    return is_json(literal[1:-1].decode(errors="replace"))


def value_of(literal: bytes) -> bytes | None:
    """The bytes of a JSON or Python literal, or `None` if it is neither."""
    if literal.startswith(b'"'):
        with suppress(Unreadable):
            return str(loads(literal)).encode("utf-8", "surrogatepass")
    try:
        if literal.startswith(b"b"):
            code = _escape_unknown(literal, _BYTES_ESCAPES).decode("ascii", "backslashreplace")
            return bytes(ast.literal_eval(code))
        literal = _escape_unknown(literal, _TEXT_ESCAPES)
        if _is_pythons(literal):
            return str(ast.literal_eval(literal.decode())).encode("utf-8", "surrogatepass")
        # nginx and Go write a byte as `\xC3`, where Python means a letter.
        literal = _HIGH_BYTE.sub(_as_escaped_byte, literal)
        return str(ast.literal_eval(literal.decode())).encode("utf-8", "surrogateescape")
    except (SyntaxError, ValueError):
        return None


def _escape_unknown(literal: bytes, known: bytes) -> bytes:
    """Double the backslash of an escape that Python does not know, as it would keep it anyway.

    Python would also warn of it, and a warning cannot be silenced on one thread alone.
    """
    return _ESCAPE.sub(
        lambda found: found[0] if found[0][1] in known else b"\\" + found[0], literal
    )


def _is_pythons(literal: bytes) -> bool:
    """`repr` uses double quotes only for text that has a single quote in it and no double one."""
    if literal.startswith(b"'"):
        return True
    return b"'" in literal and not _DOUBLE_QUOTE.search(literal[1:-1])


def _as_escaped_byte(escape: re.Match[bytes]) -> bytes:
    return b"\\udc" + escape[1] if escape[1] else escape[0]
