"""Finds where a JSON object ends without parsing it, so damage inside it costs nothing else."""

import re

from .._core.limits import MAX_NESTING

_STRING_BODY = re.compile(rb'(?:[^"\\]++|\\.)*+', re.DOTALL)
# Whole strings are passed over in one step, as there are many more of them than braces.
_UP_TO_BRACE = re.compile(rb'(?:[^"{}]++|"(?:[^"\\]++|\\.)*+")*+', re.DOTALL)


class Braces:
    """Follows one object from its opening brace, through any number of pieces."""

    def __init__(self) -> None:
        self.in_string = False
        self._depth = 0
        self._escaped = False

    @property
    def too_deep(self) -> bool:
        return self._depth > MAX_NESTING

    def end_in(self, piece: bytes, at: int = 0) -> int | None:
        """The position just after the object, if it ends in this piece."""
        while at < len(piece) and not self.too_deep:
            if self.in_string:
                at = _end_of(_STRING_BODY, piece, at + self._escaped)
                self._escaped = piece[at : at + 1] == b"\\"
                self.in_string = piece[at : at + 1] != b'"'
            else:
                at = _end_of(_UP_TO_BRACE, piece, at)
                found = piece[at : at + 1]
                self.in_string = found == b'"'
                self._depth += (found == b"{") - (found == b"}")
                if found == b"}" and self._depth <= 0:
                    return at + 1
            at += 1
        return None


def _end_of(pattern: re.Pattern[bytes], piece: bytes, at: int) -> int:
    found = pattern.match(piece, at)
    return found.end() if found else at
