"""Text that arrives in fragments."""


class TextBuffer(bytearray):
    """Holds the text as UTF-8, because a list of small strings costs about 60 bytes a token."""

    __slots__ = ()

    def add(self, text: str) -> None:
        self += text.encode("utf-8", "surrogatepass")

    def text(self) -> str:
        return whole_characters(self.decode("utf-8", "surrogatepass"))


def whole_characters(text: str) -> str:
    """Rejoin surrogate pairs whose halves came in different events. A lone half stays."""
    if text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
