"""Text that arrives in fragments, and the order of names."""

import re
from io import StringIO


class TextBuffer(StringIO):
    """Joins what is written to it, as a list of small strings would cost 60 bytes a token."""

    def __init__(self) -> None:
        super().__init__()
        self.readline()  # until its first read, Python 3.11's StringIO keeps just such a list

    def __bool__(self) -> bool:
        return self.tell() > 0

    def replace(self, text: str) -> None:
        self.seek(0)
        self.truncate()
        self.write(text)

    def text(self) -> str:
        return whole_characters(self.getvalue())


def whole_characters(text: str) -> str:
    """Rejoin surrogate pairs whose halves came in different events. A lone half stays."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


def natural_order(name: str) -> tuple[str, str]:
    """A sort key that puts `v9` before `v10`."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name
