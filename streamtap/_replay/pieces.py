"""Makes lines of the pieces of text that a program logged one by one.

People log both lines, which have lost their ends, and chunks, which have not and can stop anywhere.
Nothing says which. A piece with a line end in it shows that they are chunks. Until one comes, a
piece is taken for a line unless the one before plainly stopped short, inside its JSON.
"""

import re
from codecs import BOM_UTF8

from .._core.limits import MAX_EVENT_BYTES
from .._wire.sizes import SizeLimit
from .braces import Braces

_FIELDS = (b"data:", b"event:", b"id:", b"retry:")
_SHORT_LINES = (b"data: [DONE]", b"event: ")
# The quotes are not escaped, so this cannot be text inside a string of the piece before.
_NEW_EVENT = re.compile(rb'data: ?\{"\w+":|^\{"(?:id|model|type)":.*\}$')
_LABEL = re.compile(rb'(?!data:|event:)[^\n{}"]{3,200}?(?=data: |event: |\{")')
_STAMPED = re.compile(rb"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d\S* ")
_LONGEST_MESSAGE = 4096
ANY_DIGIT = bytes.maketrans(b"123456789", b"0" * 9)
_PRINTED = re.compile(rb"""[^{'"]*+(?<=\bb)(['"]).*\1""")


class Pieces:
    """`among_messages`: the program's other messages come this way too."""

    def __init__(self, *, among_messages: bool = False) -> None:
        self._among_messages = among_messages
        self._last = b""
        self.are_chunks = False
        self._held = bytearray()
        self._limit = SizeLimit(MAX_EVENT_BYTES)
        self._braces: Braces | None = None
        """Set while the held text is inside a JSON object."""
        self._label = b""
        """What the program last wrote before an event, such as `got chunk: `."""

    @property
    def holding(self) -> bool:
        return bool(self._held)

    def add(self, piece: bytes) -> list[bytes]:
        self.are_chunks = self.are_chunks or b"\n" in piece
        lines = self.flush() if self._held and self._begins_a_line(piece) else []
        self._last = piece
        if not self._held:
            if label := _LABEL.match(piece):
                self._label = label[0].translate(ANY_DIGIT)
            if not self.are_chunks and _PRINTED.fullmatch(piece):
                return [*lines, piece]  # a line, whatever is between its quotes
        *ended, rest = piece.split(b"\n")
        for line in ended:
            self._held += line
            lines += self.flush() or [b""]
        if not (piece or self.are_chunks):
            lines.append(b"")
        self._held += rest
        # A whole event is not kept waiting: the next piece may be far off, or never come.
        if self._closes_json(rest) or self._held.endswith(b"data: [DONE]"):
            lines += self.flush()
        return lines

    def flush(self) -> list[bytes]:
        self._limit = SizeLimit(MAX_EVENT_BYTES)
        held, self._held, self._braces = self._held, bytearray(), None
        return [bytes(held).removeprefix(BOM_UTF8).rstrip(b"\r")] if held else []

    def _begins_a_line(self, piece: bytes) -> bool:
        """Whether the text that is held ends before this piece, though no line end says so."""
        if self._limit.is_passed(len(self._held), self._held):
            return True
        # `got: data: {"content": "te`, then `got: a"}`. Joining would put the label in the reply.
        if self._label and piece[: len(self._label)].translate(ANY_DIGIT) == self._label:
            return True
        if self._among_messages and self._may_be_a_message(piece):
            return True
        if self.are_chunks:
            return False
        if _STAMPED.match(piece):
            return True
        if self._braces is None:  # it is a line, unless it is the likes of `data: [DO`
            return not any(line.startswith(self._held) for line in _SHORT_LINES)
        # It stopped inside its JSON. So it goes on, unless it was cut and the next event is here.
        return not piece or piece.startswith(_FIELDS) or bool(_NEW_EVENT.search(piece))

    def _may_be_a_message(self, piece: bytes) -> bool:
        """Whether a piece would vanish into a text, as `health ok` would after `"content": "te`.

        The middle of a long text looks the same. It is believed only if it is as long as the piece
        before, as when lines are split at a fixed size, or too long for a message.
        """
        if not (piece and self._braces and self._braces.in_string):
            return False
        if b'"' in piece.replace(b'\\"', b"") or len(piece) > _LONGEST_MESSAGE:
            return False
        letters = (len(text.decode(errors="replace")) for text in (piece, self._last))
        return len(piece) != len(self._last) and len(set(letters)) > 1

    def _closes_json(self, piece: bytes) -> bool:
        """Follow the braces through a piece. Whether it ends just where an event's JSON does."""
        at = 0
        while True:
            if self._braces is None:
                if (at := piece.find(b"{", at)) < 0:
                    return False
                self._braces = Braces()
            if (end := self._braces.end_in(piece, at)) is None:
                return False
            self._braces, at = None, end
            if at == len(piece):
                # Indented JSON has objects within it that open and close on one line.
                return not self._held.lstrip().startswith((b'"', b"{}"))
